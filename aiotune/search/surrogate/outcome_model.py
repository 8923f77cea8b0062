"""Models all that trials tell: each objective, each limit's excess, and whether a trial works.

A point's score is the log of its expected improvement, of the best loss or of the front's
hypervolume, times its probability of working and of keeping every limit (Gardner and others, 2014).
"""

from collections.abc import Mapping, Sequence
from random import Random

import numpy as np

from aiotune.search.knob_space import KnobPoint, KnobSpace
from aiotune.search.protocols import Outcome, WarmStart
from aiotune.search.surrogate.gp import Array, GPInputs
from aiotune.search.surrogate.hypervolume import HypervolumeImprovement, expected_improvement
from aiotune.search.surrogate.warped_gp import Prior, WarpedGP

_REFIT_GROWTH = 1.06  # Hyperparameters are refitted when the results grow by this factor.
_ARD_SCALE = 0.7  # Scales the encoding's weights.
_USER_WEIGHT = 0.3  # The prior ARD weight of a user's feature.
# The prior variances of the linear features: the constant, powers of two, a source's prediction,
# each coordinate, and polynomials of the continuous knobs, by their degree from 2 up.
_CONSTANT, _POW2, _SOURCE, _SLOPE = 1.0, 0.02, 0.3, 0.1
_POLYNOMIALS = (0.1, 0.01, 0.01)
# A failure leaves the predicted gain as it was, so a likely one must count for more than its odds.
_FAILURE_AVERSION = 15.0
_FAR_EVERY = 5  # One of so many picks may extend the front's ends, and not only fill it.


class ModelInputs:
    """Encodes points as rows, in which a continuous knob is one column that may be moved freely.

    A row has the encoder's coordinates and the user's features, then the count of powers of two
    and each source's prediction.
    """

    def __init__(
        self, space: KnobSpace, hints: WarmStart, examples: Sequence[KnobPoint], rng: Random
    ) -> None:
        self._space = space
        self._transfer = None
        if hints:
            from aiotune.search.surrogate.ensemble import TransferModel  # Brings in XGBoost.

            self._transfer = TransferModel(space, hints, rng)
        gp = space.features(examples).gp
        assert gp is not None
        self._centre = np.median(gp.unscaled, axis=0)
        gaps = abs(gp.unscaled - self._centre).mean(axis=0)
        self._spread = np.where(gaps > 0, 2 * gaps, abs(self._centre) + 1)
        users, sources = gp.unscaled.shape[1], len(self._transfer.sources) if self._transfer else 0
        axes = np.append(gp.axes, len(gp.weights) + np.arange(users))
        weights = np.append(gp.weights, [_USER_WEIGHT / max(1, users / 8)] * users)
        self._width = len(axes)
        self._fractions = list(space.encoder.fraction_columns.values())
        sizes = [1, 1, *[1] * sources, self._width, *[len(self._fractions)] * len(_POLYNOMIALS)]
        variances = [_CONSTANT, _POW2, *[_SOURCE] * sources, _SLOPE, *_POLYNOMIALS]
        groups = np.repeat(np.arange(len(sizes)), sizes)
        self.prior = Prior(axes, _ARD_SCALE * weights, groups, np.array(variances))

    def rows(self, points: Sequence[KnobPoint]) -> Array:
        features = self._space.features(points)
        gp = features.gp
        assert gp is not None
        user = np.arcsinh((gp.unscaled - self._centre) / self._spread) / 2
        sources = [self._transfer.predict(features.rows)] if self._transfer else []
        return np.hstack([gp.coordinates, user, gp.pow2_count[:, None], *sources], dtype=float)

    def inputs(self, rows: Array) -> GPInputs:
        """Chebyshev polynomials let the process learn what each knob does whatever the others."""
        coordinates = rows[:, : self._width] - 0.5
        x = 2 * coordinates[:, self._fractions]
        polynomials = [np.ones_like(x), x]
        for _ in _POLYNOMIALS:
            polynomials.append(2 * x * polynomials[-1] - polynomials[-2])
        linear = [np.ones((len(rows), 1)), rows[:, self._width :], coordinates, *polynomials[2:]]
        return GPInputs(coordinates, np.concatenate(linear, axis=1))


