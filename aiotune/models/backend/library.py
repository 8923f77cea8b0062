"""Writes a compiled model's file, and its C header."""

import json
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from aiotune.core.atomic import atomic_write
from aiotune.core.jsonvalue import Config
from aiotune.models.backend import link, program_tables
from aiotune.models.backend.program_tables import Choice, is_planned
from aiotune.models.graph.memory_plan import buffers_of
from aiotune.models.graph.program import Buffer, FallbackCall, Port, Program
from aiotune.models.graph.sizes import Expr, symbols_of
from aiotune.models.runtime import file_format
from aiotune.models.types import AMX, Target
from aiotune.records.dispatch_rule import Leaf, TreeSplit

if TYPE_CHECKING:
    from aiotune.models.backend.objects import KernelObject
    from aiotune.models.kernels.layer_algorithms import LayerAlgorithms


@dataclass(frozen=True)
class Variant:
    """A layer's kernel, with the `Layer.extents` that it was tuned at."""

    kernel: "KernelObject"
    extents: tuple[int, ...]
    task: str
    config: Config


@dataclass(frozen=True)
class LayerDispatch:
    """A layer's variants, which pack its weights alike, and the trees that choose among them."""

    variants: Sequence[Variant]
    trees: Sequence[TreeSplit | Leaf] = ()


Variants = Mapping[str, LayerDispatch]
"""By a layer's digest."""


def write_library(
    path: Path,
    program: Program,
    variants: Variants,
    algorithms: Mapping[str, "LayerAlgorithms"],
    target: Target,
    linker: Sequence[str],
    metadata: dict[str, Any],
    *,
    alternatives: Sequence[Variants] = (),
) -> None:
    """Each alternative replaces some layers' variants, and is a further choice of `NativeModel`.

    Weights are packed and written one array at a time. The file is not written atomically.
    """
    choices = [{**variants, **changed} for changed in [{}, *alternatives]]
    used = [v for choice in choices for layer in choice.values() for v in layer.variants]
    if target.cpu and not any(variant.config.get("algorithm") == "amx" for variant in used):
        needed = tuple(name for name in target.cpu.features if name != AMX)
        target = replace(target, cpu=replace(target.cpu, features=needed))
    kernels = {variant.kernel.symbol: variant.kernel for variant in used}
    identity = link.link_model(list(kernels.values()), linker, path)
    places = {symbol: place for place, symbol in enumerate(kernels)}
    with path.open("r+b") as file:
        writer = file_format.Writer(file)
        offsets = _write_constants(writer, program, choices, algorithms)
        encoded = [
            _choice(program, choice, constants, places, algorithms)
            for choice, constants in zip(choices, offsets, strict=True)
        ]
        fallback = [call for call in program.calls if isinstance(call, FallbackCall)]
        sides = [side for port, _ in program.outputs for side in port.shape or ()]
        manifest = {
            "target": {
                "spec": target.spec,
                "label": target.label,
                "threads": target.threads,
                "host": platform.machine(),
            },
            "inputs": [_describe(port) for port, _ in program.inputs],
            "outputs": [_describe(port) for port, _ in program.outputs],
            "outputs_depend_on_counts": bool(program.counts.keys() & symbols_of(*sides)),
            "pieces": [_write_piece(writer, program, call) for call in fallback],
            "metadata": metadata,
        }
        writer.finish(program_tables.encode(program, encoded, target, identity), manifest)


def write_header(path: Path, program: Program) -> None:
    """Write the C interface, after a comment that lists this model's inputs and outputs."""
    lines = []
    for title, ports in ("Inputs", program.inputs), ("Outputs", program.outputs):
        lines.append(f"// {title}, in order:")
        for port, _ in ports:
            shape = ", ".join(map(str, port.shape or ()))
            # JSON keeps a name on its line, and the bracket ends the line with no backslash.
            lines.append(f"//   {json.dumps(port.name)} {port.dtype}[{shape}]")
    interface = (link.RUNTIME_SOURCES / "aiotune.h").read_text(encoding="ascii")
    with atomic_write(path) as temporary:
        temporary.write_text("\n".join([*lines, "", interface]), encoding="ascii")


def _write_constants(
    writer: file_format.Writer,
    program: Program,
    choices: Sequence[Variants],
    algorithms: Mapping[str, "LayerAlgorithms"],
) -> list[dict[Buffer, int]]:
    """The offset of each constant, in each choice. They lie in the order in which they are read."""
    offsets: list[dict[Buffer, int]] = [{} for _ in choices]
    for buffer in dict.fromkeys(read for call in program.calls for read in buffers_of(call)[0]):
        if buffer is None or buffer.data is None:
            continue
        if buffer.packed_for is None:
            offset = writer.add_array(np.asarray(buffer.data, buffer.dtype))
            for found in offsets:
                found[buffer] = offset
            continue
        digest, packed = buffer.packed_for.digest, dict[str, int]()
        for choice, found in zip(choices, offsets, strict=True):
            config = choice[digest].variants[0].config
            if (packing := repr(algorithms[digest].packing(config))) not in packed:
                packed[packing] = writer.add_array(algorithms[digest].pack(config, buffer.data))
            found[buffer] = packed[packing]
    return offsets


def _choice(
    program: Program,
    variants: Variants,
    offsets: Mapping[Buffer, int],
    places: Mapping[str, int],
    algorithms: Mapping[str, "LayerAlgorithms"],
) -> Choice:
    listed = {
        digest: [
            (places[variant.kernel.symbol], variant.task, variant.extents)
            for variant in found.variants
        ]
        for digest, found in variants.items()
    }
    widths = {
        name: algorithms[layer.digest].panel_width(variants[layer.digest].variants[0].config)
        for name, layer in program.panel_widths.items()
    }
    trees = {digest: found.trees for digest, found in variants.items()}
    return Choice(listed, trees, offsets, widths)


def _describe(port: Port) -> dict[str, Any]:
    shape = [str(side) if isinstance(side, Expr) else int(side) for side in port.shape or ()]
    return {"name": port.name, "dtype": port.dtype, "shape": shape if is_planned(port) else None}


def _write_piece(
    writer: file_format.Writer, program: Program, call: FallbackCall
) -> dict[str, Any]:
    """Its entry in the manifest. A port with a `position` is the model's, and C never sees it."""
    piece = call.piece
    unplanned = {
        buffer: position
        for position, (port, buffer) in enumerate(program.inputs)
        if not is_planned(port)
    }
    inputs = [
        {"name": name, "dtype": buffer.dtype}
        | ({"position": unplanned[buffer]} if buffer in unplanned else {})
        for name, (buffer, _) in zip(piece.inputs, call.inputs, strict=True)
    ]
    positions = {port.name: position for position, (port, _) in enumerate(program.outputs)}
    outputs = [
        {"name": port.name, "dtype": port.dtype}
        | ({} if buffer and is_planned(port) else {"position": positions.get(port.name)})
        for port, buffer in zip(piece.outputs, call.outputs, strict=True)
    ]
    weights = {
        name: (writer.add_array(array), array.shape, array.dtype.name)
        for name, array in piece.weights.items()
    }
    model = writer.add_array(np.frombuffer(piece.model, np.uint8)), len(piece.model)
    return {
        "nodes": piece.nodes,
        "inputs": inputs,
        "outputs": outputs,
        "model": model,
        "weights": weights,
    }
