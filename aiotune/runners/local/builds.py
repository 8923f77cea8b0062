"""Building candidates in a pool of workers, and keeping the artifacts that may be timed again."""

import contextlib
import itertools
import os
import shutil
import time
from pathlib import Path
from typing import Any

from aiotune.core.jsonvalue import Config
from aiotune.core.trial import MAX_FINALISTS, Failure, Status
from aiotune.process.child import Child
from aiotune.process.offload import offload
from aiotune.process.payload import Payload
from aiotune.process.pool import Pool
from aiotune.runners.local.step import WorkerCrashed, WorkerTime, open_payload, run_step
from aiotune.runners.protocol import MeasureOptions
from aiotune.tasks.task import Plan

_RETRY_SECONDS = 10.0


class BuildPool:
    """Builds candidates. A build that kills its worker is tried once more in a fresh one."""

    def __init__(self, pool: Pool, workspace: "Workspace") -> None:
        self.pool = pool
        self._workspace = workspace

    async def build(
        self,
        plan: Plan,
        config: Config,
        arg_types: Any,
        parent: str,
        options: MeasureOptions,
        worker_time: WorkerTime,
    ) -> tuple[str, str]:
        """Returns an artifact and its digest. The caller discards its new folder, in `parent`."""
        await self._workspace.remove_discarded()
        folder = self._workspace.new_folder(parent)
        try:
            reply = await self._attempt(plan, (config, arg_types, folder), options, worker_time)
        except BaseException:
            self._workspace.discard(folder)
            raise
        return reply["artifact"], reply["digest"]

    async def _attempt(
        self, plan: Plan, arguments: tuple[Any, ...], options: MeasureOptions, spent: WorkerTime
    ) -> Any:
        assert plan.builder is not None
        for fresh in (False, True):
            async with self.pool.lease(fresh=fresh) as child:
                if not child.holds(plan.builder):
                    doing = "loading its builder"
                    await open_payload(child, plan.name, plan.builder, doing, options)
                try:
                    with spent.charge(self.pool):
                        return await _build(child, plan.builder, arguments, options)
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
        return os.path.join(parent or self._root, str(next(self._names)))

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
    """One task's libraries that may be timed again: the pinned ones, and the best of the rest."""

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
        """Keep an artifact for as long as its cost is among the `MAX_FINALISTS` lowest."""
        self._artifacts[key], self._costs[key] = artifact, cost
        if len(self._costs) > MAX_FINALISTS:
            worst = max(self._costs, key=self._costs.__getitem__)
            del self._costs[worst]
            self._workspace.discard(os.path.dirname(self._artifacts.pop(worst)))


def _remove(folders: list[str]) -> list[str]:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    return list(filter(os.path.exists, folders))
