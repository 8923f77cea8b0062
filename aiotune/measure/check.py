"""Compares a candidate's outputs, or its return value, with the reference's.

Numbers pass if |got - expected| <= atol + rtol * |expected|. By default, rtol follows the precision
of the floats, and atol is rtol times the mean size of the expected values. If the user gives
neither, `error_bound` adjusts the bound for outputs that are long sums.
"""

import contextlib
import copy
import dataclasses
import enum
import functools
import math
import numbers
import reprlib
import time
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from aiotune.core.advice import advice
from aiotune.core.errors import InputError
from aiotune.core.trial import Failure, Status
from aiotune.measure.arg_roles import is_tensor
from aiotune.measure.arguments import Arguments
from aiotune.measure.dtypes import is_ml_dtype, mantissa_bits, to_numpy
from aiotune.measure.error_bound import ErrorBound, estimate_error_bounds

# The default rtol, by the bits of a float's mantissa. It is loose enough for a long sum in another
# order, and tight enough to miss no dropped term in a sum of thousands. bfloat16 gets four units in
# the last place, and narrower types get one, since their sums are made in a wider type.
_SINGLE, _DOUBLE = 23, 52
_RTOL = {
    1: 0.25,
    2: 0.25,
    3: 0.125,
    4: 0.0625,
    7: 4 * 2.0**-7,
    10: 1e-2,
    _SINGLE: 1e-4,
    _DOUBLE: 1e-9,
}
_MACHINE_EPSILON = {_RTOL[bits]: 2.0**-bits for bits in (_SINGLE, _DOUBLE)}
_NUMERIC = "biufc"  # NumPy's `dtype.kind` of booleans, integers, floats and complex numbers.


@dataclass(frozen=True)
class Tolerance:
    """The tolerances that the user gave. None stands for the default."""

    rtol: float | None = None
    atol: float | None = None
    argument_width: int | None = None
    """The mantissa bits of the narrowest float among the arguments."""

    def default_rtol(self, expected: np.dtype[Any], got: np.dtype[Any]) -> float:
        widths = [width for width in (mantissa_bits(expected), mantissa_bits(got)) if width]
        if not widths:
            return 0.0
        # With float32 or float16 arguments, no result is held to more than float32's precision. But
        # a candidate gets no wider tolerance by returning a narrower type than its arguments have.
        floor = min(self.argument_width or _SINGLE, mantissa_bits(expected) or _DOUBLE)
        narrowest = max(min(*widths, max(self.argument_width or _DOUBLE, _SINGLE)), floor)
        return _RTOL[min(narrowest, _DOUBLE)]


