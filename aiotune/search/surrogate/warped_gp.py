"""A Gaussian process of one measured quantity, precise enough to find a continuous optimum.

The notation is `gp`'s. That module's fit suits the ranks of rough, discrete costs. This one learns
the values themselves, after a monotonic *warp* (Snelson and others, "Warped Gaussian Processes").
It also learns how much each group of linear features explains, and its noise may fall to nothing.
"""

import math
from dataclasses import dataclass

import numpy as np

from aiotune.search.surrogate.gp import Array, GPInputs, invert_lower, scaled_distance

# The Box-Cox powers, and the gaps to the best at which they bend, in units of a typical gap.
_WARPS = [(1.0, 1.0), (2.0, 1.0), (3.0, 1.0)]
_WARPS += [(power, bend) for power in (0.5, 0.0) for bend in (3, 1, 0.3, 0.1, 0.03, 0.01)]
_MIN_DISTINCT = 5  # Fewer distinct values, such as pass and fail, say nothing of a warp.
_SCALE_SAMPLE = 12  # The first results lie far apart, and so show what gap is typical.
_MAX_GAP = 300.0  # In typical gaps. A penalty of 1e9 would otherwise flatten all else.
MAX_VALUE = 1e200  # Clipping keeps gaps finite.

_SHARED_STD, _OWN_STD = 1.5, 0.9  # Of the log of an ARD weight: all of them together, and each.
_GROUP_STD = 3.0  # Of the log of the variance of a group of linear features.
_PRIOR_NOISE, _NOISE_STD, _MIN_NOISE = 1e-3, 4.0, 1e-9
_MIN_LOG, _MAX_LOG = -21.0, 9.0
_FIRST_STEPS, _STEPS, _FIRST_STRIDE = 30, 8, 0.25  # Of Rprop. A fit goes on from the last.
_MIN_VARIANCE = 1e-11


@dataclass(frozen=True)
class Prior:
    """Which hyperparameter scales each column of the inputs, and its value before any fit."""

    axes: Array  # The axis of each coordinate.
    weights: Array
    groups: Array  # The group of each linear feature.
    variances: Array


