"""Building candidates in a pool of workers, and keeping the artifacts that may be timed again."""

import asyncio
import contextlib
import itertools
import os
import shutil
import time
import weakref
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.trial import MAX_FINALISTS, Failure, Status
from aiotune.process.child import Child
from aiotune.process.offload import offload
from aiotune.process.payload import Payload
from aiotune.process.pool import Pool
from aiotune.runners.local.step import (
    CompileFailed,
    WorkerCrashed,
    WorkerTime,
    open_payload,
    run_step,
)
from aiotune.runners.protocol import MeasureOptions
from aiotune.tasks.task import Plan

_RETRY_SECONDS = 10.0
_MAX_CACHE_BYTES = 256 << 20  # Of builds that plans or configs share: some 10,000 small libraries.
_MIN_CACHED = 3 * MAX_FINALISTS  # So many of those stay, however large they are.
_BLOCK_BYTES = 4096  # What a file or a folder takes on a disk, at least.


class BuildId(NamedTuple):
    """What tells apart the builds in one `ArtifactCache`."""

    binding: str
    """The builder's key, and the types of the arguments."""
    config: str

    @classmethod
    def of(cls, binding: str, config: Config) -> "BuildId":
        return cls(binding, canonical(config))


@dataclass(eq=False)
class Build:
    id: BuildId
    artifact: str
    digest: str
    code: str  # Equal for builds that compile the same code.
    is_reusable: bool = False  # Whether other configs can be built from it without compiling.
    original: "Build | None" = None  # The build that it is a copy of, and may still refer to.
    size: int = 0  # Its bytes on the disk, if it is shared or reusable.
    users: int = 0  # How many need its files just now.
    keepers: int = 0  # How many plans may want to time it again.


class Built(NamedTuple):
    """A builder's reply."""

    artifact: str
    digest: str
    read: Sequence[str] = ()
    """The knobs among the plan's `unread_knobs` that this build has read."""
    copied: bool = False
    """Whether it is a copy of the artifact that the builder was offered."""
    displaces: bool = False
    """Whether its products lie outside its folder, where they replace those of earlier builds."""


Make = Callable[[Build | None], Awaitable[Built]]


class BuildRequest(NamedTuple):
    config: Config
    arg_types: Any
    parent: str
    """The folder that holds all builds of one binding."""
    compiled: tuple[str, ...]
    """Any artifact that has the same code, for another binding or for other run-time knobs."""


class BuildPool:
    """Builds candidates. A build that kills its worker is tried once more in a fresh one."""

    def __init__(self, pool: Pool, workspace: "Workspace") -> None:
        self.pool = pool
        self._workspace = workspace

    async def build(
        self,
        name: str,
        builder: Payload,
        request: BuildRequest,
        options: MeasureOptions,
        worker_time: WorkerTime,
    ) -> Built:
        """The caller discards the new artifact's folder."""
        await self._workspace.remove_discarded()
        folder = self._workspace.new_folder(request.parent)
        arguments = request.config, request.arg_types, folder, *request.compiled
        try:
            reply = await self._attempt(name, builder, arguments, options, worker_time)
        except BaseException:
            self._workspace.discard(folder)
            raise
        return Built(**{name: reply[name] for name in Built._fields if name in reply})

    async def _attempt(
        self,
        name: str,
        builder: Payload,
        arguments: tuple[Any, ...],
        options: MeasureOptions,
        spent: WorkerTime,
    ) -> Any:
        for fresh in (False, True):
            async with self.pool.lease(fresh=fresh) as child:
                if not child.holds(builder):
                    await open_payload(child, name, builder, "loading its builder", options)
                try:
                    with spent.charge(self.pool):
                        return await _build(child, builder, arguments, options)
                except WorkerCrashed as crash:
                    cause = str(crash)
        raise Failure(Status.BUILD_ERROR, cause)


async def _build(
    child: Child, builder: Payload, arguments: tuple[Any, ...], options: MeasureOptions
) -> Any:
    before = child.descendants
    try:
        reply = await run_step(child, builder, "build", arguments, "build", options)
    finally:
        # A process that it left running would disturb timings, and ends only with its worker.
        child.tainted |= not child.descendants <= before
    if reply.get("precompile"):  # The driver compiles at the first launch, so launch it once here.
        with contextlib.suppress(Failure):  # The run worker finds out what is wrong, if anything.
            await run_step(child, builder, "precompile", arguments[1:2], "build", options)
    return reply


