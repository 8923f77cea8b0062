"""Arithmetic on TIR's indices and vectors. Plain Python integers are worked out at once."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from aiotune.models.codegen import functions

_EXACT: dict[str, Callable[..., Any]] = {
    "add": tirx.Add,
    "subtract": tirx.Sub,
    "multiply": tirx.Mul,
    "divide": tirx.Div,
    # These give their second operand if either is NaN. So a ReLU passes NaN on.
    "maximum": lambda a, b: tirx.Max(b, a),
    "minimum": lambda a, b: tirx.Min(b, a),
    "abs": tirx.abs,
    "sqrt": tirx.sqrt,
    "log": tirx.log,
}


def index(value: Any) -> Any:
    return tirx.IntImm("int64", value) if isinstance(value, int) else value


def _unsigned(value: Any) -> Any:
    return tirx.reinterpret("uint64", value)  # TVM's analysis fails on a cast of a negative.


class Vectors:
    def let(self, value: Any) -> Any:
        """Give a value a name, so that it is computed once."""
        return value

    def divide(self, whole: Any, divisor: int) -> tuple[Any, Any]:
        """The quotient and remainder of an index that is not negative."""
        if isinstance(whole, int):
            return divmod(whole, divisor)
        if divisor == 1:
            return whole, 0
        # LLVM divides an unsigned number with less work.
        quotient = tirx.Div(_unsigned(whole), tirx.IntImm("uint64", divisor))
        quotient = self.let(tirx.reinterpret("int64", quotient))
        return quotient, self.let(whole - quotient * divisor)

    def least(self, a: Any, b: Any) -> Any:
        known = isinstance(a, int) and isinstance(b, int)
        return min(a, b) if known else self.let(tirx.Min(index(a), index(b)))

    def most(self, a: Any, b: Any) -> Any:
        known = isinstance(a, int) and isinstance(b, int)
        return max(a, b) if known else self.let(tirx.Max(index(a), index(b)))

    def within(self, value: Any, stop: int) -> Any:
        """Whether 0 <= value < stop."""
        if isinstance(value, int):
            return 0 <= value < stop
        return self.let(_unsigned(value) < tirx.IntImm("uint64", stop))

    def both(self, a: Any, b: Any) -> Any:
        if isinstance(a, bool) or isinstance(b, bool):
            return (a and b) if isinstance(a, bool) else (b and a)
        return tirx.And(a, b)

    def spread(self, scalar: Any, lanes: int) -> Any:
        return scalar if lanes == 1 else self.let(tirx.Broadcast(scalar, lanes))

    def constant(self, value: float, lanes: int) -> Any:
        scalar = tirx.FloatImm("float32", value)
        return scalar if lanes == 1 else tirx.Broadcast(scalar, lanes)

    def as_float(self, count: Any) -> Any:
        return index(count).astype("float32")

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return self.let(tirx.call_llvm_pure_intrin(a.ty, "llvm.fmuladd", a, b, c))

    def apply(self, op: str, values: Sequence[Any], lanes: int) -> Any:
        """One step of an epilogue."""
        if op in functions.APPROXIMATED:
            return self.let(functions.APPROXIMATED[op](self, values[0], lanes))
        return self.let(_EXACT[op](*values))

    def across(self, op: str, vector: Any, lanes: int) -> Any:
        """Combine a vector's lanes into a scalar."""
        while lanes > 1:
            lanes //= 2
            halves = [self._pick([vector], range(at, at + lanes)) for at in (0, lanes)]
            vector = self.apply(op, halves, lanes)
        return vector

    def without_first(self, vector: Any, count: int, lanes: int) -> Any:
        """With zeros in its first lanes."""
        places = [lanes if at < count else at for at in range(lanes)]
        return self._pick([vector, self.constant(0.0, lanes)], places)

    def interleave(self, vectors: Sequence[Any], lanes: int) -> list[Any]:
        """The first lane of each, then the second of each, and so on, as vectors again."""
        if lanes == 1:
            return list(vectors)
        places = [which * lanes + at for at in range(lanes) for which in range(len(vectors))]
        return [self._pick(vectors, places[at : at + lanes]) for at in range(0, len(places), lanes)]

    def _pick(self, vectors: Sequence[Any], places: Sequence[int]) -> Any:
        return self.let(tirx.Shuffle(vectors, [tirx.IntImm("int32", at) for at in places]))
