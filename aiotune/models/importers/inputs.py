"""The inputs of a model: their symbols, the sizes that the user fixes, and their use as indices."""

import keyword
import re
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from aiotune.core.errors import InputError, did_you_mean
from aiotune.models.graph.nodes import Graph, Node
from aiotune.models.graph.sizes import Size, symbol
from aiotune.models.importers.reader import INTEGERS, dtype_name

OBJECT = "object"
"""The dtype of a string tensor, a sequence, a map or an optional value."""
_UNNAMED = "?"


def dtype_of(value: Any) -> str:
    is_tensor = isinstance(value.type, ir.TensorType)
    if not is_tensor or value.dtype in (ir.DataType.STRING, ir.DataType.UNDEFINED):
        return OBJECT
    return dtype_name(value.dtype)


def read_inputs(
    graph: Any, shapes: Mapping[str, Sequence[int]], *, has_mask: bool = False
) -> tuple[dict[str, Node], dict[str, str]]:
    """The graph's inputs, and for each of their symbols, what the file calls it."""
    declared = {value.name: value for value in graph.inputs if value.name not in graph.initializers}
    for name in shapes.keys() - declared.keys():
        raise InputError(
            f"it has no input {name!r}.{did_you_mean(name, declared)} "
            f"Its inputs are: {', '.join(declared)}."
        )
    sides = {name: _sides(value, shapes.get(name)) for name, value in declared.items()}
    if has_mask:
        _name_token_sides_alike(sides, declared)
    fixed = _fixed_sides(sides, shapes)
    symbols: dict[str, str] = {}

    def size(side: int | str, name: str, axis: int) -> Size:
        if isinstance(side, int):
            return side
        if side in fixed:
            return fixed[side]
        if side not in symbols.values() or side == _UNNAMED:
            identifier = _identifier(f"{name}_{axis}" if side == _UNNAMED else side)
            while identifier in symbols:
                identifier += "_"
            symbols[identifier] = side
            return symbol(identifier)
        return symbol(next(key for key, text in symbols.items() if text == side))

    inputs = {}
    for name, value in declared.items():
        dtype = dtype_of(value)
        given = () if dtype == OBJECT else shapes.get(name, sides[name])
        shape = tuple(size(side, name, axis) for axis, side in enumerate(given))
        inputs[name] = Node("input", [], shape, name, dtype, name)
    return inputs, symbols


def _sides(value: Any, given: Sequence[int] | None) -> list[int | str]:
    if value.shape is not None:
        sides = [side if isinstance(side, int) else side.value or _UNNAMED for side in value.shape]
        return [_UNNAMED if isinstance(side, int) and side < 0 else side for side in sides]
    if given is None and dtype_of(value) != OBJECT:
        raise InputError(
            f"its input {value.name!r} does not say how many axes it has. Give its shape, as in: "
            f'--input-shapes "{value.name}:[1,128]" (in Python, input_shapes=).'
        )
    return list(given or ())


def _name_token_sides_alike(sides: dict[str, list[int | str]], declared: Mapping[str, Any]) -> None:
    """Some exporters name each axis of each input apart, which hides what a mask belongs to."""
    tokens = [
        own
        for name, own in sides.items()
        if len(own) == 2 and (dtype_of(declared[name]) in INTEGERS or "mask" in name.lower())
    ]
    named = [own[1] for own in tokens if own[1] != _UNNAMED]
    if len(set(named)) < len(named):
        return
    for axis, usual in enumerate(("batch", "sequence")):
        first = next((own[axis] for own in tokens if own[axis] != _UNNAMED), usual)
        for own in tokens:
            if isinstance(own[axis], str):
                own[axis] = first


def _fixed_sides(
    sides: Mapping[str, list[int | str]], shapes: Mapping[str, Sequence[int]]
) -> dict[str, int]:
    """The values that the user's shapes give to names. A name given two values is left open."""
    values: dict[str, set[int]] = {}
    for name, shape in shapes.items():
        pairs = list(zip(shape, sides[name], strict=False))
        if len(shape) != len(sides[name]) or any(isinstance(b, int) and a != b for a, b in pairs):
            shown = ",".join(map(str, sides[name]))
            raise InputError(f"the shape {list(shape)} does not fit its input {name!r}, [{shown}].")
        for value, side in pairs:
            if isinstance(side, str) and side != _UNNAMED:
                values.setdefault(side, set()).add(value)
    return {side: min(found) for side, found in values.items() if len(found) == 1}


def _identifier(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_]+", "_", text.replace("+", " plus ")).strip("_") or "size"
    is_reserved = keyword.iskeyword(name) or name in ("min", "max") or name[0].isdigit()
    return f"size_{name}" if is_reserved else name


def index_bounds(graph: Graph) -> dict[str, int]:
    """For each integer input that is used as an index, the shortest axis that it indexes.

    An open axis counts as 1, since only the index 0 is sure to be in it.
    """
    bounds: dict[Node, int] = {}
    for node in reversed(graph.nodes()):
        bound, sources = bounds.get(node), node.inputs
        if node.op == "index":
            side = node.inputs[1]
            bound, sources = int(side.detail) if side.is_constant else 1, node.inputs[:1]
        elif node.op == "take":
            sources = node.inputs[:1]
        for source in sources:
            if bound is not None and source.dtype in INTEGERS:
                bounds[source] = min(bound, bounds.get(source, bound))
    return {name: bounds[node] for name, node in graph.inputs.items() if node in bounds}
