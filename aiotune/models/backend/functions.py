"""exp, erf, tanh and the sigmoid as vector arithmetic. LLVM would call libm for each lane.

The coefficients are minimax or Chebyshev fits. Each result is within 4e-7 of the truth, relatively.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tvm import tirx

if TYPE_CHECKING:
    from aiotune.models.codegen.vectors import Vectors

# (exp(r) - 1) / r, for |r| up to log(2) / 2.
_EXP = 1.0, 0.5, 0.166665053, 0.041666465, 0.00836914849, 0.0013933641
_LOG2_HIGH = 45426 / 65536  # So few bits that its product with an exponent is exact.
_EXP_LOWEST, _EXP_HIGHEST = -86.6, 89.0
_ROUNDER = 1.5 * 2**23 + 126  # Leaves a float's exponent, less one, in the last bits of a sum.

# The point past which it is 1; then f(x) / x as a ratio of polynomials in the square of x.
_ERF = (
    4.0,
    (1.12837914, 0.193546338, 0.0531019218, 0.0038834018, 0.000284567742, 1.98677902e-06),
    (1.0, 0.504858531, 0.115350535, 0.0152073649, 0.00118558626, 3.74202381e-05),
)
_TANH = (
    9.0,
    (1.0, 0.133810224, 0.00349558441, 2.06090258e-05, 1.33545913e-08),
    (1.0, 0.46714338, 0.0258769677, 0.000328562895, 7.7765279e-07),
)


def _exp(code: "Vectors", x: Any, lanes: int) -> Any:
    def number(value: float) -> Any:
        return code.constant(value, lanes)

    safe = _clamp(code, x, _EXP_LOWEST, _EXP_HIGHEST, lanes)
    rounded = code.fma(safe, number(1 / math.log(2)), number(_ROUNDER))
    exponent = code.let(tirx.Sub(rounded, number(_ROUNDER)))
    rest = code.fma(exponent, number(-_LOG2_HIGH), safe)
    rest = code.fma(exponent, number(_LOG2_HIGH - math.log(2)), rest)
    twice = _polynomial(code, [2 * one for one in (1, *_EXP)], rest, lanes)
    bits = tirx.reinterpret("int32" if lanes == 1 else f"int32x{lanes}", rounded)
    half_scale = tirx.reinterpret(x.ty, bits << code.spread(tirx.IntImm("int32", 23), lanes))
    return tirx.Select(x < number(_EXP_LOWEST), number(0.0), twice * half_scale)


def _sigmoid(code: "Vectors", x: Any, lanes: int) -> Any:
    one = code.constant(1.0, lanes)
    return one / (one + _exp(code, code.let(x * code.constant(-1.0, lanes)), lanes))


def _odd_ratio(limit: float, above: Sequence[float], below: Sequence[float]) -> Callable[..., Any]:
    def function(code: "Vectors", x: Any, lanes: int) -> Any:
        x = _clamp(code, x, -limit, limit, lanes)
        square = code.let(x * x)
        top, bottom = (_polynomial(code, one, square, lanes) for one in (above, below))
        return _clamp(code, code.let(x * top / bottom), -1.0, 1.0, lanes)

    return function


def _polynomial(code: "Vectors", rising: Sequence[float], x: Any, lanes: int) -> Any:
    total = code.constant(rising[-1], lanes)
    for coefficient in reversed(rising[:-1]):
        total = code.fma(total, x, code.constant(coefficient, lanes))
    return total


def _clamp(code: "Vectors", x: Any, low: float, high: float, lanes: int) -> Any:
    x = code.apply("maximum", [x, code.constant(low, lanes)], lanes)
    return code.apply("minimum", [x, code.constant(high, lanes)], lanes)


APPROXIMATED: dict[str, Callable[..., Any]] = {
    "exp": _exp,
    "sigmoid": _sigmoid,
    "erf": _odd_ratio(*_ERF),
    "tanh": _odd_ratio(*_TANH),
}
