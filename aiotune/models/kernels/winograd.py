"""Winograd's F(2x2, 3x3) and F(4x4, 3x3), which need 2.25 and 4 times fewer multiplications.

A block of patches is transformed, multiplied and transformed back while it is in cache. The
weights are transformed at compile time, and grow 1.8 and 4 times.
"""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from aiotune.core.jsonvalue import Config
from aiotune.models.backend.builder import KernelBuilder, Memory
from aiotune.models.backend.values import Value
from aiotune.models.graph.layer import Layer
from aiotune.models.graph.sizes import ceil_div, product
from aiotune.models.kernels.algorithm import (
    L3_FLOATS,
    MEMORY_FLOATS,
    Algorithm,
    KernelArgs,
    share,
)
from aiotune.models.kernels.conv_igemm import is_float_conv, window_of
from aiotune.models.kernels.epilogue import epilogue_cycles
from aiotune.models.kernels.gemm import block_count, overflow, overlapped, prefetch_steps, splits
from aiotune.models.kernels.microkernel import (
    FLOAT32,
    LINE,
    Arithmetic,
    Microkernel,
    Prefetch,
    column_cycles,
    tile_heights,
    tile_shapes,
)
from aiotune.models.kernels.panels import Panels
from aiotune.models.types import Cpu

AddScaled = Callable[[Any, float, Any], Any]
"""a + factor * b."""

_LEAST_CHANNELS = 8
_MAX_BLOCK_FLOATS = 1 << 20
_OPEN_TILES_IN_A_BLOCK = (1, 2, 3, 4, 6, 8, 12, 16, 32)
# These points lose a third as much to rounding as the usual 1 and 2.
_A, _B = math.sqrt(0.5), math.sqrt(2)


