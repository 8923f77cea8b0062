"""A task's trials as a picture that needs no script, and takes its ink from the page."""

import math
from collections.abc import Callable, Iterable, Sequence

from aiotune.ui import text

ACCENT, FAILURE = "#3b82f6", "#e5534b"

_WIDTH, _HEIGHT = 640, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 84, 628, 12, 166
_FAILURES, _NUMBERS = 186, 212
_LOG_FROM = 10
"""Costs that differ by this factor get a logarithmic axis."""


def chart(costs: Sequence[float | None], *, timed: bool, maximize: bool) -> str:
    """Each trial as a point, and the best so far as a line. A cost of None is a failure."""

    def x(index: int) -> int:
        return round(_LEFT + (index + 0.5) / len(costs) * (_RIGHT - _LEFT))

    working = [(x(at), cost) for at, cost in enumerate(costs) if cost is not None]
    parts = [_label(x(0), _NUMBERS, "trial 1", "middle")]
    if len(costs) > 1:
        parts.append(_label(x(len(costs) - 1) + 8, _NUMBERS, f"{len(costs):,}", "end"))
    if working:
        y, ticks = _axis([cost for _, cost in working])
        for tick in ticks:
            rule = f"M{_LEFT} {y(tick)}H{_RIGHT}"
            parts.append(f'<path d="{rule}" stroke="currentColor" opacity=".15"/>')
            name = text.duration(tick) if timed and tick > 0 else f"{tick:.6g}"
            parts.append(_label(_LEFT - 8, y(tick) + 4, name, "end"))
        parts.append(_dots(((left, y(cost)) for left, cost in working), ACCENT, opacity=0.55))
        parts.append(_best_so_far([(left, y(cost)) for left, cost in working], maximize))
    if failed := [(x(at), _FAILURES) for at, cost in enumerate(costs) if cost is None]:
        parts += [_label(_LEFT - 8, _FAILURES + 4, "failed", "end"), _dots(failed, FAILURE, 0.8)]
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" role="img" font-size="12" '
        'aria-label="The cost of each trial, and the best so far" '
        f'style="max-width:100%;height:auto;display:block">{"".join(parts)}</svg>'
    )


def _axis(costs: Sequence[float]) -> tuple[Callable[[float], int], list[float]]:
    """A cost's height, and the costs to label."""
    low, high = min(costs), max(costs)
    logarithmic = low > 0 and high >= _LOG_FROM * low
    # Halved, so that the span of two huge costs stays finite.
    warp: Callable[[float], float] = math.log if logarithmic else lambda cost: cost / 2
    span = warp(high) - warp(low)

    def y(cost: float) -> int:
        share = (warp(cost) - warp(low)) / span if span else 0.5
        return round(_BOTTOM - share * (_BOTTOM - _TOP))

    middle = math.sqrt(low) * math.sqrt(high) if logarithmic else low / 2 + high / 2
    return y, [low, middle, high] if span else [low]


def _dots(points: Iterable[tuple[int, int]], colour: str, opacity: float) -> str:
    """Of the points that would cover each other one is drawn, which bounds the picture's size."""
    distinct = {(x // 4, y // 4): f"M{x} {y}h0" for x, y in points}
    return (
        f'<path d="{"".join(distinct.values())}" stroke="{colour}" stroke-width="5" '
        f'stroke-linecap="round" opacity="{opacity}"/>'
    )


def _best_so_far(points: Sequence[tuple[int, int]], maximize: bool) -> str:
    left, best = points[0]
    steps = [f"M{left} {best}"]
    for x, y in points:
        if y < best if maximize else y > best:  # Heights grow downwards.
            best = y
            steps.append(f"H{x}V{y}")
    return f'<path d="{"".join(steps)}H{_RIGHT}" fill="none" stroke="{ACCENT}" stroke-width="2"/>'


def _label(x: int, y: int, words: str, anchor: str) -> str:
    look = f'text-anchor="{anchor}" fill="currentColor" opacity=".7"'
    return f'<text x="{x}" y="{y}" {look}>{words}</text>'
