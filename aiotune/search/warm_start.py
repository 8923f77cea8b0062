"""Brings results from another device, shape or version of a task into this task's space."""

import contextlib
import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from random import Random
from typing import Any

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, canonical
from aiotune.search.knob_space import KnobSpace
from aiotune.search.protocols import MultiTaskSpace, Observation, Point, SearchSpace, WarmStart
from aiotune.space.knobs import Knob

HintedConfigs = Sequence[Sequence[tuple[Config, float | None]]]

_MENDED = 100
_SETTLED = 4
_SEARCHED_VALUES = 1024


def adapt(space: SearchSpace, sources: HintedConfigs, rng: Random) -> WarmStart:
    """Each source's outcomes as valid points, the best first. What cannot be used is left out."""
    adapted = []
    for source in sources:
        usable = [(config, _loss(loss)) for config, loss in source if isinstance(config, Mapping)]
        usable.sort(key=lambda hint: math.inf if hint[1] is None else hint[1])
        if isinstance(space, MultiTaskSpace):
            usable = usable[:_SETTLED]  # Settling is slow, and the shared model learns elsewhere.
        convert = _Snapper(space, rng) if isinstance(space, KnobSpace) else _exact(space)
        outcomes: dict[Point, float | None] = {}
        for config, loss in usable:
            if (point := convert(config)) is not None:
                outcomes.setdefault(point, loss)
        if any(loss is not None for loss in outcomes.values()):
            adapted.append(list(outcomes.items()))
    return adapted


def best_hinted(hints: WarmStart, n: int) -> list[Point]:
    """The best of each source in turn."""
    turns = itertools.zip_longest(*(_best(source, n) for source in hints))
    points = (point for turn in turns for point in turn if point is not None)
    return list(dict.fromkeys(points))[:n]


def _best(source: Sequence[Observation], n: int) -> list[Point]:
    worked = [(point, loss) for point, loss in source if loss is not None]
    return [point for point, _ in heapq.nsmallest(n, worked, key=lambda pair: pair[1])]


def _loss(loss: Any) -> float | None:
    return loss if isinstance(loss, int | float) and abs(loss) < 1e308 else None


def _exact(space: SearchSpace) -> Callable[[Config], Point | None]:
    def convert(config: Config) -> Point | None:
        # Another task's config may be amiss in ways that the space's own never are.
        with contextlib.suppress(LookupError, TypeError, ValueError):
            point = space.to_point(config)
            if point is not None and isinstance(space, MultiTaskSpace):
                return space.settle(point)
            return point
        return None

    return convert


class _Snapper:
    """Takes the nearest value of each knob, and a random one where a config gives no clue."""

    def __init__(self, space: KnobSpace, rng: Random) -> None:
        self._space = space
        self._rng = rng
        self._nearest: dict[tuple[str, str], int | None] = {}
        self._mends_left = _MENDED

    def __call__(self, config: Config) -> Point | None:
        knobs, rules = self._space.knobs, self._space.rules
        found = [self._position(name, config[name]) if name in config else None for name in knobs]
        if all(position is None for position in found):
            return None
        point = tuple(
            self._rng.randrange(knob.size) if position is None else position
            for knob, position in zip(knobs.values(), found, strict=True)
        )
        # A constraint may rely on an earlier one to keep such a point from it.
        with contextlib.suppress(InputError):
            if rules.hold(point):
                return point
            self._mends_left -= 1
            return rules.mended(point, self._rng) if self._mends_left >= 0 else None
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
    """The position of the most alike number, or list of numbers."""
    if _logs(value) is None:
        return None
    gap = functools.partial(_gap, knob, value)
    count = min(knob.size, _SEARCHED_VALUES)
    positions: Iterable[int] = ((knob.size - 1) * at // max(count - 1, 1) for at in range(count))
    best = min(positions, key=gap)
    return best if gap(best) < math.inf else None


def _gap(knob: Knob, value: Any, position: int) -> float:
    wanted, offered = _logs(value), _logs(knob.value(position))
    if wanted is None or offered is None or len(wanted) != len(offered):
        return math.inf
    return math.dist(wanted, offered)


def _logs(value: Any) -> list[float] | None:
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, int | float) for item in items):
        return None
    return [math.log(abs(item) + 1) * (1 if item > 0 else -1) for item in items]
