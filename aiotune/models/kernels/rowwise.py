"""Element-wise work, with any sums and maxima along the last axis: softmax, layer norm, GELU."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from aiotune.core.jsonvalue import Config
from aiotune.models.layers.layer import CONSTANT, EXTRA, ROW_REDUCTIONS, Layer
from aiotune.models.templates.algorithm import Algorithm, Ports, share
from aiotune.models.templates.columns import Columns
from aiotune.models.templates.epilogue import epilogue_cycles, evaluate, row_start
from aiotune.models.templates.totals import Totals

if TYPE_CHECKING:
    from aiotune.models.codegen.code import Code, Memory

_WORTH_KEEPING = ("exp", "erf", "tanh", "sigmoid", "log")


class Rows(Algorithm):
    """The knob `vectors` is how many are worked on together, each with a sum of its own."""

    name = "rows"

    @classmethod
    def fits(cls, layer: Layer) -> bool:
        return layer.kind == "rows"

    def configs(self) -> Iterator[Config]:
        columns = Columns.of(self.layer.shape[-1], self.cpu)
        counts = [count for count in (1, 2, 4) if count * columns.lanes <= columns.count]
        for vectors, parallel in itertools.product(counts, self.parallel_choices()):
            yield {"vectors": vectors, "parallel": parallel}

    def cycles(self, config: Config) -> float:
        rows = math.prod(self.layer.shape[:-1])
        vectors = Columns.of(self.layer.shape[-1], self.cpu).panels
        total = rows * vectors * (epilogue_cycles(self.layer) + 2 / config["vectors"])
        return self.shared(total, rows * self._parts() if config["parallel"] else 1)

    def write(self, code: "Code", ports: Ports, config: Config) -> None:
        parts = self._parts() if config["parallel"] else 1
        columns = Columns.of(self.layer.shape[-1], self.cpu, config["vectors"])
        steps, items = self.layer.epilogue, math.prod(self.layer.shape[:-1]) * parts
        summed = [step.uses[0] for step in steps if step.op in ROW_REDUCTIONS]
        bands = min(self.cpu.threads, items) if config["parallel"] else 1
        for band in code.loop(bands, parallel=True):
            room = {
                at: code.scratch(columns.count) for at in summed if steps[at].op in _WORTH_KEEPING
            }
            for item in code.loop(*share(code, items, bands, band)):
                row, part = code.divide(item, parts)
                _Row(code, self.layer, ports, columns, row).write(parts, part, room)

    def _parts(self) -> int:
        """A few long rows are cut up for the threads, unless they are summed."""
        summed = any(step.op in ROW_REDUCTIONS for step in self.layer.epilogue)
        few = math.prod(self.layer.shape[:-1]) < 8 * self.cpu.threads
        return self.cpu.threads if few and not summed else 1


class _Row:
    """A pass over the row for each reduction, and one for the output."""

    def __init__(
        self, code: "Code", layer: Layer, ports: Ports, columns: Columns, row: Any
    ) -> None:
        self._code, self._layer, self._columns = code, layer, columns
        self._steps, self._epilogue = layer.epilogue, ports.epilogue
        self._starts = [row_start(code, one, row) for one in (*layer.extras, layer.output)]
        self._scalars: dict[int, Any] = {}
        """The steps that have one value for the whole row."""
        self._kept: dict[int, Memory] = {}

    def write(self, parts: int, part: Any, room: dict[int, "Memory"]) -> None:
        """`room` is for the steps that are kept from one pass to the next."""
        code, columns, last = self._code, self._columns, len(self._steps) - 1
        for at, step in enumerate(self._steps):
            if step.op in ROW_REDUCTIONS:
                (of,) = step.uses
                self._scalars[at] = self._reduce(step.op == "row_sum", of, room.get(of))
            elif step.op == CONSTANT:
                self._scalars[at] = code.constant(float(step.detail), 1)
            elif step.op == EXTRA:
                if self._layer.extras[which := int(step.detail)].strides[-1] == 0:
                    self._scalars[at] = self._epilogue.extras[which].load(self._starts[which], 1)
            elif all(used in self._scalars for used in step.uses):
                self._scalars[at] = code.apply(step.op, [self._scalars[n] for n in step.uses], 1)
        if self._layer.output.shape[-1] == 1:
            self._epilogue.output.store(self._starts[-1], self._scalars[last], 1)
            return
        for panel in code.loop(*share(code, columns.panels, parts, part)):
            for vector in range(columns.vectors):
                column = columns.start(code, panel, vector)
                value = self._vector(last, column)
                self._epilogue.output.store(self._starts[-1] + column, value, columns.lanes)

    def _reduce(self, summing: bool, of: int, keep: "Memory | None") -> Any:
        code, columns, lanes = self._code, self._columns, self._columns.lanes
        totals = Totals(code, columns.vectors, lanes, summing=summing)

        def take(column: Any, which: int, seen: int = 0) -> None:
            value = self._vector(of, column)
            if keep is not None:
                keep.store(column, value, lanes)
            if seen and summing:
                value = code.without_first(value, seen, lanes)
            totals.take(which, value)

        for panel in totals.steps(columns.count // columns.width):
            for vector in range(columns.vectors):
                take(code.let(panel * columns.width + vector * lanes), vector)
        rest = range(columns.count // columns.width * columns.width, columns.count, lanes)
        for vector, column in enumerate(rest):
            early = max(column + lanes - columns.count, 0)
            take(column - early, vector, early)
        if keep is not None:
            self._kept[of] = keep
        total = functools.reduce(lambda *pair: code.apply(totals.op, pair, lanes), totals.values())
        return code.across(totals.op, total, lanes)

    def _vector(self, wanted: int, column: Any) -> Any:
        code, lanes = self._code, self._columns.lanes

        def leaf(at: int) -> Any:
            step = self._steps[at]
            if at in self._scalars:
                return code.spread(self._scalars[at], lanes)
            if at in self._kept:
                return self._kept[at].load(column, lanes)
            if step.op == EXTRA:
                stride = self._layer.extras[which := int(step.detail)].strides[-1]
                start = self._starts[which] + column * stride
                return self._epilogue.extras[which].load(start, lanes, stride)
            if step.op == "divide" and step.uses[1] in self._scalars:
                inverse = code.constant(1.0, 1) / self._scalars[step.uses[1]]
                return code.let(self._vector(step.uses[0], column) * code.spread(inverse, lanes))
            return None

        return evaluate(code, self._steps, wanted, lanes, leaf)
