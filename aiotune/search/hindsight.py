"""What the hints say of any point."""

import math
from random import Random

import numpy as np

from aiotune.search.merit import merits
from aiotune.search.protocols import SearchSpace, WarmStart
from aiotune.search.surrogate.cost_model import CostModel
from aiotune.search.surrogate.gp import Array

_MAX_TRAINING = 1000
_TESTABLE = 24
_UNTESTED_SKILL = 0.3
_SIGNIFICANT = 2.5
_FADING = 0.7
_TRUST = 1.0
_ROUNDS = 25


class Hindsight:
    """A model of each source. One that cannot even predict its own results is dropped."""

    def __init__(self, space: SearchSpace, hints: WarmStart, rng: Random) -> None:
        self._models: list[CostModel] = []
        self.hints: WarmStart = []
        """Those that were kept."""
        skills = []
        for source in hints:
            outcomes = sorted(source, key=lambda one: math.inf if one[1] is None else one[1])
            if len(outcomes) > _MAX_TRAINING:
                half = _MAX_TRAINING // 2
                outcomes = outcomes[:half] + rng.sample(outcomes[half:], half)
            rng.shuffle(outcomes)
            target = merits(np.array([math.inf if loss is None else loss for _, loss in outcomes]))
            rows = space.features([point for point, _ in outcomes]).rows
            if target.any() and (skill := _skill(rows, target)):
                self._models.append(CostModel(rows, target, rng.getrandbits(31), rounds=_ROUNDS))
                self.hints = [*self.hints, source]
                skills.append(skill)
        shares = np.array(skills) * _FADING ** np.arange(len(skills))
        self.trust: Array = _TRUST * shares / (shares.sum() or 1) * max(skills, default=0)
        """A first guess at how far this task's merits follow those of each source."""

    def predict(self, rows: Array) -> Array:
        """A column of merits for each source."""
        columns = [model.predict(rows) for model in self._models]
        return np.array(columns, np.float32).reshape(len(columns), len(rows)).T


def _skill(rows: Array, target: Array) -> float:
    """The correlation of each half with what the other predicts, or 0 if chance explains it."""
    if len(target) < _TESTABLE:
        return _UNTESTED_SKILL
    predicted = np.empty(len(target))
    for half in (0, 1):
        taught = target[half::2] - target[half::2].mean()
        predicted[1 - half :: 2] = CostModel(rows[half::2], taught, 0).predict(rows[1 - half :: 2])
    skill = float(np.mean(predicted * target) / (predicted.std() or 1))
    return skill if skill > min(_SIGNIFICANT / len(target) ** 0.5, _UNTESTED_SKILL) else 0.0
