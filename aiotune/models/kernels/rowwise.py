"""Element-wise work and look-ups, with any sums and maxima along the last axis: softmax, layer
norm, GELU, embeddings."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

from aiotune.core.jsonvalue import Config
from aiotune.models.backend.builder import KernelBuilder, Memory
from aiotune.models.backend.values import Value
from aiotune.models.graph.layer import EXTRA, ROW_REDUCTIONS, TAKE, Layer, Step
from aiotune.models.graph.sizes import ceil_div, maximum, product
from aiotune.models.kernels.accumulators import Accumulators
from aiotune.models.kernels.algorithm import Algorithm, KernelArgs, share
from aiotune.models.kernels.epilogue import epilogue_cycles
from aiotune.models.kernels.panels import Panels
from aiotune.models.types import Cpu

_WORTH_KEEPING = ("exp", "erf", "tanh", "sigmoid", "log", TAKE)
_OPEN_SEGMENT = 4096
"""An open row that is not reduced is shared out in parts of about so many elements."""


class Rowwise(Algorithm):
    """The knob `vectors` is how many are worked on together, each with a sum of its own."""

    name = "rows"

    @classmethod
    def fits(cls, layer: Layer, cpu: Cpu) -> bool:
        return layer.kind == "rows"

    def configs(self) -> Iterator[Config]:
        lanes, columns = Panels.of(self.layer.shape[-1], self.cpu).lanes, self.sized.shape[-1]
        counts = [count for count in (1, 2, 4) if count == 1 or count * lanes <= columns]
        for vectors, parallel in itertools.product(counts, self.parallel_choices()):
            yield {"vectors": vectors, "parallel": parallel}

    def cycles(self, config: Config) -> float:
        rows = math.prod(self.sized.shape[:-1])
        vectors = Panels.of(self.sized.shape[-1], self.cpu).count
        total = rows * vectors * (epilogue_cycles(self.layer) + 2 / config["vectors"])
        return self.shared(total, rows * self._parts(self.sized) if config["parallel"] else 1)

    def write(self, code: KernelBuilder, args: KernelArgs, config: Config) -> None:
        layer, steps = self.layer, self.layer.epilogue
        parts = self._parts(layer) if config["parallel"] else 1
        panels = Panels.of(layer.shape[-1], self.cpu, config["vectors"])
        reduced = [step.uses[0] for step in steps if step.op in ROW_REDUCTIONS]
        costly = _costly(steps)
        room = {
            at: code.scratch(panels.columns + panels.width, steps[at].dtype)
            for at in reduced
            if at in costly
        }
        chunks: Any = 4 * self.cpu.threads if config["parallel"] else 1
        if config["parallel"] and layer.symbols:
            chunks = code.least(chunks, maximum(product(layer.shape) // _OPEN_SEGMENT, 1))
        for item in code.stage(product(layer.shape[:-1]) * parts, chunks):
            row, part = code.divide(item, parts)
            _Row(code, layer, args, panels, row).write(parts, part, room)

    def _parts(self, layer: Layer) -> Any:
        """A few long rows are cut up for the threads, unless they are reduced."""
        rows, columns = product(layer.shape[:-1]), layer.shape[-1]
        if any(step.op in ROW_REDUCTIONS for step in layer.epilogue):
            return 1
        if not isinstance(columns, int) or not isinstance(rows, int):
            return ceil_div(columns, _OPEN_SEGMENT)
        return self.cpu.threads if rows < 8 * self.cpu.threads else 1


def _costly(steps: tuple[Step, ...]) -> set[int]:
    """The steps that are better kept than computed again. Sums of look-ups are among them."""
    found: set[int] = set()
    for at, step in enumerate(steps):
        if step.op in _WORTH_KEEPING or (step.op == "add" and found.intersection(step.uses)):
            found.add(at)
    return found


class _Row:
    """A pass over the row for each reduction, and one for the output."""

    def __init__(
        self, code: KernelBuilder, layer: Layer, args: KernelArgs, panels: Panels, row: Any
    ) -> None:
        self._code, self._layer, self._panels = code, layer, panels
        self._steps, self._row = layer.epilogue, args.epilogue.of_row(row)
        self._scalars: dict[int, Value] = {}
        """The steps that have one value for the whole row."""
        self._reduced: set[int] = set()
        """Those of them that come of a reduction."""
        self._kept: dict[int, Memory] = {}

    def write(self, parts: Any, part: Any, room: dict[int, Memory]) -> None:
        """`room` is for the steps that are kept from one pass to the next."""
        code, panels, last = self._code, self._panels, len(self._steps) - 1
        for at, step in enumerate(self._steps):
            if step.op in ROW_REDUCTIONS or self._reduced.intersection(step.uses):
                self._reduced.add(at)
            if step.op in ROW_REDUCTIONS:
                self._scalars[at] = self._reduce(step, room.get(step.uses[0]))
            elif all(used in self._scalars for used in step.uses) and not self._varies(step):
                self._scalars[at] = self._row.evaluate(at, 0, 1, self._scalars)
        if self._layer.output.shape[-1] == 1:
            self._row.store(0, self._row.evaluate(last, 0, 1, self._scalars))
            return
        is_open = not isinstance(panels.columns, int)
        whole = panels.columns // panels.width if is_open else panels.count
        for panel in code.loop(*share(code, whole, parts, part)):
            for vector in range(panels.vectors):
                column = panels.start(code, panel, vector)
                self._row.store(column, self._vector(last, column, None))
        for _ in code.when(is_open and code.compare("eq", part, parts - 1)):
            for column, mask in self._open_tail():
                self._row.store(column, self._vector(last, column, mask), mask)

    def _varies(self, step: Step) -> bool:
        """Whether a step reads along the row."""
        if step.op not in (EXTRA, TAKE):
            return False
        return bool(self._layer.extras[int(step.detail)].strides[-1] != 0)

    def _open_tail(self) -> Iterator[tuple[Any, Value | None]]:
        """A loop over the vectors after the last whole panel."""
        code, panels = self._code, self._panels
        first = panels.columns // panels.width * panels.vectors
        for vector in code.loop(first, ceil_div(panels.columns, panels.lanes)):
            yield vector * panels.lanes, panels.mask(code, vector * panels.lanes)

    def _fixed_tail(self) -> Iterator[tuple[int, Value | None]]:
        """The last vector starts early, and its mask leaves out what has been counted."""
        columns, lanes, width = self._panels.columns, self._panels.lanes, self._panels.width
        for column in range(columns // width * width, columns, lanes):
            early = max(column + lanes - columns, 0)
            fresh = self._code.vector([lane >= early for lane in range(lanes)], "bool")
            yield column - early, fresh if early else None

    def _reduce(self, step: Step, keep: Memory | None) -> Value:
        code, panels, (of,) = self._code, self._panels, step.uses
        totals = Accumulators(code, step.op[-3:], panels.vectors, panels.lanes, step.dtype)

        def value_at(column: Any, mask: Value | None) -> Value:
            value = self._vector(of, column, mask)
            if keep is not None:
                keep.store(column, value)
            return value

        for panel in totals.steps(panels.columns // panels.width):
            for vector in range(panels.vectors):
                totals.take(vector, value_at(panel * panels.width + vector * panels.lanes, None))
        is_open = not isinstance(panels.columns, int)
        for column, counted in self._open_tail() if is_open else self._fixed_tail():
            value = value_at(column, counted if is_open else None)
            totals.take(
                0, value if counted is None else code.select(counted, value, totals.identity)
            )
        if keep is not None:
            self._kept[of] = keep
        return code.across(totals.combine, functools.reduce(totals.combine, totals.values()))

    def _vector(self, wanted: int, column: Any, mask: Value | None) -> Value:
        code, lanes, given = self._code, self._panels.lanes, dict(self._scalars)
        given |= {at: memory.load(column, lanes) for at, memory in self._kept.items()}
        for at, step in enumerate(self._steps[: wanted + 1]):
            # Softmax and the norms divide by what they have summed: one reciprocal serves the row.
            normalises = step.op == "divide" and step.dtype == "float32" and at not in given
            if normalises and step.uses[1] in self._reduced & self._scalars.keys():
                numerator = self._row.evaluate(step.uses[0], column, lanes, given, mask)
                given[at] = numerator * (1.0 / self._scalars[step.uses[1]])
        return code.spread(self._row.evaluate(wanted, column, lanes, given, mask), lanes)