class Workspace:
    """Names build folders, and removes discarded ones off the event loop."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._names = itertools.count()
        self._discarded: list[str] = []
        self._undeleted: list[str] = []
        self._retry_at = 0.0

    def new_folder(self, parent: str | None = None) -> str:
        """Names are of one length, so that a copy of a build can take its original's place."""
        return os.path.join(parent or self._root, f"{next(self._names):06}")

    def discard(self, folder: str) -> None:
        self._discarded.append(folder)

    async def remove_discarded(self) -> None:
        """Windows cannot delete a library until its worker ends, so failures are retried later."""
        folders, self._discarded = self._discarded, []
        if self._undeleted and time.monotonic() > self._retry_at:
            folders, self._undeleted = folders + self._undeleted, []
            self._retry_at = time.monotonic() + _RETRY_SECONDS
        if folders:
            left = await offload(_remove, folders)  # First, as `_undeleted` may change meanwhile.
            self._undeleted += left


class ArtifactCache:
    """The builds of all plans of one run that compile the same code.

    A build stays while it is in use or is a plan's finalist. If there are several plans, every
    build stays. So does one that can spare other configs their compiling, as they differ only in
    run-time knobs. Past a limit the least recently used go, finalists last.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.plans: weakref.WeakSet[Plan] = weakref.WeakSet()
        self._workspace = workspace
        self._folders: dict[str, str] = {}
        self._builds: dict[BuildId, Build] = {}
        self._latest: dict[str, Build] = {}  # By `Build.code`.
        self._read: set[str] = set()  # The `unread_knobs` that some build has read after all.
        self._failures: dict[BuildId | str, tuple[Status, str]] = {}
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        # The builds that have no users, the least recently used first.
        self._spare: OrderedDict[Build, None] = OrderedDict()
        self._reusable: OrderedDict[Build, None] = OrderedDict()
        self._kept: OrderedDict[Build, None] = OrderedDict()
        self._bytes = 0

    def __contains__(self, build_id: BuildId) -> bool:
        return build_id in self._builds

    @property
    def is_shared(self) -> bool:
        return len(self.plans) > 1

    def folder(self, binding: str) -> str:
        if binding not in self._folders:
            self._folders[binding] = self._workspace.new_folder()
            weakref.finalize(self, self._workspace.discard, self._folders[binding])
        return self._folders[binding]

    async def acquire(self, plan: Plan, binding: str, config: Config, make: Make) -> Build:
        """Get a build, to `release` later. If it is new, `make` is given any with the same code.

        Of several who ask for the same code at once, one builds and the others wait. All must hold
        the CPU lock.
        """
        build_id = BuildId.of(binding, config)
        while not (build := self.acquire_built(build_id)):
            code = _code_of(plan, binding, config, self._unreached(plan))
            async with self._locks.setdefault(code, asyncio.Lock()):
                failed = self._failures.get(_code_of(plan, binding, config, plan.run_knobs))
                if failure := self._failures.get(build_id) or failed:
                    raise Failure(*failure)
                # The build that it waited for may have shown that more knobs matter.
                is_current = code == _code_of(plan, binding, config, self._unreached(plan))
                if is_current and build_id not in self._builds:
                    with self._using(self._latest.get(code)) as other:
                        return await self._add(plan, build_id, config, other, await make(other))
        return build

    async def _add(
        self, plan: Plan, build_id: BuildId, config: Config, other: Build | None, made: Built
    ) -> Build:
        self._read.update(made.read)
        unreached = self._unreached(plan)
        code = _code_of(plan, build_id.binding, config, unreached)
        build = Build(build_id, made.artifact, made.digest, code)
        build.is_reusable = bool(unreached) and not made.copied
        if self.is_shared or build.is_reusable:
            build.size = await offload(_size_on_disk, os.path.dirname(build.artifact))
        self._builds[build_id] = build
        self._bytes += build.size
        self._change(build, users=1)
        if made.copied and other is not None:
            self._change(other, users=1)
            build.original = other
            return build
        for replaced in [*self._latest] if made.displaces else self._latest.keys() & {code}:
            if (earlier := self._latest.pop(replaced, None)) is not None:
                earlier.is_reusable = False
                self._change(earlier)
        self._latest[code] = build
        return build

    def _unreached(self, plan: Plan) -> frozenset[str]:
        return plan.run_knobs | (plan.unread_knobs - self._read)

    def acquire_built(self, build_id: BuildId) -> Build | None:
        """As `acquire`, if it has been built. That needs no lock."""
        if (build := self._builds.get(build_id)) is not None:
            self._change(build, users=1)
        return build

    def release(self, build: Build) -> None:
        self._change(build, users=-1)

    def keep(self, build: Build, kept: bool = True) -> None:
        """Count one more plan that may time a build again, or one less."""
        self._change(build, keepers=1 if kept else -1)

    def remember(self, plan: Plan, binding: str, config: Config, failure: Failure) -> None:
        """Give this failure, without building, to other plans and to configs with the same code."""
        if self.is_shared or plan.run_knobs:
            key: BuildId | str = BuildId.of(binding, config)
            is_too_slow = failure.status is Status.TIMEOUT and plan.run_knobs
            if isinstance(failure, CompileFailed) or is_too_slow:
                key = _code_of(plan, binding, config, plan.run_knobs)
            self._failures[key] = failure.status, str(failure)

    @contextlib.contextmanager
    def _using(self, build: Build | None) -> Iterator[Build | None]:
        if build is not None:
            self._change(build, users=1)
        try:
            yield build
        finally:
            if build is not None:
                self.release(build)

    def _change(self, build: Build, *, users: int = 0, keepers: int = 0) -> None:
        if self._builds.get(build.id) is not build:
            return  # It has been evicted.
        build.users += users
        build.keepers += keepers
        idle = self._spare, self._reusable, self._kept
        for builds in idle:
            builds.pop(build, None)
        if not build.users:
            unkept = self._reusable if build.is_reusable else self._spare
            (self._kept if build.keepers else unkept)[build] = None
        while self._spare and not self.is_shared:
            self._evict(self._spare.popitem()[0])
        while self._bytes > _MAX_CACHE_BYTES and sum(map(len, idle)) > _MIN_CACHED:
            self._evict(next(filter(None, idle)).popitem(last=False)[0])

    def _evict(self, build: Build) -> None:
        del self._builds[build.id]
        if self._latest.get(build.code) is build:
            del self._latest[build.code]
        self._bytes -= build.size
        self._workspace.discard(os.path.dirname(build.artifact))
        if build.original is not None:
            self.release(build.original)


def _code_of(plan: Plan, binding: str, config: Config, but_for: Container[str]) -> str:
    """Text that is equal for builds that compile the same code."""
    knobs = {name: value for name, value in config.items() if name not in but_for}
    return canonical([None if plan.compile_key else binding, knobs])


class Finalists:
    """The builds that one plan may time again: those it has resampled, and the best of the rest."""

    def __init__(self, cache: ArtifactCache) -> None:
        self._cache = cache
        self._pinned: set[Build] = set()
        self._costs: dict[Build, float] = {}

    def pin(self, build: Build) -> None:
        if build not in self._pinned:
            self._pinned.add(build)
            if self._costs.pop(build, None) is None:
                self._cache.keep(build)

    def offer(self, build: Build, cost: float) -> None:
        """Keep a build for as long as its cost is among the `MAX_FINALISTS` lowest."""
        if build in self._pinned or build in self._costs:
            return
        self._costs[build] = cost
        self._cache.keep(build)
        if len(self._costs) > MAX_FINALISTS:
            del self._costs[worst := max(self._costs, key=self._costs.__getitem__)]
            self._cache.keep(worst, False)


def _size_on_disk(folder: str) -> int:
    size = 0
    for parent, _, files in os.walk(folder):
        size += _BLOCK_BYTES
        for name in files:
            with contextlib.suppress(OSError):
                size += max(os.lstat(os.path.join(parent, name)).st_size, _BLOCK_BYTES)
    return size


def _remove(folders: list[str]) -> list[str]:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    return list(filter(os.path.exists, folders))
