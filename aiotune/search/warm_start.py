"""Brings results from another device, shape or version of a task into this task's space.

Each such result is a hint, and each task that gives hints is a source.
"""

import contextlib
import heapq
import math
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from random import Random
from typing import Any

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, canonical
from aiotune.search.knob_space import KnobSpace
from aiotune.search.protocols import MultiTaskSpace, Point, SearchSpace, WarmStart
from aiotune.space.knobs import Knob

HintedConfigs = Sequence[Sequence[tuple[Config, float | None]]]
"""Each source's configs and losses, the nearest source first."""

_MAX_REPAIRS = 100  # Invalid hints that are repaired in each source, the best first.
_MAX_VALIDATED = 4  # In a `MultiTaskSpace`: validation is slow, and its model takes no hints.
_SEARCHED_VALUES = 1024  # Evenly spaced values of a knob, among which the nearest is sought.


def adapt_hints(space: SearchSpace, sources: HintedConfigs, rng: Random) -> WarmStart:
    """Each source's hints as valid points, the best first. Unusable ones are left out."""
    adapted = []
    for source in sources:
        usable = usable_hints(source)
        if isinstance(space, MultiTaskSpace):
            usable = usable[:_MAX_VALIDATED]
        nearest = _NearestPoint(space, rng) if isinstance(space, KnobSpace) else None
        losses: dict[Point, float | None] = {}
        for config, loss in usable:
            point = nearest(config) if nearest else _exact_point(space, config)
            if point is not None:
                losses.setdefault(point, loss)
        if any(loss is not None for loss in losses.values()):
            adapted.append(list(losses.items()))
    return adapted


def usable_hints(
    source: Sequence[tuple[Config, float | None]],
) -> list[tuple[Config, float | None]]:
    """The well-formed hints of one source, the best first."""
    usable = [
        (config, _finite_loss(loss)) for config, loss in source if isinstance(config, Mapping)
    ]
    return sorted(usable, key=lambda hint: math.inf if hint[1] is None else hint[1])


def best_hints(hints: WarmStart, n: int) -> list[Point]:
    """The `n` best hints, taken from each source in turn."""
    worked = ({point: loss for point, loss in source if loss is not None} for source in hints)
    ranks = zip_longest(*(heapq.nsmallest(n, losses, key=losses.__getitem__) for losses in worked))
    points = (point for rank in ranks for point in rank if point is not None)
    return list(dict.fromkeys(points))[:n]


def _finite_loss(loss: Any) -> float | None:
    return loss if isinstance(loss, int | float) and abs(loss) < 1e308 else None


def _exact_point(space: SearchSpace, config: Config) -> Point | None:
    # Another task's config may be malformed in ways that this space's own never are.
    with contextlib.suppress(LookupError, TypeError, ValueError):
        point = space.to_point(config)
        if point is not None and isinstance(space, MultiTaskSpace):
            return space.validate(point)
        return point
    return None


class _NearestPoint:
    """Maps a config to each knob's nearest value, or to a random one if none is near."""

    def __init__(self, space: KnobSpace, rng: Random) -> None:
        self._space = space
        self._rng = rng
        self._nearest: dict[tuple[str, str], int | None] = {}
        self._repairs_left = _MAX_REPAIRS

    def __call__(self, config: Config) -> Point | None:
        knobs, constraints = self._space.knobs, self._space.constraints
        found = [self._position(name, config[name]) if name in config else None for name in knobs]
        if all(position is None for position in found):
            return None
        point = tuple(
            knob.draw(self._rng) if position is None else position
            for knob, position in zip(knobs.values(), found, strict=True)
        )
        # A constraint may raise on a point that an earlier one would have rejected.
        with contextlib.suppress(InputError):
            if constraints.hold(point):
                return point
            self._repairs_left -= 1
            return constraints.repair(point, self._rng) if self._repairs_left >= 0 else None
        return None

    def _position(self, name: str, value: Any) -> int | None:
        knob = self._space.knobs[name]
        try:
            if (position := knob.position(value)) is not None:
                return position
            if (key := (name, canonical(value))) not in self._nearest:
                self._nearest[key] = _nearest(knob, value)
        except (TypeError, ValueError):
            return None
        return self._nearest[key]


def _nearest(knob: Knob, value: Any) -> int | None:
    """The position of the nearest number, or list of numbers, on a signed log scale."""
    if (wanted := _signed_logs(value)) is None:
        return None
    gaps = {}
    for position in knob.evenly_spaced(_SEARCHED_VALUES):
        offered = _signed_logs(knob.value(position))
        if offered is not None and len(offered) == len(wanted):
            gaps[position] = math.dist(wanted, offered)
    best = min(gaps, key=gaps.__getitem__, default=None)
    return best if best is not None and gaps[best] < math.inf else None


def _signed_logs(value: Any) -> list[float] | None:
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, int | float) for item in items):
        return None
    return [math.log(abs(item) + 1) * (1 if item > 0 else -1) for item in items]
