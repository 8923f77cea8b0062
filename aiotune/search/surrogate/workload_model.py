"""The one cost model over configs and workloads: a Gaussian process, and trees when results abound.

Its target is a result's *regret*, log(cost / the best cost of its workload). Each workload has an
offset of its own, so only differences within a workload teach anything. It thus needs neither
`flops` nor costs of one scale. The constants were chosen with benchmarks/workloads_replay.py.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from aiotune.core.jsonvalue import Config, canonical
from aiotune.search.pair_encoding import Encoded, FitFeatures, ValueEncoder
from aiotune.search.surrogate.gp import ARDHyperparameters, Array, GPInputs, amplitude

if TYPE_CHECKING:
    from aiotune.search.surrogate.cost_model import MultiTaskTrees

Workload = Mapping[str, Any]
Row = tuple[int, Config, float | None]
"""A workload's index, a config and its loss there. A failure's loss is None."""

_MAX_TRAINING = 768  # Results that the process learns from, since its cost is cubic in them.
_MIN_QUOTA = 8  # Rather than give each workload fewer of those, some workloads are left out.
_MAX_TREE_TRAINING = 8000
_TREE_SHARE = 0.5  # The trees' share of the mean approaches this as the process leaves more out.
_ARD_SAMPLE, _ARD_STEPS, _ARD_PRIOR_STD = 256, 20, 1.3
# Prior ARD weights: factors for the encoders' own; that of a fit feature; of a workload's identity.
_WORKLOAD_FACTOR, _CONFIG_FACTOR, _FIT_WEIGHT, _IDENTITY_WEIGHT = 0.5, 0.5, 0.15, 0.03
_IDENTITY_BITS = 16  # Random signs, which let workloads differ in ways that no entry explains.
_OFFSET_STD, _FIT_SLOPE_STD, _CONFIG_SLOPE_STD = 3.0, 1.0, 0.3  # Of the kernel's linear terms.
_SOFTNESS = 2.0  # Greater regrets are compressed, since accuracy matters near the best.
_FAILURE_MARGIN = 1.2  # A failure counts as this many times its workload's worst target.
_PAIRS_AT_ONCE = 256  # Keeps a block of the kernel matrix in the cache.
_UNSEEN = -1


def regrets(groups: Array, losses: Array) -> Array:
    """Each loss's log(cost / the best cost of its group). A failure's loss and regret are NaN.

    Negative losses are maximised costs. Where a group's losses reach or cross zero, ratios mean
    nothing, and its regrets follow the gap to the best, as a share of the gap to the worst.
    """
    best, worst = np.full((2, groups.max(initial=0) + 1), np.nan)
    np.fmin.at(best, groups, losses)
    np.fmax.at(worst, groups, losses)
    best, worst = best[groups], worst[groups]
    with np.errstate(all="ignore"):
        by_ratio = abs(np.log(abs(losses)) - np.log(abs(best)))
        gaps, ranges = losses / 2 - best / 2, worst / 2 - best / 2  # Halves cannot overflow.
        by_gap = np.log1p(gaps / np.where(ranges > 0, ranges, 1) * 8)
    return np.asarray(np.where((best > 0) | (worst < 0), by_ratio, by_gap))


class WorkloadModel:
    """`fit` and `predict` take values. The search uses the other methods, which take indices."""

    _trees: "MultiTaskTrees | None"

    def __init__(self, seed: int = 0) -> None:
        self._rng = np.random.default_rng(seed % 2**63)

    def fit(
        self, workloads: Sequence[Workload], rows: Sequence[Row], examples: Sequence[Config] = ()
    ) -> Self:
        """Learn the encoding, the hyperparameters and the results. `examples` are more configs."""
        self._indices = {canonical(dict(entries)): at for at, entries in enumerate(workloads)}
        self._workload_encoder = ValueEncoder(workloads, are_configs=False)
        self._workloads = self._workload_encoder.encode(workloads)
        signs = np.random.default_rng(0).choice([-1, 1], (len(workloads), _IDENTITY_BITS))
        self._identities = (
            np.vstack([signs, np.zeros(_IDENTITY_BITS)]) / (2 * _IDENTITY_BITS) ** 0.5
        )
        groups, target, configs = _results(rows)
        kept = self._subset(groups, target, _MAX_TREE_TRAINING)
        groups, target, configs = groups[kept], target[kept], [configs[at] for at in kept]
        self._config_encoder = ValueEncoder([*configs, *examples], are_configs=True)
        encoded = self.encode(configs)
        means = np.bincount(groups, target) / np.bincount(groups).clip(1)
        self._scale = (
            float(np.sqrt(np.square(target - means[groups]).sum() / (len(target) or 1))) or 1.0
        )
        some = self._subset(groups, target, _MAX_TRAINING)
        self._fits = FitFeatures(
            self._workloads[groups[some]], encoded[some], groups[some], target[some]
        )
        self._fit_ard(groups, encoded, target)
        self._trees = None
        self._tree_share = _TREE_SHARE * (1 - _MAX_TRAINING / max(len(target), _MAX_TRAINING))
        if self._tree_share:
            from aiotune.search.surrogate.cost_model import MultiTaskTrees  # Slow to import.

            tree_rows = self._tree_rows(self._workloads[groups], encoded)
            seed = int(self._rng.integers(2**31))
            self._trees = MultiTaskTrees(groups, tree_rows, target, seed)
        self._condition(groups[some], encoded[some], target[some])
        return self

    def update(self, rows: Sequence[Row]) -> None:
        """Replace the process's results, which is far quicker than a fit.

        If there are too many, the workloads that come first in `rows` are kept.
        """
        groups, target, configs = _results(rows)
        some = self._subset(groups, target, _MAX_TRAINING, in_order=True)
        self._condition(groups[some], self.encode([configs[at] for at in some]), target[some])

    def encode(self, configs: Sequence[Config]) -> Encoded:
        """The encoding holds until the next fit."""
        distinct = {id(config): config for config in configs}
        places = {key: place for place, key in enumerate(distinct)}
        encoded = self._config_encoder.encode(list(distinct.values()))
        return encoded[np.array([places[id(config)] for config in configs], np.intp)]

    def predict(self, workloads: Sequence[Workload], configs: Sequence[Config]) -> Array:
        """The estimated regret of each config at each workload, a row for each workload.

        Where a workload's best is not known, it is taken to be the best of `configs`.
        """
        keys = (canonical(dict(entries)) for entries in workloads)
        indices = np.array([self._indices.get(key, _UNSEEN) for key in keys], np.intp)
        rows, columns = np.indices((len(workloads), len(configs))).reshape(2, -1)
        sides = self._workload_encoder.encode(workloads), self.encode(configs)
        means = self._means(indices, *sides, rows, columns).reshape(len(workloads), len(configs))
        unknown = self._columns[indices] == _UNSEEN
        means[unknown] -= means[unknown].min(axis=1, keepdims=True, initial=np.inf)
        return np.asarray(_SOFTNESS * np.expm1(means.clip(0, 50) / _SOFTNESS))

    def means(self, indices: Array, configs: Encoded, columns: Array) -> Array:
        """The compressed regret of `configs[columns[i]]` at the fitted workload `indices[i]`."""
        everyone = np.arange(len(self._workloads.integers))
        return self._means(everyone, self._workloads, configs, indices, columns)

    def covariance(self, index: int, configs: Encoded) -> Array:
        """The posterior covariance of measurements of some configs at one fitted workload."""
        indices = np.full(len(configs.integers), index)
        inputs = self._ard.scale(self._inputs(indices, self._workloads[indices], configs))
        v = inputs.covariance(self._training) @ self._factor.T
        covariance = inputs.covariance(inputs) - v @ v.T + self._ard.noise * np.eye(len(v))
        return np.asarray(self._amplitude * covariance)

    def _means(
        self, indices: Array, workloads: Encoded, configs: Encoded, rows: Array, columns: Array
    ) -> Array:
        means = np.empty(len(rows))
        for start in range(0, len(rows), 16 * _PAIRS_AT_ONCE):
            block = slice(start, start + 16 * _PAIRS_AT_ONCE)
            groups, sides = indices[rows[block]], (workloads[rows[block]], configs[columns[block]])
            inputs = self._ard.scale(self._inputs(groups, *sides))
            # The linear terms of the kernel add up to one slope each, which saves a product.
            mean = inputs.linear_features @ self._slopes
            curved = GPInputs(inputs.coordinates, inputs.linear_features[:, :0])
            for first in range(0, len(mean), _PAIRS_AT_ONCE):
                part = slice(first, first + _PAIRS_AT_ONCE)
                mean[part] += curved[part].covariance(self._curved_training) @ self._alpha
            if self._trees is not None:
                by_trees = self._trees.predict(self._tree_rows(*sides)) + self._offsets[groups]
                mean += self._tree_share * (by_trees - mean)
            means[block] = mean
        return means

    def _fit_ard(self, groups: Array, configs: Encoded, target: Array) -> None:
        of_workloads, of_configs = self._workload_encoder, self._config_encoder
        widths = [*of_workloads.widths, *of_configs.widths, *[1] * self._fits.count, _IDENTITY_BITS]
        weights = [
            *(_WORKLOAD_FACTOR * weight for weight in of_workloads.weights),
            *(_CONFIG_FACTOR * weight for weight in of_configs.weights),
            *[_FIT_WEIGHT] * self._fits.count,
            _IDENTITY_WEIGHT,
        ]
        axes = np.repeat(np.arange(len(widths)), widths)
        self._ard = ARDHyperparameters(axes, np.array(weights), _ARD_PRIOR_STD)
        if len(some := self._subset(groups, target, _ARD_SAMPLE)):
            inputs = self._training_inputs(groups[some], configs[some])
            self._ard.fit(inputs, target[some] / self._scale, _ARD_STEPS)

    def _condition(self, groups: Array, configs: Encoded, target: Array) -> None:
        self._training = training = self._ard.scale(self._training_inputs(groups, configs))
        self._curved_training = GPInputs(training.coordinates, training.linear_features[:, :0])
        factor = training.inverse_cholesky(self._ard.noise)
        whitened = factor @ target
        self._amplitude = amplitude(whitened / self._scale) * self._scale**2
        self._slopes = (whitened @ factor) @ training.linear_features
        self._alpha, self._factor = (
            (whitened @ factor).astype(np.float32),
            factor.astype(np.float32),
        )
        if self._trees is not None:
            errors = target - self._trees.predict(self._tree_rows(self._workloads[groups], configs))
            count = len(self._columns)
            self._offsets = np.bincount(groups, errors, count) / np.bincount(
                groups, None, count
            ).clip(1)

    def _training_inputs(self, groups: Array, configs: Encoded) -> GPInputs:
        """Only the workloads that have results get a column for their offset."""
        present = np.unique(groups)
        self._columns = np.full(len(self._identities), _UNSEEN)
        self._columns[present] = np.arange(len(present))
        return self._inputs(groups, self._workloads[groups], configs)

    def _inputs(self, indices: Array, workloads: Encoded, configs: Encoded) -> GPInputs:
        fits = self._fits(workloads, configs)
        coordinates = [workloads.coordinates, configs.coordinates, fits, self._identities[indices]]
        offsets = self._columns[indices, None] == np.arange(self._columns.max() + 1)
        linear = [
            np.float32(_OFFSET_STD) * offsets,
            _FIT_SLOPE_STD * fits,
            _CONFIG_SLOPE_STD * configs.coordinates,
        ]
        return GPInputs(
            np.hstack(coordinates, dtype=np.float32), np.hstack(linear, dtype=np.float32)
        )

    def _tree_rows(self, workloads: Encoded, configs: Encoded) -> Array:
        columns = [workloads.coordinates, configs.coordinates, configs.integers]
        constant = np.zeros((len(configs.integers), 1))  # XGBoost needs a column.
        return np.hstack([*columns, self._fits(workloads, configs), constant], dtype=np.float32)

    def _subset(self, groups: Array, target: Array, count: int, *, in_order: bool = False) -> Array:
        """At most `count` rows, shared evenly: a workload's best, and as many more at random."""
        if len(groups) <= count:
            return np.arange(len(groups))
        present, firsts = np.unique(groups, return_index=True)
        turns = np.zeros(groups.max() + 1, np.intp)
        turns[present] = firsts if in_order else self._rng.permutation(len(present))
        by_merit = _ranks_within(groups, target)
        by_lot = _ranks_within(groups, self._rng.random(len(groups)))
        ranks = _ranks_within(groups, np.minimum(by_merit, by_lot + 0.5))
        return np.lexsort((ranks, turns[groups], np.maximum(ranks + 1, _MIN_QUOTA)))[:count]


def _results(rows: Sequence[Row]) -> tuple[Array, Array, list[Config]]:
    """The rows' workloads, targets and configs. A workload at which nothing worked is left out."""
    groups = np.array([index for index, _, _ in rows], np.intp)
    losses = np.array([math.nan if loss is None else loss for _, _, loss in rows], float)
    losses[np.isinf(losses)] = np.nan
    target = _SOFTNESS * np.log1p(regrets(groups, losses) / _SOFTNESS)
    worst = np.full(groups.max(initial=0) + 1, np.nan)
    np.fmax.at(worst, groups, target)
    usual = target[target > 0].mean() if (target > 0).any() else 1.0
    target = np.where(np.isnan(target), _FAILURE_MARGIN * np.maximum(worst[groups], usual), target)
    kept = np.flatnonzero(~np.isnan(target))
    return groups[kept], target[kept], [rows[at][1] for at in kept.tolist()]


def _ranks_within(groups: Array, values: Array) -> Array:
    order = np.lexsort((values, groups))
    ranks = np.empty(len(groups), np.intp)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks
