"""What the joint search knows of each workload and of each config."""

import contextlib
import functools
import heapq
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, canonical
from aiotune.search.knob_space import KnobPoint, KnobSpace
from aiotune.search.protocols import SearchSpace
from aiotune.search.registry import guided_search
from aiotune.search.strategies.base import BaseStrategy
from aiotune.search.strategies.random_grid import shuffled
from aiotune.search.warm_start import HintedConfigs, adapt_hints, best_hints

_MAX_LOSSES = 600  # Beyond this many results, a member keeps its best and a sample of the rest.
_MAX_CACHED = 1024  # Answers to whether a member allows a config.
_INITIAL_HINTS = 2


@dataclass(eq=False)
class Candidate:
    """A config, with what became of it at all workloads."""

    config: Config
    key: str
    inputs: Config  # What the model sees: the config, and the user's features of it.
    built: bool = False  # Whether a trial of it has been started.
    passes: int = 0
    failures: int = 0

    @property
    def chance(self) -> float:
        """The estimated probability that it passes at one more workload."""
        return (self.passes + 1) / (self.passes + 1 + 2 * self.failures)


class Catalogue:
    """Gives one `Candidate` for equal configs, whichever workloads they come from."""

    def __init__(self) -> None:
        # Most candidates are scored once and never tried, and so need not be kept.
        self._candidates = weakref.WeakValueDictionary[str, Candidate]()
        self._tried: set[Candidate] = set()

    def get(self, config: Config) -> Candidate:
        if (found := self._candidates.get(key := canonical(config))) is None:
            found = self._candidates[key] = Candidate(config, key, config)
        return found

    def mark_built(self, candidate: Candidate) -> None:
        candidate.built = True
        self._tried.add(candidate)


class Member:
    """One workload of a group. One that has no space only lends its results to the model."""

    def __init__(
        self,
        index: int,
        workload: Mapping[str, Any],
        catalogue: Catalogue,
        rng: Random,
        make_space: Callable[[], SearchSpace] | None = None,
        weight: float = 1.0,
        hints: HintedConfigs = (),
    ) -> None:
        self.index, self.workload, self.weight, self.hints = index, workload, weight, hints
        self._catalogue, self._rng, self._make_space = catalogue, rng, make_space
        self.known: set[str] = set()  # The keys of the configs that are measured or pending.
        self.pending: dict[str, Candidate] = {}
        self.losses: dict[Candidate, float | None] = {}
        self.best: Candidate | None = None
        self.promising: list[Candidate] = []  # What was left of its last shortlist.
        self.priority = math.inf  # What its best candidate promised, when last scored.
        self.last_round = 0
        self.own_search: BaseStrategy | None = None
        self._best_loss = math.inf
        self._points: dict[str, KnobPoint | None] = {}

    @functools.cached_property
    def space(self) -> KnobSpace:
        assert self._make_space is not None
        space = self._make_space()
        assert isinstance(space, KnobSpace)
        return space

    def start(self, candidate: Candidate) -> None:
        self._catalogue.mark_built(candidate)
        self.known.add(candidate.key)
        self.pending[candidate.key] = candidate
        if self.own_search and (point := self.point(candidate)):
            self.own_search.exclude([point])

    def tell(self, candidate: Candidate, loss: float | None) -> None:
        self.known.add(candidate.key)
        self.pending.pop(candidate.key, None)
        self.losses[candidate] = loss
        if loss is not None and loss < self._best_loss:
            self.best, self._best_loss = candidate, loss
        if self.own_search and (point := self.point(candidate)):
            self.own_search.tell([(point, loss)])
        if len(self.losses) > _MAX_LOSSES:
            kept = set(self.top(_MAX_LOSSES // 3))
            kept.update(self._rng.sample(list(self.losses), _MAX_LOSSES // 2))
            self.losses = {tried: loss for tried, loss in self.losses.items() if tried in kept}

    def top(self, n: int) -> list[Candidate]:
        passed = {tried: loss for tried, loss in self.losses.items() if loss is not None}
        return heapq.nsmallest(n, passed, key=passed.__getitem__)

    def point(self, candidate: Candidate) -> KnobPoint | None:
        """The config's point in this workload's space, or None if it is not valid here."""
        if candidate.key not in self._points:
            if len(self._points) >= _MAX_CACHED:
                self._points.clear()
            self._points[candidate.key] = self._valid_point(candidate.config)
        return self._points[candidate.key]

    def can_try(self, candidate: Candidate) -> bool:
        return candidate.key not in self.known and self.point(candidate) is not None

    def candidates(self, points: Sequence[Any]) -> list[Candidate]:
        """The candidates for those of some valid points that this workload has not tried."""
        found = (self.candidate(point) for point in points)
        return [candidate for candidate in found if candidate.key not in self.known]

    def candidate(self, point: Any) -> Candidate:
        candidate = self._catalogue.get(self.space.to_config(point))
        if candidate.inputs is candidate.config and (user := self.space.user_features):
            numbers = user.rows([point])[0].tolist()
            candidate.inputs = candidate.config | {f"feature {i}": x for i, x in enumerate(numbers)}
        return candidate

    def next_hint(self) -> Candidate | None:
        return next(filter(self.can_try, self._best_hints), None)

    def next_random(self) -> Candidate | None:
        """None means that every config is known."""
        drawn = map(self.candidate, self._shuffled)
        return next((candidate for candidate in drawn if candidate.key not in self.known), None)

    def start_own_search(self, others: Sequence["Member"]) -> BaseStrategy:
        """The search of this workload alone, with the results of `others` as further hints."""
        lent = [[(tried.config, loss) for tried, loss in other.losses.items()] for other in others]
        hints = adapt_hints(self.space, [*self.hints, *lent], self._rng)
        self.own_search = search = guided_search(self.space, self._rng, hints)
        results = ((self.point(tried), loss) for tried, loss in self.losses.items())
        search.tell([(point, loss) for point, loss in results if point])
        search.exclude(list(filter(None, map(self.point, self.pending.values()))))
        return search

    @functools.cached_property
    def _best_hints(self) -> list[Candidate]:
        hints = adapt_hints(self.space, self.hints, self._rng)
        return [self.candidate(point) for point in best_hints(hints, _INITIAL_HINTS)]

    @functools.cached_property
    def _shuffled(self) -> Iterator[Any]:
        return shuffled(self.space, self._rng)

    def _valid_point(self, config: Config) -> KnobPoint | None:
        if config.keys() == self.space.knobs.keys() and (point := self.space.to_point(config)):
            # A constraint may raise on a point that an earlier one would have rejected.
            with contextlib.suppress(InputError):
                return point if self.space.constraints.hold(point) else None
        return None
