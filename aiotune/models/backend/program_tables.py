"""Encodes a program as the tables of runtime/c/program.h."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from aiotune.models.backend.size_nodes import SizeNodes
from aiotune.models.graph.memory_plan import buffers_of, plan_memory
from aiotune.models.graph.program import Buffer, FallbackCall, LayerCall, Port, Program
from aiotune.models.graph.sizes import substitute
from aiotune.models.runtime.fallback import describe_nodes
from aiotune.models.types import Target
from aiotune.records.dispatch_rule import Leaf, TreeSplit

_INPUT, _OUTPUT, _WEIGHTS, _PLANNED, _ABSENT = range(5)
_TABLES = ("nodes", "checks", "inputs", "outputs", "buffers", "variants", "steps", "words")
_FEATURES, _LEAF = ("product", "remainder", "padding"), 3
_MAX_VARIANTS = 16
_EMPTY = (0, 0)
_WORD = 8


@dataclass(frozen=True)
class Choice:
    """One set of kernels for the whole program."""

    variants: Mapping[str, Sequence[tuple[int, str, tuple[int, ...]]]]
    """By a layer's digest: each variant's place in the table of kernels, its task and extents."""
    trees: Mapping[str, Sequence[TreeSplit | Leaf]]
    """By a layer's digest, what chooses its variant. An entry is named by an extent's index."""
    offsets: Mapping[Buffer, int]
    """Of each constant among the weights."""
    panel_widths: Mapping[str, int]


def encode(program: Program, choices: Sequence[Choice], target: Target, identity: str) -> bytes:
    return _Encoder(program).encode(choices, target, identity)


def is_planned(port: Port) -> bool:
    """Whether C knows the port's size. Any other passes between the caller and ONNX Runtime."""
    return port.shape is not None and port.dtype != "object"


