"""Finishes a result while it is in a register: bias, residual and activation, then the store."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiotune.models.backend import functions, requantise
from aiotune.models.backend.builder import KernelBuilder, Memory
from aiotune.models.backend.values import Value
from aiotune.models.graph.layer import CONSTANT, EXTRA, RESULT, TAKE, Layer, Step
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

    def of_columns(self, column: Any, lanes: int) -> dict[int, Value]:
        """The extras that are the same in every row, by their steps, for `finish` to know."""
        first, extras = self.of_row(0), self.layer.extras
        return {
            at: first.evaluate(at, column, lanes, {})
            for at, step in enumerate(self.layer.epilogue)
            if step.op == EXTRA and not any(extras[int(step.detail)].strides[:-1])
        }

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

    def finish(
        self,
        column: Any,
        result: Value,
        mask: Value | None = None,
        known: Mapping[int, Value] | None = None,
    ) -> None:
        """Store what becomes of the operator's `result`, a vector that starts at that column."""
        steps = self.epilogue.layer.epilogue
        given = {at: result for at, step in enumerate(steps) if step.op == RESULT}
        given |= known or {}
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
            if at not in values and (tail := _requantising(steps, at)):
                values[at] = requantise.to_bytes(code, value(tail[0]), *tail[1:], steps[at].dtype)
            elif at not in values and (terms := _scaled_sum(self.epilogue.layer, at)):
                values[at] = requantise.fused_multiply_add(code, *map(value, terms))
            elif at not in values:
                step, operands = steps[at], [value(used) for used in steps[at].uses]
                if step.op == CONSTANT:
                    values[at] = code.constant(constant_of(step.detail), 1, step.dtype)
                elif step.op in (EXTRA, TAKE):
                    values[at] = self._read(int(step.detail), column, lanes, mask, *operands)
                else:
                    result = functions.apply(code, step.op, operands, step.dtype, mask)
                    if (step.op, step.dtype) == ("multiply", "float32") and _rounds_a_quotient(
                        steps
                    ):
                        result = code.call("arithmetic.fence", step.dtype, result.lanes, result)
                    values[at] = result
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


def _rounds_a_quotient(steps: Sequence[Step]) -> bool:
    """If so, ties must fall as in ONNX Runtime, and LLVM may not fuse a product into a sum."""
    return {"divide", "round"} <= {step.op for step in steps}


def _requantising(steps: Sequence[Step], at: int) -> tuple[int, float, float] | None:
    """If a step casts to bytes what has been rounded and clamped: of which step, and the bounds."""
    if steps[at].op != "cast" or steps[at].dtype not in ("uint8", "int8"):
        return None
    limits, found, (at,) = np.iinfo(steps[at].dtype), dict[str, float](), steps[at].uses
    while (step := steps[at]).op not in found and step.dtype == "float32":
        if step.op in ("minimum", "maximum") and steps[step.uses[1]].op == CONSTANT:
            found[step.op] = float(steps[step.uses[1]].detail)
        elif step.op == "round":
            found[step.op] = 0.0
        else:
            break
        at = step.uses[0]
    if len(found) < 3 or not all(bound.is_integer() for bound in found.values()):
        return None
    low, high = found["maximum"], found["minimum"]
    return (at, low, high) if limits.min <= low <= high <= limits.max else None


def _scaled_sum(layer: Layer, at: int) -> tuple[int, ...] | None:
    """The steps a, b and c, if this one is a * b + c in the epilogue of an integer sum."""
    steps = layer.epilogue
    if layer.weight_dtype != "int8" or (steps[at].op, steps[at].dtype) != ("add", "float32"):
        return None
    for product, other in (steps[at].uses, steps[at].uses[::-1]):
        if steps[product].op == "multiply":
            return (*steps[product].uses, other)
    return None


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
    """For one vector. The plain steps after an integer sum mostly merge in pairs."""
    plain = 0.3 if layer.weight_dtype == "int8" else 0.5
    return 1 + sum(_CYCLES.get(step.op, plain) for step in layer.epilogue if step.op != CONSTANT)
