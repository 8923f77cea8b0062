"""The two models of the default strategy: boosted trees, and a Gaussian process beside them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random

import numpy as np

from aiotune.search.hindsight import Hindsight
from aiotune.search.merit import merits
from aiotune.search.protocols import Features, GPFeatures, Point, SearchSpace, WarmStart
from aiotune.search.surrogate.cost_model import CostModel
from aiotune.search.surrogate.gp import Array, Relevance, Sites

_MAX_TUNING = 128
_TUNING_GROWTH, _TUNING_STEPS = 1.25, 10
_ROUNDS, _ETA = 12, 0.45
_SCALE = 0.7
_FREEDOM = 1.3
_UNSCALED_WEIGHT = 0.3
_ROUNDNESS, _ROUNDNESS_DOUBT = 0.25, 0.15
"""The merit expected of a power of two, which suits hardware. The results soon overrule it."""
_HINT_DOUBT = 0.3


@dataclass(frozen=True)
class View:
    """Some points, as the models see them."""

    sites: Sites
    expected: Array
    """The merit of each before any result."""
    trees: Array
    """Its merit according to the trees."""

    def __getitem__(self, which: Array) -> "View":
        return View(self.sites[which], self.expected[which], self.trees[which])

    def __add__(self, other: "View") -> "View":
        expected = np.append(self.expected, other.expected)
        return View(self.sites + other.sites, expected, np.append(self.trees, other.trees))


class Surrogate:
    """Trees find cliffs and products of knobs. The process is smooth, and knows what it lacks."""

    def __init__(self, space: SearchSpace, hints: WarmStart, rng: Random) -> None:
        self._space = space
        self._rng = rng
        self.hindsight = Hindsight(space, hints, rng)
        self._next_tuning = 0.0

    @property
    def noise(self) -> float:
        return self._relevance.noise

    def fit(self, losses: Mapping[Point, float], told: int) -> None:
        """`losses` are a sample of the `told` results so far."""
        features = self._space.features(list(losses))
        target = merits(np.array(list(losses.values())))
        geometry, hinted = _geometry(features), self.hindsight.predict(features.rows)
        if told >= self._next_tuning:
            self._tune(geometry, hinted, target)
            self._next_tuning = told * _TUNING_GROWTH
        unexpected = target - self._expected(geometry, hinted)
        self._offset = float(unexpected.mean())
        rows = np.hstack([features.rows, hinted])
        seed = self._rng.getrandbits(31)
        self._trees = CostModel(rows, unexpected - self._offset, seed, rounds=_ROUNDS, eta=_ETA)

    def view(self, features: Features) -> View:
        geometry, hinted = _geometry(features), self.hindsight.predict(features.rows)
        expected = self._expected(geometry, hinted) + self._offset
        trees = expected + self._trees.predict(np.hstack([features.rows, hinted]))
        return View(self._relevance.stretch(self._sites(geometry, hinted)), expected, trees)

    def view_of(self, points: Sequence[Point]) -> View:
        return self.view(self._space.features(points))

    def _tune(self, geometry: GPFeatures, hinted: Array, target: Array) -> None:
        unscaled = np.hstack([geometry.unscaled, hinted]).astype(float)
        self._centre = np.median(unscaled, axis=0)
        gaps = abs(unscaled - self._centre)
        typical = np.median(gaps, axis=0)
        typical = np.where(typical > 0, typical, gaps.max(axis=0))
        self._spread = np.where(typical > 0, 2 * typical, 1)
        if not self._next_tuning:
            count = unscaled.shape[1]
            axes = np.append(geometry.axes, len(geometry.weights) + np.arange(count))
            weight = _UNSCALED_WEIGHT / max(1, count / 8)
            guess = _SCALE * np.append(geometry.weights, [weight] * count)
            self._relevance = Relevance(axes, guess, _FREEDOM)
        some = np.array(self._rng.sample(range(len(target)), min(len(target), _MAX_TUNING)))
        unexpected = (target - self._expected(geometry, hinted))[some]
        sites = self._sites(geometry, hinted)[some]
        self._relevance.fit(sites, unexpected - unexpected.mean(), _TUNING_STEPS)

    def _expected(self, geometry: GPFeatures, hinted: Array) -> Array:
        return np.asarray(_ROUNDNESS * geometry.pow2_count + hinted @ self.hindsight.trust)

    def _sites(self, geometry: GPFeatures, hinted: Array) -> Sites:
        unscaled = np.hstack([geometry.unscaled, hinted])
        scaled = np.arcsinh((unscaled - self._centre) / self._spread) / 2
        pow2_count = _ROUNDNESS_DOUBT * geometry.pow2_count[:, None]
        trends = [np.ones_like(pow2_count), pow2_count, _HINT_DOUBT * hinted]
        return Sites(np.hstack([geometry.places, scaled], dtype=np.float32), np.hstack(trends))


def _geometry(features: Features) -> GPFeatures:
    """A space that offers no geometry is laid out by its rows."""
    if features.geometry is not None:
        return features.geometry
    rows = np.nan_to_num(features.rows)
    plain = np.zeros(len(rows), np.float32)
    return GPFeatures(rows[:, :0], np.empty(0, np.intp), np.empty(0), plain, rows)
