"""Winograd's F(2x2, 3x3) and F(4x4, 3x3), which need 2.25 and 4 times fewer multiplications.

A block of patches is transformed, multiplied and transformed back while it is in cache. The
weights are transformed at compile time, and grow 1.8 and 4 times.
"""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from aiotune.core.jsonvalue import Config
from aiotune.models.layers.layer import Layer
from aiotune.models.templates.algorithm import (
    L3_FLOATS,
    MEMORY_FLOATS,
    Algorithm,
    Ports,
    ceil_div,
    share,
)
from aiotune.models.templates.columns import Columns
from aiotune.models.templates.direct import window_of
from aiotune.models.templates.epilogue import epilogue_cycles
from aiotune.models.templates.product import overflow, overlapped, splits
from aiotune.models.templates.tile import LINE, Ahead, Tile, step_cycles, tile_shapes

if TYPE_CHECKING:
    from aiotune.models.codegen.code import Code, Memory

AddScaled = Callable[[Any, float, Any], Any]
"""a + factor * b."""

_LEAST_CHANNELS = 8
_MAX_BLOCK_FLOATS = 1 << 20
# These points lose a third as much to rounding as the usual 1 and 2.
_A, _B = math.sqrt(0.5), math.sqrt(2)


class Winograd(Algorithm):
    """The knobs are those of a product, whose rows are patches."""

    side: ClassVar[int]
    """Of the outputs that one patch gives."""
    points: ClassVar[tuple[float, ...]]
    """Where the polynomials are evaluated, besides infinity."""

    @staticmethod
    @abstractmethod
    def forward(add: AddScaled, d: Sequence[Any]) -> list[Any]: ...

    @staticmethod
    @abstractmethod
    def backward(add: AddScaled, m: Sequence[Any]) -> list[Any]: ...

    @classmethod
    def fits(cls, layer: Layer) -> bool:
        if layer.kind != "conv2d" or layer.groups > 1 or not layer.inputs[0].is_packed:
            return False
        window = window_of(layer)
        plain = (window.size, window.strides, window.dilation) == ((3, 3), (1, 1), (1, 1))
        return plain and layer.inputs[0].shape[-1] >= _LEAST_CHANNELS

    @property
    def grid(self) -> tuple[int, int, int]:
        batch, height, width, _ = self.layer.shape
        return batch, ceil_div(height, self.side), ceil_div(width, self.side)

    @property
    def channels(self) -> int:
        return self.layer.inputs[0].shape[-1]

    @property
    def planes(self) -> int:
        return (self.side + 2) ** 2

    def columns(self, config: Config) -> Columns:
        return Columns.of(self.layer.shape[-1], self.cpu, config["vectors"])

    def configs(self) -> Iterator[Config]:
        patches = math.prod(self.grid)
        for shape in tile_shapes(patches, self.layer.shape[-1], self.cpu):
            tiles = ceil_div(patches, shape["rows"])
            for split in splits(tiles, self.columns(shape).panels, self.cpu):
                slots = ceil_div(tiles, split["blocks"]) * shape["rows"]
                if slots * self.planes * self.channels <= _MAX_BLOCK_FLOATS:
                    yield shape | split

    def pack(self, config: Config, weights: NDArray[Any]) -> NDArray[Any]:
        rows = [
            np.array([1, p, p * p]) / math.prod(p - q for q in self.points if q != p)
            for p in self.points
        ]
        matrix = np.array([*rows, [0, 0, 1]])
        panels = self.columns(config).pack(weights)
        both_ways = np.kron(matrix, matrix).astype(np.float32)
        return np.asarray(both_ways @ panels.reshape(len(panels), 9, -1))

    def cycles(self, config: Config) -> float:
        cpu, columns, channels, planes = self.cpu, self.columns(config), self.channels, self.planes
        rows, blocks, parts = config["rows"], config["blocks"], config["parts"]
        tiles = ceil_div(ceil_div(math.prod(self.grid), rows), blocks)
        slots, panels = tiles * rows, ceil_div(columns.panels, parts)
        stretch = channels * columns.width
        each = channels * step_cycles(rows, columns, tiles > 1 and stretch < cpu.l1 / 6)
        compute = panels * planes * tiles * (each + 1.5 * rows * columns.vectors + 25)
        compute += slots * planes * (4.5 * Columns.of(channels, cpu).panels + 3)
        finishing = 2.5 * planes + self.side**2 * epilogue_cycles(self.layer)
        compute += slots * panels * (columns.vectors * finishing + 60)
        weights, patches = panels * planes * stretch, planes * slots * channels
        products, turns = planes * slots * columns.width, ceil_div(blocks * parts, cpu.threads)
        again = weights * overflow(weights + patches + products, cpu) * (turns - 1) / turns
        lost = overflow(patches + products + min(planes * stretch, cpu.l2 / 8), cpu)
        again += ((panels + 1) * patches + 2 * panels * products) * lost
        moved = slots * self.side**2 * (channels + panels * columns.width)
        item = overlapped(compute, (again + moved) / L3_FLOATS, weights / MEMORY_FLOATS, turns)
        return self.shared(item * blocks * parts, blocks * parts)

    def write(self, code: "Code", ports: Ports, config: Config) -> None:
        columns, channels = self.columns(config), self.channels
        height, blocks, count = config["rows"], config["blocks"], math.prod(self.grid)
        tiles = ceil_div(count, height)
        slots = ceil_div(tiles, blocks) * height
        line = _apart(channels)
        patch_plane, product_plane = _apart(slots * line), _apart(slots * columns.width)
        stretch, step = channels * columns.width, ceil_div(columns.width, tiles // blocks)
        zeros = code.zeros(channels, self.cpu.lanes)
        for item in code.loop(blocks * config["parts"], parallel=True):
            part, block = code.divide(item, blocks)
            first, stop = share(code, tiles, blocks, block)
            patches = code.scratch(self.planes * patch_plane)
            products = code.scratch(self.planes * product_plane)
            for slot in code.loop((stop - first) * height):
                patch = code.least(first * height + slot, count - 1)
                pixels = self._pixels(code, ports.inputs[0], zeros, patch)
                self._write_forward(code, pixels, patches, slot * line, patch_plane)
            for panel in code.loop(*share(code, columns.panels, config["parts"], part)):
                for plane in code.loop(self.planes):
                    start = code.let((panel * self.planes + plane) * stretch)
                    for at in code.loop(stop - first):
                        top = code.let(plane * patch_plane + at * (height * line))
                        rows = [patches.at(top + row * line) for row in range(height)]
                        ahead = ports.weights.at(start + stretch + at * (channels * step))
                        tile = Tile(code, height, columns)
                        weights = ports.weights.at(start)
                        tile.accumulate(rows, 1, weights, channels, Ahead(ahead, step))
                        tile.spill(products, plane * product_plane + at * (height * columns.width))
                for slot in code.loop(code.least(stop * height, count) - first * height):
                    for vector in code.loop(columns.vectors):
                        at = code.let(slot * columns.width + vector * columns.lanes)
                        values = [
                            products.load(at + plane * product_plane, columns.lanes)
                            for plane in range(self.planes)
                        ]
                        column = columns.start(code, panel, vector)
                        patch = first * height + slot
                        self._write_backward(code, ports, values, patch, column, columns.lanes)

    def _place(self, code: "Code", patch: Any) -> tuple[Any, Any, Any]:
        """Its image, and the top left of its outputs."""
        line, x = code.divide(patch, self.grid[2])
        image, y = code.divide(line, self.grid[1])
        return image, code.let(y * self.side), code.let(x * self.side)

    def _pixels(self, code: "Code", data: "Memory", zeros: "Memory", patch: Any) -> list["Memory"]:
        _, height, width, channels = self.layer.inputs[0].shape
        image, top, left = self._place(code, patch)
        above, beside = window_of(self.layer).before
        ys = [code.let(top + at - above) for at in range(self.side + 2)]
        xs = [code.let(left + at - beside) for at in range(self.side + 2)]
        return [
            data.at_if(
                code.both(code.within(y, height), code.within(x, width)),
                ((image * height + y) * width + x) * channels,
                zeros,
            )
            for y, x in itertools.product(ys, xs)
        ]

    def _write_forward(
        self, code: "Code", pixels: Sequence["Memory"], patches: "Memory", start: Any, apart: int
    ) -> None:
        channels = Columns.of(self.channels, self.cpu)
        for vector in code.loop(channels.panels):
            at, lanes, span = channels.start(code, vector), channels.lanes, self.side + 2
            add = _adder(code, lanes)
            lines = [
                self.forward(add, [pixel.load(at, lanes) for pixel in pixels[y : y + span]])
                for y in range(0, self.planes, span)
            ]
            for x, column in enumerate(zip(*lines, strict=True)):
                for y, value in enumerate(self.forward(add, column)):
                    patches.store(start + at + (y * span + x) * apart, value, lanes)

    def _write_backward(
        self, code: "Code", ports: Ports, values: Sequence[Any], patch: Any, column: Any, lanes: int
    ) -> None:
        _, height, width, _ = self.layer.shape
        image, top, left = self._place(code, patch)
        add, span = _adder(code, lanes), self.side + 2
        halves = [self.backward(add, values[x::span]) for x in range(span)]
        for y, line in enumerate(zip(*halves, strict=True)):
            for x, value in enumerate(self.backward(add, line)):
                inside = code.both(
                    y <= (height - 1) % self.side or code.within(top + y, height),
                    x <= (width - 1) % self.side or code.within(left + x, width),
                )
                for _ in code.when(inside):
                    row = (image * height + top + y) * width + left + x
                    ports.epilogue.of_row(row)(column, value, lanes)


class Winograd2(Winograd):
    name = "winograd2"
    side = 2
    points = 0, 1, -1

    @staticmethod
    def forward(add: AddScaled, d: Sequence[Any]) -> list[Any]:
        return [add(d[2], -1, d[0]), add(d[2], 1, d[1]), add(d[2], -1, d[1]), add(d[3], -1, d[1])]

    @staticmethod
    def backward(add: AddScaled, m: Sequence[Any]) -> list[Any]:
        return [add(add(m[1], 1, m[2]), 1, m[0]), add(add(m[1], -1, m[2]), 1, m[3])]


class Winograd4(Winograd):
    name = "winograd4"
    side = 4
    points = 0, _A, -_A, _B, -_B

    @staticmethod
    def forward(add: AddScaled, d: Sequence[Any]) -> list[Any]:
        def end(low: Any, middle: Any, high: Any) -> Any:
            return add(add(low, 1, high), -(_A**2 + _B**2), middle)

        def pair(point: float, other: float) -> tuple[Any, Any]:
            even, odd = add(d[4], -(other**2), d[2]), add(d[3], -(other**2), d[1])
            return add(even, point, odd), add(even, -point, odd)

        return [end(*d[::2]), *pair(_A, _B), *pair(_B, _A), end(*d[1::2])]

    @staticmethod
    def backward(add: AddScaled, m: Sequence[Any]) -> list[Any]:
        even_a, odd_a = add(m[1], 1, m[2]), add(m[1], -1, m[2])
        even_b, odd_b = add(m[3], 1, m[4]), add(m[3], -1, m[4])
        return [
            add(add(m[0], 1, even_a), 1, even_b),
            add(add(None, _A, odd_a), _B, odd_b),
            add(add(None, _A**2, even_a), _B**2, even_b),
            add(add(m[5], _A**3, odd_a), _B**3, odd_b),
        ]


def _adder(code: "Code", lanes: int) -> AddScaled:
    def add(a: Any, factor: float, b: Any) -> Any:
        if a is None:
            return code.let(b * code.constant(factor, lanes))
        if abs(factor) == 1:
            return code.let(a + b if factor > 0 else a - b)
        return code.fma(b, code.constant(factor, lanes), a)

    return add


def _apart(floats: int) -> int:
    """An odd count of cache lines, so that rows and planes fall in different sets of L1."""
    return (ceil_div(floats, LINE) | 1) * LINE
