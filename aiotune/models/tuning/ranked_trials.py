"""What the records say of one task, as the host hands it to the worker that compiles."""

from collections.abc import Sequence
from dataclasses import dataclass

from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Trial

_MAX_CANDIDATES = 4
_CLOSE, _CLOSE_BY_ANOTHER_ALGORITHM = 1.15, 1.4
"""How many times the winner's cost a config may have, and still be compared in the whole model."""


@dataclass(frozen=True)
class RankedTrials:
    trials: list[Trial]  # A task's working trials: the winner, then the others by cost.
    borrowed: bool = False  # Whether they were measured at other sizes, or on a like layer.

    def candidates(self) -> list[Config]:
        """The winner; then the best of other algorithms, and the runners-up, if they are close."""
        winner, *others = self.trials
        if "algorithm" not in winner.config:
            return [winner.config]
        best_of = {trial.config["algorithm"]: trial for trial in reversed(self.trials)}
        rivals = [trial for trial in others if trial is best_of[trial.config["algorithm"]]]
        close = _within(rivals, winner, _CLOSE_BY_ANOTHER_ALGORITHM)
        close += _within([trial for trial in others if trial not in rivals], winner, _CLOSE)
        return [trial.config for trial in [winner, *close][:_MAX_CANDIDATES]]

    def cost(self, config: Config) -> float | None:
        """The seconds of this very task with a config, if they were measured."""
        costs = (trial.cost for trial in self.trials if trial.config == config)
        return None if self.borrowed else next(costs, None)


def _within(trials: Sequence[Trial], winner: Trial, factor: float) -> list[Trial]:
    return [trial for trial in trials if (trial.cost or 0) <= factor * (winner.cost or 0)]
