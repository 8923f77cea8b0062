"""Holds a task's `around=` for one config after another, and sees that it is always left.

The context manager lives in a worker of its own (`tasks/around_holder.py`), and the candidate in a
run worker, which has gone before the teardown if it had to be killed.
"""

import asyncio
import contextlib
import dataclasses
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import Any

import anyio

from aiotune.core.jsonvalue import Config, canonical, show
from aiotune.core.trial import Failure, Status
from aiotune.process.child import Child, ChildDied, RemoteError
from aiotune.process.offload import uninterrupted
from aiotune.process.pool import Pool
from aiotune.process.rwlock import FileRWLock
from aiotune.process.trees import GRACE_SECONDS, TEARDOWN_SECONDS
from aiotune.process.variables import Changes
from aiotune.runners.local.step import open_payload
from aiotune.runners.protocol import TEARDOWN_FAILED, MeasureOptions, StopSearch
from aiotune.tasks.task import Plan


class SetUpFailed(Failure):
    """A config could not be set up. That is no fault of a run worker's, so none is replaced."""


@dataclasses.dataclass
class Durations:
    """The longest that one task's set-up and teardown have taken, in seconds."""

    set_up: float = 0.0
    teardown: float = 0.0


class AroundSlot:
    """One config is set up at a time on a machine, since any two may share a server."""

    def __init__(self, pool: Pool, locks: Path) -> None:
        self.pool = pool
        self._lock = FileRWLock(locks, "around", "set-up lock")

    @contextlib.asynccontextmanager
    async def hold(
        self, plan: Plan, options: MeasureOptions, durations: Durations
    ) -> AsyncIterator["HeldAround"]:
        """The caller holds its `DeviceSlot` already, so this lock is always the last one taken."""
        async with self._lock.hold(options.notify, exclusive=True):
            await anyio.lowlevel.checkpoint_if_cancelled()  # The last teardown may have failed.
            held = HeldAround(plan, self.pool, options, durations)
            try:
                yield held
            finally:
                await held.leave()


class HeldAround:
    def __init__(
        self, plan: Plan, pool: Pool, options: MeasureOptions, durations: Durations
    ) -> None:
        assert plan.around is not None
        self._name, self._holder = plan.name, plan.around
        self._pool = pool
        self._options = options
        self._durations = durations
        self._lease = contextlib.AsyncExitStack()
        self._child: Child | None = None
        self._config: Config | None = None  # The one that is set up.
        self._unknown_state: str | None = None
        self.variables: Changes = {}
        """The environment variables that the set-up has changed."""
        self.seconds = 0.0  # What the latest config's set-up and teardown took.

    async def enter(self, config: Config) -> None:
        """Have this config set up, unless it is. Any other is torn down first."""
        if self._config is not None and canonical(self._config) == canonical(config):
            return
        await self.leave()
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self._unknown_state is not None:
            raise StopSearch(TEARDOWN_FAILED, self._unknown_state)
        self._child = child = await self._lease.enter_async_context(self._pool.lease())
        if not child.holds(self._holder):
            await open_payload(child, self._name, self._holder, "loading around", self._options)
        patience = min(max(GRACE_SECONDS, 2 * self._durations.set_up), TEARDOWN_SECONDS)
        await self._complete(lambda scope: self._set_up(child, config, scope), patience)

    async def leave(self) -> None:
        """Tear down what is set up. If that fails, the run is halted."""
        try:
            if self._child is not None and self._config is not None:
                child, config, self._config = self._child, self._config, None
                patience = max(TEARDOWN_SECONDS, 2 * self._durations.teardown)
                await self._complete(lambda scope: self._tear_down(child, config, scope), patience)
        except asyncio.CancelledError:
            # A cancelled scope cancels again at the next wait, when the trial has been recorded.
            if anyio.current_effective_deadline() != -math.inf:
                raise
        finally:
            was_held, self._child, self.variables = self._child is not None, None, {}
            await self._lease.aclose()
            if was_held and self._unknown_state is not None:
                self._options.halt(self._unknown_state)

    async def _complete(
        self, step: Callable[[anyio.CancelScope], Coroutine[Any, Any, None]], patience: float
    ) -> None:
        """Run a step under `build_timeout`. If the caller is cancelled, it gets `patience` more."""
        scope = anyio.CancelScope(deadline=anyio.current_time() + self._options.build_timeout)
        task = asyncio.create_task(step(scope))

        async def wait() -> None:
            await asyncio.wait([task])

        try:
            await wait()
        except asyncio.CancelledError:
            scope.deadline = min(scope.deadline, anyio.current_time() + patience)
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            await uninterrupted(wait())
            raise
        task.result()

    async def _set_up(self, child: Child, config: Config, scope: anyio.CancelScope) -> None:
        start, limit = time.perf_counter(), scope.deadline
        reply = await self._call(child, scope, "enter", config)
        self.seconds = time.perf_counter() - start
        if reply["status"] == Status.OK:
            self._config, self.variables = config, reply["variables"]
            self._durations.set_up = max(self._durations.set_up, self.seconds)
        elif reply.get("unclean"):
            self._give_up(config, f"failed, after its set-up had: {reply['error']}")
            raise SetUpFailed(Status.RUN_ERROR, "the set-up failed, and so did its teardown")
        elif reply["status"] == Status.INVALID:
            raise SetUpFailed(Status.INVALID, reply["error"])
        elif reply["status"] != Status.TIMEOUT:
            raise SetUpFailed(Status(reply["status"]), f"the set-up failed: {reply['error']}")
        elif scope.deadline < limit:
            self._options.notify(
                f"{self._name}: the set-up of {show(config)} was interrupted, as the search ended. "
                "Check what it has left."
            )
        else:
            message = f"the set-up took more than {self._limit}\n{child.output}"
            raise SetUpFailed(Status.TIMEOUT, message.strip())

    async def _tear_down(self, child: Child, config: Config, scope: anyio.CancelScope) -> None:
        start, limit = time.perf_counter(), scope.deadline
        reply = await self._call(child, scope, "leave")
        seconds = time.perf_counter() - start
        self.seconds += seconds
        self._durations.teardown = max(self._durations.teardown, seconds)
        if reply["status"] == Status.TIMEOUT:
            late = "in time, as the search had ended" if scope.deadline < limit else None
            self._give_up(config, f"did not finish {late or f'in {self._limit}'}.")
        elif reply["status"] != Status.OK:
            child.tainted = True  # What it has left running ends with it.
            self._give_up(config, f"failed: {reply['error']}")

    async def _call(
        self, child: Child, scope: anyio.CancelScope, method: str, *arguments: Any
    ) -> Any:
        with scope:
            try:
                return await child.call(self._holder, method, *arguments)
            except (ChildDied, RemoteError) as error:
                child.kill()
                await uninterrupted(child.wait())
                return {"status": Status.CRASHED, "error": str(error)}
        return {"status": Status.TIMEOUT}

    @property
    def _limit(self) -> str:
        return f"{self._options.build_timeout:g} s, the limit set by build_timeout"

    def _give_up(self, config: Config, what: str) -> None:
        """`leave` halts the run, once nothing more is waited for that would be cancelled."""
        self._unknown_state = (
            f"{self._name}: the run stops, as the system's state is unknown. Restore it, and the "
            f"same call resumes. The teardown of {show(config)} {what}"
        )
