"""The entry to constraint propagation, for components whose valid points are too rare to hit."""

import functools
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count, islice
from random import Random

from aiotune.core.errors import InputError
from aiotune.space.constraint import Constraint
from aiotune.space.knobs import Knob
from aiotune.space.solver import search
from aiotune.space.solver.backtracking import Positions, SearchLevel, backtrack, order_knobs
from aiotune.space.solver.lowering import Lowering
from aiotune.space.solver.network import ConstraintNetwork
from aiotune.space.solver.search import MetropolisSampler

_HARD_WORK = 40_000
_HARD_DIVES = 10
_STUCK_DEAD_ENDS = 200  # After this many in a row, a walk takes random draws too.

_DEAD_ENDS_PER_PATH = 4  # After every so many, a draw is tried on one path through a function.
_DEAD_ENDS_IN_A_PATH = 24  # That draw gives up after this many.
_KEPT_PATHS = 64
_ENOUGH_PATHS, _NEW_PATH_SHARE = 12, 0.2  # With that many known, this share of paths are new.
_BACKTRACK_TRIES = 256
_MAX_LEAD = 3


class PropagationSolver:
    """Samples, enumerates, repairs and refutes the points of one component."""

    def __init__(self, knobs: Mapping[str, Knob], constraints: Sequence[Constraint]) -> None:
        self._network = ConstraintNetwork(knobs, constraints, Lowering(knobs))
        self._setup_work = self._network.work
        self._policy = SamplingPolicy(self._network)

    @property
    def has_searched_hard(self) -> bool:
        """Whether the effort so far would pay for many dives, even in a large network."""
        one_dive = len(self._network.readers) * self._network.size
        return self._network.work - self._setup_work >= _HARD_WORK + _HARD_DIVES * one_dive

    def attempts(self, rng: Random) -> Iterator[Positions | None]:
        return self._policy.attempts(rng)

    def walk(self) -> Iterator[Positions | None]:
        """Every valid point once. While the search is stuck in a subtree, draws fill in."""
        policy, rng = SamplingPolicy(self._network), Random(0)
        draws = chain.from_iterable(chain(policy.attempts(rng), [None]) for _ in count())
        given: set[tuple[int, ...]] = set()
        dead_ends = 0
        for found in search.walk(self._network):
            dead_ends = 0 if found else dead_ends + 1
            if dead_ends > _STUCK_DEAD_ENDS:
                found = next(draws, None)
            if found is None or (point := tuple(found.values())) in given:
                yield None
            else:
                given.add(point)
                yield found

    def nearby(self, positions: Mapping[str, int], keep: str, rng: Random) -> Positions | None:
        return search.nearby(self._network, positions, keep, rng)

    def satisfiable(
        self, parts: Iterable[tuple[Iterable[str], Sequence[Constraint]]], seconds: float
    ) -> bool | None:
        """Whether each independent part, with only some of the constraints, has a valid point."""
        networks = [ConstraintNetwork(*part, self._network.lowering) for part in parts]
        if any(network.root is None for network in networks):
            return False
        deadline = time.monotonic() + seconds
        searches = deque(search.dives(network, Random(0)) for network in networks)
        while searches:
            try:
                found = next(searches[0])
            except StopIteration:
                return False
            except InputError:  # A constraint raised, as the one that guarded it was dropped.
                return True
            if found:
                searches.popleft()
            elif time.monotonic() > deadline:
                return None
            searches.rotate()
        return True


class SamplingPolicy:
    """Shares a draw's effort between propagation and two remedies for hard functions.

    A function with too many paths to reason about is simple along any one of them. A function
    that can only be called is tested sooner by plain backtracking.
    """

    def __init__(self, network: ConstraintNetwork) -> None:
        self._network = network
        self._sampler = MetropolisSampler(network)
        self._path_samplers: list[MetropolisSampler] = []
        self._seen_on_paths: set[tuple[int, ...]] = set()
        self._backtrack_lead = 0
        """How many more recent points came from backtracking than not. It sets its share."""

    def attempts(self, rng: Random) -> Iterator[Positions | None]:
        """None at each dead end, then one valid point. No point means that there is none."""
        network = self._network
        backtrack_first = network.has_calls and self._backtrack_lead >= 0
        if backtrack_first and (found := self._by_backtracking(rng)):
            yield found
            return
        counted_work = network.work
        for dead_ends, found in enumerate(self._sampler.attempts(rng)):
            if found is None and dead_ends % _DEAD_ENDS_PER_PATH == 0:
                found = self._on_new_path(rng) or self._on_known_path(rng)
                # A path may hold few points, and its repeats would pass for an exhausted space.
                if found is not None and tuple(found.values()) in self._seen_on_paths:
                    found = None
                elif found is not None:
                    self._seen_on_paths.add(tuple(found.values()))
            if found is not None:
                self._backtrack_lead = max(self._backtrack_lead - 1, -_MAX_LEAD)
                yield found
                return
            while network.has_calls and network.work > counted_work + self._work_per_backtrack:
                counted_work += self._work_per_backtrack
                if found := self._by_backtracking(rng):
                    yield found
                    return
                yield None
            yield None

    def _by_backtracking(self, rng: Random) -> Positions | None:
        tries = _BACKTRACK_TRIES << max(self._backtrack_lead, 0)
        if found := _first(backtrack(self._levels, rng), tries):
            self._backtrack_lead = min(self._backtrack_lead + 1, _MAX_LEAD)
        return found

    @property
    def _work_per_backtrack(self) -> int:
        """The work of propagation between two rounds of plain backtracking."""
        return 2 * _BACKTRACK_TRIES << max(-self._backtrack_lead, 0)

    @functools.cached_property
    def _levels(self) -> list[SearchLevel]:
        knobs = {name: encoding.knob for name, encoding in self._network.encodings.items()}
        return order_knobs(knobs, self._network.constraints)

    def _on_new_path(self, rng: Random) -> Positions | None:
        if rng.random() > max(_NEW_PATH_SHARE, 1 - len(self._path_samplers) / _ENOUGH_PATHS):
            return None
        if not (rules := self._network.lowering.random_path_rules(self._network.constraints, rng)):
            return None
        narrower = self._network.assuming(rules)
        sampler = MetropolisSampler(narrower)
        if found := _first(sampler.attempts(rng), _DEAD_ENDS_IN_A_PATH):
            self._path_samplers = [*self._path_samplers[1 - _KEPT_PATHS :], sampler]
        self._network.work = narrower.work
        return found

    def _on_known_path(self, rng: Random) -> Positions | None:
        if not self._path_samplers:
            return None
        return _first(rng.choice(self._path_samplers).attempts(rng), _DEAD_ENDS_IN_A_PATH)


def _first(attempts: Iterator[Positions | None], max_attempts: int) -> Positions | None:
    return next(filter(None, islice(attempts, max_attempts)), None)
