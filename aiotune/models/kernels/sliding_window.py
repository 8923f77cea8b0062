"""Slides a window over an image, each channel by itself. Padding is skipped, never stored."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from aiotune.core.jsonvalue import Config
from aiotune.models.templates.algorithm import L3_FLOATS, Algorithm, Ports, ceil_div, share
from aiotune.models.templates.columns import Columns
from aiotune.models.templates.direct import window_of
from aiotune.models.templates.epilogue import epilogue_cycles

if TYPE_CHECKING:
    from aiotune.models.codegen.code import Code

_Users = dict[int, list[tuple[int, int]]]
"""For each input of a tile's line that is not padding, the pixels and taps that use it."""

_WIDTHS = (2, 4, 5, 7, 8, 10, 14)


class Sweep(Algorithm):
    """The knob `pixels` is how many outputs of a line are made together, and share their loads."""

    nothing: ClassVar[float] = 0.0
    """What a sum over no taps is."""

    @abstractmethod
    def combine(self, code: "Code", total: Any, value: Any, weight: Any) -> Any: ...

    def weight(self, ports: Ports, vector: Any, y: Any, x: int) -> Any:
        return None

    def conclude(self, code: "Code", total: Any, y: Any, x: Any) -> Any:
        return total

    @property
    def channels(self) -> Columns:
        return Columns.of(self.layer.shape[-1], self.cpu)

    def configs(self) -> Iterator[Config]:
        room = max(self.cpu.registers - window_of(self.layer).size[1] - 1, 4)
        widths = sorted({min(one, room, self.layer.shape[2]) for one in _WIDTHS})
        for pixels, parallel in itertools.product(widths, self.parallel_choices()):
            yield {"pixels": pixels, "parallel": parallel}

    def cycles(self, config: Config) -> float:
        layer, window, pixels = self.layer, window_of(self.layer), config["pixels"]
        height, width = window.size
        loads = min(pixels * width, (pixels - 1) * window.strides[1] + width) + width
        each = height * (max(pixels * width / 2, loads, 3 * width) + 4)
        each += pixels * epilogue_cycles(layer) + 10
        lines = math.prod(layer.shape[:2])
        total = lines * ceil_div(layer.shape[2], pixels) * self.channels.panels * each
        total += (layer.inputs[0].span + layer.output.span) / L3_FLOATS / 2
        return self.shared(total, lines * self._parts() if config["parallel"] else 1)

    def write(self, code: "Code", ports: Ports, config: Config) -> None:
        batch, height, width, _ = self.layer.shape
        pixels = config["pixels"]
        starts = [min(start, width - pixels) for start in range(0, width, pixels)]
        parts = self._parts() if config["parallel"] else 1
        for item in code.loop(batch * height * parts, parallel=config["parallel"]):
            line, part = code.divide(item, parts)
            vectors = share(code, self.channels.panels, parts, part)
            # Tiles that lack the same taps, at an edge or nowhere, share their code.
            for users, run in itertools.groupby(starts, lambda left: self._users(left, pixels)):
                lefts = list(run)
                for number in code.loop(len(lefts)):
                    left = code.least(lefts[0] + number * pixels, lefts[-1])
                    self._write_tile(code, ports, (line, left, pixels), vectors, users)

    def taps_inside(self, code: "Code", axis: int, at: Any, low: int, high: int) -> tuple[Any, Any]:
        """The first and the stop of the taps of output `at` that fall from `low` to `high`."""
        window = window_of(self.layer)
        first, gap = at * window.strides[axis] - window.before[axis], window.dilation[axis]
        start, stop = (
            code.divide(code.most(edge - first, 0) + (gap - 1), gap)[0] for edge in (low, high)
        )
        return start, code.least(stop, window.size[axis])

    def _parts(self) -> int:
        """With few lines, as in one dimension, the threads share the channels too."""
        few = math.prod(self.layer.shape[:2]) < 2 * self.cpu.threads
        return min(self.cpu.threads, self.channels.panels) if few else 1

    def _users(self, left: int, pixels: int) -> _Users:
        window, users = window_of(self.layer), _Users()
        first = left * window.strides[1] - window.before[1]
        for pixel, tap in itertools.product(range(pixels), range(window.size[1])):
            across = pixel * window.strides[1] + tap * window.dilation[1]
            if 0 <= first + across < self.layer.inputs[0].shape[2]:
                users.setdefault(across, []).append((pixel, tap))
        return users

    def _write_tile(
        self,
        code: "Code",
        ports: Ports,
        tile: tuple[Any, Any, int],
        vectors: tuple[Any, Any],
        users: _Users,
    ) -> None:
        line, left, pixels = tile
        window, lanes = window_of(self.layer), self.channels.lanes
        _, height, width, depth = self.layer.inputs[0].shape
        image, y = code.divide(line, self.layer.shape[1])
        top = code.let(image * height + y * window.strides[0] - window.before[0])
        first = code.let(left * window.strides[1] - window.before[1])
        taps = self.taps_inside(code, 0, y, 0, height)
        for vector in code.loop(*vectors):
            column = self.channels.start(code, vector)
            sums = [code.register(code.constant(self.nothing, lanes)) for _ in range(pixels)]
            for down in code.loop(*taps):
                start = code.let(((top + down * window.dilation[0]) * width + first) * depth)
                weights = [self.weight(ports, vector, down, x) for x in range(window.size[1])]
                for across, pairs in sorted(users.items()):
                    value = ports.inputs[0].load(start + column + across * depth, lanes)
                    for pixel, tap in pairs:
                        sums[pixel].set(self.combine(code, sums[pixel].get(), value, weights[tap]))
            for pixel, total in enumerate(sums):
                finish = ports.epilogue.of_row(line * self.layer.shape[2] + left + pixel)
                finish(column, self.conclude(code, total.get(), y, left + pixel), lanes)
