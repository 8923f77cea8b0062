"""What the engine needs of a place to measure."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from aiotune.core.errors import AiotuneError
from aiotune.core.jsonvalue import Config
from aiotune.core.timing import Timing
from aiotune.core.trial import Trial
from aiotune.process.environment import WorkerEnvironment
from aiotune.tasks.task import Plan

Sample = float | Trial
"""A cost, or the failure that came instead."""


@dataclass(frozen=True)
class MeasureOptions:
    """How one task's candidates are measured."""

    timing: Timing
    build_timeout: float
    run_timeout: float
    best: Callable[[], float | None]
    """Asked at the moment of timing, since the best may change while a candidate waits."""
    notify: Callable[[str], None]
    apart: bool = False
    """Whether to keep off the warm workers, as a race does that would otherwise replace them."""


class BaselineFailed(Exception):
    """The default, which the other candidates are checked against, does not work."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial.error)
        self.trial = trial


class StopSearch(AiotuneError):
    """The search has to stop, but what it has found stands."""

    def __init__(self, reason: str, message: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class WorkerLost(AiotuneError):
    """The machine that was measuring has been lost, which is no candidate's fault."""


class Runner(Protocol):
    @property
    def device(self) -> str:
        """Costs from different devices are never compared."""

    @property
    def workers(self) -> int: ...

    def capacity(self, plan: Plan) -> int:
        """How many of this task's candidates should be under way at once, just now."""

    def memory_limit(self, plan: Plan) -> int:
        """The bytes that one of this task's candidates may take."""

    def shared_cpu(self, notify: Callable[[str], None]) -> AbstractAsyncContextManager[None]:
        """A time for other work on the CPU, such as search, when it disturbs no timing."""

    def set_environment(self, setting: WorkerEnvironment) -> None:
        """From now on, measure with the host's environment and modules as they are in this."""

    async def warm(self, plans: Sequence[Plan]) -> None:
        """Start what these tasks will need."""

    async def measure(self, plan: Plan, config: Config, policy: MeasureOptions) -> Trial:
        """Build, check and time. A candidate's failure is returned; a task's is raised."""

    async def idle(self, under_way: int) -> None:
        """The engine is about to wait for one of so many candidates."""

    async def resample(
        self, plan: Plan, configs: Sequence[Config], policy: MeasureOptions, *, fresh: bool = False
    ) -> list[Sample]:
        """One more sample of each config, in turn. If `fresh`, in a worker that is new.

        Raises `WorkerLost` if these could not be compared with the samples before them.
        """

    async def verify_repeatedly(
        self, plan: Plan, config: Config, policy: MeasureOptions
    ) -> Trial | None:
        """Check its outputs many times over. Returns its failure, if it has one."""

    def seconds_to_start(self, plan: Plan, configs: Sequence[Config]) -> float:
        """About how long `resample` would take to be ready for these, in a fresh worker."""

    async def command_to_repeat(
        self, plan: Plan, trial: Trial, policy: MeasureOptions
    ) -> str | None:
        """A shell line that shows a failure again."""