class ReferenceOutputs:
    """What a kernel's outputs should be or, if it has none, its return value."""

    def __init__(self, answer: Any, arguments: Arguments, tolerance: Tolerance) -> None:
        if answer is None:
            raise InputError("reference returned None. It must return the expected result.")
        self._arguments = arguments
        self._tolerance = tolerance
        outputs = arguments.outputs()
        self._outputs = list(self._match(answer, outputs)) if outputs else []
        self._returned = None if outputs else ExpectedValue(answer, "the return value", tolerance)

    @classmethod
    def of(cls, compute: Callable[[], Any], arguments: Arguments, tolerance: Tolerance) -> Self:
        """Take the right answer from `compute`, and call that again to fit the error bounds."""

        def recompute() -> list[NDArray[Any]]:
            return [array.values for array in cls(compute(), arguments, tolerance)._arrays()]

        start = time.perf_counter()
        outputs = cls(compute(), arguments, tolerance)
        if tolerance.rtol is None and tolerance.atol is None:
            arrays, seconds = outputs._arrays(), time.perf_counter() - start
            expected = [array.values for array in arrays]
            bounds = estimate_error_bounds(arguments.originals(), expected, recompute, seconds)
            for array, bound in zip(arrays, bounds, strict=True):
                array.error_bound = bound
        return outputs

    def for_answer(self, answer: Any) -> Self:
        """The same for another input, with the error bounds that were fitted for this one."""
        other = type(self)(answer, self._arguments, self._tolerance)
        for array, fitted in zip(other._arrays(), self._arrays(), strict=False):
            array.error_bound = fitted.error_bound
        return other

    @property
    def values(self) -> list[NDArray[Any]]:
        return [array.values for array in self._arrays()]

    @functools.cached_property
    def poisons(self) -> list[Any]:
        pairs = zip(self._outputs, self._arguments.outputs(), strict=True)
        return [expected.poison(output.dtype) for expected, output in pairs]

    def check(self, returned: Any) -> None:
        for expected, got in zip(self._outputs, self._arguments.outputs(), strict=True):
            expected.check(got)
        if self._returned is not None:
            self._returned.check(returned)

    def _arrays(self) -> "list[ExpectedArray]":
        roots = self._outputs if self._returned is None else [self._returned]
        return [array for root in roots for array in root.arrays()]

    def _match(self, answer: Any, outputs: list[NDArray[Any]]) -> "Iterator[ExpectedArray]":
        several = isinstance(answer, tuple | list)
        answers = answer if several and (len(outputs) > 1 or len(answer) == 1) else [answer]
        if len(answers) != len(outputs) or any(map(_is_nested, answers)):
            leaves = [leaf for leaf in flatten(answer) if hasattr(leaf, "__array__")]
            if len(leaves) == len(outputs):  # It is nested as the arguments are.
                answers = leaves
        if len(answers) != len(outputs):
            raise InputError(
                f"reference returned {len(answers)} value(s), but args has {len(outputs)} marked "
                "with out() or inout()."
            )
        labels = self._arguments.output_labels
        for label, values, output in zip(labels, answers, outputs, strict=True):
            values = to_numpy(values)
            flat = values.ndim <= 1 or output.ndim <= 1
            if values.shape != output.shape and not (flat and values.size == output.size):
                raise InputError(
                    f"reference returned shape {values.shape} for {label}, whose shape is "
                    f"{output.shape}."
                )
            yield ExpectedArray(values.reshape(output.shape), label, self._tolerance)


class ExpectedValue:
    """Compares numbers and arrays within a tolerance, containers by part, and the rest by `==`."""

    def __init__(self, value: Any, label: str, tolerance: Tolerance) -> None:
        self._label, self._tolerance = label, tolerance
        self._array = self._parts = self._value = None
        if _is_array_like(value):
            self._array = ExpectedArray(value, label, tolerance)
        elif (parts := _parts(value)) is not None:
            self._parts = {
                key: ExpectedValue(part, f"{label}[{key!r}]", tolerance)
                for key, part in parts.items()
            }
        if self._array is None and not isinstance(value, Mapping | list | tuple):
            self._value = copy.deepcopy(value)

    def arrays(self) -> "Iterator[ExpectedArray]":
        if self._array is not None:
            yield from self._array.arrays()
        for part in (self._parts or {}).values():
            yield from part.arrays()

    def check(self, got: Any) -> None:
        if self._array is not None:
            try:
                self._array.check(got)
            except ValueError:  # A ragged list cannot be made into an array.
                raise _wrong(f"{self._label} is {reprlib.repr(got)}, not an array") from None
        elif self._parts is not None:
            with contextlib.suppress(Exception):  # Its class may have a looser idea of equality.
                if self._value is not None and (got == self._value) is True:
                    return
            parts = _parts(got)
            if parts is None or parts.keys() != self._parts.keys():
                keys = reprlib.repr(list(self._parts))
                raise _wrong(f"{self._label} is {reprlib.repr(got)}, which lacks the parts {keys}")
            for key, part in self._parts.items():
                part.check(parts[key])
        elif np.ndim(equal := got == self._value) or not (equal or self._is_near(got)):
            shown = f"{reprlib.repr(got)}, not {reprlib.repr(self._value)}"
            raise _wrong(f"{self._label} is wrong\nIt is {shown}")

    def _is_near(self, got: Any) -> bool:
        """A `Decimal`, a `Fraction` or a huge integer is exact, unless a tolerance was given."""
        want: Any = self._value
        atol, rtol = self._tolerance.atol or 0, self._tolerance.rtol or 0
        with contextlib.suppress(TypeError, ArithmeticError):
            if (atol or rtol) and isinstance(self._value, numbers.Number):
                return float(abs(got - want)) <= atol + rtol * float(abs(want)) < math.inf
        return False


