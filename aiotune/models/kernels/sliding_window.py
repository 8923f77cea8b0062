"""Slides a window over an image, each channel by itself. Padding is skipped, never stored."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from aiotune.core.jsonvalue import Config
from aiotune.models.backend.builder import KernelBuilder, Register
from aiotune.models.backend.values import bits
from aiotune.models.graph.sizes import ceil_div
from aiotune.models.kernels.algorithm import L3_FLOATS, Algorithm, KernelArgs, share
from aiotune.models.kernels.conv_igemm import window_of
from aiotune.models.kernels.epilogue import epilogue_cycles
from aiotune.models.kernels.panels import Panels

_Users = dict[int, list[tuple[int, int]]]
"""For each input of a tile's line that is not padding, the pixels and taps that use it."""

_WIDTHS = (2, 4, 5, 7, 8, 10, 14)


@dataclass(frozen=True)
class LineTile:
    line: Any
    left: Any
    pixels: int
    users: _Users
    is_checked: bool = False
    """Whether its inputs and outputs may lie outside the line, and are tested as it runs."""


class SlidingWindow(Algorithm):
    """The knob `pixels` is how many outputs of a line are made together, and share their loads."""

    nothing: ClassVar[float] = 0.0
    """What a sum over no taps is."""

    def combine(self, code: KernelBuilder, total: Any, value: Any, weight: Any) -> Any:
        return total + value

    def weight(self, args: KernelArgs, vector: Any, y: Any, x: int) -> Any:
        return None

    def conclude(self, code: KernelBuilder, total: Any, y: Any, x: Any) -> Any:
        return total

    @property
    def channels(self) -> Panels:
        return Panels.of(self.layer.shape[-1], self.cpu)

    def configs(self) -> Iterator[Config]:
        room = max(self.cpu.registers - window_of(self.layer).size[1] - 1, 4)
        widths = sorted({min(width, room, self.sized.shape[2]) for width in _WIDTHS})
        for pixels, parallel in itertools.product(widths, self.parallel_choices()):
            yield {"pixels": pixels, "parallel": parallel}

    def cycles(self, config: Config) -> float:
        layer, pixels = self.sized, config["pixels"]
        each = self.window_cycles(pixels)
        each += pixels * epilogue_cycles(layer) + 10
        lines = math.prod(layer.shape[:2])
        total = lines * ceil_div(layer.shape[2], pixels) * each
        total *= ceil_div(layer.shape[-1], self.channels.lanes)
        floats = sum(view.span * bits(view.dtype) / 32 for view in (layer.inputs[0], layer.output))
        total += floats / L3_FLOATS / 2
        return self.shared(total, lines * self._parts() if config["parallel"] else 1)

    def window_cycles(self, pixels: int) -> float:
        """Of the sums of one vector of a tile."""
        window = window_of(self.layer)
        height, width = window.size
        loads = min(pixels * width, (pixels - 1) * window.strides[1] + width) + width
        return float(height * (max(pixels * width / 2, loads, 3 * width) + 4))

    def write(self, code: KernelBuilder, args: KernelArgs, config: Config) -> None:
        batch, height, width, _ = self.layer.shape
        parts = self._parts() if config["parallel"] else 1
        tiles = self._fixed_tiles if isinstance(width, int) and self._is_fixed else self._open_tiles
        for item in code.stage(batch * height * parts, None if config["parallel"] else 1):
            line, part = code.divide(item, parts)
            vectors = share(code, self.channels.count, parts, part)
            for tile in tiles(code, line, config["pixels"]):
                self._write_tile(code, args, tile, vectors)

    @property
    def _is_fixed(self) -> bool:
        return isinstance(self.layer.inputs[0].shape[2], int)

    def _fixed_tiles(self, code: KernelBuilder, line: Any, pixels: int) -> Iterator[LineTile]:
        """Tiles that lack the same taps, at an edge or nowhere, share their code."""
        width = self.layer.shape[2]
        starts = [min(start, width - pixels) for start in range(0, width, pixels)]
        for users, run in itertools.groupby(starts, lambda left: self.users(left, pixels)):
            lefts = list(run)
            for number in code.loop(len(lefts)):
                yield LineTile(
                    line, code.least(lefts[0] + number * pixels, lefts[-1]), pixels, users
                )

    def _open_tiles(self, code: KernelBuilder, line: Any, pixels: int) -> Iterator[LineTile]:
        """One version serves the inside of a line, and one its edges."""
        window, width, users = window_of(self.layer), self.layer.shape[2], self.users(None, pixels)
        for number in code.loop(ceil_div(width, pixels)):
            left = code.most(code.least(number * pixels, width - pixels), 0)
            first = code.value(left * window.strides[1] - window.before[1])
            inside = (first >= 0) & (first + max(users) < self.layer.inputs[0].shape[2])
            inside = code.both(inside, code.compare("le", pixels, width))
            for is_checked in (False, True):
                for _ in code.when(code.negate(inside) if is_checked else inside):
                    yield LineTile(line, left, pixels, users, is_checked)

    def taps_inside(
        self, code: KernelBuilder, axis: int, at: Any, low: int, high: Any
    ) -> tuple[Any, Any]:
        """The first and the stop of the taps of output `at` that fall from `low` to `high`."""
        window = window_of(self.layer)
        first, gap = at * window.strides[axis] - window.before[axis], window.dilation[axis]
        start, stop = (
            code.divide(code.most(edge - first, 0) + (gap - 1), gap)[0] for edge in (low, high)
        )
        return start, code.least(stop, window.size[axis])

    def _parts(self) -> int:
        """With few lines, as in one dimension, the threads share the channels too."""
        lines, vectors = self.layer.shape[1], self.channels.count
        lines *= self.layer.shape[0] if isinstance(self.layer.shape[0], int) else 1
        few = isinstance(lines, int) and isinstance(vectors, int) and lines < 2 * self.cpu.threads
        return min(self.cpu.threads, vectors) if few else 1

    def users(self, left: int | None, pixels: int) -> _Users:
        """With no `left`, nothing is taken for padding."""
        window, users, width = window_of(self.layer), _Users(), self.layer.inputs[0].shape[2]
        for pixel, tap in itertools.product(range(pixels), range(window.size[1])):
            across = pixel * window.strides[1] + tap * window.dilation[1]
            if left is None or 0 <= left * window.strides[1] - window.before[1] + across < width:
                users.setdefault(across, []).append((pixel, tap))
        return users

    def sums_of(
        self, code: KernelBuilder, args: KernelArgs, tile: LineTile, vector: Any
    ) -> list[Register]:
        """Those of one vector of channels, for each pixel of a tile."""
        window, lanes = window_of(self.layer), self.channels.lanes
        _, height, width, depth = self.layer.inputs[0].shape
        image, y = code.divide(tile.line, self.layer.shape[1])
        top = image * height + y * window.strides[0] - window.before[0]
        first = tile.left * window.strides[1] - window.before[1]
        nothing = code.constant(self.nothing, lanes, self.layer.inputs[0].dtype)
        column = self.channels.start(code, vector)
        mask = self.channels.mask(code, column)
        sums = [code.register(nothing) for _ in range(tile.pixels)]
        for down in code.loop(*self.taps_inside(code, 0, y, 0, height)):
            start = ((top + down * window.dilation[0]) * width + first) * depth + column
            weights = [self.weight(args, vector, down, x) for x in range(window.size[1])]
            for across, pairs in sorted(tile.users.items()):
                for _ in code.when(not tile.is_checked or code.within(first + across, width)):
                    value = args.inputs[0].load(start + across * depth, lanes, 1, mask)
                    for pixel, tap in pairs:
                        sums[pixel].set(self.combine(code, sums[pixel].get(), value, weights[tap]))
        return sums

    def _write_tile(
        self, code: KernelBuilder, args: KernelArgs, tile: LineTile, vectors: tuple[Any, Any]
    ) -> None:
        _, y = code.divide(tile.line, self.layer.shape[1])
        is_integer = self.layer.weight_dtype == "int8"
        for vector in code.loop(*vectors):
            column = self.channels.start(code, vector)
            mask, sums = self.channels.mask(code, column), self.sums_of(code, args, tile, vector)
            known = args.epilogue.of_columns(column, self.channels.lanes) if is_integer else {}
            for pixel, total in enumerate(sums):
                x = tile.left + pixel
                for _ in code.when(not tile.is_checked or code.within(x, self.layer.shape[2])):
                    row = args.epilogue.of_row(tile.line * self.layer.shape[2] + x)
                    row.finish(column, self.conclude(code, total.get(), y, x), mask, known)
