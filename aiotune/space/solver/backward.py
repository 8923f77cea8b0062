"""The spans that an operation's operands must lie in, for its result to lie in a target."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from aiotune.space.solver.span import (
    REAL,
    ROUNDING,
    TINY,
    Conflict,
    Span,
    clip,
    common_factor,
    congruent,
    magnitude,
    meet,
    without_zero,
)


def _add(target: Span, *parts: Span) -> Sequence[Span]:
    lows, highs, steps = zip(*parts, strict=True)
    below, above = target[0] - sum(highs), target[1] - sum(lows)
    if REAL in steps:
        slack = sum(map(magnitude, parts)) * ROUNDING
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
    return lo - abs(lo) * ROUNDING - TINY, hi + abs(hi) * ROUNDING + TINY


def _factor(target: Span, own: Span, other: Span) -> Span:
    """What `own` can be, if `own * other` lies in `target`."""
    lo, hi, step = target
    if own[2] == 0:
        return own
    if step == REAL:
        lo, hi = _widened(lo, hi)
        if other[0] <= TINY**0.5 and other[1] >= -(TINY**0.5):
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


def _multiply(target: Span, left: Span, right: Span) -> Sequence[Span]:
    return _factor(target, left, right), _factor(target, right, left)


def _divide(target: Span, left: Span, right: Span) -> Sequence[Span]:
    lo, hi = _widened(target[0], target[1])
    ends = lo * right[0], lo * right[1], hi * right[0], hi * right[1]
    left = clip(left, *_widened(min(ends), max(ends)))
    return left, _factor((left[0], left[1], REAL), right, (lo, hi, REAL))


def _floor_divide(target: Span, left: Span, right: Span) -> Sequence[Span]:
    right = without_zero(right)
    if right[0] <= 0:
        return left, right
    lo, beyond = target[0], target[1] + 1
    least, most = min(lo * right[0], lo * right[1]), max(beyond * right[0], beyond * right[1])
    left = clip(left, least, most - 1)
    if left[0] >= 0:
        right = clip(right, left[0] // beyond + 1, left[1] // lo if lo > 0 else math.inf)
    return left, right


def _modulo(target: Span, left: Span, right: Span) -> Sequence[Span]:
    right = without_zero(right)
    if right[0] <= 0:
        return left, right
    left = congruent(left, target[0], math.gcd(common_factor(right), target[2]))
    right = clip(right, target[0] + 1, math.inf)
    if left[0] > target[1]:  # So the divisor goes into it at least once.
        return clip(left, right[0] + target[0], math.inf), clip(right, 1, left[1] - target[0])
    return clip(left, target[0], math.inf) if left[0] >= 0 else left, right


def _power(target: Span, base: Span, exponent: Span) -> Sequence[Span]:
    if base[0] < 0:
        return base, exponent
    if exponent == (2, 2, 0):
        return clip(
            base, target[0] and math.isqrt(target[0] - 1) + 1, math.isqrt(target[1])
        ), exponent
    if exponent[2] == 0:
        return _rising_into(target, base, lambda value: value ** exponent[0]), exponent
    if base[2] == 0:
        return base, _rising_into(target, exponent, lambda value: base[0] ** value)
    return base, exponent


def _rising_into(target: Span, span: Span, rising: Callable[[int], int]) -> Span:
    def first_to_reach(goal: int) -> int:
        lo, hi = span[0], span[1] + 1
        while lo < hi:
            middle = (lo + hi) // 2
            lo, hi = (lo, middle) if rising(middle) >= goal else (middle + 1, hi)
        return int(lo)

    return clip(span, first_to_reach(target[0]), first_to_reach(target[1] + 1) - 1)


def _negate(target: Span, span: Span) -> Sequence[Span]:
    return (meet(span, (-target[1], -target[0], target[2])),)


def _absolute(target: Span, span: Span) -> Sequence[Span]:
    if span[0] > -target[0] or span[0] >= 0:
        return (meet(span, target),)
    if span[1] < target[0]:
        return _negate(target, span)
    return (clip(span, -target[1], target[1]),)


def _greatest(target: Span, *parts: Span) -> Sequence[Span]:
    alone = sum(part[1] >= target[0] for part in parts) == 1
    return [
        meet(part, target) if alone and part[1] >= target[0] else clip(part, -math.inf, target[1])
        for part in parts
    ]


def _least(target: Span, *parts: Span) -> Sequence[Span]:
    alone = sum(part[0] <= target[1] for part in parts) == 1
    return [
        meet(part, target) if alone and part[0] <= target[1] else clip(part, target[0], math.inf)
        for part in parts
    ]


def _rounded(target: Span, span: Span) -> Sequence[Span]:
    return (clip(span, target[0] - 1, target[1] + 1) if span[2] == REAL else meet(span, target),)


def _gcd(target: Span, *parts: Span) -> Sequence[Span]:
    return [congruent(clip(part, target[0], math.inf), 0, common_factor(target)) for part in parts]


BACKWARD: dict[str, Callable[..., Sequence[Span]]] = {
    "Add": _add,
    "sum": _add,
    "USub": _negate,
    "Mult": _multiply,
    "Div": _divide,
    "FloorDiv": _floor_divide,
    "Mod": _modulo,
    "Pow": _power,
    "abs": _absolute,
    "min": _least,
    "max": _greatest,
    "gcd": _gcd,
    **dict.fromkeys(("ceil", "floor", "int", "round"), _rounded),
    "float": lambda target, span: (clip(span, *_widened(target[0], target[1])),),
    "sqrt": lambda target, span: (clip(span, *_widened(target[0] ** 2, target[1] ** 2)),),
    "log2": lambda target, span: (clip(span, *_widened(2.0 ** target[0], 2.0 ** target[1])),),
}
