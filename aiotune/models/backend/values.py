"""Typed scalars and vectors of LLVM IR, and arithmetic on them.

Python's numbers and the graph's sizes may stand wherever a `Value` may. Arithmetic on those alone
is worked out at once, so one kernel's source serves fixed and open sizes.
"""

import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiotune.models.graph import sizes
from aiotune.models.graph.sizes import Expr

_FLOATS = {"float16": "half", "float32": "float", "float64": "double"}
_PURE = "nounwind willreturn memory(none)"


def llvm_type(dtype: str, lanes: int = 1) -> str:
    """A bool is one bit in a register. `ptr` and `int128` are allowed besides NumPy's names."""
    element = (_FLOATS | {"bool": "i1", "ptr": "ptr"}).get(dtype) or f"i{bits(dtype)}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def bits(dtype: str) -> int:
    return 128 if dtype == "int128" else 8 * np.dtype(dtype).itemsize


def is_size(value: Any) -> bool:
    return isinstance(value, int | Expr)


@dataclass(frozen=True, eq=False)
class Value:
    """`+`, `-`, `*`, `/` (floats), shifts, bit operations and `<`, `<=`, `>`, `>=` write code."""

    code: "Instructions"
    text: str
    dtype: str
    lanes: int = 1
    known: Any = None
    """The value of every lane, if it is a constant."""

    def __str__(self) -> str:
        return f"{llvm_type(self.dtype, self.lanes)} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the kernel runs: use `code.when`")

    def __add__(self, other: Any) -> Any:
        return self if type(other) is int and not other else self.code.binary("add", self, other)

    def __mul__(self, other: Any) -> Any:
        if type(other) is int and other in (0, 1) and (self.dtype, self.lanes) == ("int64", 1):
            return self if other else 0
        return self.code.binary("mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> Any:
        return self if type(other) is int and not other else self.code.binary("sub", self, other)

    def __rsub__(self, other: Any) -> "Value":
        return self.code.binary("sub", other, self)

    def __truediv__(self, other: Any) -> "Value":
        return self.code.binary("div", self, other)

    def __rtruediv__(self, other: Any) -> "Value":
        return self.code.binary("div", other, self)

    def __and__(self, other: Any) -> "Value":
        return self.code.binary("and", self, other)

    def __or__(self, other: Any) -> "Value":
        return self.code.binary("or", self, other)

    def __xor__(self, other: Any) -> "Value":
        return self.code.binary("xor", self, other)

    def __lshift__(self, other: Any) -> "Value":
        return self.code.binary("shl", self, other)

    def __rshift__(self, other: Any) -> "Value":
        return self.code.binary("lshr" if self.dtype[0] == "u" else "ashr", self, other)

    def __lt__(self, other: Any) -> Any:
        return self.code.compare("lt", self, other)

    def __le__(self, other: Any) -> Any:
        return self.code.compare("le", self, other)

    def __gt__(self, other: Any) -> Any:
        return self.code.compare("lt", other, self)

    def __ge__(self, other: Any) -> Any:
        return self.code.compare("le", other, self)


class Instructions:
    """Writes straight-line IR. A scalar beside a vector is spread over its lanes."""

    def __init__(self, symbols: Sequence[str]) -> None:
        self._numbers = itertools.count()
        self._prologue: list[str] = []
        """What depends on the sizes alone. It is computed once, also for the plan."""
        self._lines = self._prologue
        self._sizes: dict[object, Value] = {}
        for at, name in enumerate(symbols):
            place = self.emit(f"getelementptr i64, ptr %sizes, i64 {at}", "ptr")
            self._sizes[sizes.symbol(name)] = self.emit(f"load i64, {place}", "int64")
        self._lines = []

    def emit(self, instruction: str, dtype: str, lanes: int = 1) -> Value:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return Value(self, name, dtype, lanes)

    def call(self, name: str, dtype: str, lanes: int, *arguments: object) -> Value:
        """Call an intrinsic, by its name without the suffix for its types."""
        listed = ", ".join(map(str, arguments))
        return self.emit(f"call {llvm_type(dtype, lanes)} @llvm.{name}({listed})", dtype, lanes)

    def constant(self, value: Any, lanes: int = 1, dtype: str = "float32") -> Value:
        text = _literal(value, dtype)
        text = text if lanes == 1 else f"splat ({llvm_type(dtype)} {text})"
        return Value(self, text, dtype, lanes, value)

    def vector(self, values: Sequence[Any], dtype: str) -> Value:
        if len(values) == 1:
            return self.constant(values[0], 1, dtype)
        items = ", ".join(f"{llvm_type(dtype)} {_literal(value, dtype)}" for value in values)
        return Value(self, f"<{items}>", dtype, len(values))

    def value(self, given: Any, dtype: str = "int64") -> Value:
        """A number or a size as a scalar of that dtype. A `Value` stays as it is."""
        if isinstance(given, Value):
            return given
        if not isinstance(given, Expr):
            return self.constant(given, 1, dtype)
        if given not in self._sizes:
            body, self._lines = self._lines, self._prologue
            calls = {"//": self._floor_div, "min": self.least, "max": self.most}
            leaf = lambda name: self._sizes[sizes.symbol(name)]  # noqa: E731
            self._sizes[given] = sizes.fold(given, leaf, calls)
            self._lines = body
        return self.cast(self._sizes[given], dtype)

    def alike(self, *given: Any) -> list[Value]:
        """With one dtype and one number of lanes."""
        typed = [item for item in given if isinstance(item, Value)]
        dtype = typed[0].dtype if typed else "int64"
        assert all(item.dtype == dtype for item in typed), [item.dtype for item in typed]
        lanes = max((item.lanes for item in typed), default=1)
        return [self.spread(self.value(item, dtype), lanes) for item in given]

    def binary(self, op: str, left: Any, right: Any) -> Value:
        a, b = self.alike(left, right)
        result = self.emit(f"{'f' * (a.dtype in _FLOATS)}{op} {a}, {b.text}", a.dtype, a.lanes)
        if op in ("udiv", "sdiv") and b.known is None and (a.dtype, a.lanes) == ("int64", 1):
            # LLVM's strength reduction would repeat the division in each loop that uses its result.
            return self.emit(f'call i64 asm "", "=r,0"({result}) {_PURE}', "int64")
        return result

    def compare(self, relation: str, left: Any, right: Any) -> Any:
        """`eq`, `lt` or `le`. It is a Python bool if both are known, and false beside NaN."""
        if isinstance(left, int) and isinstance(right, int):
            return {"eq": left == right, "lt": left < right, "le": left <= right}[relation]
        a, b = self.alike(left, right)
        sign = "" if relation == "eq" else "s" if a.dtype[0] == "i" else "u"
        test = f"fcmp o{relation}" if a.dtype in _FLOATS else f"icmp {sign}{relation}"
        return self.emit(f"{test} {a}, {b.text}", "bool", a.lanes)

    def select(self, condition: Any, chosen: Any, otherwise: Any) -> Any:
        if isinstance(condition, bool):
            return chosen if condition else otherwise
        a, b = self.alike(chosen, otherwise)
        a, b = (self.spread(value, max(a.lanes, condition.lanes)) for value in (a, b))
        return self.emit(f"select {condition}, {a}, {b}", a.dtype, a.lanes)

    def least(self, a: Any, b: Any) -> Any:
        """The lesser. Of floats it is `a` if either is NaN, which takes one instruction."""
        if is_size(a) and is_size(b):
            return sizes.minimum(a, b)
        return self.select(self.compare("lt", b, a), b, a)

    def most(self, a: Any, b: Any) -> Any:
        """The greater. Of floats it is `a` if either is NaN."""
        if is_size(a) and is_size(b):
            return sizes.maximum(a, b)
        return self.select(self.compare("lt", a, b), b, a)

    def within(self, value: Any, stop: Any) -> Any:
        """Whether 0 <= value < stop."""
        if isinstance(value, int) and isinstance(stop, int):
            return 0 <= value < stop
        a, b = self.alike(value, stop)
        return self.emit(f"icmp ult {a}, {b.text}", "bool", a.lanes)

    def both(self, a: Any, b: Any) -> Any:
        if isinstance(a, bool) or isinstance(b, bool):
            return (a and b) if isinstance(a, bool) else (b and a)
        return a & b

    def negate(self, condition: Any) -> Any:
        return not condition if isinstance(condition, bool) else condition ^ True

    def divide(self, whole: Any, divisor: Any) -> tuple[Any, Any]:
        """The quotient and remainder of an index that is not negative."""
        if is_size(whole) and is_size(divisor):
            quotient = whole // divisor
        elif isinstance(divisor, Expr):
            # Multiplying by the reciprocal is exact while whole * divisor is below 2 ** 63.
            wide = self.cast(whole << 1, "int128") * self._reciprocal(divisor)
            quotient = self.cast(wide >> 64, "int64")
        elif isinstance(divisor, int) and divisor <= 1:
            return whole, 0
        else:
            quotient = self.binary("udiv", whole, self.most(divisor, 1))
        return quotient, whole - quotient * divisor

    def fma(self, a: Any, b: Any, c: Any) -> Value:
        a, b, c = self.alike(a, b, c)
        return self.call("fmuladd", a.dtype, a.lanes, a, b, c)

    def cast(self, value: Value, dtype: str) -> Value:
        """As NumPy's `astype`."""
        old, lanes = value.dtype, value.lanes
        if old == dtype:
            return value
        if dtype == "bool":
            return self.negate(self.compare("eq", value, 0))  # type: ignore[no-any-return]
        if old in _FLOATS and dtype not in _FLOATS:
            # Narrow types go through int32, as in C. `freeze` keeps an overflow from being poison.
            wide = "int32" if bits(dtype) < 32 else dtype
            whole = self._convert("fptoui" if wide[0] == "u" else "fptosi", value, wide)
            return self.cast(self.emit(f"freeze {whole}", wide, lanes), dtype)
        if old in _FLOATS:
            return self._convert("fpext" if bits(dtype) > bits(old) else "fptrunc", value, dtype)
        if dtype in _FLOATS:
            return self._convert("sitofp" if old[0] == "i" else "uitofp", value, dtype)
        if old == "bool" or bits(dtype) > bits(old):
            return self._convert("sext" if old[0] == "i" else "zext", value, dtype)
        return self._convert("trunc" if bits(dtype) < bits(old) else "bitcast", value, dtype)

    def reinterpret(self, value: Value, dtype: str) -> Value:
        """The same bits, in as many lanes as they fill."""
        lanes = value.lanes * bits(value.dtype) // bits(dtype)
        return self.emit(f"bitcast {value} to {llvm_type(dtype, lanes)}", dtype, lanes)

    def spread(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        assert value.lanes == 1
        if value.known is not None:
            return self.constant(value.known, lanes, value.dtype)
        return self.shuffle([self.join([value, value])], [0] * lanes)

    def join(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        whole = Value(self, "poison", scalars[0].dtype, len(scalars))
        for at, item in enumerate(scalars):
            whole = self.emit(f"insertelement {whole}, {item}, i32 {at}", item.dtype, whole.lanes)
        return whole

    def shuffle(self, vectors: Sequence[Value], places: Sequence[int]) -> Value:
        """Pick lanes, which are counted through all of `vectors`."""
        first, count = vectors[0], vectors[0].lanes
        if count == 1:
            return self.join([vectors[place] for place in places])
        if len(places) == 1:
            which, lane = divmod(places[0], count)
            return self.emit(f"extractelement {vectors[which]}, i32 {lane}", first.dtype)
        if len(vectors) > 2:
            pairs = itertools.zip_longest(vectors[::2], vectors[1::2], fillvalue=first)
            return self.shuffle([self.shuffle(pair, range(2 * count)) for pair in pairs], places)
        picks = self.vector(places, "int32")
        return self.emit(f"shufflevector {first}, {vectors[-1]}, {picks}", first.dtype, len(places))

    def interleave(self, vectors: Sequence[Value]) -> list[Value]:
        """The first lane of each, then the second of each, and so on, as vectors again."""
        lanes = vectors[0].lanes
        places = [which * lanes + at for at in range(lanes) for which in range(len(vectors))]
        starts = range(0, len(places), lanes)
        return [self.shuffle(vectors, places[start : start + lanes]) for start in starts]

    def across(self, combine: Any, vector: Value) -> Value:
        """Reduce a vector's lanes to a scalar, by a function of two values."""
        while (half := vector.lanes // 2) > 0:
            vector = combine(*(self.shuffle([vector], range(at, at + half)) for at in (0, half)))
        return vector

    def any(self, flags: Value) -> Value:
        return flags if flags.lanes == 1 else self.call("vector.reduce.or", "bool", 1, flags)

    def first_lanes(self, count: Any, lanes: int) -> Value:
        """A mask of the lanes below `count`, which may be negative or above `lanes`."""
        count = self.cast(self.value(self.most(self.least(count, lanes), 0)), "int32")
        return self.vector(range(lanes), "int32") < count  # type: ignore[no-any-return]

    def _convert(self, op: str, value: Value, dtype: str) -> Value:
        return self.emit(f"{op} {value} to {llvm_type(dtype, value.lanes)}", dtype, value.lanes)

    def _floor_div(self, whole: Any, divisor: Any) -> Any:
        whole, divisor = self.value(whole), self.most(divisor, 1)
        lowered = self.select(whole < 0, whole - divisor + 1, whole)
        return self.binary("sdiv", lowered, divisor)

    def _reciprocal(self, divisor: Expr) -> Value:
        if (key := ("reciprocal", divisor)) not in self._sizes:
            size = self.value(divisor)
            body, self._lines = self._lines, self._prologue
            scaled = self.binary("udiv", -(1 << 63), self.most(size, 1)) + 1
            self._sizes[key] = self._convert("zext", scaled, "int128")
            self._lines = body
        return self._sizes[key]


def _literal(value: Any, dtype: str) -> str:
    if dtype == "bool":
        return "true" if value else "false"
    if dtype not in _FLOATS:
        return str(int(value))
    with np.errstate(over="ignore"):
        rounded = np.array(value, dtype)
    if dtype == "float16":
        return f"0xH{int(rounded.view('uint16')):04X}"
    return f"0x{struct.pack('>d', float(rounded)).hex().upper()}"
