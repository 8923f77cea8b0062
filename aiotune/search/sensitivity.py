"""Measures each knob's effect on a Gaussian process that was fitted to the trials.

Asking the model, and not the trials, undoes a guided search's uneven sampling: a knob that only
kept company with good configs explains nothing that the others do not, and so gets no weight.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from aiotune.core.jsonvalue import canonical
from aiotune.search.knob_columns import KnobColumns
from aiotune.search.merit import log_gaps, standardised
from aiotune.search.surrogate.gp import Array, Relevance, Sites
from aiotune.space.knobs import Listed

_FREEDOM, _STEPS = 2.5, 30
_USUAL_KNOBS, _MAX_DETAILED = 4, 40
_NARROW = 2.0
_LEAST_SKILL, _CHANCE = 0.1, 3.0
_PROBES = 16_000


def total_effects(columns: Sequence[Sequence[Any]], losses: Sequence[float]) -> list[float]:
    """For each knob, the mean squared change in the model's loss when it alone is drawn anew.

    `columns` holds each knob's value in every trial. All is 0 if the model predicts nothing.
    """
    effects = [0.0] * len(columns)
    knobs = {at: Listed(column) for at, column in enumerate(columns)}
    knobs = {at: knob for at, knob in knobs.items() if knob.size > 1}
    target = standardised(log_gaps(np.array(losses, float), _NARROW))
    if not knobs or not target.any():
        return effects
    encoders = [KnobColumns(knob, detailed=len(knobs) <= _MAX_DETAILED) for knob in knobs.values()]
    tables = [
        encoder.table(range(knob.size)).places
        for encoder, knob in zip(encoders, knobs.values(), strict=True)
    ]
    blocks = [table[_positions(columns[at])] for at, table in zip(knobs, tables, strict=True)]
    sites = Sites(np.hstack(blocks, dtype=float), np.ones((len(target), 1)))
    widths = [width for encoder in encoders for width in encoder.widths]
    guess = np.concatenate([encoder.weights for encoder in encoders])
    guess *= min(1, _USUAL_KNOBS / len(knobs)) / 2
    relevance = Relevance(np.repeat(np.arange(len(widths)), widths), guess, _FREEDOM)
    relevance.fit(sites, target, _STEPS)
    anchors = relevance.stretch(sites)
    whitener = anchors.whitener(relevance.noise)
    weights = whitener @ target @ whitener
    left_out_errors = weights / (whitener**2).sum(axis=0)
    if 1 - np.mean(left_out_errors**2) < max(_LEAST_SKILL, _CHANCE / len(target)):
        return effects

    random = np.random.default_rng(0)
    bases = np.resize(random.permutation(len(target)), min(_PROBES // len(knobs), 1000))
    before = (anchors.covariance(anchors) @ weights)[bases]
    start = 0
    for at, table in zip(knobs, tables, strict=True):
        probes = sites[bases]
        redrawn = table[random.integers(len(table), size=len(bases))]
        probes.places[:, start : (start := start + table.shape[1])] = redrawn
        after: Array = relevance.stretch(probes).covariance(anchors) @ weights
        effects[at] = float(np.mean((after - before) ** 2))
    return effects


def _positions(column: Sequence[Any]) -> list[int]:
    """Where each value stands among the distinct ones, in the order of their first appearance."""
    seen: dict[str, int] = {}
    return [seen.setdefault(canonical(value), len(seen)) for value in column]
