"""The graph's element-wise operations, as vector arithmetic.

exp, erf, tanh, the sigmoid and log1p are minimax or Chebyshev fits, since LLVM would call libm for
each lane. Each result is within 4e-7 of the truth, relatively.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from aiotune.models.backend.builder import DIVISION_BY_ZERO, INDEX_OUT_OF_RANGE, KernelBuilder
from aiotune.models.backend.values import Value

# (exp(r) - 1) / r, for |r| up to log(2) / 2.
_EXP = 1.0, 0.5, 0.166665053, 0.041666465, 0.00836914849, 0.0013933641
_LOG2_HIGH = 45426 / 65536  # So few bits that its product with an exponent is exact.
_EXP_LOWEST, _EXP_HIGHEST = -86.6, 89.0
_ROUNDER = 1.5 * 2**23 + 126  # Leaves a float's exponent, less one, in the last bits of a sum.

# The point past which it is 1; then f(x) / x as a ratio of polynomials in the square of x.
ERF = (
    4.0,
    (1.12837914, 0.193546338, 0.0531019218, 0.0038834018, 0.000284567742, 1.98677902e-06),
    (1.0, 0.504858531, 0.115350535, 0.0152073649, 0.00118558626, 3.74202381e-05),
)
TANH = (
    9.0,
    (1.0, 0.133810224, 0.00349558441, 2.06090258e-05, 1.33545913e-08),
    (1.0, 0.46714338, 0.0258769677, 0.000328562895, 7.7765279e-07),
)
_ATANH = 2.0, 2 / 3, 2 / 5, 2 / 7, 2 / 9  # log((1 + s) / (1 - s)) / s, in the square of s.
_SQRT_HALF_BITS = 0x3F3504F3
_SERIES_LIMIT = math.log(2) / 2

_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "less": operator.lt,
    "less_equal": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
_INTRINSICS = {name: name for name in ("sqrt", "log", "sin", "cos", "floor", "ceil")}
_INTRINSICS |= {"abs": "fabs", "power": "pow", "round": "rint"}


def apply(
    code: KernelBuilder, op: str, values: Sequence[Value], dtype: str, mask: Value | None = None
) -> Any:
    """One of `OPERATIONS`, with a result of `dtype`. Lanes outside `mask` cause no fault."""
    if op == "cast":
        return code.cast(values[0], dtype)
    if op == "where":
        return code.select(*values)
    a, *rest = code.alike(*values)
    is_float = a.dtype.startswith("float")
    if op in _OPERATORS:
        return _OPERATORS[op](a, *rest)
    if op in APPROXIMATED:
        return APPROXIMATED[op](code, a)
    match op:
        case "maximum" | "minimum":
            (b,) = rest
            result = (code.most if op == "maximum" else code.least)(a, b)
            if is_float and (b.known is None or math.isnan(b.known)):
                return code.select(code.compare("eq", b, b), result, b)
            return result
        case "equal":
            return code.compare("eq", a, *rest)
        case "not":
            return a ^ -1
        case "index":
            (bound,) = rest
            index = code.select(a < 0, a + bound, a)
            outside = _masked(code.negate(code.within(index, bound)), mask)
            code.fail_if(outside, INDEX_OUT_OF_RANGE, a, bound)
            return index
        case "divide" | "remainder" if is_float:
            return code.binary(op[:3], a, *rest)
        case "divide" | "remainder":
            quotient = _integer_quotient(code, a, rest[0], mask)
            return quotient if op == "divide" else a - quotient * rest[0]
        case "abs" if not is_float:
            return code.select(a < 0, 0 - a, a)
    return code.call(_INTRINSICS[op], a.dtype, a.lanes, a, *rest)


def _masked(flags: Value, mask: Value | None) -> Value:
    return flags if mask is None or flags.lanes == 1 else flags & mask


def _integer_quotient(code: KernelBuilder, a: Value, b: Value, mask: Value | None) -> Any:
    zero = code.compare("eq", b, 0)
    code.fail_if(_masked(zero, mask), DIVISION_BY_ZERO)
    if a.dtype[0] == "u":
        return code.binary("udiv", a, code.select(zero, 1, b))
    negating = code.compare("eq", b, -1)  # The CPU would trap on the least integer over -1.
    return code.select(negating, 0 - a, code.binary("sdiv", a, code.select(zero | negating, 1, b)))


def exp(code: KernelBuilder, x: Value) -> Any:
    safe = _clamp(code, x, _EXP_LOWEST, _EXP_HIGHEST)
    rounded = code.fma(safe, 1 / math.log(2), _ROUNDER)
    exponent = rounded - _ROUNDER
    rest = code.fma(exponent, _LOG2_HIGH - math.log(2), code.fma(exponent, -_LOG2_HIGH, safe))
    twice = _polynomial(code, [2.0 * coefficient for coefficient in (1, *_EXP)], rest)
    half_scale = code.reinterpret(code.reinterpret(rounded, "int32") << 23, "float32")
    return code.select(x < _EXP_LOWEST, 0.0, twice * half_scale)


def _expm1(code: KernelBuilder, x: Value) -> Any:
    small = code.call("fabs", x.dtype, x.lanes, x) < _SERIES_LIMIT
    return code.select(small, x * _polynomial(code, _EXP, x), exp(code, x) - 1.0)


def _log1p(code: KernelBuilder, x: Value) -> Any:
    """1 + x is split as 2 ** e * m, with m near 1, and what its rounding lost is added back."""
    total = x + 1.0
    pattern = code.reinterpret(total, "int32")
    exponent = (pattern - _SQRT_HALF_BITS) >> 23
    mantissa = code.reinterpret(pattern - (exponent << 23), "float32")
    s = (mantissa - 1.0) / (mantissa + 1.0)
    lost = (x - (total - 1.0)) / total
    near_one = code.fma(s, _polynomial(code, _ATANH, s * s), lost)
    result = code.fma(code.cast(exponent, "float32"), math.log(2), near_one)
    result = code.select(total < math.inf, result, total)
    at_or_below_zero = code.select(total < 0.0, code.constant(math.nan), -math.inf)
    return code.select(total <= 0.0, at_or_below_zero, result)


def _sigmoid(code: KernelBuilder, x: Value) -> Any:
    return 1.0 / (exp(code, x * -1.0) + 1.0)


def _odd_ratio(limit: float, above: Sequence[float], below: Sequence[float]) -> Callable[..., Any]:
    def function(code: KernelBuilder, x: Value) -> Any:
        x = _clamp(code, x, -limit, limit)
        square = x * x
        top, bottom = (_polynomial(code, terms, square) for terms in (above, below))
        return _clamp(code, x * top / bottom, -1.0, 1.0)

    return function


def _polynomial(code: KernelBuilder, rising: Sequence[float], x: Value) -> Any:
    total: Any = rising[-1]
    for coefficient in reversed(rising[:-1]):
        total = code.fma(total, x, coefficient)
    return total


def _clamp(code: KernelBuilder, x: Value, low: float, high: float) -> Any:
    return code.least(code.most(x, low), high)


APPROXIMATED: dict[str, Callable[..., Any]] = {
    "exp": exp,
    "expm1": _expm1,
    "log1p": _log1p,
    "sigmoid": _sigmoid,
    "erf": _odd_ratio(*ERF),
    "tanh": _odd_ratio(*TANH),
}
