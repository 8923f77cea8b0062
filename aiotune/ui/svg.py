"""Draws a task's trials as an SVG chart, which needs no script and uses the page's text colour."""

import math
from collections.abc import Callable, Container, Iterable, Sequence

from aiotune.ui import text

ACCENT, FAILURE = "#3b82f6", "#e5534b"

_WIDTH, _HEIGHT = 640, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 84, 628, 12, 166
_FAILED_Y, _LABEL_Y = 186, 212
_LOG_RATIO = 10  # Costs that differ by this factor get a logarithmic axis.


def chart(
    costs: Sequence[float | None], *, timed: bool, maximize: bool, stopped: Container[int] = ()
) -> str:
    """Draw each trial as a point, and the best so far as a line.

    A cost of None is a failure, unless its index is among those that were `stopped` early.
    """
    width = _RIGHT - _LEFT
    xs = [round(_LEFT + (index + 0.5) / len(costs) * width) for index in range(len(costs))]
    working = [(x, cost) for x, cost in zip(xs, costs, strict=True) if cost is not None]
    parts = [_label(xs[0], _LABEL_Y, "trial 1", "middle")]
    if len(costs) > 1:
        parts.append(_label(xs[-1] + 8, _LABEL_Y, f"{len(costs):,}", "end"))
    if working:
        y, ticks = _axis([cost for _, cost in working])
        for tick in ticks:
            gridline = f"M{_LEFT} {y(tick)}H{_RIGHT}"
            parts.append(f'<path d="{gridline}" stroke="currentColor" opacity=".15"/>')
            name = text.duration(tick) if timed and tick > 0 else f"{tick:.6g}"
            parts.append(_label(_LEFT - 8, y(tick) + 4, name, "end"))
        points = [(x, y(cost)) for x, cost in working]
        parts += [_dots(points, ACCENT, opacity=0.55), _best_so_far(points, maximize)]
    lacking = (index for index, cost in enumerate(costs) if cost is None)
    if failed := [(xs[index], _FAILED_Y) for index in lacking if index not in stopped]:
        parts += [_label(_LEFT - 8, _FAILED_Y + 4, "failed", "end"), _dots(failed, FAILURE, 0.8)]
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" role="img" font-size="12" '
        'aria-label="The cost of each trial, and the best so far" '
        f'style="max-width:100%;height:auto;display:block">{"".join(parts)}</svg>'
    )


def _axis(costs: Sequence[float]) -> tuple[Callable[[float], int], list[float]]:
    """Return the function from a cost to its y coordinate, and the costs to label."""
    low, high = min(costs), max(costs)
    logarithmic = low > 0 and high >= _LOG_RATIO * low
    # Halved, so that the span of two huge costs stays finite.
    scale: Callable[[float], float] = math.log if logarithmic else lambda cost: cost / 2
    span = scale(high) - scale(low)

    def y(cost: float) -> int:
        fraction = (scale(cost) - scale(low)) / span if span else 0.5
        return round(_BOTTOM - fraction * (_BOTTOM - _TOP))

    middle = math.sqrt(low) * math.sqrt(high) if logarithmic else low / 2 + high / 2
    return y, [low, middle, high] if span else [low]


def _dots(points: Iterable[tuple[int, int]], colour: str, opacity: float) -> str:
    """Draw at most one point in each square of 4 pixels, which bounds the chart's size."""
    distinct = {(x // 4, y // 4): f"M{x} {y}h0" for x, y in points}
    style = f'stroke="{colour}" stroke-width="5" stroke-linecap="round" opacity="{opacity}"'
    return f'<path d="{"".join(distinct.values())}" {style}/>'


def _best_so_far(points: Sequence[tuple[int, int]], maximize: bool) -> str:
    left, best = points[0]
    steps = [f"M{left} {best}"]
    for x, y in points:
        if y < best if maximize else y > best:  # In SVG, y grows downwards.
            best = y
            steps.append(f"H{x}V{y}")
    return f'<path d="{"".join(steps)}H{_RIGHT}" fill="none" stroke="{ACCENT}" stroke-width="2"/>'


def _label(x: int, y: int, label: str, anchor: str) -> str:
    style = f'text-anchor="{anchor}" fill="currentColor" opacity=".7"'
    return f'<text x="{x}" y="{y}" {style}>{label}</text>'
