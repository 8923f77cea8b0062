"""Sensitivity analysis: each knob's total effect on a Gaussian process fitted to the trials.

Asking the model, and not the trials, undoes a guided search's uneven sampling: a knob that is only
correlated with good configs explains nothing that the others do not, and so gets no weight.
"""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from aiotune.search.encoding import MAX_DETAILED, KnobEncoder
from aiotune.search.surrogate.gp import ARDHyperparameters, Array, GPInputs
from aiotune.search.surrogate.target_transform import log_gaps, standardised
from aiotune.space.knobs import Listed

_ARD_PRIOR_STD, _ARD_STEPS = 2.5, 30  # More than the search's, so that idle knobs drop out.
_USUAL_KNOBS = 4  # With more knobs, the prior weights shrink, so that trials stay correlated.
_LINEAR_RANGE = 2.0  # In median gaps. Most losses keep their proportions.
_MIN_R2, _CHANCE = 0.1, 3.0  # The leave-one-out R^2 must reach both this and `_CHANCE` / trials.
_PROBES = 16_000  # Monte Carlo predictions, shared out among the knobs.
_blas_lock = threading.Lock()  # Limits that overlapped would restore each other's single thread.


def total_effects(columns: Sequence[Sequence[Any]], losses: Sequence[float]) -> list[float]:
    """For each knob, the mean squared change in the prediction when it alone is drawn anew.

    This is Jansen's estimator of Sobol's total effect, up to a factor. `columns` holds each knob's
    value in every trial. Every effect is 0 if the model cannot predict a trial from the others.
    """
    # The matrices are small, and on busy cores BLAS's threads spin as they wait for each other.
    with _blas_lock, ThreadpoolController().select(user_api="blas").limit(limits=1):
        return _total_effects(columns, losses)


def _total_effects(columns: Sequence[Sequence[Any]], losses: Sequence[float]) -> list[float]:
    effects = [0.0] * len(columns)
    knobs = {index: Listed(column) for index, column in enumerate(columns)}
    knobs = {index: knob for index, knob in knobs.items() if knob.size > 1}
    target = standardised(log_gaps(np.array(losses, float), _LINEAR_RANGE))
    if not knobs or not target.any():
        return effects
    encoders, tables, blocks = [], [], []
    for index, knob in knobs.items():
        encoders.append(encoder := KnobEncoder(knob, detailed=len(knobs) <= MAX_DETAILED))
        tables.append(table := encoder.table(range(knob.size)).coordinates)
        blocks.append(table[np.array([knob.position(value) for value in columns[index]])])
    inputs = GPInputs(np.hstack(blocks, dtype=float), np.ones((len(target), 1)))
    widths = [width for encoder in encoders for width in encoder.widths]
    prior_weights = np.concatenate([encoder.weights for encoder in encoders])
    prior_weights *= min(1, _USUAL_KNOBS / len(knobs)) / 2
    axes = np.repeat(np.arange(len(widths)), widths)
    ard = ARDHyperparameters(axes, prior_weights, _ARD_PRIOR_STD)
    ard.fit(inputs, target, _ARD_STEPS)
    scaled = ard.scale(inputs)
    inverse = scaled.inverse_cholesky(ard.noise)
    alpha = inverse @ target @ inverse
    left_out_errors = alpha / (inverse**2).sum(axis=0)
    if 1 - np.mean(left_out_errors**2) < max(_MIN_R2, _CHANCE / len(target)):
        return effects

    random = np.random.default_rng(0)
    bases = np.resize(random.permutation(len(target)), min(_PROBES // len(knobs), 1000))
    before = (scaled.covariance(scaled) @ alpha)[bases]
    start = 0
    for index, table in zip(knobs, tables, strict=True):
        probes = inputs[bases]
        redrawn = table[random.integers(len(table), size=len(bases))]
        probes.coordinates[:, start : start + table.shape[1]] = redrawn
        start += table.shape[1]
        after: Array = ard.scale(probes).covariance(scaled) @ alpha
        effects[index] = float(np.mean((after - before) ** 2))
    return effects