class ExpectedArray:
    def __init__(self, values: Any, label: str, tolerance: Tolerance) -> None:
        self.values: NDArray[Any] = np.array(to_numpy(values))
        self.error_bound: ErrorBound | None = None
        self._label = label
        self._tolerance = tolerance
        self._bounds: dict[tuple[np.dtype[Any], int | None], NDArray[Any] | None] = {}
        self._fields = {
            name: ExpectedArray(self.values[name], f"{label}[{name!r}]", tolerance)
            for name in self.values.dtype.names or ()
        }

    def arrays(self) -> "Iterator[ExpectedArray]":
        """Itself or, if it holds structs, their fields."""
        if not self._fields:
            yield self
        for field in self._fields.values():
            yield from field.arrays()

    def poison(self, dtype: np.dtype[Any]) -> Any:
        """Values that fail the check in every element, so that an unwritten element is caught."""
        if self._fields and dtype.names == self.values.dtype.names:
            structs = np.zeros(self.values.shape, dtype)
            for name, field in self._fields.items():
                structs[name] = field.poison(dtype[name].base)
            return structs
        if is_ml_dtype(dtype) and not np.isnan(to_numpy(_cast(np.nan, dtype))):
            # The narrowest types have no NaN, so they get the value that is furthest away.
            every = to_numpy(np.arange(256, dtype=np.uint8).view(dtype))
            low, high = every.min(), every.max()
            return np.where(self.values < (low + high) / 2, high, low).astype(dtype)
        if mantissa_bits(dtype) and not dtype.names:
            is_nan = self.values != self.values
            return np.where(is_nan, 0.0, np.nan) if is_nan.any() else np.nan
        expected = _cast(self.values, dtype)
        if dtype.kind in "iu":  # Half the range away, so that no tolerance reaches it.
            return expected ^ (dtype.type(1) << dtype.type(8 * dtype.itemsize - 1))
        negated = bytes(byte == 0 for byte in expected.tobytes())
        return np.frombuffer(negated, dtype).reshape(expected.shape)

    def check(self, produced: Any) -> None:
        got, want = to_numpy(produced), self.values
        if got.shape != want.shape:
            raise _wrong(f"{self._label} has shape {got.shape}, not {want.shape}")
        is_numeric = got.dtype.kind in _NUMERIC
        if is_numeric != (want.dtype.kind in _NUMERIC) or got.dtype.names != want.dtype.names:
            raise _wrong(f"{self._label} is {reprlib.repr(produced)}, not of type {want.dtype}")
        if self._fields:
            for name, field in self._fields.items():
                field.check(got[name])
            return
        if got.dtype == want.dtype and _are_identical(got, want):
            return
        if (key := (got.dtype, mantissa_bits(got.dtype))) not in self._bounds:
            self._bounds[key] = self._bound(got.dtype)
        bound = self._bounds[key]
        with np.errstate(all="ignore"):
            close = got == want if bound is None else _distance(got, want) <= bound
        if np.all(close):
            return
        wrong = ~(close | (got == want) | ((got != got) & (want != want)))  # NaN matches NaN.
        if wrong.any():
            raise _wrong(self._describe(got, np.asarray(wrong), bound))

    def _bound(self, dtype: np.dtype[Any]) -> NDArray[Any] | None:
        """How far off each element may be, or None if it must be equal."""
        rtol, atol = self._tolerance.rtol, self._tolerance.atol
        if rtol is None:
            rtol = self._tolerance.default_rtol(self.values.dtype, dtype)
        if dtype.kind not in _NUMERIC or not (rtol or atol):
            return None
        sizes = np.abs(self.values.astype(np.result_type(self.values, np.float32)))
        finite = np.isfinite(sizes)
        if atol is None:
            # Where terms cancel, the error follows the size of the terms, not of the result.
            atol = rtol * float(sizes[finite].mean(dtype=np.float64)) if finite.any() else 0.0
        sizes = np.where(finite, sizes, 0)
        bound = atol + rtol * sizes
        if self.error_bound is not None and rtol in _MACHINE_EPSILON:
            bound = self.error_bound.adjust(bound, sizes, _MACHINE_EPSILON[rtol])
        return np.where(finite, bound, -1).astype(sizes.dtype)  # An infinity must be equal.

    def _describe(self, got: NDArray[Any], wrong: NDArray[Any], bound: NDArray[Any] | None) -> str:
        first = np.unravel_index(wrong.argmax(), wrong.shape)
        where = f" at {[int(index) for index in first]}" if first else ""
        text = (
            f"{self._label} is wrong\n{int(wrong.sum())} of {wrong.size} values differ; the first"
            f"{where} is {got[first]!s}, not {self.values[first]!s}"
        )
        if got[first] != got[first]:
            remedy = ". An {} array starts as NaN: write every element, or use {} to add to it."
            in_toml = remedy.format('"out"', 'role = "inout"')
            text += advice(remedy.format("out()", "inout()"), in_toml, "")  # T1 fills every array.
        elif bound is not None:
            text += f" within {float(bound[first]):.3g}"
            keywords = " (set by rtol= and atol=)"
            text += advice(keywords, keywords, " (set by ValidationThreshold)")
        return text


