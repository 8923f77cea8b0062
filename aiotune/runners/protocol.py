"""What the engine needs of a place to measure: a `Runner`, and a `RunnerProvider` to get it from.

tests/runners/test_contract.py holds every kind of runner to this.
"""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from aiotune.core.errors import AiotuneError
from aiotune.core.jsonvalue import Config
from aiotune.core.timing import Timing
from aiotune.core.trial import Trial
from aiotune.process.environment import WorkerEnvironment
from aiotune.tasks.task import Plan, Task

TEARDOWN_FAILED = "teardown_failed"
"""The reason of a run that has stopped because its `around` could not be left."""


def raise_halt(message: str) -> None:
    raise StopSearch(TEARDOWN_FAILED, message)


@dataclass(frozen=True)
class MeasureOptions:
    """How one task's candidates are measured."""

    timing: Timing
    build_timeout: float
    run_timeout: float
    best: Callable[[], float | None]
    """Gives the cost to beat. Call it when timing, as that may change while a candidate waits."""
    notify: Callable[[str], None]
    apart: bool = False
    """Whether a race gets a worker of its own, and does not replace a warm one that runs share."""
    ends_in_race: bool = False  # If so, some checks of a leader may be left to the race.
    leaders: Callable[[], Sequence[Trial]] = tuple
    """Gives the best few trials that have a `curve` or a `spread`, the best first."""
    halt: Callable[[str], None] = raise_halt
    """Ends the run, as a teardown has failed. If it returns, so does what was just measured."""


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
    """Builds, checks and times candidates on one model of device."""

    @property
    def device(self) -> str:
        """The model of device. Costs from different ones are never compared."""

    @property
    def workers(self) -> int:
        """How many builds, or calls of an `Objective`, can go at once."""

    def capacity(self, plan: Plan) -> int:
        """How many of this task's candidates should be under way at once, just now."""

    def memory_limit(self, plan: Plan) -> int:
        """The bytes that one of this task's candidates may take."""

    def shared_cpu(self, notify: Callable[[str], None]) -> AbstractAsyncContextManager[None]:
        """Hold this while doing other work on the CPU, such as search, to disturb no timing."""

    def set_environment(self, environment: WorkerEnvironment) -> None:
        """From now on, measure with the host's environment and modules as given here."""

    async def warm(self, plans: Sequence[Plan]) -> None:
        """Start the workers that these tasks will need."""

    async def measure(self, plan: Plan, config: Config, options: MeasureOptions) -> Trial:
        """Build, check and time. A candidate's failure is returned; a task's is raised."""

    async def idle(self, under_way: int) -> None:
        """Called as the engine waits for any of so many candidates. A virtual clock moves here."""

    async def resample(
        self, plan: Plan, configs: Sequence[Config], options: MeasureOptions, *, fresh: bool = False
    ) -> list[Trial]:
        """One more sample of each config, in turn. If `fresh`, in a worker that is new.

        Raises `WorkerLost` if these could not be compared with the samples before them.
        """

    async def judge(
        self, plan: Plan, trials: Sequence[Trial], options: MeasureOptions
    ) -> list[Trial]:
        """Hold each trial's metrics to the task's limits. Returns it, or else its failure."""

    async def count_agreeing(
        self, plan: Plan, configs: Sequence[Config], options: MeasureOptions
    ) -> int:
        """Take the first config's outputs as right, and count the configs until one fails."""

    async def verify_repeatedly(
        self, plan: Plan, config: Config, options: MeasureOptions
    ) -> Trial | None:
        """Check a config's outputs many times over, to catch data races, and on a second input.

        Returns any failure; or if there is a warning, an `ok` trial that holds only that.
        """

    def seconds_to_start(self, plan: Plan, configs: Sequence[Config]) -> float:
        """About how long `resample` would take to be ready for these, in a fresh worker."""

    async def command_to_repeat(
        self, plan: Plan, trial: Trial, options: MeasureOptions
    ) -> str | None:
        """A shell command that shows a trial's failure again, if there can be one."""


class Placement(NamedTuple):
    """A runner, and the plans of the tasks that it takes. None is every task, planned here.

    Plans are by `Plan.key`. Looking up a workload that could not be planned raises `InputError`.
    """

    runner: Runner
    plans: Mapping[str, Plan] | None = None


@dataclass
class RunCallbacks:
    """How a provider reports to its run. The run may replace them, so look each up when needed."""

    notify: Callable[..., None]  # Takes a message, and `warn=False` if it is only information.
    on_runner: Callable[[Placement], object]  # There is a runner for one more model of device.
    on_growth: Callable[[], None]  # A runner's capacity has grown.


class RunnerProvider:
    """Gives one run its runners. This base gives just `runner`, which is all a local run needs."""

    wind_down_seconds = 0.15
    """How long before the end of a budget of seconds a run must stop, in order to end on time."""
    starting = "its tasks and records were still being read"
    """What goes on before the search, for the error of a run that ends during that."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    @asynccontextmanager
    async def open(self, tasks: Sequence[Task], callbacks: RunCallbacks) -> AsyncIterator[None]:
        """Hand over at least one runner before the block starts. More may come until it ends."""
        callbacks.on_runner(Placement(self.runner))
        yield

    def virtual_time(self) -> float | None:
        """The run's seconds so far, if they are on a virtual clock. None on the real one."""
        return None
