"""Pools over a window, and over whole images."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

from aiotune.core.jsonvalue import Config
from aiotune.models.backend.builder import KernelBuilder
from aiotune.models.graph.layer import Layer
from aiotune.models.kernels.accumulators import Accumulators
from aiotune.models.kernels.algorithm import Algorithm, KernelArgs
from aiotune.models.kernels.conv_igemm import window_of
from aiotune.models.kernels.panels import Panels
from aiotune.models.kernels.sliding_window import SlidingWindow
from aiotune.models.types import Cpu


class MaxPool(SlidingWindow):
    name = "max_pool"
    nothing = -math.inf

    @classmethod
    def fits(cls, layer: Layer, cpu: Cpu) -> bool:
        return layer.kind == "max_pool" and layer.inputs[0].dtype == "float32"

    def combine(self, code: KernelBuilder, total: Any, value: Any, weight: Any) -> Any:
        return code.most(total, value)


class ByteMaxPool(MaxPool):
    nothing = 0

    @classmethod
    def fits(cls, layer: Layer, cpu: Cpu) -> bool:
        return layer.kind == "max_pool" and layer.inputs[0].dtype == "uint8"

    @property
    def channels(self) -> Panels:
        """A vector holds four times as many bytes as floats."""
        wide = dataclasses.replace(self.cpu, lanes=4 * self.cpu.lanes)
        return Panels.of(self.layer.shape[-1], wide)


class AveragePool(SlidingWindow):
    name = "avg_pool"

    @classmethod
    def fits(cls, layer: Layer, cpu: Cpu) -> bool:
        return layer.kind == "avg_pool"

    def conclude(self, code: KernelBuilder, total: Any, y: Any, x: Any) -> Any:
        window, count = window_of(self.layer), 1
        for axis, at in enumerate((y, x)):
            low = -window.before[axis] * window.counts_padding
            high = self.layer.inputs[0].shape[1 + axis] + window.after[axis] * window.counts_padding
            start, stop = self.taps_inside(code, axis, at, low, high)
            count = (stop - start) * count
        return total * (1.0 / code.cast(code.value(code.most(count, 1)), "float32"))


class Columnwise(Algorithm):
    """Reduces the middle one of three axes, as a global pool does."""

    name = "columnwise"

    @classmethod
    def fits(cls, layer: Layer, cpu: Cpu) -> bool:
        return layer.kind in ("reduce_sum", "reduce_max")

    def configs(self) -> Iterator[Config]:
        most = Panels.of(self.sized.shape[-1], self.cpu).count
        counts = sorted({min(count, most) for count in (2, 4, 6, 8)})
        for vectors, parallel in itertools.product(counts, self.parallel_choices()):
            yield {"vectors": vectors, "parallel": parallel}

    def cycles(self, config: Config) -> float:
        outer, count, inner = self.sized.inputs[0].shape
        items = outer * Panels.of(inner, self.cpu, config["vectors"]).count
        total = items * count * (2 + config["vectors"])
        return self.shared(total, items if config["parallel"] else 1)

    def write(self, code: KernelBuilder, args: KernelArgs, config: Config) -> None:
        outer, count, inner = self.layer.inputs[0].shape
        panels, op = Panels.of(inner, self.cpu, config["vectors"]), self.layer.kind[-3:]
        for item in code.stage(outer * panels.count, None if config["parallel"] else 1):
            row, panel = code.divide(item, panels.count)
            starts = [panels.start(code, panel, vector) for vector in range(panels.vectors)]
            masks = [panels.mask(code, start) for start in starts]
            totals = Accumulators(code, op, len(starts), panels.lanes, self.layer.inputs[0].dtype)
            for at in totals.steps(count):
                for which, (start, mask) in enumerate(zip(starts, masks, strict=True)):
                    place = (row * count + at) * inner + start
                    totals.take(which, args.inputs[0].load(place, panels.lanes, 1, mask))
            results = args.epilogue.of_row(row)
            for start, total, mask in zip(starts, totals.values(), masks, strict=True):
                results.finish(start, total, mask)
