"""The surrogate of Bayesian search: boosted trees and a Gaussian process, with one prior mean.

Trees find cliffs and products of knobs. The process is smooth, and knows its own uncertainty.
Both learn the residual from the prior mean, which favours powers of two and follows the warm start.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random

import numpy as np

from aiotune.search.protocols import (
    Features,
    GPFeatures,
    Observation,
    Point,
    SearchSpace,
    WarmStart,
)
from aiotune.search.surrogate.cost_model import CostModel
from aiotune.search.surrogate.gp import ARDHyperparameters, Array, GPInputs
from aiotune.search.surrogate.target_transform import to_targets

_ROUNDS, _ETA = 12, 0.45  # Fewer trees than the cost model's default found configs as good.
_ARD_REFIT_GROWTH = 1.25  # Hyperparameters are refitted when the results grow by this factor,
_ARD_SAMPLE, _ARD_STEPS = 128, 10  # on at most this many results, with this many steps.
_ARD_SCALE, _ARD_PRIOR_STD = 0.7, 1.3  # Scales the encoding's weights; the std of their logs.
_UNSCALED_WEIGHT = 0.3  # The prior weight of a user's feature or of a source's prediction.
# The mean and std of what a power of two adds, since it suits hardware. Results soon overrule it.
_POW2_BONUS, _POW2_BONUS_STD = 0.25, 0.15

_MAX_SOURCE_TRAINING = 1000  # Of a larger source, the best half as many and a sample are kept.
_SOURCE_ROUNDS = 25  # Trees for each source.
_SOURCE_DECAY = 0.7  # Each source counts for this much of the nearer one before it.
_SOURCE_WEIGHT_STD = 0.3  # How far results may be expected to move a source's weight.
_MIN_TESTABLE, _DEFAULT_SKILL = 24, 0.3  # A smaller source is assumed to have this correlation.
_SIGNIFICANT_Z = 2.5  # A lower correlation must be this many standard errors above zero.


@dataclass(frozen=True)
class EncodedPoints:
    """Some points, with all that acquisition needs of each. `+` concatenates."""

    inputs: GPInputs
    prior_mean: Array
    tree_mean: Array  # The trees' prediction, with the prior mean included.

    def __getitem__(self, rows: Array) -> "EncodedPoints":
        return EncodedPoints(self.inputs[rows], self.prior_mean[rows], self.tree_mean[rows])

    def __add__(self, other: "EncodedPoints") -> "EncodedPoints":
        prior_mean = np.append(self.prior_mean, other.prior_mean)
        tree_mean = np.append(self.tree_mean, other.tree_mean)
        return EncodedPoints(self.inputs + other.inputs, prior_mean, tree_mean)


class Surrogate:
    """Fits the trees and the process's hyperparameters. `CandidatePool` holds its posterior."""

    def __init__(self, space: SearchSpace, hints: WarmStart, rng: Random) -> None:
        self._space = space
        self._rng = rng
        self.transfer = TransferModel(space, hints, rng)
        self._next_ard_fit = 0.0

    def fit(self, losses: Mapping[Point, float], told: int) -> None:
        """`losses` are a sample of the `told` results so far."""
        features = self._space.features(list(losses))
        target = to_targets(np.array(list(losses.values())))
        gp, transferred = _gp_features(features), self.transfer.predict(features.rows)
        residual = target - self._prior_mean(gp, transferred)
        if told >= self._next_ard_fit:
            self._fit_ard(gp, transferred, residual)
            self._next_ard_fit = told * _ARD_REFIT_GROWTH
        self._offset = float(residual.mean())
        rows = np.hstack([features.rows, transferred])
        seed = self._rng.getrandbits(31)
        self._trees = CostModel(rows, residual - self._offset, seed, rounds=_ROUNDS, eta=_ETA)

    def encode(self, features: Features) -> EncodedPoints:
        gp, transferred = _gp_features(features), self.transfer.predict(features.rows)
        prior_mean = self._prior_mean(gp, transferred) + self._offset
        tree_mean = prior_mean + self._trees.predict(np.hstack([features.rows, transferred]))
        return EncodedPoints(self.ard.scale(self._inputs(gp, transferred)), prior_mean, tree_mean)

    def encode_points(self, points: Sequence[Point]) -> EncodedPoints:
        return self.encode(self._space.features(points))

    def _fit_ard(self, gp: GPFeatures, transferred: Array, residual: Array) -> None:
        # Columns of unknown range are scaled by their median absolute deviation.
        unscaled = np.hstack([gp.unscaled, transferred]).astype(float)
        self._centre = np.median(unscaled, axis=0)
        gaps = abs(unscaled - self._centre)
        typical = np.median(gaps, axis=0)
        typical = np.where(typical > 0, typical, gaps.max(axis=0))
        self._spread = np.where(typical > 0, 2 * typical, 1)
        if not self._next_ard_fit:
            count = unscaled.shape[1]
            axes = np.append(gp.axes, len(gp.weights) + np.arange(count))
            weight = _UNSCALED_WEIGHT / max(1, count / 8)
            weights = _ARD_SCALE * np.append(gp.weights, [weight] * count)
            self.ard = ARDHyperparameters(axes, weights, _ARD_PRIOR_STD)
        sample = np.array(self._rng.sample(range(len(residual)), min(len(residual), _ARD_SAMPLE)))
        centred = residual[sample] - residual[sample].mean()
        self.ard.fit(self._inputs(gp, transferred)[sample], centred, _ARD_STEPS)

    def _prior_mean(self, gp: GPFeatures, transferred: Array) -> Array:
        return np.asarray(_POW2_BONUS * gp.pow2_count + transferred @ self.transfer.weights)

    def _inputs(self, gp: GPFeatures, transferred: Array) -> GPInputs:
        unscaled = np.hstack([gp.unscaled, transferred])
        scaled = np.arcsinh((unscaled - self._centre) / self._spread) / 2
        pow2_count = _POW2_BONUS_STD * gp.pow2_count[:, None]
        linear = [np.ones_like(pow2_count), pow2_count, _SOURCE_WEIGHT_STD * transferred]
        return GPInputs(np.hstack([gp.coordinates, scaled], dtype=np.float32), np.hstack(linear))


class TransferModel:
    """Trees for each source of the warm start. One that fails cross-validation is dropped."""

    def __init__(self, space: SearchSpace, hints: WarmStart, rng: Random) -> None:
        self._models: list[CostModel] = []
        self.sources: list[Sequence[Observation]] = []  # Those that were kept.
        skills = []
        for source in hints:
            results = sorted(source, key=lambda pair: math.inf if pair[1] is None else pair[1])
            if len(results) > _MAX_SOURCE_TRAINING:
                half = _MAX_SOURCE_TRAINING // 2
                results = results[:half] + rng.sample(results[half:], half)
            rng.shuffle(results)
            losses = [math.inf if loss is None else loss for _, loss in results]
            target = to_targets(np.array(losses))
            rows = space.features([point for point, _ in results]).rows
            if target.any() and (skill := _cross_validated_skill(rows, target)):
                seed = rng.getrandbits(31)
                self._models.append(CostModel(rows, target, seed, rounds=_SOURCE_ROUNDS))
                self.sources.append(source)
                skills.append(skill)
        shares = np.array(skills) * _SOURCE_DECAY ** np.arange(len(skills))
        self.weights: Array = shares / (shares.sum() or 1) * max(skills, default=0)
        """The weight of each source's prediction in the prior mean."""

    def predict(self, rows: Array) -> Array:
        """A column of predicted targets for each source."""
        columns = [model.predict(rows) for model in self._models]
        return np.array(columns, np.float32).reshape(len(columns), len(rows)).T


def _cross_validated_skill(rows: Array, target: Array) -> float:
    """The correlation of two-fold predictions with the target, or 0 if chance explains it."""
    if len(target) < _MIN_TESTABLE:
        return _DEFAULT_SKILL
    predicted = np.empty(len(target))
    for fold in (0, 1):
        centred = target[fold::2] - target[fold::2].mean()
        predicted[1 - fold :: 2] = CostModel(rows[fold::2], centred, 0).predict(rows[1 - fold :: 2])
    skill = float(np.mean(predicted * target) / (predicted.std() or 1))
    return skill if skill > min(_SIGNIFICANT_Z / len(target) ** 0.5, _DEFAULT_SKILL) else 0.0


def _gp_features(features: Features) -> GPFeatures:
    """If a space has no features for the process, the trees' rows serve as unscaled columns."""
    if features.gp is not None:
        return features.gp
    rows = np.nan_to_num(features.rows)
    pow2_count = np.zeros(len(rows), np.float32)
    return GPFeatures(rows[:, :0], np.empty(0, np.intp), np.empty(0), pow2_count, rows)
