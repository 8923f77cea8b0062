"""`AroundHolder`: enters and leaves a task's `around=`, in a worker where no candidate runs.

A candidate may crash, spin in C or exhaust its memory, and the teardown must outlive all three.
"""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Failure, Status
from aiotune.measure.harness import Measurement, Reply, outcome_of
from aiotune.process import termination
from aiotune.process.trees import TEARDOWN_SECONDS
from aiotune.process.variables import changed_variables, changes_since

_ENDING_SECONDS = 0.5  # A set-up that is cut short has no teardown, so one about to end may do so.
_POLL_SECONDS = 0.05  # On Windows, a wait with no timeout cannot be interrupted.


class TeardownFailure(Failure):
    """A teardown has failed. A set-up raises this if it could not undo its own failure."""


@dataclass
class AroundHolder:
    function: Callable[..., Any]
    knobs: Sequence[str] | None  # Those that `function` is given. None is all.
    grace_seconds = TEARDOWN_SECONDS

    def open(self) -> None:
        """There is nothing to prepare. The call only loads the user's code."""

    def enter(self, config: Config) -> Reply:
        """The reply has the environment variables that the set-up has changed."""
        before, unclean = dict(os.environ), False
        knobs = config if self.knobs is None else {name: config[name] for name in self.knobs}

        def set_up() -> Measurement:
            nonlocal unclean
            try:
                self._enter(knobs)
            except TeardownFailure:
                unclean = True
                raise
            return Measurement([])

        return outcome_of(set_up) | {"variables": changes_since(before), "unclean": unclean}

    def leave(self) -> Reply:
        def tear_down() -> Measurement:
            termination.tear_down()
            return Measurement([])

        return outcome_of(tear_down)

    def _enter(self, knobs: Config) -> None:
        with termination.deferred(_ENDING_SECONDS), contextlib.ExitStack() as stack:
            stack.enter_context(changed_variables({}))
            manager = self.function(**knobs)
            if not hasattr(manager, "__enter__"):
                if not hasattr(manager, "__aenter__"):
                    cause = f"around returned {manager!r}, which is no context manager"
                    raise Failure(Status.RUN_ERROR, cause)
                manager = _in_loop_thread(manager)
            stack.enter_context(manager)
            termination.teardowns.push(stack.pop_all())


@contextlib.contextmanager
def _in_loop_thread(manager: contextlib.AbstractAsyncContextManager[Any]) -> Iterator[None]:
    """Hold an async manager in one task, whose loop keeps running, as it may be a server's."""
    started: Future[asyncio.Task[Any]] = Future()
    ended: Future[None] = Future()
    entered, leave = threading.Event(), asyncio.Event()

    async def hold() -> None:
        task = asyncio.current_task()
        assert task is not None
        started.set_result(task)
        async with manager:
            entered.set()
            await leave.wait()

    def run() -> None:
        try:
            ended.set_result(asyncio.run(hold()))
        except BaseException as error:
            ended.set_exception(error)
        entered.set()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    task = started.result()
    stop: Callable[[], object] = task.cancel
    try:
        while not entered.wait(_POLL_SECONDS):
            pass
        if not ended.done():
            stop = leave.set
            yield
    finally:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            task.get_loop().call_soon_threadsafe(stop)
        thread.join()
    ended.result()
