"""`WorkloadGroup`: the tasks of a run that share a name, and so are one task's workloads."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Trial
from aiotune.records.record import TaskKey

if TYPE_CHECKING:
    from aiotune.engine.task_state import TaskState

_LARGE = 8  # With more members, a race and drift checks for each would rival the search in cost.


class RecordedWorkload(NamedTuple):
    """A workload of a group's name that is in the records, but not in this run."""

    key: TaskKey
    losses: list[tuple[Config, float | None]]


class WorkloadGroup:
    """Keeps its members' totals, so that no trial has to visit them all."""

    def __init__(self, members: Sequence["TaskState"]) -> None:
        self.name = members[0].task.name
        self.size = len(members)
        self.is_joint = False
        """Whether one search proposes pairs of member and config. If not, each has its own."""
        self.recorded: list[RecordedWorkload] = []
        self.trials: list[tuple[int, Trial]] = []
        """Each with its member's position: those from the records, then this run's as they end."""
        self.implementations: set[str] = set()
        """The rival implementations that some member has started a trial of."""
        self.measured = 0
        self.seconds = 0.0  # What the trials of this run took.
        self.closed: list[int] = []
        """The positions of the members that want no more trials, in the order of their closing."""
        for position, state in enumerate(members):
            state.group, state.position = self, position

    @property
    def is_large(self) -> bool:
        return self.size > _LARGE
