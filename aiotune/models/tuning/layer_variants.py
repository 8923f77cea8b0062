"""Chooses one layer's configs: one packing of its weights, and a variant for each of its sizes.

The variants are selected, and their dispatcher's trees fitted, as for any task with workloads.
The cost model that fills the table of sizes by configs is here the templates' own estimate.
"""

import functools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from aiotune.core.jsonvalue import Config, canonical
from aiotune.models.graph.sizes import Sizes, evaluate
from aiotune.models.kernels.layer_algorithms import LayerAlgorithms
from aiotune.models.tuning.ranked_trials import RankedTrials
from aiotune.models.tuning.size_clusters import distance
from aiotune.models.types import task_key
from aiotune.records.dispatch_rule import Leaf, TreeSplit
from aiotune.records.dispatch_trees import LARGEST_GAP, fit_trees, made_up_workloads
from aiotune.search.variants import select_variants

Choice = dict[str, Config]
"""A config for each task, by its `Kernel.key`."""

_UNMEASURED = 1.1  # A config that was only estimated counts as this much slower.
_NOT_BORROWED = 1.25  # A borrowed winner is kept unless the estimate is this much against it.
_CLOSE_PACKING = 1.1
SECONDS_PER_CYCLE = 1 / 3e9
_FAR = math.log(1.9)  # A variant that was chosen for nearer extents than this is trusted.
_WORTH_A_VARIANT, _MAX_EXTRA_VARIANTS = 1.2, 3
_LEAST_GAIN_CYCLES = 2000
_MADE_UP = 160  # Sizes at which the variants are estimated, for the trees to learn from.
_NEAREST_BONUS = 0.03  # Another variant must be estimated this much faster than the nearest size's.


@dataclass(frozen=True, eq=False)
class SizedLayer:
    """A layer at one of its sizes."""

    algorithms: LayerAlgorithms
    weight: float = 0.0  # How many calls at this size stand for those of an average inference.

    @functools.cached_property
    def key(self) -> str:
        return task_key(self.algorithms.layer.digest, self.algorithms.sizes)

    @functools.cached_property
    def extents(self) -> tuple[int, ...]:
        return tuple(
            evaluate(side, self.algorithms.sizes) for side in self.algorithms.layer.extents
        )

    @functools.cached_property
    def estimates(self) -> list[tuple[float, Config]]:
        """The cycles of every config that has an estimate, the least first."""
        known = [(c, config) for c, config in self.algorithms.estimates() if c is not None]
        return sorted(known, key=lambda pair: pair[0])

    @property
    def default(self) -> Config:
        return self.estimates[0][1]

    def cycles(self, config: Config) -> float:
        cycles = self.algorithms.algorithms[config["algorithm"]].cycles(config)
        return cycles or self.estimates[0][0]

    def log_cycles(self, configs: Sequence[Config]) -> list[float]:
        """A config that has no estimate counts as the best of the others."""
        found = [self.algorithms.algorithms[c["algorithm"]].cycles(c) for c in configs]
        least = min(filter(None, found), default=1.0)
        return [math.log(cycles or least) for cycles in found]