class OutcomeModel:
    def __init__(self, encoder: ModelInputs) -> None:
        self.encoder = encoder
        self._processes: dict[tuple[str, int], WarpedGP] = {}
        self._next_fit = 0.0
        self._updates = 0

    def update(
        self, outcomes: Mapping[KnobPoint, Outcome], pending: Sequence[KnobPoint], told: int
    ) -> None:
        """`outcomes` are a sample of the `told` results so far."""
        self._updates += 1
        self._inputs = self.encoder.inputs(self.encoder.rows([*outcomes, *pending]))
        self._refit = told >= self._next_fit
        if self._refit:
            self._next_fit = told * _REFIT_GROWTH
        results = [*outcomes.values()]
        losses = _table([result.losses for result in results], len(pending))
        excesses = _table([result.excesses for result in results], len(pending))
        failed = [not (result.losses or result.is_over_limit) for result in results]
        self._objectives = self._condition("loss", losses)
        self._limits = self._condition("excess", excesses)
        signs = _table([[1.0 if fails else -1.0] for fails in failed], len(pending))
        self._failure = self._condition("failure", signs) if any(failed) else []
        passed = np.array([result.loss is not None for result in results] + [False] * len(pending))
        self._has_passed = bool(passed.any())
        if self._has_passed:
            is_pending = np.arange(len(passed)) >= len(results)
            likely = is_pending & (self._log_chance(self._inputs) > np.log(0.5))
            self._set_goal(losses, passed, likely)

    def score(self, rows: Array) -> Array:
        inputs = self.encoder.inputs(rows)
        scores = self._log_chance(inputs)
        if not self._has_passed:
            return scores
        predictions = [objective.predict(inputs) for objective in self._objectives]
        if len(predictions) > 1:
            return np.asarray(scores + self._hypervolume.log_expected(predictions))
        ((mean, std),) = predictions
        return np.asarray(scores + np.log(expected_improvement(self._best - mean, std)))

    def distances(self, points: Sequence[KnobPoint], centres: Sequence[KnobPoint]) -> Array:
        """Each point's distance to the nearest centre, in the first objective's lengthscales."""
        first, second = (self.encoder.inputs(self.encoder.rows(some)) for some in (points, centres))
        return np.asarray(self._objectives[0].distances(first, second).min(axis=1))

    def _condition(self, kind: str, table: Array) -> list[WarpedGP]:
        processes = []
        for column, values in enumerate(table.T):
            is_new = (kind, column) not in self._processes
            if is_new:
                self._processes[kind, column] = WarpedGP(self.encoder.prior)
            processes.append(process := self._processes[kind, column])
            if self._refit or is_new:
                known = ~np.isnan(values)
                process.fit(self._inputs[known], values[known])
            process.condition(self._inputs, values)
        return processes

    def _set_goal(self, losses: Array, passed: Array, likely: Array) -> None:
        """What a point must improve on: the results that passed, and `likely` pending points."""
        if len(self._objectives) == 1:
            # The posterior mean discounts a result that was merely lucky.
            self._best = self._objectives[0].predict(self._inputs[passed | likely])[0].min()
            return
        warps = [objective.warp for objective in self._objectives]
        means = [objective.predict(self._inputs[likely])[0] for objective in self._objectives]
        believed = [warp.inverse(mean) for warp, mean in zip(warps, means, strict=True)]
        found = np.vstack([losses[passed], np.transpose(believed)])
        far = self._updates % _FAR_EVERY == 0
        self._hypervolume = HypervolumeImprovement(found, warps, far=far)

    def _log_chance(self, inputs: GPInputs) -> Array:
        total = np.zeros(len(inputs.coordinates))
        for limit in self._limits:
            total += _log_chance_below_zero(limit, inputs)
        for failure in self._failure:
            chance = _log_chance_below_zero(failure, inputs)
            total += chance + _FAILURE_AVERSION * np.minimum(chance - np.log(0.5), 0)
        return total


def _log_chance_below_zero(process: WarpedGP, inputs: GPInputs) -> Array:
    mean, std = process.predict(inputs)
    z = (process.warp(np.zeros(1)) - mean) / std
    # This is within 2e-4 of the normal distribution function (Page, 1977).
    return np.asarray(-np.logaddexp(0, -z * (1.5976 + 0.070566 * np.minimum(z * z, 100))))


def _table(rows: Sequence[Sequence[float]], blank_rows: int) -> Array:
    """The rows and some blank ones. What is not known is NaN."""
    width = max(map(len, rows))
    blank = [np.nan] * width
    filled = [row if len(row) == width else blank for row in rows] + [blank] * blank_rows
    return np.array(filled, float).reshape(len(filled), width)
