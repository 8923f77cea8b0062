"""`xgb` for continuous knobs, several objectives or limits: Gaussian processes of the values.

`bayesian` learns ranks, which suit one rough cost over discrete knobs. A continuous optimum, a
hypervolume and a limit's threshold all need the values themselves.

Expected improvement seldom leaves a basin, so with one objective two more kinds of pick take turns
with it. A *probe* moves one knob of the best config far. And once the search has converged, most
picks go to a *restart*: a second search, to which the basins found so far look flat. Judge a change
with benchmarks/search_vs_optuna.py.
"""

import heapq
import itertools
import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from random import Random
from typing import TYPE_CHECKING, Any, cast

from aiotune.core.pareto import non_dominated
from aiotune.search.knob_space import KnobPoint, KnobSpace
from aiotune.search.protocols import Observation, Outcome, Point, WarmStart
from aiotune.search.strategies.base import BaseStrategy
from aiotune.search.warm_start import best_hints

if TYPE_CHECKING:
    from aiotune.search.surrogate.outcome_model import ModelInputs
    from aiotune.search.surrogate.proposal import ProposalSearch

_INITIAL_POINTS, _INITIAL_POINTS_WITH_HINTS = 10, 6
_MIN_RESULTS = 4  # Needed for the first fit.
_PARENTS = 3  # Measured points whose neighbours are scored.
_SEEDS = 48  # So are this many of the best hints, and of the last search's leaders.
_TRIALS_PER_REUSE, _MAX_REUSES = 120, 8  # Late in a run, several picks share one search.
# The cost is cubic in the results. Past the most, those kept are the first, which lie far apart,
# the best, the latest, and others at random to fill up.
_MAX_RESULTS, _KEPT, _FIRST, _BEST, _LATEST = 200, 180, 12, 110, 20
_MAX_PENDING = 64

# A search has converged when this many picks, and one more for each knob, have together gained
# less than this share of the way from a typical loss to the best.
_PATIENCE, _PROGRESS = 4, 0.01
_BASIN_RADIUS = 2.5  # In lengthscales.
_MAX_COVERED = 0.7  # No restart is held if the basins hold a larger share of the first results.
_MAX_OPTIMA = 32
_RESTART_TURNS = 4  # The first search keeps one of every so many picks.
# Probes begin at this trial, and come every few picks; more rarely while they gain nothing.
_FIRST_PROBE, _FREQUENT_PROBES, _RARE_PROBES = 22, 3, 10
_DRAWS, _FAR = 8, 0.2  # A probe's draws, and the least `Moves.distance` that counts.

_Outcomes = Mapping[KnobPoint, Outcome]