@dataclass(frozen=True)
class LayerVariants:
    tuned: Sequence[SizedLayer]
    """The sizes that are tasks. A layer of fixed shape has one."""
    far: Sequence[Sizes] = ()
    """Other sizes, which estimates must serve."""
    _trees: dict[str, list[TreeSplit | Leaf]] = field(default_factory=dict, compare=False)

    @property
    def algorithms(self) -> LayerAlgorithms:
        return self.tuned[0].algorithms

    def packing(self, choice: Choice) -> object:
        return self.algorithms.packing(choice[self.tuned[0].key])

    def defaults(self) -> Choice:
        return self.candidates({})[0]

    def candidates(self, recorded: Mapping[str, RankedTrials]) -> list[Choice]:
        """The best choice by the records and the estimates, then those close to it."""
        if not self.algorithms.layer.symbols:
            (only,) = self.tuned
            configs = recorded[only.key].candidates() if only.key in recorded else [only.default]
            return [{only.key: config} for config in configs]
        scale = self._seconds_per_cycle(recorded)
        best_at = [self._by_packing(sized, recorded.get(sized.key), scale) for sized in self.tuned]
        packings = dict.fromkeys(packing for best in best_at for packing in best)
        totals = []
        for packing in packings:
            stand_in = next(best[packing][1] for best in best_at if packing in best)
            picks = [
                best.get(packing) or _priced(sized, stand_in, best)
                for sized, best in zip(self.tuned, best_at, strict=True)
            ]
            pairs = list(zip(self.tuned, picks, strict=True))
            total = sum(sized.weight * seconds for sized, (seconds, _) in pairs)
            totals.append((total, {sized.key: config for sized, (_, config) in pairs}))
        totals.sort(key=lambda pair: pair[0])
        is_recorded = any(sized.key in recorded for sized in self.tuned)
        limit = _CLOSE_PACKING * totals[0][0]
        return [choice for total, choice in totals[: 2 if is_recorded else 1] if total <= limit]

    def variants(self, choice: Choice) -> list[tuple[SizedLayer, Config]]:
        """The chosen configs, and a few more for far sizes, each with a size that it is for."""
        found = [(sized, choice[sized.key]) for sized in self.tuned]
        return found + self._extra_variants([config for _, config in found], self.packing(choice))

    def trees(self, variants: Sequence[tuple[SizedLayer, Config]]) -> list[TreeSplit | Leaf]:
        """The dispatcher's trees, over the layer's extents, for what `variants` returned."""
        configs = [config for _, config in variants]
        if len(configs) > 1 and (key := canonical(configs)) not in self._trees:
            logs = np.array([sized.log_cycles(configs) for sized in self._surveyed])
            tuned = range(len(self.tuned))
            underrated = [logs[at, at] - logs[at].min() for at in tuned]
            for row, sized in zip(logs, self._surveyed, strict=True):
                gap, at = min((distance(sized.extents, self.tuned[at].extents), at) for at in tuned)
                # Near a tuned size, what was measured there outranks the estimate.
                row[at] -= _NEAREST_BONUS + underrated[at] * math.exp(-max(gap - _FAR, 0))
            regret = np.minimum(logs - logs.min(axis=1, keepdims=True), LARGEST_GAP)
            workloads = [{str(at): x for at, x in enumerate(s.extents)} for s in self._surveyed]
            self._trees[key] = fit_trees(workloads, np.ones(len(workloads)), regret, configs)
        return self._trees.get(canonical(configs), [])

    @functools.cached_property
    def _surveyed(self) -> list[SizedLayer]:
        """The tuned sizes, then the far ones, then made-up ones, of which most are near tuned."""
        tuned = [dict(sized.algorithms.sizes) for sized in self.tuned]
        far = [dict(sizes) for sizes in self.far]
        shares = np.array([2 / len(tuned)] * len(tuned) + [1 / len(far) for _ in far])
        others = {canonical(s): s for s in far + made_up_workloads(tuned + far, shares, _MADE_UP)}
        layers = (SizedLayer(replace(self.algorithms, sizes=sizes)) for sizes in others.values())
        return [*self.tuned, *(sized for sized in layers if min(sized.extents[:-1]) > 0)]

    def _extra_variants(
        self, chosen: list[Config], packing: object
    ) -> list[tuple[SizedLayer, Config]]:
        """A few more configs of that packing, for the far sizes that the chosen serve badly."""
        ill_served, candidates = [], []
        for sized in self._far_layers:
            alike = (c for c in sized.estimates if self.algorithms.packing(c[1]) == packing)
            least, best = next(alike, (math.inf, {}))
            cycles = min(map(sized.cycles, chosen))
            if cycles > _WORTH_A_VARIANT * least + _LEAST_GAIN_CYCLES:
                ill_served.append((sized, cycles))
                candidates.append(best)
        regret = [
            [math.log(min(sized.cycles(config) / cycles, 1)) for config in candidates]
            for sized, cycles in ill_served
        ]
        has_products = self.algorithms.layer.kind in ("dense", "conv2d", "matmul", "attention")
        room = _MAX_EXTRA_VARIANTS if has_products else 1
        selected = select_variants(regret, [1] * len(regret), room)
        return [(ill_served[at][0], candidates[at]) for at in selected]

    @functools.cached_property
    def _far_layers(self) -> list[SizedLayer]:
        """Sizes that are well apart. The smallest and the largest have the first claim."""
        kept = list(self.tuned)
        layers = [SizedLayer(replace(self.algorithms, sizes=sizes)) for sizes in self.far]
        layers.sort(key=lambda sized: math.prod(side + 1 for side in sized.extents))
        for sized in layers[:1] + layers[-1:] + layers[1:-1]:
            if all(distance(sized.extents, other.extents) > _FAR for other in kept):
                kept.append(sized)
        return kept[len(self.tuned) :]

    def _seconds_per_cycle(self, recorded: Mapping[str, RankedTrials]) -> float:
        ratios = [
            (found.trials[0].cost or 0) / sized.cycles(found.trials[0].config)
            for sized in self.tuned
            if (found := recorded.get(sized.key)) and not found.borrowed
        ]
        return statistics.median(ratios or [SECONDS_PER_CYCLE])

    def _by_packing(
        self, sized: SizedLayer, recorded: RankedTrials | None, scale: float
    ) -> dict[object, tuple[float, Config]]:
        """The seconds and the config of the best at one size, for each way to pack the weights."""
        measured: list[tuple[float, Config]] = []
        floor, penalty = 0.0, 1.0
        if recorded is not None and recorded.borrowed:
            measured, penalty = _adapted(sized, recorded, scale), _NOT_BORROWED
        elif recorded is not None:
            # The winner was raced, so no lucky timing of another config puts that ahead.
            floor, penalty = recorded.trials[0].cost or 0, _UNMEASURED
            scale = floor / sized.cycles(recorded.trials[0].config)
            measured = [(max(trial.cost or 0, floor), trial.config) for trial in recorded.trials]
        known = {canonical(config) for _, config in measured}
        estimated = [
            (max(cycles * scale, floor) * penalty, config)
            for cycles, config in sized.estimates
            if not known or canonical(config) not in known
        ]
        best: dict[object, tuple[float, Config]] = {}
        for seconds, config in sorted(measured + estimated, key=lambda pair: pair[0]):
            best.setdefault(sized.algorithms.packing(config), (seconds, config))
        return best


def _priced(
    sized: SizedLayer, config: Config, best: Mapping[object, tuple[float, Config]]
) -> tuple[float, Config]:
    """The seconds of a config that is listed only at other sizes, scaled from the best here."""
    seconds, fastest = next(iter(best.values()))
    return seconds * max(sized.cycles(config) / sized.cycles(fastest), 1) * _UNMEASURED, config


def _adapted(sized: SizedLayer, borrowed: RankedTrials, scale: float) -> list[tuple[float, Config]]:
    """The close configs of another task, each as the best config here that shares its knobs.

    Their seconds are the estimate of the first, times the ratios that were measured.
    """
    costs = {canonical(trial.config): trial.cost or 0 for trial in reversed(borrowed.trials)}
    found = []
    for theirs in borrowed.candidates():
        for _, ours in sized.estimates:
            if all(theirs.get(knob, value) == value for knob, value in ours.items()):
                found.append((costs[canonical(theirs)], ours))
                break
    if not found:
        return []
    first_cost, first = found[0]
    seconds = sized.cycles(first) * scale
    return [(seconds * max(cost / (first_cost or 1), 1), config) for cost, config in found]
