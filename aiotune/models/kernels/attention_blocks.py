"""Cuts attention's queries into blocks, none of which spans two segments."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from aiotune.models.graph.sizes import ceil_div
from aiotune.models.kernels.epilogue import Epilogue


@dataclass(frozen=True)
class Block:
    slot: Any
    """A number below `QueryBlocks.slots` that no other block of the matrix has."""
    top: Any
    count: Any
    first_key: Any
    key_stop: Any


class QueryBlocks:
    """A matrix has `items` of work. Without segments, each is one block of so many `vectors`.

    With them, a first stage finds their borders, and an item is the blocks that start in its range.
    """

    def __init__(self, epilogue: Epilogue, vectors: int) -> None:
        code, layer = self._code, self._layer = epilogue.code, epilogue.layer
        self.height, self._queries = vectors * code.cpu.lanes, layer.shape[-2]
        self.items = self.slots = ceil_div(self._queries, self.height)
        if layer.segments is None:
            return
        self.slots = self._queries
        self._firsts, self._stops = (code.shared(self._queries, "int64") for _ in range(2))
        numbers, layout = epilogue.extras[layer.segments], layer.extras[layer.segments]

        def is_border(token: Any, neighbour: Any) -> Any:
            a, b = (
                numbers.load(layout.offset + at * layout.strides[-2]) for at in (token, neighbour)
            )
            return code.negate(code.compare("eq", a, b))

        for _ in code.stage(1):
            last = self._queries - 1
            first, stop = code.register(0), code.register(self._queries)
            for token in code.loop(self._queries):
                first.set(
                    code.select(is_border(token, code.most(token - 1, 0)), token, first.get())
                )
                self._firsts.store(token, first.get())
                mirror = last - token
                ends = is_border(mirror, code.least(mirror + 1, last))
                stop.set(code.select(ends, mirror + 1, stop.get()))
                self._stops.store(mirror, stop.get())

    def of(self, item: Any) -> Iterator[Block]:
        """A loop over the item's blocks."""
        code, top = self._code, item * self.height
        count = code.least(self._queries - top, self.height)
        if self._layer.segments is None:
            yield Block(item, top, count, 0, self._layer.inputs[1].shape[-2])
            return
        for token in code.loop(top, top + count):
            first, stop = self._firsts.load(token), self._stops.load(token)
            for _ in code.when(code.compare("eq", code.divide(token - first, self.height)[1], 0)):
                yield Block(token, token, code.least(stop - token, self.height), first, stop)
