"""Takes fresh samples of a task's finalists, and retracts those that fail."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from aiotune.core.errors import TuningError
from aiotune.core.messages import summary_of
from aiotune.core.trial import Status, Trial
from aiotune.engine.task_state import TaskState
from aiotune.runners.protocol import MeasureOptions, Runner


@dataclass
class Resampler:
    """The part that both kinds of race share. A finalist is known by its index."""

    state: TaskState
    finalists: Sequence[Trial]
    runner: Runner
    options: MeasureOptions
    retract: Callable[[Trial, Trial], None]  # It is given the earlier trial, and the failure.
    failed: set[int] = field(default_factory=set)

    async def _sample(
        self, order: Sequence[int], *, fresh: bool = False
    ) -> tuple[dict[int, Trial], dict[int, Trial]]:
        """Sample these finalists once each. Returns the samples, and the failures."""
        configs = [self.finalists[index].config for index in order]
        samples = await self.runner.resample(self.state.plan, configs, self.options, fresh=fresh)
        pairs = list(zip(order, samples, strict=True))
        worked = {index: sample for index, sample in pairs if sample.cost is not None}
        return worked, {index: sample for index, sample in pairs if sample.cost is None}

    async def _handle_failures(self, failures: dict[int, Trial]) -> None:
        """An error or a timeout may be an outage, so it counts only if it recurs beside a rival."""
        certain = Status.WRONG_ANSWER, Status.CRASHED
        doubtful = [index for index, trial in failures.items() if trial.status not in certain]
        self._remove({index: trial for index, trial in failures.items() if index not in doubtful})
        if not doubtful:
            return
        rivals = sorted(set(range(len(self.finalists))) - self.failed - set(doubtful))
        worked, failed_again = await self._sample([*doubtful, *rivals[:1]])
        if not worked or failed_again.keys() & rivals:
            cause = summary_of(failures[doubtful[0]])
            raise TuningError(f"the finalists no longer run: {cause}")
        self._remove(failed_again)

    def _remove(self, failures: dict[int, Trial]) -> None:
        for index, failure in failures.items():
            self.failed.add(index)
            self.retract(self.finalists[index], failure)
