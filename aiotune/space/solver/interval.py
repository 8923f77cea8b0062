"""Interval arithmetic on strided intervals: bounds and, for integers, the step between values.

`FORWARD` gives the interval of an operation's result from those of its operands, or None for
unknown. It need only cover the cases in which the operation raises nothing. `BACKWARD` narrows
the operands' intervals, given a `target` that the result must lie in. Both over-approximate.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from aiotune.space.operations import MAX_BITS

Interval = tuple[Any, Any, int]
"""(lo, hi, step). The step is 0 for a single integer, and `REAL` if it may be a float."""

REAL = -1
_ROUNDING = 1e-11  # A relative error that covers any expression's floating-point rounding.
_TINY = 1e-300  # An absolute error that covers underflow.
_LARGEST_REAL = 1e150

FALSE: Interval = (0, 0, 0)
TRUE: Interval = (1, 1, 0)
EITHER: Interval = (0, 1, 1)


class Conflict(Exception):
    """A domain or an interval has become empty, so no valid point is left."""


def interval_of(value: Any) -> Interval | None:
    if isinstance(value, int):
        return value, value, 0
    return (value, value, REAL) if isinstance(value, float) and math.isfinite(value) else None


def integers(lo: int, hi: int, step: int = 1) -> Interval:
    return lo, hi, step if lo != hi else 0


def reals(lo: Any, hi: Any) -> Interval | None:
    """A real interval, widened for rounding. None where a float could overflow."""
    if not -_LARGEST_REAL < lo <= hi < _LARGEST_REAL:
        return None
    return lo - abs(lo) * _ROUNDING, hi + abs(hi) * _ROUNDING, REAL


def magnitude(x: Interval) -> Any:
    return max(-x[0], x[1])


def common_factor(x: Interval) -> int:
    """The greatest integer that divides all the values."""
    return math.gcd(x[0], x[2])


def without_zero(x: Interval) -> Interval:
    """Drops a zero at either end. One in the middle cannot be dropped."""
    lo, hi, step = x
    return integers(lo or step, hi or -step, step) if step > 0 else x


def hull(left: Interval, right: Interval) -> Interval:
    lo, hi = min(left[0], right[0]), max(left[1], right[1])
    if left[2] == REAL or right[2] == REAL:
        return lo, hi, REAL
    return lo, hi, math.gcd(left[2], right[2], left[0] - right[0])


def clip(x: Interval, lo: Any, hi: Any) -> Interval:
    """The part of `x` from `lo` to `hi`."""
    least, most, step = x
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


def congruent(x: Interval, remainder: int, modulus: int) -> Interval:
    """The integers of `x` that equal `remainder` modulo `modulus` (Chinese remainder theorem)."""
    lo, hi, step = x
    shared = math.gcd(step, modulus)
    if (remainder - lo) % shared:
        raise Conflict
    period = modulus // shared
    if period == 1:
        return x
    lo += step * ((remainder - lo) // shared * pow(step // shared, -1, period) % period)
    if lo > hi:
        raise Conflict
    step *= period
    return integers(lo, hi - (hi - lo) % step, step)


def intersect(x: Interval, other: Interval) -> Interval:
    """The part of `x` that may equal a value of `other`."""
    x = clip(x, other[0], other[1])
    return congruent(x, other[0], other[2]) if other[2] > 1 and x[2] != REAL else x


def overlap(x: Interval, other: Interval) -> bool:
    try:
        intersect(x, other)
    except Conflict:
        return False
    return True


def truth(x: Interval | None) -> Interval:
    if x is None:
        return EITHER
    if x[0] > 0 or x[1] < 0:
        return TRUE
    return FALSE if x[0] == x[1] else EITHER


# Forward: from the operands to the result.


def _add(*parts: Interval) -> Interval | None:
    lows, highs, steps = zip(*parts, strict=True)
    if REAL not in steps:
        return sum(lows), sum(highs), math.gcd(*steps)
    # Parts may cancel, so the error follows their size and not the sum's.
    below, above = sum(map(abs, lows)) * _ROUNDING, sum(map(abs, highs)) * _ROUNDING
    return reals(sum(lows) - below, sum(highs) + above)


def _multiply(left: Interval, right: Interval) -> Interval | None:
    (a, b, left_step), (c, d, right_step) = left, right
    if a >= 0 and c >= 0:
        lo, hi = a * c, b * d
    else:
        corners = a * c, a * d, b * c, b * d
        lo, hi = min(corners), max(corners)
    if left_step == REAL or right_step == REAL:
        return reals(lo, hi)
    return lo, hi, math.gcd(a * right_step, c * left_step, left_step * right_step)


def _divide(left: Interval, right: Interval) -> Interval | None:
    lo, hi, _ = without_zero(right)
    if lo <= 0 <= hi:
        return None
    corners = left[0] / lo, left[0] / hi, left[1] / lo, left[1] / hi
    return reals(min(corners), max(corners))


def _floor_divide(left: Interval, right: Interval) -> Interval | None:
    if REAL in (left[2], right[2]):
        return None
    lo, hi, _ = without_zero(right)
    if lo <= 0 <= hi:
        return integers(-magnitude(left), magnitude(left))
    corners = left[0] // lo, left[0] // hi, left[1] // lo, left[1] // hi
    return integers(min(corners), max(corners))


def _modulo(left: Interval, right: Interval) -> Interval | None:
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


def _power(base: Interval, exponent: Interval) -> Interval | None:
    if REAL in (base[2], exponent[2]) or exponent[0] < 0:
        return None
    if (magnitude(base).bit_length() - 1) * exponent[1] > MAX_BITS:
        return None
    if exponent[2] == 0:
        lo, hi, step = base if exponent[0] % 2 else _absolute(base)
        return integers(lo ** exponent[0], hi ** exponent[0], step)
    return integers(base[0] ** exponent[0], base[1] ** exponent[1]) if base[0] > 0 else None


def _absolute(x: Interval) -> Interval:
    lo, hi, step = x
    if lo >= 0:
        return x
    if hi <= 0:
        return -hi, -lo, step
    return 0, magnitude(x), min(step, 1)


def _extreme(choose: Callable[..., Any], parts: Sequence[Interval]) -> Interval:
    lows, highs, steps = zip(*parts, strict=True)
    lo, hi = choose(lows), choose(highs)
    return (lo, hi, REAL) if REAL in steps else integers(lo, hi)


def _gcd(*parts: Interval) -> Interval | None:
    if not parts or any(step == REAL or lo <= 0 for lo, _, step in parts):
        return None
    shared = math.gcd(*map(common_factor, parts))
    return integers(shared, min(hi for _, hi, _ in parts), shared)


def _less(left: Interval, right: Interval) -> Interval:
    return TRUE if left[1] < right[0] else FALSE if left[0] >= right[1] else EITHER


def _at_most(left: Interval, right: Interval) -> Interval:
    return TRUE if left[1] <= right[0] else FALSE if left[0] > right[1] else EITHER


def _equal(left: Interval, right: Interval) -> Interval:
    if left[0] == left[1] == right[0] == right[1]:
        return TRUE
    return EITHER if overlap(left, right) else FALSE


FORWARD: dict[str, Callable[..., Interval | None]] = {
    "Add": _add,
    "sum": _add,
    "USub": lambda x: (-x[1], -x[0], x[2]),
    "Mult": _multiply,
    "Div": _divide,
    "FloorDiv": _floor_divide,
    "Mod": _modulo,
    "Pow": _power,
    "abs": _absolute,
    "min": lambda *parts: _extreme(min, parts),
    "max": lambda *parts: _extreme(max, parts),
    "ceil": lambda x: integers(math.ceil(x[0]), math.ceil(x[1])),
    "floor": lambda x: integers(math.floor(x[0]), math.floor(x[1])),
    "int": lambda x: integers(int(x[0]), int(x[1])),
    "round": lambda x: integers(round(x[0]), round(x[1])),
    "float": lambda x: reals(x[0], x[1]),
    "sqrt": lambda x: reals(math.sqrt(x[0]), math.sqrt(x[1])) if x[0] >= 0 else None,
    "log2": lambda x: reals(math.log2(x[0]), math.log2(x[1])) if x[0] > 0 else None,
    "gcd": _gcd,
    "clear_lowest_bit": lambda x: integers(0, x[1]) if x[0] >= 0 else None,
    "Lt": _less,
    "LtE": _at_most,
    "Eq": _equal,
}


# Backward: from a target for the result to the operands.


def _add_backward(target: Interval, *parts: Interval) -> Sequence[Interval]:
    lows, highs, steps = zip(*parts, strict=True)
    below, above = target[0] - sum(highs), target[1] - sum(lows)
    if REAL in steps:
        slack = sum(map(magnitude, parts)) * _ROUNDING
        return [clip(part, part[1] + below - slack, part[0] + above + slack) for part in parts]
    narrowed = [clip(part, part[1] + below, part[0] + above) if part[2] else part for part in parts]
    if target[2] == 1 or steps.count(1) > 1:
        return narrowed
    before = list(accumulate(steps, math.gcd, initial=target[2]))
    after = list(accumulate(reversed(steps), math.gcd, initial=0))[::-1]
    for at, part in enumerate(parts):
        if part[2] and (modulus := math.gcd(before[at], after[at + 1])) > 1:
            narrowed[at] = congruent(narrowed[at], part[0] + above, modulus)
    return narrowed


def _widened(lo: Any, hi: Any) -> tuple[float, float]:
    return lo - abs(lo) * _ROUNDING - _TINY, hi + abs(hi) * _ROUNDING + _TINY


def _factor_backward(target: Interval, own: Interval, other: Interval) -> Interval:
    """What `own` can be, if `own * other` lies in `target`."""
    lo, hi, step = target
    if own[2] == 0:
        return own
    if step == REAL:
        lo, hi = _widened(lo, hi)
        if other[0] <= _TINY**0.5 and other[1] >= -(_TINY**0.5):
            return own
        ends = lo / other[0], lo / other[1], hi / other[0], hi / other[1]
        return clip(own, *_widened(min(ends), max(ends)))
    if lo > 0 or hi < 0:
        other = without_zero(other)
    elif other[0] <= 0 <= other[1]:
        return own
    least, most, other_step = other
    if least <= 0 <= most:
        return clip(own, -magnitude(target), magnitude(target))
    if least < 0:
        lo, hi, least, most = -hi, -lo, -most, -least
    own = clip(own, -(-lo // (most if lo > 0 else least)), hi // (least if hi > 0 else most))
    if other_step == 0 and step > 1:
        shared = math.gcd(least, step)
        if lo % shared:
            raise Conflict
        period = step // shared
        own = congruent(own, lo // shared * pow(least // shared, -1, period), period)
    return own


def _multiply_backward(target: Interval, left: Interval, right: Interval) -> Sequence[Interval]:
    return _factor_backward(target, left, right), _factor_backward(target, right, left)


def _divide_backward(target: Interval, left: Interval, right: Interval) -> Sequence[Interval]:
    lo, hi = _widened(target[0], target[1])
    ends = lo * right[0], lo * right[1], hi * right[0], hi * right[1]
    left = clip(left, *_widened(min(ends), max(ends)))
    return left, _factor_backward((left[0], left[1], REAL), right, (lo, hi, REAL))


def _floor_divide_backward(target: Interval, left: Interval, right: Interval) -> Sequence[Interval]:
    right = without_zero(right)
    if right[0] <= 0:
        return left, right
    lo, beyond = target[0], target[1] + 1
    least, most = min(lo * right[0], lo * right[1]), max(beyond * right[0], beyond * right[1])
    left = clip(left, least, most - 1)
    if left[0] >= 0:
        right = clip(right, left[0] // beyond + 1, left[1] // lo if lo > 0 else math.inf)
    return left, right


def _modulo_backward(target: Interval, left: Interval, right: Interval) -> Sequence[Interval]:
    right = without_zero(right)
    if right[0] <= 0:
        return left, right
    left = congruent(left, target[0], math.gcd(common_factor(right), target[2]))
    right = clip(right, target[0] + 1, math.inf)
    if left[0] > target[1]:  # So the divisor goes into it at least once.
        return clip(left, right[0] + target[0], math.inf), clip(right, 1, left[1] - target[0])
    return clip(left, target[0], math.inf) if left[0] >= 0 else left, right


def _power_backward(target: Interval, base: Interval, exponent: Interval) -> Sequence[Interval]:
    if base[0] < 0:
        return base, exponent
    if exponent == (2, 2, 0):
        lo = math.isqrt(target[0] - 1) + 1 if target[0] else 0
        return clip(base, lo, math.isqrt(target[1])), exponent
    if exponent[2] == 0:
        return _preimage(target, base, lambda value: value ** exponent[0]), exponent
    if base[2] == 0:
        return base, _preimage(target, exponent, lambda value: base[0] ** value)
    return base, exponent


def _preimage(target: Interval, x: Interval, increasing: Callable[[int], int]) -> Interval:
    """The part of `x` that an increasing function maps into `target`, found by bisection."""

    def first_to_reach(goal: int) -> int:
        lo, hi = x[0], x[1] + 1
        while lo < hi:
            middle = (lo + hi) // 2
            lo, hi = (lo, middle) if increasing(middle) >= goal else (middle + 1, hi)
        return int(lo)

    return clip(x, first_to_reach(target[0]), first_to_reach(target[1] + 1) - 1)


def _negate_backward(target: Interval, x: Interval) -> Sequence[Interval]:
    return (intersect(x, (-target[1], -target[0], target[2])),)


def _absolute_backward(target: Interval, x: Interval) -> Sequence[Interval]:
    if x[0] > -target[0] or x[0] >= 0:
        return (intersect(x, target),)
    if x[1] < target[0]:
        return _negate_backward(target, x)
    return (clip(x, -target[1], target[1]),)


def _extreme_backward(
    target: Interval, parts: Sequence[Interval], lo: Any, hi: Any
) -> Sequence[Interval]:
    """All parts lie from `lo` to `hi`. If only one can reach the target, it is the result."""
    narrowed = [clip(part, lo, hi) for part in parts]
    reaching = [i for i, part in enumerate(parts) if part[0] <= target[1] and target[0] <= part[1]]
    if len(reaching) == 1:
        narrowed[reaching[0]] = intersect(parts[reaching[0]], target)
    return narrowed


def _rounded_backward(target: Interval, x: Interval) -> Sequence[Interval]:
    return (clip(x, target[0] - 1, target[1] + 1) if x[2] == REAL else intersect(x, target),)


def _gcd_backward(target: Interval, *parts: Interval) -> Sequence[Interval]:
    return [congruent(clip(part, target[0], math.inf), 0, common_factor(target)) for part in parts]


BACKWARD: dict[str, Callable[..., Sequence[Interval]]] = {
    "Add": _add_backward,
    "sum": _add_backward,
    "USub": _negate_backward,
    "Mult": _multiply_backward,
    "Div": _divide_backward,
    "FloorDiv": _floor_divide_backward,
    "Mod": _modulo_backward,
    "Pow": _power_backward,
    "abs": _absolute_backward,
    "min": lambda target, *parts: _extreme_backward(target, parts, target[0], math.inf),
    "max": lambda target, *parts: _extreme_backward(target, parts, -math.inf, target[1]),
    "gcd": _gcd_backward,
    **dict.fromkeys(("ceil", "floor", "int", "round"), _rounded_backward),
    "float": lambda target, x: (clip(x, *_widened(target[0], target[1])),),
    "sqrt": lambda target, x: (clip(x, *_widened(target[0] ** 2, target[1] ** 2)),),
    "log2": lambda target, x: (clip(x, *_widened(2.0 ** target[0], 2.0 ** target[1])),),
}
