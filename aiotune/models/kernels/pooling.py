"""Pools over a window, and over whole images."""

import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from aiotune.core.jsonvalue import Config
from aiotune.models.layers.layer import Layer
from aiotune.models.templates.algorithm import Algorithm, Ports
from aiotune.models.templates.columns import Columns
from aiotune.models.templates.direct import window_of
from aiotune.models.templates.sweep import Sweep
from aiotune.models.templates.totals import Totals

if TYPE_CHECKING:
    from aiotune.models.codegen.code import Code


class MaxPool(Sweep):
    name = "max_pool"
    nothing = -math.inf

    @classmethod
    def fits(cls, layer: Layer) -> bool:
        return layer.kind == "max_pool"

    def combine(self, code: "Code", total: Any, value: Any, weight: Any) -> Any:
        return code.apply("maximum", [total, value], self.channels.lanes)


class AveragePool(Sweep):
    name = "avg_pool"

    @classmethod
    def fits(cls, layer: Layer) -> bool:
        return layer.kind == "avg_pool"

    def combine(self, code: "Code", total: Any, value: Any, weight: Any) -> Any:
        return total + value

    def conclude(self, code: "Code", total: Any, y: Any, x: Any) -> Any:
        window, count = window_of(self.layer), 1
        for axis, at in enumerate((y, x)):
            low = -window.before[axis] * window.counts_padding
            high = self.layer.inputs[0].shape[1 + axis] + window.after[axis] * window.counts_padding
            start, stop = self.taps_inside(code, axis, at, low, high)
            count *= stop - start
        part = code.constant(1.0, 1) / code.as_float(code.most(count, 1))
        return code.let(total * code.spread(part, self.channels.lanes))


class Columnwise(Algorithm):
    """Reduces the middle one of three axes, as a global pool does."""

    name = "columnwise"

    @classmethod
    def fits(cls, layer: Layer) -> bool:
        return layer.kind in ("reduce_sum", "reduce_max")

    def configs(self) -> Iterator[Config]:
        most = Columns.of(self.layer.shape[-1], self.cpu).panels
        counts = sorted({min(count, most) for count in (2, 4, 6, 8)})
        for vectors, parallel in itertools.product(counts, self.parallel_choices()):
            yield {"vectors": vectors, "parallel": parallel}

    def cycles(self, config: Config) -> float:
        outer, count, inner = self.layer.inputs[0].shape
        items = outer * Columns.of(inner, self.cpu, config["vectors"]).panels
        total = items * count * (2 + config["vectors"])
        return self.shared(total, items if config["parallel"] else 1)

    def write(self, code: "Code", ports: Ports, config: Config) -> None:
        outer, count, inner = self.layer.inputs[0].shape
        columns = Columns.of(inner, self.cpu, config["vectors"])
        lanes, summing = columns.lanes, self.layer.kind == "reduce_sum"
        for item in code.loop(outer * columns.panels, parallel=config["parallel"]):
            row, panel = code.divide(item, columns.panels)
            starts = [columns.start(code, panel, vector) for vector in range(columns.vectors)]
            totals = Totals(code, len(starts), lanes, summing=summing)
            for at in totals.steps(count):
                for which, start in enumerate(starts):
                    value = ports.inputs[0].load((row * count + at) * inner + start, lanes)
                    totals.take(which, value)
            finish = ports.epilogue.of_row(row)
            for start, total in zip(starts, totals.values(), strict=True):
                finish(start, total, lanes)
