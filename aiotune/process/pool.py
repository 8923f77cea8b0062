"""A bounded set of warm workers."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Coroutine, Mapping
from pathlib import Path
from typing import Any, TypeVar

import anyio

from aiotune.process.child import Child
from aiotune.process.setting import Setting

T = TypeVar("T")

MAX_MEMORY_GROWTH = 1 << 30
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
"""For workers that only help. Idle BLAS and OpenMP threads spin, and would disturb a timing."""


class Pool:
    """Starts workers as they are needed, and replaces those that die, grow or wear out."""

    def __init__(
        self,
        size: int,
        scratch: Path,
        environment: Mapping[str, str],
        max_calls: int | None = None,
    ) -> None:
        self.size = size
        self._scratch = scratch
        self._environment = environment
        self._max_calls = max_calls
        self._slots = anyio.Semaphore(size, fast_acquire=True)
        self._children: set[Child] = set()
        self._idle: list[Child] = []
        self._setting: Setting | None = None
        self._outdated: set[Child] = set()
        # Spawning and reaping are tasks of their own, which a caller's cancellation cannot reach.
        self._chores: set[asyncio.Task[Any]] = set()

    @contextlib.asynccontextmanager
    async def lease(self, *, fresh: bool = False) -> AsyncIterator[Child]:
        """The sole use of a worker; if `fresh`, of one that has run nothing."""
        async with self._slots:
            child = await self._take(fresh)
            try:
                yield child
            finally:
                worn = self._max_calls is not None and child.calls >= self._max_calls
                if child.usable and not worn and child.memory_growth < MAX_MEMORY_GROWTH:
                    self._idle.append(child)
                else:
                    self._retire(child)

    async def warm(self, count: int) -> None:
        """Start workers ahead of need, so that they boot side by side."""
        while len(self._children) < min(count, self.size):
            await asyncio.shield(self._start(self._spawn()))

    def adopt(self, setting: Setting) -> None:
        """Replace the workers, as they fall free, if they were started in another setting."""
        if self._setting is not None and setting.outdates(self._setting):
            self._outdated = set(self._children)
        self._setting = setting

    def _kill(self) -> None:
        for child in list(self._children):
            self._retire(child)
        self._idle.clear()

    async def aclose(self) -> None:
        """End every worker, and wait for them."""
        self._kill()
        while self._chores:
            await asyncio.wait(self._chores)
            self._kill()  # A spawn may have finished meanwhile.

    async def _take(self, fresh: bool) -> Child:
        while True:
            while self._idle:
                child = self._idle.pop()
                if child.usable and child not in self._outdated and not (fresh and child.calls):
                    return child
                self._retire(child)
                if fresh:
                    break
            await asyncio.shield(self._start(self._spawn()))

    async def _spawn(self) -> None:
        child = await Child.spawn(self._scratch, {**os.environ, **self._environment})
        self._children.add(child)
        self._idle.append(child)

    def _retire(self, child: Child) -> None:
        if child in self._children:
            self._children.remove(child)
            child.kill()
            self._start(child.wait())

    def _start(self, chore: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
        return task
