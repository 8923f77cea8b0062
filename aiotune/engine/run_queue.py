"""An engine's runs: those under way, and the queue behind them."""

import contextlib
from collections.abc import Callable

import anyio

from aiotune.core.errors import EngineBusy, require_count
from aiotune.engine.job import Job
from aiotune.engine.run import Run


class RunQueue:
    """An engine's runs: `max_runs` go at once, and `max_queued` more may wait for a slot."""

    def __init__(self, max_runs: int, max_queued: int) -> None:
        require_count("max_runs", max_runs, 1)
        require_count("max_queued", max_queued, 0)
        self.max_runs, self.max_queued = int(max_runs), int(max_queued)
        self.watchers: list[Callable[[Run], None]] = []  # Each is called with every new run.
        self.runs: list[Run] = []  # Those that have not ended.
        self._started = 0
        self._slots = anyio.Semaphore(self.max_runs, fast_acquire=True)

    def is_shared(self) -> bool:
        return self._started > 1

    def require_room(self, reserved: int = 0) -> None:
        """Raise `EngineBusy` unless one more run fits, beside so many about to be added."""
        if len(self.runs) + reserved >= self.max_runs + self.max_queued:
            raise EngineBusy(
                f"The queue is full: {self.max_runs} runs are under way (max_runs) and "
                f"{self.max_queued} are waiting (max_queued). Try again when one has ended."
            )

    def add(self, job: Job) -> Run:
        self.require_room()
        if len(self.runs) >= self.max_runs:
            message = f"Queued, as {self.max_runs} runs are under way (max_runs)."
            job.writer.notify(message, warn=False)
        run = Run(job, self._slots)
        run._when_done(self.runs.remove)
        self.runs.append(run)
        self._started += 1
        for watcher in self.watchers:
            watcher(run)
        return run

    def interrupt(self) -> None:
        for run in self.runs:
            run._interrupt()

    async def wait(self) -> None:
        for run in list(self.runs):
            with contextlib.suppress(Exception):  # Its error is for whoever asks for its result.
                await run.result()
