"""Lends a layer the records of one that differs only in its epilogue.

Tasks are those of the float32 model and of the int8 one. In a mix of the two, a layer's neighbours
decide whether it also quantises its result, or reads a residual as bytes.
"""

import dataclasses
from collections.abc import Iterable, Mapping

from aiotune.core.jsonvalue import canonical
from aiotune.models.graph.layer import Layer
from aiotune.models.tuning.layer_variants import SizedLayer
from aiotune.models.tuning.lowered_model import LoweredModel
from aiotune.models.tuning.ranked_trials import RankedTrials
from aiotune.models.tuning.size_clusters import distance


def find_stand_ins(
    mixed: LoweredModel, tuned: Iterable[LoweredModel], recorded: Mapping[str, RankedTrials]
) -> dict[str, tuple[str, RankedTrials]]:
    """For each task of `mixed` with no record: the key of a like one, and its trials that fit."""
    lenders = [sized for model in tuned for sized in _tasks(model) if sized.key in recorded]
    operators = [_operator(sized.algorithms.layer) for sized in lenders]
    found = {}
    for sized in _tasks(mixed):
        operator = _operator(sized.algorithms.layer)
        alike = [other for other, its in zip(lenders, operators, strict=True) if its == operator]
        if sized.key in recorded or not alike:
            continue
        lender = min(alike, key=lambda other: distance(sized.extents, other.extents))
        ours = {canonical(config) for _, config in sized.algorithms.estimates()}
        theirs = recorded[lender.key]
        if trials := [trial for trial in theirs.trials if canonical(trial.config) in ours]:
            is_borrowed = theirs.borrowed or lender.extents != sized.extents
            found[sized.key] = lender.key, RankedTrials(trials, is_borrowed)
    return found


def _tasks(model: LoweredModel) -> list[SizedLayer]:
    return [sized for layer in model.layers.values() for sized in layer.tuned]


def _operator(layer: Layer) -> Layer:
    """Without its epilogue, unless that is all that it has."""
    if layer.kind == "rows":
        return layer
    output = dataclasses.replace(layer.output, dtype="float32")
    return dataclasses.replace(layer, epilogue=(), extras=(), output=output, pad_value=0)
