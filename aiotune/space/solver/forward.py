"""The span of an operation's result, from the spans of its operands. None means unknown.

A span need only cover the cases in which the operation raises nothing.
"""

import math
from collections.abc import Callable
from typing import Any

from aiotune.space.operations import MAX_BITS
from aiotune.space.solver.span import (
    EITHER,
    FALSE,
    REAL,
    ROUNDING,
    TRUE,
    Span,
    common_factor,
    integers,
    magnitude,
    overlap,
    reals,
    without_zero,
)


def _add(*parts: Span) -> Span | None:
    lows, highs, steps = zip(*parts, strict=True)
    if REAL not in steps:
        return sum(lows), sum(highs), math.gcd(*steps)
    # Parts may cancel, so the error follows their size and not the sum's.
    below, above = sum(map(abs, lows)) * ROUNDING, sum(map(abs, highs)) * ROUNDING
    return reals(sum(lows) - below, sum(highs) + above)


def _multiply(left: Span, right: Span) -> Span | None:
    (a, b, left_step), (c, d, right_step) = left, right
    if a >= 0 and c >= 0:
        lo, hi = a * c, b * d
    else:
        corners = a * c, a * d, b * c, b * d
        lo, hi = min(corners), max(corners)
    if left_step == REAL or right_step == REAL:
        return reals(lo, hi)
    return lo, hi, math.gcd(a * right_step, c * left_step, left_step * right_step)


def _divide(left: Span, right: Span) -> Span | None:
    lo, hi, _ = without_zero(right)
    if lo <= 0 <= hi:
        return None
    corners = left[0] / lo, left[0] / hi, left[1] / lo, left[1] / hi
    return reals(min(corners), max(corners))


def _floor_divide(left: Span, right: Span) -> Span | None:
    if REAL in (left[2], right[2]):
        return None
    lo, hi, _ = without_zero(right)
    if lo <= 0 <= hi:
        return integers(-magnitude(left), magnitude(left))
    corners = left[0] // lo, left[0] // hi, left[1] // lo, left[1] // hi
    return integers(min(corners), max(corners))


def _modulo(left: Span, right: Span) -> Span | None:
    if REAL in (left[2], right[2]):
        return None
    lo, hi, step = left
    least, most, _ = right = without_zero(right)
    if least <= 0:
        return integers(min(least + 1, 0), max(most - 1, 0))
    if lo >= 0 and hi < least:
        return left
    if least == most and lo // most == hi // most:
        return lo % most, hi % most, step
    step = math.gcd(step, common_factor(right))
    top = min(most - 1, hi) if lo >= 0 else most - 1
    return integers(lo % step, top - (top - lo) % step, step)


def _power(base: Span, exponent: Span) -> Span | None:
    if REAL in (base[2], exponent[2]) or exponent[0] < 0:
        return None
    if (magnitude(base).bit_length() - 1) * exponent[1] > MAX_BITS:
        return None
    if exponent[2] == 0:
        lo, hi, step = base if exponent[0] % 2 else _absolute(base)
        return integers(lo ** exponent[0], hi ** exponent[0], step)
    return integers(base[0] ** exponent[0], base[1] ** exponent[1]) if base[0] > 0 else None


def _absolute(span: Span) -> Span:
    lo, hi, step = span
    if lo >= 0:
        return span
    if hi <= 0:
        return -hi, -lo, step
    return 0, magnitude(span), min(step, 1)


def _extreme(choose: Callable[..., Any]) -> Callable[..., Span]:
    def span(*parts: Span) -> Span:
        lows, highs, steps = zip(*parts, strict=True)
        lo, hi = choose(lows), choose(highs)
        return (lo, hi, REAL) if REAL in steps else integers(lo, hi)

    return span


def _rounded(function: Callable[[Any], int]) -> Callable[[Span], Span]:
    return lambda span: integers(function(span[0]), function(span[1]))


def _gcd(*parts: Span) -> Span | None:
    if not parts or any(step == REAL or lo <= 0 for lo, _, step in parts):
        return None
    shared = math.gcd(*map(common_factor, parts))
    return integers(shared, min(hi for _, hi, _ in parts), shared)


def _less(left: Span, right: Span) -> Span:
    return TRUE if left[1] < right[0] else FALSE if left[0] >= right[1] else EITHER


def _at_most(left: Span, right: Span) -> Span:
    return TRUE if left[1] <= right[0] else FALSE if left[0] > right[1] else EITHER


def _equal(left: Span, right: Span) -> Span:
    if left[0] == left[1] == right[0] == right[1]:
        return TRUE
    return EITHER if overlap(left, right) else FALSE


FORWARD: dict[str, Callable[..., Span | None]] = {
    "Add": _add,
    "sum": _add,
    "USub": lambda span: (-span[1], -span[0], span[2]),
    "Mult": _multiply,
    "Div": _divide,
    "FloorDiv": _floor_divide,
    "Mod": _modulo,
    "Pow": _power,
    "abs": _absolute,
    "min": _extreme(min),
    "max": _extreme(max),
    "ceil": _rounded(math.ceil),
    "floor": _rounded(math.floor),
    "int": _rounded(int),
    "round": _rounded(round),
    "float": lambda span: reals(span[0], span[1]),
    "sqrt": lambda span: reals(math.sqrt(span[0]), math.sqrt(span[1])) if span[0] >= 0 else None,
    "log2": lambda span: reals(math.log2(span[0]), math.log2(span[1])) if span[0] > 0 else None,
    "gcd": _gcd,
    "clear_lowest_bit": lambda span: integers(0, span[1]) if span[0] >= 0 else None,
    "Lt": _less,
    "LtE": _at_most,
    "Eq": _equal,
}
