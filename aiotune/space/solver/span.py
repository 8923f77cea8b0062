"""What is known of a number: its bounds and, for an integer, the step between its values."""

import math
from typing import Any

Span = tuple[Any, Any, int]
"""Least, greatest, step. The step is 0 for a single integer, and `REAL` if it may be a float."""

REAL = -1
ROUNDING = 1e-11
"""A relative error that covers any expression's floating-point rounding."""
TINY = 1e-300

FALSE: Span = (0, 0, 0)
TRUE: Span = (1, 1, 0)
EITHER: Span = (0, 1, 1)

_LARGEST_REAL = 1e150


class Conflict(Exception):
    """No valid point is left."""


def span_of(value: Any) -> Span | None:
    if isinstance(value, int):
        return value, value, 0
    return (value, value, REAL) if isinstance(value, float) and math.isfinite(value) else None


def integers(lo: int, hi: int, step: int = 1) -> Span:
    return lo, hi, step if lo != hi else 0


def reals(lo: Any, hi: Any) -> Span | None:
    """Widened for rounding. None where a float could overflow."""
    if not -_LARGEST_REAL < lo <= hi < _LARGEST_REAL:
        return None
    return lo - abs(lo) * ROUNDING, hi + abs(hi) * ROUNDING, REAL


def magnitude(span: Span) -> Any:
    return max(-span[0], span[1])


def common_factor(span: Span) -> int:
    """The greatest integer that divides all the values."""
    return math.gcd(span[0], span[2])


def without_zero(span: Span) -> Span:
    """Only a zero at either end can be dropped."""
    lo, hi, step = span
    return integers(lo or step, hi or -step, step) if step > 0 else span


def hull(left: Span, right: Span) -> Span:
    lo, hi = min(left[0], right[0]), max(left[1], right[1])
    if left[2] == REAL or right[2] == REAL:
        return lo, hi, REAL
    return lo, hi, math.gcd(left[2], right[2], left[0] - right[0])


def clip(span: Span, lo: Any, hi: Any) -> Span:
    """The part of `span` from `lo` to `hi`."""
    least, most, step = span
    if lo > most or hi < least:
        raise Conflict
    if step == REAL:
        least, most = max(least, lo), min(most, hi)
    else:
        if lo > least:
            least += (math.ceil(lo) - least + step - 1) // step * step
        if hi < most:
            most -= (most - math.floor(hi) + step - 1) // step * step
        if least == most:
            step = 0
    if least > most:
        raise Conflict
    return least, most, step


def congruent(span: Span, remainder: int, modulus: int) -> Span:
    """The integers of `span` that leave `remainder`."""
    lo, hi, step = span
    shared = math.gcd(step, modulus)
    if (remainder - lo) % shared:
        raise Conflict
    period = modulus // shared
    if period == 1:
        return span
    lo += step * ((remainder - lo) // shared * pow(step // shared, -1, period) % period)
    if lo > hi:
        raise Conflict
    step *= period
    return integers(lo, hi - (hi - lo) % step, step)


def meet(span: Span, other: Span) -> Span:
    """The part of `span` that may equal a value of `other`."""
    span = clip(span, other[0], other[1])
    return congruent(span, other[0], other[2]) if other[2] > 1 and span[2] != REAL else span


def overlap(span: Span, other: Span) -> bool:
    try:
        meet(span, other)
    except Conflict:
        return False
    return True


def truth(span: Span | None) -> Span:
    if span is None:
        return EITHER
    if span[0] > 0 or span[1] < 0:
        return TRUE
    return FALSE if span[0] == span[1] else EITHER
