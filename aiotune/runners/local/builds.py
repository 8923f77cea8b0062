"""The folders that candidates are built in, and which of them are worth keeping."""

import contextlib
import itertools
import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiotune.core.jsonvalue import Config
from aiotune.core.trial import MAX_FINALISTS, Failure, Status
from aiotune.process.child import Child
from aiotune.process.offload import offload
from aiotune.process.payload import Payload
from aiotune.process.pool import Pool
from aiotune.runners.local.step import WorkerDied, WorkerTime, open_parcel, take_step
from aiotune.runners.protocol import MeasureOptions, StopSearch
from aiotune.tasks.task import Plan

_RETRY_SECONDS = 10.0


class Workspace:
    """Names folders, and removes spent ones off the event loop."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._names = itertools.count()
        self._spent: list[str] = []
        self._stuck: list[str] = []
        self._retry_at = 0.0

    def new_folder(self, parent: str | None = None) -> str:
        return os.path.join(parent or self._root, str(next(self._names)))

    def discard(self, folder: str) -> None:
        self._spent.append(folder)

    async def tidy(self) -> None:
        """Windows cannot delete a library until its worker ends, so those are tried again later."""
        folders, self._spent = self._spent, []
        if self._stuck and time.monotonic() > self._retry_at:
            folders, self._stuck = folders + self._stuck, []
            self._retry_at = time.monotonic() + _RETRY_SECONDS
        if folders:
            left = await offload(_remove, folders)
            self._stuck += left


class ArtifactCache:
    """One task's libraries that may be timed again: its best, and those that were asked for."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._artifacts: dict[str, str] = {}
        self._costs: dict[str, float] = {}

    def get(self, key: str) -> str | None:
        return self._artifacts.get(key)

    def pin(self, key: str, artifact: str) -> None:
        self._artifacts[key] = artifact
        self._costs.pop(key, None)

    def offer(self, key: str, artifact: str, cost: float) -> None:
        self._artifacts[key], self._costs[key] = artifact, cost
        if len(self._costs) > MAX_FINALISTS:
            del self._costs[worst := max(self._costs, key=self._costs.__getitem__)]
            self._workspace.discard(os.path.dirname(self._artifacts.pop(worst)))


def _remove(folders: list[str]) -> list[str]:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    return list(filter(os.path.exists, folders))


# MERGED: Builds candidates in a pool of workers.

_NO_ROOM = ("no space left on device", "disk quota exceeded", "not enough space on the disk")


@dataclass(frozen=True)
class Built:
    artifact: str
    digest: str


class Builds:
    def __init__(self, pool: Pool, workspace: Workspace) -> None:
        self.pool = pool
        self._workspace = workspace

    async def build(
        self,
        plan: Plan,
        config: Config,
        kinds: Any,
        parent: str,
        policy: MeasureOptions,
        bill: WorkerTime,
    ) -> Built:
        """Build in a new folder under `parent`, which the caller discards if this returns."""
        await self._workspace.tidy()
        folder = self._workspace.new_folder(parent)
        try:
            reply = await self._attempt(plan, (config, kinds, folder), policy, bill, fresh=False)
        except BaseException as error:
            self._workspace.discard(folder)
            if any(words in str(error).lower() for words in _NO_ROOM):  # No fault of the config.
                raise StopSearch(
                    "disk_full",
                    f"The disk of {os.path.dirname(parent)} is full, so nothing more can be built. "
                    "Free some space, or set TMPDIR.",
                ) from None
            raise
        return Built(reply["artifact"], reply["digest"])

    async def _attempt(
        self,
        plan: Plan,
        arguments: tuple[Any, ...],
        policy: MeasureOptions,
        bill: WorkerTime,
        *,
        fresh: bool,
    ) -> Any:
        assert plan.builder is not None
        async with self.pool.lease(fresh=fresh) as child:
            if not child.holds(plan.builder):
                await open_parcel(child, plan.name, plan.builder, "loading its builder", policy)
            try:
                with bill.share_of(self.pool):
                    return await _build(child, plan.builder, arguments, policy)
            except WorkerDied as death:
                if fresh:
                    raise Failure(Status.BUILD_ERROR, str(death)) from None
        return await self._attempt(plan, arguments, policy, bill, fresh=True)


async def _build(
    child: Child, builder: Payload, arguments: tuple[Any, ...], policy: MeasureOptions
) -> Any:
    before = child.offspring
    try:
        reply = await take_step(child, builder, "build", arguments, "build", policy)
    finally:
        # What it left running would disturb timings, and only goes with its worker.
        child.tainted |= not child.offspring <= before
    if reply.get("rehearse"):
        with contextlib.suppress(Failure):  # The run worker finds out what is wrong, if anything.
            await take_step(child, builder, "rehearse", arguments[1:2], "build", policy)
    return reply
