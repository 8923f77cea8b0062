"""Slides a window over an image, each channel by itself. Padding is skipped, never stored."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from aiotune.jsonvalue import Config
from aiotune.models.templates.algorithm import L3_FLOATS, Algorithm, Ports, ceil_div
from aiotune.models.templates.columns import Columns
from aiotune.models.templates.direct import window_of
from aiotune.models.templates.epilogue import epilogue_cycles

if TYPE_CHECKING:
    from aiotune.models.codegen.code import Code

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
        return self.shared(total, lines if config["parallel"] else 1)

    def write(self, code: "Code", ports: Ports, config: Config) -> None:
        batch, height, width, _ = self.layer.shape
        pixels = config["pixels"]
        starts = [min(start, width - pixels) for start in range(0, width, pixels)]
        for line in code.loop(batch * height, parallel=config["parallel"]):
            # Tiles at an edge are written one by one, each without the taps that it lacks.
            for clear, run in itertools.groupby(starts, lambda at: self._is_clear(at, pixels)):
                group = list(run)
                if not clear:
                    for left in group:
                        self._write_tile(code, ports, line, left, pixels)
                    continue
                for number in code.loop(len(group)):
                    left = code.least(group[0] + number * pixels, group[-1])
                    self._write_tile(code, ports, line, left, pixels)

    def taps_inside(self, code: "Code", axis: int, at: Any, low: int, high: int) -> tuple[Any, Any]:
        """The first and the stop of the taps of output `at` that fall from `low` to `high`."""
        window = window_of(self.layer)
        first, gap = at * window.strides[axis] - window.before[axis], window.dilation[axis]
        start, stop = (
            code.divide(code.most(edge - first, 0) + (gap - 1), gap)[0] for edge in (low, high)
        )
        return start, code.least(stop, window.size[axis])

    def _is_clear(self, left: int, pixels: int) -> bool:
        window = window_of(self.layer)
        first = left * window.strides[1] - window.before[1]
        reach = (pixels - 1) * window.strides[1] + (window.size[1] - 1) * window.dilation[1]
        return first >= 0 and first + reach < self.layer.inputs[0].shape[2]

    def _write_tile(self, code: "Code", ports: Ports, line: Any, left: Any, pixels: int) -> None:
        window, lanes = window_of(self.layer), self.channels.lanes
        _, height, width, depth = self.layer.inputs[0].shape
        image, y = code.divide(line, self.layer.shape[1])
        top = code.let(image * height + y * window.strides[0] - window.before[0])
        first = code.let(left * window.strides[1] - window.before[1])
        users: dict[int, list[tuple[int, int]]] = {}
        for pixel, tap in itertools.product(range(pixels), range(window.size[1])):
            across = pixel * window.strides[1] + tap * window.dilation[1]
            if not isinstance(first, int) or 0 <= first + across < width:
                users.setdefault(across, []).append((pixel, tap))
        taps = self.taps_inside(code, 0, y, 0, height)
        for vector in code.loop(self.channels.panels):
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
