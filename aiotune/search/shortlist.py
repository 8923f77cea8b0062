"""Chooses among candidates by expected improvement, and keeps up with each ask and each result."""

from collections.abc import Mapping, Sequence

import numpy as np

from aiotune.search.merit import merits
from aiotune.search.protocols import Features, Point
from aiotune.search.surrogate.ensemble import Surrogate, View
from aiotune.search.surrogate.gp import Array, amplitude, log_expected_gain

_MAX_PICKS = 96

_TREE_SHARE = 0.2
_LEAST_VARIANCE = 1e-5
_BOLDNESS = (1.0, 1.0, 0.3)
"""What doubt counts for in successive picks. A timid one refines the best region found."""


class CandidatePool:
    """The Gaussian process, given some anchors: measured points, and those under way.

    A point under way is believed to turn out as predicted. That removes the doubt around it, and
    so sends the next pick elsewhere. Each pick adds one row to the factors, with no new fit.
    """

    def __init__(
        self, model: Surrogate, anchors: Sequence[Point], losses: Mapping[Point, float]
    ) -> None:
        self._model = model
        self._anchors = list(anchors)
        self._anchored = model.view_of(anchors)
        self._whitener = np.zeros((len(anchors) + _MAX_PICKS,) * 2)
        self._whitener[: len(anchors), : len(anchors)] = self._anchored.sites.whitener(model.noise)
        self._points: list[Point] = []
        self._listed = self._anchored[np.arange(0)]
        self._whitened = np.empty((len(self._whitener), 0), np.float32)
        """The covariance of each anchor (row) with each listed point, whitened."""
        self._variance = np.empty(0)
        self._open = np.empty(0, bool)
        self.observe(losses)

    @property
    def is_full(self) -> bool:
        return len(self._anchors) == len(self._whitener)

    def observe(self, losses: Mapping[Point, float]) -> None:
        merit = dict(zip(losses, merits(np.array(list(losses.values()))).tolist(), strict=True))
        target = np.array([merit.get(point, np.nan) for point in self._anchors])
        waiting, whitener = np.isnan(target), self._factor()
        surprise = np.nan_to_num(target - self._anchored.expected)
        if waiting.any():
            free = whitener[:, waiting]
            surprise[waiting] = -np.linalg.solve(free.T @ free, free.T @ (whitener @ surprise))
        whitened = whitener @ surprise
        self._amplitude = amplitude(whitened) * (len(target) + 2) / (np.sum(~waiting) + 2)
        self._surprise = np.zeros(len(self._whitener), np.float32)
        self._surprise[: len(target)] = whitened
        self._best = float((surprise + self._anchored.expected).max())

    def promise(self, features: Features) -> Array:
        """The log of the improvement expected of each point."""
        view = self._model.view(features)
        return self._promise(view, *self._project(view))

    def extend(self, points: Sequence[Point]) -> None:
        if not points:
            return
        view = self._model.view_of(points)
        whitened, variance = self._project(view)
        room = np.zeros((len(self._whitener) - len(whitened), len(points)), np.float32)
        self._points += points
        self._listed += view
        self._whitened = np.hstack([self._whitened, np.vstack([whitened, room])])
        self._variance = np.append(self._variance, variance)
        self._open = np.append(self._open, np.ones(len(points), bool))

    def leaders(self, n: int) -> list[Point]:
        """The most promising of those not picked yet."""
        order = np.argsort(-self._promises(), kind="stable")
        return [self._points[at] for at in order[: min(n, self._open.sum())]]

    def pick(self, known: set[Point]) -> Point | None:
        promises = self._promises(_BOLDNESS[len(known) % len(_BOLDNESS)])
        for _ in range(self._open.sum()):
            at = int(promises.argmax())
            self._open[at], promises[at] = False, -np.inf
            if self._points[at] not in known:
                self._anchor(at)
                return self._points[at]
        return None

    def adopt(self, point: Point) -> None:
        """Take account of a pick that was made elsewhere."""
        if point not in self._points:
            self.extend([point])
        self._open[at := self._points.index(point)] = False
        self._anchor(at)

    def _anchor(self, at: int) -> None:
        count, chosen = len(self._anchors), self._listed[np.array([at])]
        whitened = self._whitened[:count]
        shared = whitened[:, at]
        deviation = (max(self._variance[at], 0) + self._model.noise) ** 0.5
        covariance = chosen.sites.covariance(self._listed.sites)[0]
        self._whitened[count] = (covariance - shared @ whitened) / deviation
        self._variance -= self._whitened[count] ** 2
        self._whitener[count, :count] = -(shared @ self._factor()) / deviation
        self._whitener[count, count] = 1 / deviation
        self._best = max(self._best, float(chosen.expected[0] + self._surprise[:count] @ shared))
        self._anchors.append(self._points[at])
        self._anchored += chosen

    def _factor(self) -> Array:
        return self._whitener[: len(self._anchors), : len(self._anchors)]

    def _project(self, view: View) -> tuple[Array, Array]:
        whitened = self._factor().astype(np.float32) @ self._anchored.sites.covariance(view.sites)
        return whitened, view.sites.variance() - np.einsum("ij,ij->j", whitened, whitened)

    def _promises(self, boldness: float = 1.0) -> Array:
        promises = self._promise(
            self._listed, self._whitened[: len(self._anchors)], self._variance * boldness**2
        )
        return np.where(self._open, promises, -np.inf)

    def _promise(self, view: View, whitened: Array, variance: Array) -> Array:
        mean = view.expected + self._surprise[: len(whitened)] @ whitened
        mean += _TREE_SHARE * (view.trees - mean)
        deviation = np.sqrt(self._amplitude * np.maximum(variance, _LEAST_VARIANCE))
        return log_expected_gain(mean - self._best, deviation)
