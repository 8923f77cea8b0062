"""Finds the few configs that are worth trying at each workload, and what each of them promises."""

import itertools
import math
from collections.abc import Sequence
from random import Random

import numpy as np

from aiotune.search.joint.member import Candidate, Member
from aiotune.search.strategies.base import affordable_sample
from aiotune.search.surrogate.gp import Array, log_expected_improvement
from aiotune.search.surrogate.workload_model import WorkloadModel

_SHARED_RANDOM = 96  # Random configs, which are scored at every workload of a round.
_OWN_RANDOM = 2
_MIN_STEPS, _STEPS_PER_ROUND = 12, 400  # Neighbours that are made for each workload, and for all.
_STEPS_PER_REPAIR = 12  # Only one step in so many is repaired if it is invalid, which is slow.
_CLIMBS = 2  # Times that neighbours of the best predicted configs are added.
_BEST, _BEST_BUILT, _OTHERS = 16, 8, 12  # A shortlist: by the mean; built ones by it; at random.
_MAX_PENDING = 32
_MIN_VARIANCE = 1e-12
_RETRY_DECAY = 0.6  # Each failure makes a workload at which nothing has worked promise this much.


class Shortlist:
    """Candidates for one workload, with their joint posterior.

    A pending one is assumed to turn out as predicted, as in `CandidatePool`.
    """

    def __init__(
        self, member: Member, candidates: list[Candidate], means: Array, covariance: Array
    ) -> None:
        self.member, self.candidates = member, candidates
        self._means, self._covariance = means, covariance
        self._chances = np.array([candidate.chance for candidate in candidates])
        self._available = np.ones(len(candidates), bool)
        self._best = 0.0
        for at, candidate in enumerate(candidates):
            if candidate.key in member.pending:
                self._condition_on(at)
        self._score()

    def take(self, candidate: Candidate) -> None:
        if candidate in self.candidates:
            self._condition_on(self.candidates.index(candidate))
            self._score()

    def best(self, run: float, build: float) -> tuple[float, Candidate | None]:
        """The greatest log of weighted expected improvement for each second, and who has it."""
        if not self._available.any():
            return -math.inf, None
        seconds = [run + build * (not candidate.built) for candidate in self.candidates]
        scores = np.where(self._available, self._gains - np.log(seconds), -np.inf)
        return float(scores.max()), self.candidates[scores.argmax()]

    def remaining(self, n: int) -> list[Candidate]:
        order = np.argsort(-self._gains, kind="stable")
        return [self.candidates[at] for at in order if self._available[at]][:n]

    def _score(self) -> None:
        if self.member.best is None:
            gains = self._means.min(initial=np.inf) - self._means
            gains += len(self.member.known) * math.log(_RETRY_DECAY)
        else:
            std = np.sqrt(self._covariance.diagonal().clip(_MIN_VARIANCE))
            gains = log_expected_improvement(self._best - self._means, std)
        self._gains = gains + np.log(self._chances * max(self.member.weight, 1e-300))

    def _condition_on(self, at: int) -> None:
        column = self._covariance[at]
        self._covariance = self._covariance - np.outer(
            column, column / max(column[at], _MIN_VARIANCE)
        )
        self._available[at] = False
        self._best = min(self._best, float(self._means[at]))


def make_shortlists(
    model: WorkloadModel, members: Sequence[Member], proven: Sequence[Candidate], rng: Random
) -> list[Shortlist]:
    """Score shared configs at every member, then climb from each member's best by its own moves.

    Whether a member allows a shared config is asked only once that config ranks high there.
    """
    count = max(_OWN_RANDOM, _SHARED_RANDOM // len(members))
    drawn = [m.candidates(affordable_sample(m.space, count, rng)) for m in members]
    shared = [*proven, *[candidate for some in drawn for candidate in some][:_SHARED_RANDOM]]
    steps = max(_MIN_STEPS, _STEPS_PER_ROUND // len(members))
    means: list[dict[Candidate, float]] = [{} for _ in members]
    firsts = [
        [*shared, *own, *m.promising, *_neighbours(m, m.top(3), steps, rng)]
        for m, own in zip(members, drawn, strict=True)
    ]
    _add_means(model, members, firsts, means)
    for _ in range(_CLIMBS):
        nearby = [
            _neighbours(m, _allowed(m, sorted(scored, key=scored.__getitem__), 2), steps // 2, rng)
            for m, scored in zip(members, means, strict=True)
        ]
        _add_means(model, members, nearby, means)
    chosen = [_choose(m, scored, rng) for m, scored in zip(members, means, strict=True)]
    encoded = model.encode([candidate.inputs for some in chosen for candidate in some])
    sizes = [len(some) for some in chosen]
    columns = np.arange(sum(sizes))
    all_means = model.means(np.repeat([m.index for m in members], sizes), encoded, columns)
    return [
        Shortlist(m, some, all_means[at], model.covariance(m.index, encoded[at]))
        for m, some, at in zip(members, chosen, np.split(columns, np.cumsum(sizes)), strict=False)
    ]


def _neighbours(
    member: Member, parents: Sequence[Candidate], n: int, rng: Random
) -> list[Candidate]:
    points = list(filter(None, map(member.point, parents)))
    starts = itertools.islice(itertools.cycle(points), n)
    steps = (
        member.space.moves.step(start, rng, repair=at % _STEPS_PER_REPAIR == 0)
        for at, start in enumerate(starts, 1)
    )
    return member.candidates(list(dict.fromkeys(filter(None, steps))))


def _add_means(
    model: WorkloadModel,
    members: Sequence[Member],
    offered: Sequence[Sequence[Candidate]],
    means: Sequence[dict[Candidate, float]],
) -> None:
    new = [
        [c for c in dict.fromkeys(some) if c.key not in member.known and c not in scored]
        for member, some, scored in zip(members, offered, means, strict=True)
    ]
    encoded = model.encode([candidate.inputs for some in new for candidate in some])
    indices = np.repeat([member.index for member in members], [len(some) for some in new])
    predicted = iter(model.means(indices, encoded, np.arange(len(indices))).tolist())
    for some, scored in zip(new, means, strict=True):
        scored.update(zip(some, predicted, strict=False))


def _choose(member: Member, means: dict[Candidate, float], rng: Random) -> list[Candidate]:
    ranked = sorted(means, key=means.__getitem__)
    better_half = ranked[: len(ranked) // 2]
    chosen = [
        *list(member.pending.values())[-_MAX_PENDING:],
        *_allowed(member, ranked, _BEST),
        *_allowed(member, [candidate for candidate in ranked if candidate.built], _BEST_BUILT),
        *_allowed(member, rng.sample(better_half, min(len(better_half), _OTHERS)), _OTHERS),
    ]
    return list(dict.fromkeys(chosen))


def _allowed(member: Member, ranked: Sequence[Candidate], n: int) -> list[Candidate]:
    allowed = []
    for candidate in ranked:
        if member.point(candidate) is not None:
            allowed.append(candidate)
            if len(allowed) == n:
                break
    return allowed
