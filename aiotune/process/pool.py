"""A bounded set of warm workers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar, cast

import anyio

from aiotune.process.child import Child
from aiotune.process.contention import ContentionMonitor
from aiotune.process.environment import WorkerEnvironment
from aiotune.process.worker_spec import WorkerSpec

T = TypeVar("T")

_MAX_MEMORY_GROWTH = 1 << 30
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
"""For workers that only help. Idle BLAS and OpenMP threads spin, and would disturb a timing."""


class Pool:
    """Starts workers as they are needed, and replaces those that die, grow or wear out."""

    def __init__(self, size: int, launch: WorkerSpec, max_calls: int | None = None) -> None:
        self.size = size
        self.launch = launch
        self._max_growth = min(_MAX_MEMORY_GROWTH, launch.memory_limit // 4)
        self._max_calls = max_calls
        self._slots = anyio.Semaphore(size, fast_acquire=True)
        self._children: set[Child] = set()
        self._idle: list[Child] = []
        self._apart: set[Child] = set()
        self._tenancy = ContentionMonitor()
        self._setting: WorkerEnvironment | None = None
        self._outdated: set[Child] = set()
        # Spawning and reaping are tasks of their own, which a caller's cancellation cannot reach.
        self._chores: set[asyncio.Task[Any]] = set()
        self._spawns: dict[asyncio.Task[Child], bool] = {}
        """Those under way, and whether each is of a worker apart."""

    @contextlib.asynccontextmanager
    async def lease(self, *, fresh: bool = False, apart: bool = False) -> AsyncIterator[Child]:
        """The sole use of a worker; if `fresh`, of one that has run nothing.

        Workers `apart` are a second set, so that a fresh one there costs the first none of its own.
        """
        with self._tenancy.waiting():
            await self._slots.acquire()
        try:
            with self._tenancy.holding():
                child = await self._take(fresh, apart)
                try:
                    yield child
                finally:
                    self._take_back(child)
        finally:
            self._slots.release()

    def _take_back(self, child: Child) -> None:
        worn = self._max_calls is not None and child.calls >= self._max_calls
        grown = child.memory_growth >= self._max_growth
        if child.usable and not (worn or grown or child.tainted):
            self._idle.append(child)
        else:
            self._retire(child)

    async def warm(self, count: int) -> None:
        """Start workers ahead of need, so that they boot side by side."""
        while self._count(apart=False) < min(count, self.size):
            await asyncio.shield(self._start_spawn(apart=False))

    def set_environment(self, setting: WorkerEnvironment) -> None:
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

    async def _take(self, fresh: bool, apart: bool) -> Child:
        while True:
            for child in [one for one in self._idle if not one.usable or one in self._outdated]:
                self._idle.remove(child)
                self._retire(child)
            idle = [one for one in self._idle if (one in self._apart) == apart]
            if fitting := [one for one in idle if not (fresh and one.calls)]:
                self._idle.remove(fitting[-1])
                return fitting[-1]
            if self._count(apart) >= self.size:
                if idle:
                    self._idle.remove(idle[0])
                    self._retire(idle[0])
                elif self._spawns:  # Begun by another run, or by one that has been cancelled.
                    await asyncio.wait(self._spawns)
                    continue
            child = await asyncio.shield(self._start_spawn(apart))
            if child in self._idle:  # Even if it has died: its first call will say why.
                self._idle.remove(child)
                return child

    def _count(self, apart: bool) -> int:
        living = len(self._apart) if apart else len(self._children) - len(self._apart)
        return living + sum(kind == apart for kind in self._spawns.values())

    def _start_spawn(self, apart: bool) -> asyncio.Task[Child]:
        self._spawns[spawn := self._start(self._spawn(apart))] = apart
        return spawn

    async def _spawn(self, apart: bool) -> Child:
        try:
            base = None if self._setting is None else self._setting.environment
            child = await Child.spawn(self.launch, base)
        finally:
            self._spawns.pop(cast(asyncio.Task[Child], asyncio.current_task()), None)
        self._children.add(child)
        if apart:
            self._apart.add(child)
        self._idle.append(child)
        return child

    def _retire(self, child: Child) -> None:
        if child in self._children:
            self._children.remove(child)
            self._outdated.discard(child)
            self._apart.discard(child)
            child.kill()
            self._start(child.wait())

    def _start(self, chore: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
        return task
