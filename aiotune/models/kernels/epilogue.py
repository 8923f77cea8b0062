"""Finishes a result while it is in a register: bias, residual and activation, then the store."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from aiotune.models.layers.layer import CONSTANT, EXTRA, RESULT, Layer, Step
from aiotune.models.layers.strides import Strided, merge

if TYPE_CHECKING:
    from aiotune.models.codegen.code import Code, Memory
    from aiotune.models.codegen.vectors import Vectors

Finish = Callable[[Any, Any, int], None]
"""Takes a column, the vector that starts there, and its lanes."""

_CYCLES = {"divide": 4, "sqrt": 6, "exp": 7, "sigmoid": 11, "erf": 11, "tanh": 10, "log": 150}


class Epilogue:
    def __init__(
        self, code: "Code", layer: Layer, extras: Sequence["Memory"], output: "Memory"
    ) -> None:
        self._code, self._layer = code, layer
        self.extras, self.output = extras, output

    def of_row(self, row: Any) -> Finish:
        """Rows are counted over all axes but the last."""
        code, layer = self._code, self._layer
        starts = [row_start(code, one, row) for one in layer.extras]
        start = row_start(code, layer.output, row)

        def finish(column: Any, result: Any, lanes: int) -> None:
            def leaf(at: int) -> Any:
                step = layer.epilogue[at]
                if step.op != EXTRA:
                    return result if step.op == RESULT else None
                which = int(step.detail)
                stride = layer.extras[which].strides[-1]
                return self.extras[which].load(starts[which] + column * stride, lanes, stride)

            value = evaluate(code, layer.epilogue, len(layer.epilogue) - 1, lanes, leaf)
            self.output.store(start + column, value, lanes)

        return finish

    def prefetch(self, row: Any, columns: Sequence[Any]) -> None:
        """Ask for what the epilogue will touch, while the sums are being made."""
        layer = self._layer
        pairs = zip((*self.extras, self.output), (*layer.extras, layer.output), strict=True)
        for memory, layout in pairs:
            if layout.strides[-1] == 1 and any(layout.strides[:-1]):
                start = row_start(self._code, layout, row)
                for column in columns:
                    memory.prefetch(start + column)


def evaluate(
    code: "Vectors", steps: Sequence[Step], wanted: int, lanes: int, leaf: Callable[[int], Any]
) -> Any:
    """The value of one step. `leaf` gives that of a step which is not computed here, or None."""
    values: dict[int, Any] = {}

    def value(at: int) -> Any:
        if at not in values:
            step = steps[at]
            if step.op == CONSTANT:
                values[at] = code.constant(float(step.detail), lanes)
            elif (given := leaf(at)) is not None:
                values[at] = given
            else:
                values[at] = code.apply(step.op, [value(used) for used in step.uses], lanes)
        return values[at]

    return value(wanted)


def row_start(code: "Code", layout: Strided, row: Any) -> Any:
    """Where the row of that number starts."""
    sides, (strides,) = merge(layout.shape[:-1], [layout.strides[:-1]])
    start = layout.offset
    for axis in reversed(range(len(sides))):
        row, at = code.divide(row, sides[axis]) if axis else (0, row)
        start = start + at * strides[axis] if strides[axis] else start
    return code.let(start)


def epilogue_cycles(layer: Layer) -> float:
    """For one vector."""
    return 1 + sum(_CYCLES.get(step.op, 0.5) for step in layer.epilogue if step.op != CONSTANT)