@dataclass(frozen=True)
class Warp:
    """A Box-Cox transform of the gap to the least value. Below that value it is linear."""

    least: float
    scale: float
    power: float = 1.0
    bend: float = 1.0

    @staticmethod
    def linear(values: Array) -> "Warp":
        bounded = values.clip(-MAX_VALUE, MAX_VALUE)
        gaps = bounded - (least := bounded.min())
        positive = np.sort(gaps[gaps > 0][:_SCALE_SAMPLE])
        return Warp(least, positive[len(positive) // 4] if len(positive) else abs(least) or 1.0)

    @property
    def ceiling(self) -> float:
        """All values above this one count as equal to it."""
        return self.least + _MAX_GAP * self.scale

    def gaps(self, values: Array) -> Array:
        limit = _MAX_GAP * self.scale
        gaps = values.clip(-MAX_VALUE, MAX_VALUE) - self.least
        return np.asarray(gaps.clip(-limit, limit) / self.scale)

    def __call__(self, values: Array) -> Array:
        gaps = self.gaps(values)
        logs = np.log1p(gaps.clip(0) / self.bend)
        curve = np.expm1(self.power * logs) / self.power if self.power else logs
        return np.asarray(self.bend * curve + gaps.clip(None, 0))

    def inverse(self, warped: Array) -> Array:
        curve = warped.clip(0, self(np.array(self.ceiling))) / self.bend
        logs = np.log1p(self.power * curve) / self.power if self.power else curve
        gaps = self.bend * np.expm1(logs) + warped.clip(-_MAX_GAP, 0)
        return np.asarray(self.least + self.scale * gaps)

    def log_slopes(self, values: Array) -> Array:
        return np.asarray((self.power - 1) * np.log1p(self.gaps(values).clip(0) / self.bend))


class WarpedGP:
    """`fit` learns the hyperparameters and the warp, and `condition` readies `predict`."""

    def __init__(self, prior: Prior) -> None:
        self._axis_count = len(prior.weights)
        self._axes, self._groups = prior.axes, prior.groups + self._axis_count
        self._prior_logs = np.log([*prior.weights, *prior.variances, _PRIOR_NOISE])
        self._logs = self._prior_logs.copy()
        self._steps = _FIRST_STEPS
        self._shape = _WARPS[0]
        self.warp = Warp(0.0, 1.0)

    def fit(self, inputs: GPInputs, values: Array) -> None:
        """Climb towards the maximum a posteriori estimate, by resilient propagation (Rprop)."""
        linear = Warp.linear(values)
        if not linear.gaps(values).any():
            return
        distinct = np.unique(values)
        shapes = _WARPS if len(distinct) >= _MIN_DISTINCT else _WARPS[:1]
        warps = [Warp(linear.least, linear.scale, *shape) for shape in shapes]
        targets = np.array([warp(values) for warp in warps]).T
        targets -= targets.mean(axis=0)
        # Equal values count once, or a steep warp would seem likely wherever a cost has a floor.
        jacobians = len(values) * np.array([warp.log_slopes(distinct).mean() for warp in warps])
        strides, last = np.full(len(self._logs), _FIRST_STRIDE), np.zeros(len(self._logs))
        for _ in range(self._steps):
            gradient, chosen = self._likelihood_gradient(self._scaled(inputs), targets, jacobians)
            signs = np.sign(gradient + self._prior_gradient())
            strides *= np.choose((signs * last + 1).astype(int), (0.5, 1.0, 1.3))
            last = np.where(signs * last < 0, 0, signs)
            self._logs = (self._logs + strides.clip(0, 1) * signs).clip(_MIN_LOG, _MAX_LOG)
            self._shape = _WARPS[chosen]
        self._steps = _STEPS

    def condition(self, inputs: GPInputs, values: Array) -> None:
        """A value that is NaN is assumed to be as predicted (the "kriging believer")."""
        known = values[~np.isnan(values)]
        linear = Warp.linear(known)
        self.warp = Warp(linear.least, linear.scale, *self._shape)
        target = self.warp(known)
        self._offset = target.mean()
        self._training = self._scaled(inputs)[np.argsort(np.isnan(values), kind="stable")]
        self._inverse = self._inverse_cholesky(self._training.covariance(self._training))
        self._whitened = self._inverse[: len(known), : len(known)] @ (target - self._offset)
        self._amplitude = float(np.mean(self._whitened**2)) or 1.0

    def predict(self, inputs: GPInputs) -> tuple[Array, Array]:
        """The posterior mean and standard deviation of the warped value."""
        scaled = self._scaled(inputs)
        v = self._inverse @ self._training.covariance(scaled)
        variance = (scaled.variance() - np.einsum("ij,ij->j", v, v)).clip(_MIN_VARIANCE)
        mean = self._offset + self._whitened @ v[: len(self._whitened)]
        return mean, np.sqrt(self._amplitude * variance)

    def distances(self, first: GPInputs, second: GPInputs) -> Array:
        """The distance in lengthscales between each of `first` and each of `second`."""
        r = scaled_distance(self._scaled(first).coordinates, self._scaled(second).coordinates)
        return np.asarray(r / 5**0.5)

    def _scaled(self, inputs: GPInputs) -> GPInputs:
        factors = np.exp(self._logs / 2)
        coordinates = inputs.coordinates * factors[self._axes]
        return GPInputs(coordinates, inputs.linear_features * factors[self._groups])

    def _inverse_cholesky(self, covariance: Array) -> Array:
        noise = math.exp(self._logs[-1]) + _MIN_NOISE
        while True:
            try:
                return invert_lower(
                    np.linalg.cholesky(covariance + noise * np.eye(len(covariance)))
                )
            except np.linalg.LinAlgError:  # Rounding outweighs the noise.
                if (noise := 100 * noise) > math.exp(2 * _MAX_LOG):
                    raise

    def _prior_gradient(self) -> Array:
        gaps, count = self._prior_logs - self._logs, self._axis_count
        shared = gaps[:count].sum() * _SHARED_STD**2 / (_OWN_STD**2 + count * _SHARED_STD**2)
        by_axis = (gaps[:count] - shared) / _OWN_STD**2
        return np.array([*by_axis, *gaps[count:-1] / _GROUP_STD**2, gaps[-1] / _NOISE_STD**2])

    def _likelihood_gradient(
        self, inputs: GPInputs, targets: Array, jacobians: Array
    ) -> tuple[Array, int]:
        """The log marginal likelihood's gradient under the likeliest warp, and that warp's index.

        `targets` has a column for each warp.
        """
        x, h, count = inputs.coordinates, inputs.linear_features, len(targets)
        r = scaled_distance(x, x)
        decay = np.exp(-r)
        inverse = self._inverse_cholesky((1 + r * (1 + r / 3)) * decay + h @ h.T)
        whitened = inverse @ targets
        amplitudes = np.mean(whitened**2, axis=0)
        chosen = int(np.argmax(jacobians - count / 2 * np.log(amplitudes)))
        alpha = whitened[:, chosen] @ inverse
        misfit = np.outer(alpha, alpha / amplitudes[chosen]) - inverse.T @ inverse
        by_pair = misfit * (1 + r) * decay * (-5 / 6)
        by_coordinate = by_pair.sum(axis=1) @ x**2 - ((by_pair @ x) * x).sum(axis=0)
        by_feature = ((misfit @ h) * h).sum(axis=0) / 2
        owners = np.concatenate([self._axes, self._groups])
        gradient = np.bincount(owners, np.append(by_coordinate, by_feature), len(self._logs))
        gradient[-1] = misfit.trace() * math.exp(self._logs[-1]) / 2
        return gradient, chosen
