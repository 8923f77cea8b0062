"""Finishes a result while it is in a register: bias, residual and activation, then the store."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from aiotune.models.backend import functions
from aiotune.models.backend.builder import KernelBuilder, Memory
from aiotune.models.backend.values import Value
from aiotune.models.graph.layer import CONSTANT, EXTRA, RESULT, TAKE, Layer
from aiotune.models.graph.strides import POSITION, Strided, merge

_CYCLES = {"divide": 4, "sqrt": 6, "exp": 7, "sigmoid": 11, "erf": 11, "tanh": 10, "expm1": 10}
_CYCLES |= {"log1p": 16} | dict.fromkeys(("log", "sin", "cos", "power", "remainder"), 150)


@dataclass(frozen=True)
class Epilogue:
    code: KernelBuilder
    layer: Layer
    extras: Sequence[Memory]
    output: Memory

    def of_row(self, row: Any) -> "EpilogueRow":
        """Rows are counted over all axes but the last."""
        layouts = (*self.layer.extras, self.layer.output)
        return EpilogueRow(self, [row_start(self.code, layout, row) for layout in layouts])

    def prefetch(self, row: Any, columns: Sequence[Any]) -> None:
        """Ask for what the epilogue will touch, while the sums are being made."""
        layer = self.layer
        pairs = zip((*self.extras, self.output), (*layer.extras, layer.output), strict=True)
        for memory, layout in pairs:
            if layout.strides[-1] == 1 and any(layout.strides[:-1]) and layout.dtype != POSITION:
                start = row_start(self.code, layout, row)
                for column in columns:
                    memory.prefetch(start + column)


@dataclass(frozen=True)
class EpilogueRow:
    epilogue: Epilogue
    starts: Sequence[Any]
    """Where the row starts in each extra, and in the output."""

    def finish(self, column: Any, result: Value, mask: Value | None = None) -> None:
        """Store what becomes of the operator's `result`, a vector that starts at that column."""
        steps = self.epilogue.layer.epilogue
        given = {at: result for at, step in enumerate(steps) if step.op == RESULT}
        value = self.evaluate(len(steps) - 1, column, result.lanes, given, mask)
        self.store(column, self.epilogue.code.spread(value, result.lanes), mask)

    def store(self, column: Any, value: Value, mask: Value | None = None) -> None:
        self.epilogue.output.store(self.starts[-1] + column, value, mask)

    def evaluate(
        self,
        wanted: int,
        column: Any,
        lanes: int,
        given: Mapping[int, Value],
        mask: Value | None = None,
    ) -> Value:
        """The value of a step, from those that are `given`. It is a scalar if it does not vary."""
        code, steps, values = self.epilogue.code, self.epilogue.layer.epilogue, dict(given)

        def value(at: int) -> Value:
            if at not in values:
                step, operands = steps[at], [value(used) for used in steps[at].uses]
                if step.op == CONSTANT:
                    values[at] = code.constant(constant_of(step.detail), 1, step.dtype)
                elif step.op in (EXTRA, TAKE):
                    values[at] = self._read(int(step.detail), column, lanes, mask, *operands)
                else:
                    values[at] = functions.apply(code, step.op, operands, step.dtype, mask)
            return values[at]

        return value(wanted)

    def _read(
        self, which: int, column: Any, lanes: int, mask: Value | None, offset: Any = 0
    ) -> Value:
        code, memory = self.epilogue.code, self.epilogue.extras[which]
        stride = self.epilogue.layer.extras[which].strides[-1]
        start = self.starts[which] + column * stride
        if isinstance(offset, Value) and offset.lanes > 1:
            return memory.gather(offset + code.vector(range(lanes), "int64") * stride + start, mask)
        if stride == 0:
            return memory.load(start + offset)
        return memory.load(start + offset, lanes, stride, mask)


def constant_of(detail: str) -> float:
    """The number in a constant step. Integers are read exactly."""
    return int(detail) if detail.lstrip("-").isdigit() else float(detail)


def row_start(code: KernelBuilder, layout: Strided, row: Any) -> Any:
    """Where the row of that number starts."""
    sides, (strides,) = merge(layout.shape[:-1], [layout.strides[:-1]])
    start = layout.offset
    for axis in reversed(range(len(sides))):
        row, at = code.divide(row, sides[axis]) if axis else (0, row)
        start = start + at * strides[axis]
    return start


def epilogue_cycles(layer: Layer) -> float:
    """For one vector."""
    return 1 + sum(_CYCLES.get(step.op, 0.5) for step in layer.epilogue if step.op != CONSTANT)
