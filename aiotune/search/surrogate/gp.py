"""A Gaussian process with a Matérn 5/2 kernel and automatic relevance determination (ARD).

Notation, after Rasmussen and Williams, "Gaussian Processes for Machine Learning":

    x, h        a point's `coordinates` and `linear_features`
    w           an axis's ARD weight, which is 1 / lengthscale^2
    r           the scaled distance, sqrt(5 sum(w (x - x')^2))
    k(x, x')    the kernel, (1 + r + r^2 / 3) exp(-r) + h . h'
    K = L L^T   the kernel matrix of the training points, with the noise added to its diagonal
    y           their targets. L^-1 y is the `whitened` target, and alpha = K^-1 y
    a           the `amplitude`: y has covariance a K, and a is estimated in closed form

Where v = L^-1 k(X, x), the posterior at x has mean v . L^-1 y and variance a (k(x, x) - v . v).
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_PRIOR_NOISE = 0.02  # The noise variance before any fit, relative to the amplitude.
_JITTER = 1e-3  # Added to it, to keep K well conditioned.
_LEARNING_RATE = 0.25  # Adam's. Its decay rates are low too, since a fit takes few steps.
_MAX_Z = 30.0  # The table of expected improvement ends here, before float64 underflows.


@dataclass(frozen=True)
class GPInputs:
    """Points as the process sees them, a row each. `+` concatenates."""

    coordinates: Array
    linear_features: Array
    """Columns on which the target may depend linearly, each scaled by its slope's prior std."""

    def __getitem__(self, rows: Any) -> "GPInputs":
        return GPInputs(self.coordinates[rows], self.linear_features[rows])

    def __add__(self, other: "GPInputs") -> "GPInputs":
        coordinates = np.vstack([self.coordinates, other.coordinates])
        return GPInputs(coordinates, np.vstack([self.linear_features, other.linear_features]))

    def as_float64(self) -> "GPInputs":
        return GPInputs(self.coordinates.astype(float), self.linear_features.astype(float))

    def covariance(self, other: "GPInputs") -> Array:
        """The kernel between two sets of points, which `ARDHyperparameters.scale` has scaled."""
        r = scaled_distance(self.coordinates, other.coordinates)
        covariance = r * (1 / 3)  # In place from here on: this is the search's inner loop.
        covariance += 1
        covariance *= r
        covariance += 1
        covariance *= np.exp(np.negative(r, out=r), out=r)
        covariance += self.linear_features @ other.linear_features.T
        return covariance

    def variance(self) -> Array:
        return np.asarray(1 + np.einsum("ij,ij->i", self.linear_features, self.linear_features))

    def inverse_cholesky(self, noise: float) -> Array:
        """L^-1, with these as the training points."""
        exact = self.as_float64()
        covariance = exact.covariance(exact) + noise * np.eye(len(self.coordinates))
        return invert_lower(np.linalg.cholesky(covariance))


class ARDHyperparameters:
    """Each axis's weight, and the noise, under log-normal priors. A fit goes on from the last."""

    def __init__(self, axes: Array, prior_weights: Array, prior_std: float = 1.0) -> None:
        """`axes` holds each coordinate's axis. `prior_std` is that of a hyperparameter's log."""
        self._axes = axes
        self._prior_logs = np.log(np.append(prior_weights, _PRIOR_NOISE))
        self._prior_std = prior_std
        self._logs = self._prior_logs.copy()

    @property
    def noise(self) -> float:
        return math.exp(self._logs[-1]) + _JITTER

    def scale(self, inputs: GPInputs) -> GPInputs:
        """Divide each coordinate by its lengthscale."""
        factors = np.exp(self._logs[self._axes] / 2).astype(inputs.coordinates.dtype)
        return GPInputs(inputs.coordinates * factors, inputs.linear_features)

    def fit(self, inputs: GPInputs, target: Array, steps: int) -> None:
        """Take steps of Adam towards the maximum a posteriori estimate."""
        inputs = inputs.as_float64()
        moment1, moment2 = np.zeros((2, len(self._logs)))
        for step in range(1, steps + 1):
            prior_gradient = (self._prior_logs - self._logs) / self._prior_std**2
            gradient = self._likelihood_gradient(self.scale(inputs), target) + prior_gradient
            moment1 = 0.6 * moment1 + 0.4 * gradient
            moment2 = 0.8 * moment2 + 0.2 * gradient**2
            self._logs += _LEARNING_RATE * moment1 / (np.sqrt(moment2 / (1 - 0.8**step)) + 0.1)

    def _likelihood_gradient(self, inputs: GPInputs, target: Array) -> Array:
        """The log marginal likelihood's gradient: tr((alpha alpha^T / a - K^-1) dK) / 2."""
        x, h = inputs.coordinates, inputs.linear_features
        r = scaled_distance(x, x)
        decay = np.exp(-r)
        covariance = (1 + r * (1 + r / 3)) * decay + h @ h.T
        covariance.flat[:: len(target) + 1] += self.noise
        inverse = invert_lower(np.linalg.cholesky(covariance))
        whitened = inverse @ target
        alpha = whitened @ inverse
        misfit = np.outer(alpha, alpha / amplitude(whitened)) - inverse.T @ inverse
        by_pair = misfit * (1 + r) * decay * (-5 / 6)
        by_column = by_pair.sum(axis=1) @ x**2 - ((by_pair @ x) * x).sum(axis=0)
        by_axis = np.bincount(self._axes, by_column, minlength=len(self._logs) - 1)
        return np.append(by_axis, misfit.trace() * math.exp(self._logs[-1]) / 2)


def amplitude(whitened: Array) -> float:
    """The mean square of a whitened target, drawn towards 1 by two pseudo-observations."""
    return float(whitened @ whitened + 2) / (len(whitened) + 2)


def log_expected_improvement(gain: Array, std: Array) -> Array:
    """log(std (z Phi(z) + phi(z))), where z = gain / std, and `gain` is the mean less the best."""
    return np.asarray(np.log(std) + np.interp(gain / std, *_log_improvement_table()))


@functools.cache
def _log_improvement_table() -> tuple[Array, Array]:
    z = np.linspace(-_MAX_Z, _MAX_Z, 1201)
    cdf = np.array([math.erfc(-score / 2**0.5) / 2 for score in z])
    return z, np.log(z * cdf + np.exp(-(z**2) / 2) / math.tau**0.5)


def scaled_distance(left: Array, right: Array) -> Array:
    squares = (-10 * left) @ right.T
    squares += 5 * np.einsum("ij,ij->i", left, left)[:, None]
    squares += 5 * np.einsum("ij,ij->i", right, right)
    return np.asarray(np.sqrt(np.maximum(squares, 0, out=squares), out=squares))


def invert_lower(matrix: Array) -> Array:
    """Invert a triangular matrix by blocks. NumPy ignores the zeros, at several times the cost."""
    if len(matrix) <= 32:
        return np.linalg.inv(matrix)
    half = len(matrix) // 2
    inverse = np.zeros_like(matrix)
    inverse[:half, :half] = upper = invert_lower(matrix[:half, :half])
    inverse[half:, half:] = lower = invert_lower(matrix[half:, half:])
    inverse[half:, :half] = -lower @ matrix[half:, :half] @ upper
    return inverse