def _are_identical(got: NDArray[Any], want: NDArray[Any]) -> bool:
    """Comparing bits is far quicker than measuring distances, and most results differ at once."""
    if got.dtype.kind != "f" or got.itemsize > 8:
        return False
    bits = got.view(f"u{got.itemsize}"), want.view(f"u{got.itemsize}")
    return np.array_equal(bits[0].flat[:64], bits[1].flat[:64]) and np.array_equal(*bits)


def _cast(values: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    with np.errstate(invalid="ignore"):
        return np.asarray(values).astype(dtype)


def _distance(got: NDArray[Any], want: NDArray[Any]) -> Any:
    return np.abs(np.subtract(got, want, dtype=np.result_type(got, want, np.float32)))


def _is_array_like(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and len({type(item) for item in value}) == 1 and _are_scalars(value)
    has_array = is_tensor(value) or (hasattr(value, "__array__") and not isinstance(value, str))
    return has_array or _are_scalars([value])


def _are_scalars(values: Any) -> bool:
    return isinstance(values[0], numbers.Number) and np.asarray(values).dtype.kind in _NUMERIC


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.compare}
    # Without `__eq__` an object would equal no other, unless it is a constant.
    is_constant = callable(value) or isinstance(value, enum.Enum | types.ModuleType)
    kind: Any = type(value)
    lacks_equality = kind.__eq__ is object.__eq__ and not is_constant
    if isinstance(value, types.SimpleNamespace) or (lacks_equality and hasattr(value, "__dict__")):
        return dict(vars(value))
    is_sequence = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)
    return dict(enumerate(value)) if is_sequence else None


def _is_nested(value: Any) -> bool:
    """Whether it is a container. Numbers in lists spell an array instead."""
    if type(value) in (list, tuple):
        return any(hasattr(part, "__array__") or _is_nested(part) for part in value[:8])
    return not _is_array_like(value) and _parts(value) is not None


def flatten(value: Any, depth: int = 8) -> Iterator[Any]:
    """The arrays and other values in a result, which may contain itself."""
    if not depth or _is_array_like(value) or (parts := _parts(value)) is None:
        yield value
    else:
        for part in parts.values():
            yield from flatten(part, depth - 1)


def _wrong(message: str) -> Failure:
    return Failure(Status.WRONG_ANSWER, message)