class Winograd(Algorithm):
    """The knobs are those of a GEMM, whose rows are patches."""

    side: ClassVar[int]
    """Of the outputs that one patch gives."""
    points: ClassVar[tuple[float, ...]]
    """Where the polynomials are evaluated, besides infinity."""
    arithmetic: Arithmetic = FLOAT32

    @staticmethod
    @abstractmethod
    def forward(add: AddScaled, d: Sequence[Any]) -> list[Any]: ...

    @staticmethod
    @abstractmethod
    def backward(add: AddScaled, m: Sequence[Any]) -> list[Any]: ...

    @classmethod
    def fits(cls, layer: Layer, cpu: Cpu) -> bool:
        return is_float_conv(layer) and cls.fits_shape(layer)

    @staticmethod
    def fits_shape(layer: Layer) -> bool:
        if layer.groups > 1 or not layer.inputs[0].is_packed:
            return False
        window = window_of(layer)
        plain = (window.size, window.strides, window.dilation) == ((3, 3), (1, 1), (1, 1))
        return plain and layer.inputs[0].shape[-1] >= _LEAST_CHANNELS

    @property
    def grid(self) -> tuple[Any, Any, Any]:
        batch, height, width, _ = self.layer.shape
        return batch, ceil_div(height, self.side), ceil_div(width, self.side)

    @property
    def is_open(self) -> bool:
        return not isinstance(product(self.grid), int)

    @property
    def sized_patches(self) -> int:
        batch, height, width, _ = self.sized.shape
        return int(batch * ceil_div(height, self.side) * ceil_div(width, self.side))

    @property
    def channels(self) -> int:
        """Counted in steps of the arithmetic."""
        return int(self.layer.inputs[0].shape[-1] // self.arithmetic.kr)

    @property
    def planes(self) -> int:
        return (self.side + 2) ** 2

    def panels(self, config: Config) -> Panels:
        return Panels.of(self.layer.shape[-1], self.cpu, config["vectors"])

    def configs(self) -> Iterator[Config]:
        patches, sizes = self.sized_patches, _OPEN_TILES_IN_A_BLOCK if self.is_open else None
        options: dict[str, Any] = {"is_open": self.is_open, "arithmetic": self.arithmetic}
        for shape in tile_shapes(patches, self.layer.shape[-1], self.cpu, **options):
            tiles = ceil_div(patches, shape["rows"])
            for split in splits(tiles, self.panels(shape).count, self.cpu, sizes):
                slots = (split.get("tiles") or ceil_div(tiles, split["blocks"])) * shape["rows"]
                if slots * self.planes * self.channels <= _MAX_BLOCK_FLOATS:
                    yield shape | split

    def pack(self, config: Config, weights: NDArray[Any]) -> NDArray[Any]:
        rows = [
            np.array([1, p, p * p]) / math.prod(p - q for q in self.points if q != p)
            for p in self.points
        ]
        matrix = np.array([*rows, [0, 0, 1]])
        panels = self.panels(config).pack(weights)
        both_ways = np.kron(matrix, matrix).astype(np.float32)
        return np.asarray(both_ways @ panels.reshape(len(panels), 9, -1))

    def cycles(self, config: Config) -> float:
        cpu, columns, channels, planes = self.cpu, self.panels(config), self.channels, self.planes
        rows, parts, count = config["rows"], config["parts"], self.sized_patches
        all_tiles = ceil_div(count, rows)
        blocks = block_count(config, all_tiles, cpu)
        tiles, panels = ceil_div(all_tiles, blocks), ceil_div(columns.count, parts)
        slots = tiles * count / all_tiles if self.is_open else tiles * rows
        stretch = channels * columns.width
        in_l1 = tiles > 1 and stretch < cpu.l1 / 6
        each = column_cycles(
            count, rows, columns, in_l1, is_open=self.is_open, arithmetic=self.arithmetic
        )
        each *= channels / all_tiles
        compute = panels * planes * tiles * (each + 1.5 * rows * columns.vectors + 25)
        compute += slots * planes * (4.5 * Panels.of(channels, cpu).count + 3)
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

    def write(self, code: KernelBuilder, args: KernelArgs, config: Config) -> None:
        columns, channels = self.panels(config), self.channels
        height, count = config["rows"], product(self.grid)
        tiles = ceil_div(count, height)
        blocks = block_count(config, tiles, self.cpu)
        slots = (config.get("tiles") or ceil_div(tiles, blocks)) * height
        line, stretch = _apart(channels), channels * columns.width
        patch_plane, product_plane = _apart(slots * line), _apart(slots * columns.width)
        image = self.layer.inputs[0]
        zeros = code.table(np.full(image.shape[-1], self.layer.pad_value, image.dtype))
        patches = code.scratch(self.planes * patch_plane, self.arithmetic.sum_dtype)
        products = code.scratch(self.planes * product_plane, self.arithmetic.sum_dtype)
        for item in code.stage(blocks * config["parts"]):
            part, block = code.divide(item, blocks)
            first, stop = share(code, tiles, blocks, block)
            filled = code.least(stop * height, count) - first * height
            in_block = stop - first if self.is_open else tiles // blocks
            for slot in code.loop(filled):
                pixels = self._pixels(code, args.inputs[0], zeros, first * height + slot)
                self._write_forward(code, pixels, patches, slot * line, patch_plane)
            for panel in code.loop(*share(code, columns.count, config["parts"], part)):
                for plane in code.loop(self.planes):
                    weights = args.weights.at((panel * self.planes + plane) * stretch)
                    for at in code.loop(stop - first):
                        source = patches.at(plane * patch_plane + at * (height * line))
                        goal = products.at(plane * product_plane + at * (height * columns.width))
                        tile = at, in_block, filled - at * height
                        self._write_products(code, config, tile, source, weights, goal)
                for slot in code.loop(filled):
                    for vector in code.loop(columns.vectors):
                        at = slot * columns.width + vector * columns.lanes
                        values = [
                            products.load(at + plane * product_plane, columns.lanes)
                            for plane in range(self.planes)
                        ]
                        column = columns.start(code, panel, vector)
                        self._write_backward(code, args, values, first * height + slot, column)

    def load(self, code: KernelBuilder, pixel: Memory, at: Any, lanes: int) -> Value:
        """A vector of a pixel's channels, to be transformed."""
        return pixel.load(at, lanes)

    def result(self, value: Value) -> Value:
        """An output, from what the backward transform gives."""
        return value

    def _write_products(
        self,
        code: KernelBuilder,
        config: Config,
        tile: tuple[Any, Any, Any],
        patches: Memory,
        weights: Memory,
        products: Memory,
    ) -> None:
        """`tile` is its number in its block, that block's tiles, and the patches from it on."""
        (number, in_block, left), columns, channels = tile, self.panels(config), self.channels
        is_even = not self.is_open and product(self.grid) % config["rows"] == 0
        for height in (
            [config["rows"]] if not self.is_open else tile_heights(code, config["rows"], left)
        ):
            # Spare rows repeat the last patch, since stale memory could hold slow denormals.
            slots = [
                row if is_even or not row else code.least(row, left - 1) for row in range(height)
            ]
            rows = [patches.at(slot * _apart(channels)) for slot in slots]
            sums = Microkernel(code, height, columns, self.arithmetic)
            for step, most in prefetch_steps(code, columns.width, in_block, height, config):
                ahead = weights.at(channels * columns.width + number * channels * step)
                sums.accumulate(rows, 1, weights, channels, Prefetch(ahead, step, most))
            sums.spill(products, 0)

    def _place(self, code: KernelBuilder, patch: Any) -> tuple[Any, Any, Any]:
        """Its image, and the top left of its outputs."""
        line, x = code.divide(patch, self.grid[2])
        image, y = code.divide(line, self.grid[1])
        return image, y * self.side, x * self.side

    def _pixels(self, code: KernelBuilder, data: Memory, zeros: Memory, patch: Any) -> list[Memory]:
        _, height, width, channels = self.layer.inputs[0].shape
        image, top, left = self._place(code, patch)
        above, beside = window_of(self.layer).before
        ys = [top + (at - above) for at in range(self.side + 2)]
        xs = [left + (at - beside) for at in range(self.side + 2)]
        return [
            data.at_if(
                code.both(code.within(y, height), code.within(x, width)),
                ((image * height + y) * width + x) * channels,
                zeros,
            )
            for y, x in itertools.product(ys, xs)
        ]

    def _write_forward(
        self, code: KernelBuilder, pixels: Sequence[Memory], patches: Memory, start: Any, apart: int
    ) -> None:
        channels = Panels.of(self.channels, self.cpu)
        for vector in code.loop(channels.count):
            at, lanes, span = channels.start(code, vector), channels.lanes, self.side + 2
            add = _adder(code)
            lines = [
                self.forward(
                    add, [self.load(code, pixel, at, lanes) for pixel in pixels[y : y + span]]
                )
                for y in range(0, self.planes, span)
            ]
            for x, column in enumerate(zip(*lines, strict=True)):
                for y, value in enumerate(self.forward(add, column)):
                    patches.store(
                        start + at + (y * span + x) * apart, code.reinterpret(value, patches.dtype)
                    )

    def _write_backward(
        self, code: KernelBuilder, args: KernelArgs, values: Sequence[Any], patch: Any, column: Any
    ) -> None:
        _, height, width, _ = self.layer.shape
        image, top, left = self._place(code, patch)
        add, span = _adder(code), self.side + 2
        halves = [self.backward(add, values[x::span]) for x in range(span)]
        for y, line in enumerate(zip(*halves, strict=True)):
            for x, value in enumerate(self.backward(add, line)):
                inside = code.both(
                    self._is_always_inside(y, height) or code.within(top + y, height),
                    self._is_always_inside(x, width) or code.within(left + x, width),
                )
                for _ in code.when(inside):
                    row = (image * height + top + y) * width + left + x
                    args.epilogue.of_row(row).finish(column, self.result(value))

    def _is_always_inside(self, at: int, length: Any) -> bool:
        """Whether even the last patch along an axis has this output."""
        return at <= ((length - 1) % self.side if isinstance(length, int) else 0)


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


def _adder(code: KernelBuilder) -> AddScaled:
    def add(a: Any, factor: float, b: Any) -> Any:
        if a is None:
            return b * factor
        if abs(factor) == 1:
            return a + b if factor > 0 else a - b
        return code.fma(b, factor, a)

    return add


def _apart(floats: int) -> int:
    """An odd count of cache lines, so that rows and planes fall in different sets of L1."""
    return int(ceil_div(floats, LINE) | 1) * LINE
