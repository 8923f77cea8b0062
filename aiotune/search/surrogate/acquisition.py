"""The acquisition function, expected improvement, and its optimisation. The notation is `gp`'s.

`find_candidates` searches the space for points that score well, once a round. `CandidatePool`
then picks among those, and keeps the posterior up to date with each pick and each result.
"""

import heapq
from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import Any

import numpy as np

from aiotune.search.encoding import MAX_TABULATED
from aiotune.search.knob_space import KnobPoint, KnobSpace
from aiotune.search.protocols import Features, Point, SearchSpace
from aiotune.search.strategies.base import affordable_sample
from aiotune.search.surrogate.ensemble import EncodedPoints, Surrogate
from aiotune.search.surrogate.gp import Array, amplitude, log_expected_improvement
from aiotune.search.surrogate.target_transform import to_targets

_MAX_PICKS = 96  # Rows kept free in the factor. A round ends when they are used up.
_TREE_SHARE = 0.2  # The trees' share of the predicted mean. The process has the rest.
_MIN_VARIANCE = 1e-5  # Rounding in float32 can make a variance negative.
_STD_FACTORS = (1.0, 1.0, 0.3)  # For successive picks: every third exploits the best region.
_RANDOM_CANDIDATES, _MAX_CANDIDATES = 80, 500  # Drawn, and kept in all, in each round.
_CHAINS, _STEPS = 128, 5  # AutoTVM's number of chains. Five steps did as well as six.
_NEAR_PROBABILITY = 0.6  # That a chain takes a short stride along a knob, and not any jump.
_STARTS_WIDENED = 6  # A large knob's domain has the alternatives to this many starting values.


