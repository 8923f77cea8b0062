"""The mathematics of a Gaussian process with a Matérn 5/2 kernel and a weight for each axis."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_NOISE, _LEAST_NOISE = 0.02, 1e-3
_STEP = 0.25
_FARTHEST = 30.0


@dataclass(frozen=True)
class Sites:
    """Points as the process sees them."""

    places: Array
    trends: Array
    """Columns on which the target may depend linearly. Their scale is how much is expected."""

    def __getitem__(self, which: Any) -> "Sites":
        return Sites(self.places[which], self.trends[which])

    def __add__(self, other: "Sites") -> "Sites":
        return Sites(np.vstack([self.places, other.places]), np.vstack([self.trends, other.trends]))

    def covariance(self, other: "Sites") -> Array:
        reach = _reach(self.places, other.places)
        covariance = reach * (1 / 3)  # In place from here on: this is the search's inner loop.
        covariance += 1
        covariance *= reach
        covariance += 1
        covariance *= np.exp(np.negative(reach, out=reach), out=reach)
        covariance += self.trends @ other.trends.T
        return covariance

    def variance(self) -> Array:
        return np.asarray(1 + np.einsum("ij,ij->i", self.trends, self.trends))

    def whitener(self, noise: float) -> Array:
        """The inverse of the Cholesky factor of these sites' covariance."""
        exact = Sites(self.places.astype(float), self.trends.astype(float))
        covariance = exact.covariance(exact) + noise * np.eye(len(self.places))
        return _invert_lower(np.linalg.cholesky(covariance))


class Relevance:
    """How much each axis matters, and how noisy the target is. Each fit goes on from the last."""

    def __init__(self, axes: Array, guess: Array, freedom: float = 1.0) -> None:
        """`freedom` is the deviation expected of each weight's log from that of its guess."""
        self._axes = axes
        self._guess = np.log(np.append(guess, _NOISE))
        self._freedom = freedom
        self._logs = self._guess.copy()

    @property
    def noise(self) -> float:
        return math.exp(self._logs[-1]) + _LEAST_NOISE

    def stretch(self, sites: Sites) -> Sites:
        scale = np.exp(self._logs[self._axes] / 2).astype(sites.places.dtype)
        return Sites(sites.places * scale, sites.trends)

    def fit(self, sites: Sites, target: Array, steps: int) -> None:
        """Climb the posterior density of the weights, with Adam."""
        sites = Sites(sites.places.astype(float), sites.trends.astype(float))
        momentum, energy = np.zeros((2, len(self._logs)))
        for step in range(1, steps + 1):
            pull = (self._guess - self._logs) / self._freedom**2
            slope = self._slope(self.stretch(sites), target) + pull
            momentum = 0.6 * momentum + 0.4 * slope
            energy = 0.8 * energy + 0.2 * slope**2
            self._logs += _STEP * momentum / (np.sqrt(energy / (1 - 0.8**step)) + 0.1)

    def _slope(self, sites: Sites, target: Array) -> Array:
        places, reach = sites.places, _reach(sites.places, sites.places)
        decay = np.exp(-reach)
        covariance = (1 + reach * (1 + reach / 3)) * decay + sites.trends @ sites.trends.T
        covariance.flat[:: len(target) + 1] += self.noise
        whitener = _invert_lower(np.linalg.cholesky(covariance))
        whitened = whitener @ target
        solved = whitened @ whitener
        misfit = np.outer(solved, solved / amplitude(whitened)) - whitener.T @ whitener
        pulls = misfit * (1 + reach) * decay * (-5 / 6)
        by_column = pulls.sum(axis=1) @ places**2 - ((pulls @ places) * places).sum(axis=0)
        by_axis = np.bincount(self._axes, by_column, minlength=len(self._logs) - 1)
        return np.append(by_axis, misfit.trace() * math.exp(self._logs[-1]) / 2)


def amplitude(whitened: Array) -> float:
    """The variance that best explains a whitened target, drawn towards 1 while data is scarce."""
    return float(whitened @ whitened + 2) / (len(whitened) + 2)


def log_expected_gain(lead: Array, deviation: Array) -> Array:
    """The log of the expected improvement, given by how much each mean leads the best so far."""
    return np.asarray(np.log(deviation) + np.interp(lead / deviation, *_log_gains()))


@functools.cache
def _log_gains() -> tuple[Array, Array]:
    leads = np.linspace(-_FARTHEST, _FARTHEST, 1201)
    below = np.array([math.erfc(-lead / 2**0.5) / 2 for lead in leads])
    return leads, np.log(leads * below + np.exp(-(leads**2) / 2) / math.tau**0.5)


def _reach(left: Array, right: Array) -> Array:
    squares = (-10 * left) @ right.T
    squares += 5 * np.einsum("ij,ij->i", left, left)[:, None]
    squares += 5 * np.einsum("ij,ij->i", right, right)
    return np.asarray(np.sqrt(np.maximum(squares, 0, out=squares), out=squares))


def _invert_lower(matrix: Array) -> Array:
    """By halves: NumPy's own inverse makes no use of the zeros, and takes several times as long."""
    if len(matrix) <= 32:
        return np.linalg.inv(matrix)
    half = len(matrix) // 2
    inverse = np.zeros_like(matrix)
    inverse[:half, :half] = upper = _invert_lower(matrix[:half, :half])
    inverse[half:, half:] = lower = _invert_lower(matrix[half:, half:])
    inverse[half:, :half] = -lower @ matrix[half:, :half] @ upper
    return inverse
