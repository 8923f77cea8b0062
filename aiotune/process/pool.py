"""`Pool`: a bounded set of warm workers, which callers lease one at a time."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar, cast

import anyio

from aiotune.process.child import Child, WorkerSpec
from aiotune.process.contention import ContentionMonitor
from aiotune.process.environment import WorkerEnvironment

T = TypeVar("T")

_MAX_MEMORY_GROWTH = 1 << 30  # This much, or a quarter of a worker's limit, is taken for a leak.
_CALLS_PER_PAYLOAD = 50  # A new worker must load each payload again, so each prolongs a life.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
"""For workers that time nothing: idle BLAS and OpenMP threads spin, and disturb timings."""


class Pool:
    """Starts workers as needed, and replaces those that die, leak or reach `max_calls`."""

    def __init__(self, size: int, spec: WorkerSpec, max_calls: int | None = None) -> None:
        self.size = size
        self.spec = spec
        self.single_process = False
        """For a device that admits one process: no secondary set, and no start before an exit."""
        self._max_growth = min(_MAX_MEMORY_GROWTH, spec.memory_limit // 4)
        self._max_calls = max_calls
        self._slots = anyio.Semaphore(size, fast_acquire=True)
        self._children: set[Child] = set()
        self._idle: list[Child] = []
        self._secondary: set[Child] = set()
        self._contention = ContentionMonitor()
        self._environment: WorkerEnvironment | None = None
        self._outdated: set[Child] = set()
        # Spawning and reaping are tasks of their own, which a caller's cancellation cannot reach.
        self._background_tasks: set[asyncio.Task[Any]] = set()
        self._exits: set[asyncio.Task[None]] = set()
        self._spawns: dict[asyncio.Task[Child], bool] = {}  # Under way; true if secondary.

    @contextlib.asynccontextmanager
    async def lease(self, *, fresh: bool = False, secondary: bool = False) -> AsyncIterator[Child]:
        """Get the sole use of a worker; if `fresh`, of one that has run nothing.

        `secondary` workers are a separate set, so that a fresh one there evicts no warm worker from
        the main set.
        """
        with self._contention.waiting():
            await self._slots.acquire()
        try:
            with self._contention.holding():
                child = await self._acquire(fresh, secondary and not self.single_process)
                try:
                    yield child
                finally:
                    self._release(child)
        finally:
            self._slots.release()

    def _release(self, child: Child) -> None:
        calls = child.calls - _CALLS_PER_PAYLOAD * (child.payloads - 1)
        used_up = self._max_calls is not None and calls >= self._max_calls
        grown = child.memory_growth >= self._max_growth
        if child.usable and not (used_up or grown or child.tainted):
            self._idle.append(child)
        else:
            self._retire(child)

    async def warm(self, count: int) -> None:
        """Start workers ahead of need, so that they boot side by side."""
        while self._count(secondary=False) < min(count, self.size):
            await asyncio.shield(self._start_spawn(secondary=False))

    def set_environment(self, environment: WorkerEnvironment) -> None:
        """Start workers in this environment, and replace outdated ones as they become idle."""
        if self._environment is not None and environment.outdates(self._environment):
            self._outdated = set(self._children)
        self._environment = environment

    async def aclose(self) -> None:
        """End every worker, and wait for them."""
        while self._children or self._background_tasks:  # A spawn may finish meanwhile.
            for child in list(self._children):
                self._retire(child)
            self._idle.clear()
            await asyncio.wait(self._background_tasks)

    async def _acquire(self, fresh: bool, secondary: bool) -> Child:
        while True:
            for child in list(self._idle):
                if not child.usable or child in self._outdated:
                    self._idle.remove(child)
                    self._retire(child)
            idle = [child for child in self._idle if (child in self._secondary) == secondary]
            if fitting := [child for child in idle if not (fresh and child.calls)]:
                self._idle.remove(fitting[-1])
                return fitting[-1]
            if self._count(secondary) >= self.size:
                if idle:
                    self._idle.remove(idle[0])
                    self._retire(idle[0])
                elif self._spawns:  # Begun by another run, or by one that has been cancelled.
                    await asyncio.wait(self._spawns)
                    continue
            child = await asyncio.shield(self._start_spawn(secondary))
            if child in self._idle:  # Even if it has died: its first call will say why.
                self._idle.remove(child)
                return child

    def _count(self, secondary: bool) -> int:
        living = len(self._secondary) if secondary else len(self._children) - len(self._secondary)
        return living + list(self._spawns.values()).count(secondary)

    def _start_spawn(self, secondary: bool) -> asyncio.Task[Child]:
        self._spawns[spawn := self._start(self._spawn(secondary))] = secondary
        return spawn

    async def _spawn(self, secondary: bool) -> Child:
        try:
            if self.single_process and self._exits:
                await asyncio.wait(self._exits)
            base = None if self._environment is None else self._environment.variables
            child = await Child.spawn(self.spec, base)
        finally:
            self._spawns.pop(cast(asyncio.Task[Child], asyncio.current_task()), None)
        self._children.add(child)
        if secondary:
            self._secondary.add(child)
        self._idle.append(child)
        return child

    def _retire(self, child: Child) -> None:
        if child in self._children:
            self._children.remove(child)
            self._outdated.discard(child)
            self._secondary.discard(child)
            child.kill()
            self._exits.add(ending := self._start(child.wait()))
            ending.add_done_callback(self._exits.discard)

    def _start(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)
        return task