class CandidatePool:
    """Candidates, and their posterior given the training points: measured ones and pending ones.

    A pending point is assumed to turn out as predicted (the "kriging believer"). That removes the
    variance around it, and so sends the next pick elsewhere. A pick adds one row to L^-1.
    """

    def __init__(
        self, model: Surrogate, training: Sequence[Point], losses: Mapping[Point, float]
    ) -> None:
        self._model = model
        self._training_points = list(training)
        self._training = model.encode_points(training)
        count = len(training)
        self._factor = np.zeros((count + _MAX_PICKS,) * 2)  # L^-1, with room to grow.
        self._factor[:count, :count] = self._training.inputs.inverse_cholesky(model.ard.noise)
        self._points: list[Point] = []
        self._candidates = self._training[np.arange(0)]
        self._v = np.empty((len(self._factor), 0), np.float32)  # A column for each candidate.
        self._variance = np.empty(0)
        self._available = np.empty(0, bool)
        self.observe(losses)

    @property
    def is_full(self) -> bool:
        return len(self._training_points) == len(self._factor)

    def observe(self, losses: Mapping[Point, float]) -> None:
        """Update the posterior mean. A training point that has no loss counts as pending."""
        targets = to_targets(np.array(list(losses.values())))
        by_point = dict(zip(losses, targets.tolist(), strict=True))
        target = np.array([by_point.get(point, np.nan) for point in self._training_points])
        pending, inverse = np.isnan(target), self._inverse_cholesky()
        residual = np.nan_to_num(target - self._training.prior_mean)
        if pending.any():  # Their posterior means are the values that minimise |L^-1 y|.
            free = inverse[:, pending]
            residual[pending] = -np.linalg.solve(free.T @ free, free.T @ (inverse @ residual))
        whitened = inverse @ residual
        self._amplitude = amplitude(whitened) * (len(target) + 2) / (np.sum(~pending) + 2)
        self._whitened = np.zeros(len(self._factor), np.float32)
        self._whitened[: len(target)] = whitened
        self._best = float((residual + self._training.prior_mean).max())

    def score(self, features: Features) -> Array:
        """The log of the expected improvement of any points."""
        encoded = self._model.encode(features)
        return self._score(encoded, *self._project(encoded))

    def extend(self, points: Sequence[Point]) -> None:
        if not points:
            return
        encoded = self._model.encode_points(points)
        v, variance = self._project(encoded)
        room = np.zeros((len(self._factor) - len(v), len(points)), np.float32)
        self._points += points
        self._candidates += encoded
        self._v = np.hstack([self._v, np.vstack([v, room])])
        self._variance = np.append(self._variance, variance)
        self._available = np.append(self._available, np.ones(len(points), bool))

    def best_remaining(self, n: int) -> list[Point]:
        order = np.argsort(-self._candidate_scores(), kind="stable")
        return [self._points[index] for index in order[: min(n, self._available.sum())]]

    def pick(self, known: set[Point]) -> Point | None:
        """Take the best candidate that is not known, and make it pending."""
        scores = self._candidate_scores(_STD_FACTORS[len(known) % len(_STD_FACTORS)])
        for _ in range(self._available.sum()):
            index = int(scores.argmax())
            self._available[index], scores[index] = False, -np.inf
            if self._points[index] not in known:
                self._condition_on(index)
                return self._points[index]
        return None

    def add_pending(self, point: Point) -> None:
        """Take account of a pick that was made elsewhere."""
        if point not in self._points:
            self.extend([point])
        index = self._points.index(point)
        self._available[index] = False
        self._condition_on(index)

    def _condition_on(self, index: int) -> None:
        """Make a candidate a training point, by one more step of the Cholesky factorisation."""
        count, chosen = len(self._training_points), self._candidates[np.array([index])]
        v = self._v[:count]
        chosen_v = v[:, index]
        std = (max(self._variance[index], 0) + self._model.ard.noise) ** 0.5
        covariance = chosen.inputs.covariance(self._candidates.inputs)[0]
        self._v[count] = (covariance - chosen_v @ v) / std
        self._variance -= self._v[count] ** 2
        self._factor[count, :count] = -(chosen_v @ self._inverse_cholesky()) / std
        self._factor[count, count] = 1 / std
        mean = chosen.prior_mean[0] + self._whitened[:count] @ chosen_v
        self._best = max(self._best, float(mean))
        self._training_points.append(self._points[index])
        self._training += chosen

    def _inverse_cholesky(self) -> Array:
        return self._factor[: len(self._training_points), : len(self._training_points)]

    def _project(self, encoded: EncodedPoints) -> tuple[Array, Array]:
        """Each point's v, and its posterior variance without the amplitude."""
        covariance = self._training.inputs.covariance(encoded.inputs)
        v = self._inverse_cholesky().astype(np.float32) @ covariance
        return v, encoded.inputs.variance() - np.einsum("ij,ij->j", v, v)

    def _candidate_scores(self, std_factor: float = 1.0) -> Array:
        v = self._v[: len(self._training_points)]
        scores = self._score(self._candidates, v, self._variance * std_factor**2)
        return np.where(self._available, scores, -np.inf)

    def _score(self, encoded: EncodedPoints, v: Array, variance: Array) -> Array:
        mean = encoded.prior_mean + self._whitened[: len(v)] @ v
        mean += _TREE_SHARE * (encoded.tree_mean - mean)
        std = np.sqrt(self._amplitude * np.maximum(variance, _MIN_VARIANCE))
        return log_expected_improvement(mean - self._best, std)