class GaussianSearch(BaseStrategy):
    def __init__(self, space: KnobSpace, rng: Random, hints: WarmStart = ()) -> None:
        super().__init__(space, rng, hints)
        self._knob_space = space
        self._hints = hints
        self._initial_points = _INITIAL_POINTS_WITH_HINTS if hints else _INITIAL_POINTS
        self._outcomes: dict[Any, Outcome] = {}
        self._first: _Optimiser | None = None
        self._restart: _Optimiser | None = None
        self._optima: list[KnobPoint] = []
        self._before_restart: set[KnobPoint] = set()
        self._probe_axes = deque(rng.sample(space.moves.axes, len(space.moves.axes)))
        self._probes: set[Point] = set()
        self._next_probe, self._vain_probes = _FIRST_PROBE, 0
        self._best_loss = math.inf

    def tell(self, observations: Sequence[Observation]) -> None:
        self.tell_outcomes([(point, Outcome.of(loss)) for point, loss in observations])

    def tell_outcomes(self, outcomes: Sequence[tuple[Point, Outcome]]) -> None:
        super().tell([(point, outcome.loss) for point, outcome in outcomes])
        self._outcomes.update(outcomes)
        if len(self._outcomes) > _MAX_RESULTS:
            points = list(self._outcomes)
            best = _best(self._outcomes, _BEST, self._rng)
            kept = {*points[:_FIRST], *best, *points[-_LATEST:]}
            rest = [point for point in points if point not in kept]
            kept.update(self._rng.sample(rest, _KEPT - len(kept)))
            self._outcomes = {point: self._outcomes[point] for point in points if point in kept}

    def _learn(self, point: Point, loss: float) -> None:
        if loss < self._best_loss:
            self._best_loss = loss
            self._vain_probes *= point not in self._probes
        self._probes.discard(point)

    def _propose(self) -> Point | None:
        too_few = len(self._known) < self._initial_points or len(self._outcomes) < _MIN_RESULTS
        if too_few or len(set(self._outcomes.values())) < 2:
            return self._space_filling_point()
        if self._first is None:
            # NumPy is imported after the first results, so as not to delay those.
            from aiotune.search.surrogate.outcome_model import ModelInputs

            encoder = ModelInputs(self._knob_space, self._hints, [*self._outcomes], self._rng)
            seeds: list[Any] = best_hints(self._hints, _SEEDS)
            self._first = _Optimiser(self._knob_space, encoder, seeds, self._rng)
        pending: list[Any] = list(self._pending)[-_MAX_PENDING:]
        optimiser, outcomes = self._first, cast(_Outcomes, self._outcomes)
        if any(
            len(result.losses) == 1 and not result.is_over_limit for result in outcomes.values()
        ):
            if len(self._known) >= self._next_probe and (probe := self._probe(optimiser, pending)):
                return probe
            optimiser, outcomes = self._take_turns(optimiser)
        return optimiser.propose(outcomes, pending, self._known, len(self._losses))

    def _probe(self, first: "_Optimiser", pending: list[KnobPoint]) -> KnobPoint | None:
        """The best config with one knob drawn anew: of a few draws, the one that scores best."""
        space, rng, (best,) = self._knob_space, self._rng, _best(self._outcomes, 1, self._rng)
        self._probe_axes.rotate()
        axis = self._probe_axes[0]
        knob = list(space.knobs.values())[axis]
        moved = (space.constraints.move(best, axis, knob.draw(rng), rng) for _ in range(_DRAWS))
        far = [point for point in moved if point and space.moves.distance(point, best) > _FAR]
        search = first.candidates(self._outcomes, pending, self._known, len(self._losses))
        self._vain_probes += 1
        is_vain = self._vain_probes > _PATIENCE + len(self._probe_axes)
        self._next_probe = len(self._known) + (_RARE_PROBES if is_vain else _FREQUENT_PROBES)
        if chosen := search.best(1, far):
            self._probes.add(chosen[0])
        return chosen[0] if chosen else None

    def _take_turns(self, first: "_Optimiser") -> tuple["_Optimiser", _Outcomes]:
        """The search that picks next, and the results as it sees them."""
        outcomes = self._outcomes
        losses = (outcome.loss for outcome in outcomes.values() if outcome.loss is not None)
        typical = statistics.median(itertools.islice(losses, _FIRST))
        if not first.has_converged(outcomes, typical):
            self._restart = None
            return first, outcomes
        if len(self._known) % _RESTART_TURNS == 0:
            return first, outcomes
        optima = [*self._optima, *_best(outcomes, 1, self._rng)]
        near = first.model.distances([*outcomes], optima) < _BASIN_RADIUS
        if near[:_FIRST].mean() > _MAX_COVERED:
            return first, outcomes
        if self._restart is None:
            self._restart = _Optimiser(self._knob_space, first.model.encoder, [], self._rng)
            self._before_restart = set(outcomes)
        flattened = {}
        for (point, outcome), is_near in zip(outcomes.items(), near, strict=True):
            if not (is_near and outcome.losses and outcome.losses[0] < typical):
                flattened[point] = outcome
            # A cluster of equal losses would make the whole space seem flat.
            elif point in optima or point not in self._before_restart:
                flattened[point] = Outcome((typical,), outcome.excesses)
        restart = self._restart
        if restart.has_converged(flattened, typical):
            self._optima = [*optima[-_MAX_OPTIMA:], *_best(flattened, 1, self._rng)]
            self._restart = None
        return restart, flattened


class _Optimiser:
    """One run of Bayesian optimisation: its model, its leading candidates and its progress."""

    def __init__(
        self, space: KnobSpace, encoder: "ModelInputs", seeds: list[KnobPoint], rng: Random
    ) -> None:
        from aiotune.search.surrogate.outcome_model import OutcomeModel

        self._space, self._seeds, self._rng = space, seeds, rng
        self.model = OutcomeModel(encoder)
        self._reuses_left = 0
        self._last_gain = math.inf  # The best loss when it last made progress,
        self._picks = 0  # and its picks since then.

    def candidates(
        self, outcomes: _Outcomes, pending: list[KnobPoint], known: set[Point], told: int
    ) -> "ProposalSearch":
        from aiotune.search.surrogate.proposal import ProposalSearch

        self.model.update(outcomes, pending, told)
        return ProposalSearch(self._space, self.model, known, self._rng)

    def propose(
        self, outcomes: _Outcomes, pending: list[KnobPoint], known: set[Point], told: int
    ) -> KnobPoint | None:
        search = self.candidates(outcomes, pending, known, told)
        self._reuses_left -= 1
        if self._reuses_left < 0 or not search.best(1, self._seeds):
            self._reuses_left = min(told // _TRIALS_PER_REUSE, _MAX_REUSES)
            search.search(_best(outcomes, _PARENTS, self._rng), self._seeds)
        self._seeds = search.best(_SEEDS)
        self._picks += 1
        return self._seeds[0] if self._seeds else None

    def has_converged(self, outcomes: _Outcomes, typical: float) -> bool:
        best = min(outcome.loss for outcome in outcomes.values() if outcome.loss is not None)
        if self._last_gain - best > _PROGRESS * abs(typical - best):
            self._last_gain, self._picks = best, 0
        return self._picks >= _PATIENCE + len(self._space.moves.axes)


def _best(outcomes: _Outcomes, n: int, rng: Random) -> list[KnobPoint]:
    """The best points; of a larger front, a sample. Until one passes, the nearest to passing."""
    passed = [point for point, outcome in outcomes.items() if outcome.loss is not None]
    if not passed:
        over = (point for point, outcome in outcomes.items() if outcome.is_over_limit)
        return heapq.nsmallest(n, over, key=lambda point: max(outcomes[point].excesses))
    if len(outcomes[passed[0]].losses) == 1:
        return heapq.nsmallest(n, passed, key=lambda point: outcomes[point].losses)
    front = non_dominated([outcomes[point].losses for point in passed])
    return [passed[index] for index in rng.sample(front, min(n, len(front)))]