class _Encoder:
    def __init__(self, program: Program) -> None:
        self._program, self._sizes = program, SizeNodes(program)
        self._rows: dict[str, list[tuple[int, ...]]] = {table: [] for table in _TABLES}
        self._strings, self._texts = bytearray(), dict[str, int]()
        self._lists: dict[tuple[int, ...], int] = {}
        self._buffers: dict[Buffer | int | None, int] = {}  # A constant is known by its offset.
        self._trees: dict[int, int] = {}  # By identity, as a deep tree is slow to hash.
        self._origins, self._names = _origins(program), _names(program)
        self._digest = functools.cache(lambda layer: layer.digest)

    def encode(self, choices: Sequence[Choice], target: Target, identity: str) -> bytes:
        program = self._program
        self._rows["inputs"] = [self._port(port) for port, _ in program.inputs]
        self._rows["outputs"] = [self._port(port) for port, _ in program.outputs]
        self._add_buffer(None, _ABSENT, 0, self._sizes.of(0))
        self._add_buffers()
        for choice in choices:
            pieces = itertools.count()
            self._rows["steps"] += [
                self._layer_step(call, choice)
                if isinstance(call, LayerCall)
                else self._piece_step(call, next(pieces), choice)
                for call in program.calls
            ]
        features = self._list(map(self._text, target.cpu.features if target.cpu else ()))
        header = [self._text(identity), self._text(target.label), *features]
        header += [target.threads, len(program.calls), len(choices)]
        self._rows["checks"] = [
            (left, right, is_equality, self._text(reason), *self._list(inputs))
            for left, right, is_equality, reason, inputs in self._sizes.checks
        ]
        self._rows["nodes"] = list(self._sizes.nodes)
        return self._assemble(header)

    def _assemble(self, header: list[int]) -> bytes:
        tables = [(np.array(rows, "<i8").tobytes(), len(rows)) for rows in self._rows.values()]
        tables.append((bytes(self._strings), len(self._strings)))
        start = _WORD * (len(header) + 2 * len(tables))
        for data, count in tables:
            header += start, count
            start += len(data)
        return b"".join([np.array(header, "<i8").tobytes(), *(data for data, _ in tables)])

    def _text(self, text: str) -> int:
        if text not in self._texts:
            self._texts[text] = len(self._strings)
            self._strings += text.encode(errors="replace").replace(b"\0", b"?") + b"\0"
        return self._texts[text]

    def _list(self, values: Iterable[int]) -> tuple[int, int]:
        if (words := tuple(values)) not in self._lists:
            self._lists[words] = len(self._rows["words"])
            self._rows["words"] += zip(words)
        return self._lists[words], len(words)

    def _port(self, port: Port) -> tuple[int, ...]:
        names = self._text(port.name), self._text(port.dtype)
        if port.shape is None or not is_planned(port):
            return *names, 0, -1, *_EMPTY, *_EMPTY
        nodes = [
            self._sizes.require_natural(self._sizes.of(s), repr(port.name)) for s in port.shape
        ]
        texts = self._list(self._text(str(side)) for side in port.shape)
        return *names, np.dtype(port.dtype).itemsize, len(nodes), *self._list(nodes), *texts

    def _add_buffer(
        self, key: Buffer | int | None, kind: int, place: int, size: int, above: Iterable[int] = ()
    ) -> None:
        self._buffers[key] = len(self._rows["buffers"])
        self._rows["buffers"].append((kind, place, size, *self._list(above)))

    def _add_buffers(self) -> None:
        sizes, program = self._sizes, self._program

        def bytes_of(buffer: Buffer) -> int:
            elements = sizes.require_natural(sizes.of(buffer.elements), "an inner value")
            return sizes.multiply(elements, sizes.of(np.dtype(buffer.dtype).itemsize))

        for kind, ports in (_INPUT, program.inputs), (_OUTPUT, program.outputs):
            for place, (port, buffer) in enumerate(ports):
                if buffer is not None and is_planned(port):
                    self._add_buffer(buffer, kind, place, bytes_of(buffer))
                elif buffer is not None:
                    self._buffers[buffer] = self._buffers[None]
        for buffer, below in plan_memory(program).items():
            above = [self._buffers[other] for other in below]
            self._add_buffer(buffer, _PLANNED, 0, bytes_of(buffer), above)

    def _arrays(self, call: LayerCall | FallbackCall, choice: Choice) -> tuple[int, ...]:
        """The list of its buffers, and how many of them it writes."""
        reads, writes = buffers_of(call)
        indices = []
        for buffer in reads + writes:
            key = buffer if buffer is None or buffer.data is None else choice.offsets[buffer]
            if isinstance(key, int) and key not in self._buffers:
                self._add_buffer(key, _WEIGHTS, key, self._sizes.of(0))
            indices.append(self._buffers[key])
        return *self._list(indices), len(writes)

    def _layer_step(self, call: LayerCall, choice: Choice) -> tuple[int, ...]:
        sizes, layer = self._sizes, call.layer
        title = self._names[call]
        what = f"the layer {title!r}" if title else "a layer"
        symbols = {
            name: sizes.require_natural(sizes.of(substitute(size, choice.panel_widths)), what)
            for name, size in call.sizes.items()
        }
        elements = sizes.of(1)
        for side in layer.output.shape:
            elements = sizes.multiply(
                elements, sizes.require_natural(sizes.of(side, symbols), what)
            )
        variants, trees = choice.variants[self._digest(layer)], choice.trees[self._digest(layer)]
        assert len(variants) <= _MAX_VARIANTS
        first_variant = len(self._rows["variants"])
        for kernel, task, extents in variants:
            self._rows["variants"].append((kernel, self._text(task), *self._list(extents)))
        sides = layer.extents if len(variants) > 1 else ()
        shaping = frozenset[int]().union(*(sizes.inputs[node] for node in symbols.values()))
        return (
            -1,
            self._text(title),
            *self._arrays(call, choice),
            *self._list(symbols.values()),
            *_EMPTY,
            elements,
            *self._list(sizes.of(side, symbols) for side in sides),
            first_variant,
            len(variants),
            *self._list([self._tree(tree) for tree in trees]),
            *self._list(sorted(self._index_origins(call) or shaping)),
            *self._shown(call),
        )

    def _tree(self, node: TreeSplit | Leaf) -> int:
        """The node's offset among the words."""
        if not isinstance(node, TreeSplit):
            return self._list((_LEAF, *node))[0]
        if id(node) not in self._trees:
            feature, bits = node.feature, int(np.float64(node.threshold).view(np.int64))
            extents = sum(1 << int(entry) for entry in feature.entries)
            test = _FEATURES.index(feature.kind), extents, feature.operand or 0, bits
            branches = self._tree(node.low), self._tree(node.high)
            self._trees[id(node)] = self._list((*test, *branches))[0]
        return self._trees[id(node)]

    def _index_origins(self, call: LayerCall) -> frozenset[int]:
        """The inputs behind the integers that it reads, or else behind all that it reads."""
        reads = [buffer for buffer in call.arrays[:-1] if buffer is not None]
        integers = [buffer for buffer in reads if np.dtype(buffer.dtype).kind in "iu"]
        return frozenset[int]().union(*(self._origins.get(read, ()) for read in integers or reads))

    def _shown(self, call: LayerCall) -> tuple[int, ...]:
        sizes, shown = self._sizes, call.shown
        if shown is None or not call.name:
            return self._text(""), -1, *_EMPTY
        offset = sizes.of(shown.offset * np.dtype(shown.dtype).itemsize)
        layout = self._list(map(sizes.of, (*shown.shape, *shown.strides)))
        return self._text(shown.dtype), offset, *layout

    def _piece_step(self, call: FallbackCall, index: int, choice: Choice) -> tuple[int, ...]:
        sizes, name = self._sizes, f"ONNX Runtime: {describe_nodes(call.piece.nodes)}"
        shapes = [shape or () for _, shape in call.inputs]
        shapes += [port.shape or () for port in call.piece.outputs]
        sides = [sizes.require_natural(sizes.of(side), name) for shape in shapes for side in shape]
        return (
            index,
            self._text(name),
            *self._arrays(call, choice),
            *self._list(sides),
            *self._list(map(len, shapes)),
            sizes.of(1),
            *_EMPTY * 4,
            self._text(""),
            -1,
            *_EMPTY,
        )


def _names(program: Program) -> dict[LayerCall, str]:
    """For errors. A layer with no name takes that of the first named value that it leads to."""
    names: dict[LayerCall, str] = {}
    leads_to: dict[Buffer | None, str] = {}
    for call in reversed(program.calls):
        if isinstance(call, LayerCall):
            names[call] = name = call.name or leads_to.get(call.arrays[-1], "")
            leads_to |= dict.fromkeys(call.arrays[:-1] if name else (), name)
    return names


def _origins(program: Program) -> dict[Buffer | None, frozenset[int]]:
    """The inputs whose values each buffer derives from."""
    origins: dict[Buffer | None, frozenset[int]] = {
        buffer: frozenset([index]) for index, (_, buffer) in enumerate(program.inputs)
    }
    for call in program.calls:
        reads, writes = buffers_of(call)
        inputs = frozenset[int]().union(*(origins.get(read, ()) for read in reads))
        origins |= {buffer: inputs for buffer in writes if buffer is not None}
    return origins