def find_candidates(
    space: SearchSpace,
    score: Callable[[Features], Array],
    parents: Sequence[Point],
    seeds: Sequence[Point],
    known: set[Point],
    rng: Random,
) -> list[Point]:
    """The best among `seeds`, the neighbours of `parents`, random points, and annealing from those.

    The effort is counted in steps, never in seconds, so that a search can be repeated exactly.
    """
    drawn = affordable_sample(space, _RANDOM_CANDIDATES, rng)
    distinct = dict.fromkeys([*seeds, *space.mutate(parents, rng), *drawn])
    points: list[Any] = [point for point in distinct if point not in known]
    if not points:
        return []
    scores = dict(zip(points, score(space.features(points)).tolist(), strict=True))
    if isinstance(space, KnobSpace):
        # Half of the chains start anywhere, so that they do not all reach one local optimum.
        starts = heapq.nlargest(_CHAINS // 2, points, key=scores.__getitem__)
        starts += rng.choices(points, k=len(starts))
        scores |= anneal(space, score, starts, _STEPS, rng)
    unknown = [point for point in scores if point not in known]
    return heapq.nlargest(_MAX_CANDIDATES, unknown, key=scores.__getitem__)


def anneal(
    space: KnobSpace,
    score: Callable[[Features], Array],
    starts: Sequence[KnobPoint],
    steps: int,
    rng: Random,
) -> dict[KnobPoint, float]:
    """Maximise `score` by simulated annealing, a chain from each start. Returns all that it scored.

    A step changes one knob of each chain. One that breaks a constraint leaves the chain in place.
    """
    encoder, chains = space.encoder, np.arange(len(starts))
    random = np.random.default_rng(rng.getrandbits(64))
    domains = [_domain(space, axis, starts, rng) for axis in encoder.varied]
    knob_domains = list(zip(encoder.varied, domains, strict=True))
    tables = [encoder.table(axis, domain) for axis, domain in knob_domains]
    sizes = np.array([len(domain) for domain in domains])
    picks = np.array([[domain.index(p[axis]) for p in starts] for axis, domain in knob_domains])
    points = list(starts)
    scores = np.array(score(encoder.look_up(tables, picks, points)), float)
    found = dict(zip(points, scores.tolist(), strict=True))
    first_temperature = (scores.max() - np.median(scores)) / 4
    knob_odds = np.log(sizes + 1) / np.log(sizes + 1).sum()
    for step, knobs in enumerate(random.choice(len(sizes), (steps, len(starts)), p=knob_odds)):
        near, side, length, acceptance = random.random((4, len(starts)))
        size = sizes[knobs]
        strides = np.where(side < 0.5, -1, 1) * np.maximum(size / 4, 1) ** length  # Log-uniform.
        jumps = np.where(near < _NEAR_PROBABILITY, strides, 1 + length * (size - 1))
        targets = (picks[knobs, chains] + jumps.astype(np.intp)) % size
        children = [
            space.constraints.try_move(point, encoder.varied[knob], domains[knob][target])
            for point, knob, target in zip(points, knobs.tolist(), targets.tolist(), strict=True)
        ]
        valid = [child for child in children if child is not None]
        if not valid:
            continue
        movers = np.flatnonzero([child is not None for child in children])
        moved = picks[:, movers]
        moved[knobs[movers], np.arange(len(movers))] = targets[movers]
        new_scores = score(encoder.look_up(tables, moved, valid))
        found.update(zip(valid, new_scores.tolist(), strict=True))
        temperature = first_temperature * (1 - step / steps) ** 2
        threshold = scores[movers] + temperature * np.log1p(-acceptance[movers])  # Metropolis.
        taken = np.flatnonzero(new_scores >= threshold)
        picks[:, movers[taken]], scores[movers[taken]] = moved[:, taken], new_scores[taken]
        for chain, index in zip(movers[taken].tolist(), taken.tolist(), strict=True):
            points[chain] = valid[index]
    return found


def _domain(space: KnobSpace, axis: int, starts: Sequence[KnobPoint], rng: Random) -> Sequence[int]:
    """The positions that chains may give a knob: all of a small one, else those near the starts.

    Chains hold indices into domains, since a position may not fit in 64 bits.
    """
    size = list(space.knobs.values())[axis].size
    if size <= MAX_TABULATED:
        return range(size)
    held = list(dict.fromkeys(start[axis] for start in starts))
    around = (space.moves.alternatives(axis, position, rng) for position in held[:_STARTS_WIDENED])
    return sorted(set(held).union(*around))
