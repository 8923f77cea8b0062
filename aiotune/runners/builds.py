"""Builds candidates in a pool of workers."""

import contextlib
import os
from dataclasses import dataclass
from typing import Any

from aiotune.jsonvalue import Config
from aiotune.process.child import Child
from aiotune.process.parcel import Parcel
from aiotune.process.pool import Pool
from aiotune.runners.artifacts import Workspace
from aiotune.runners.runner import Halt, Policy
from aiotune.runners.step import Bill, WorkerDied, open_parcel, take_step
from aiotune.tasks.task import Plan
from aiotune.trial import Failure, Status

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
        self, plan: Plan, config: Config, kinds: Any, parent: str, policy: Policy, bill: Bill
    ) -> Built:
        """Build in a new folder under `parent`, which the caller discards if this returns."""
        await self._workspace.tidy()
        folder = self._workspace.new_folder(parent)
        try:
            reply = await self._attempt(plan, (config, kinds, folder), policy, bill, fresh=False)
        except BaseException as error:
            self._workspace.discard(folder)
            if any(words in str(error).lower() for words in _NO_ROOM):  # No fault of the config.
                raise Halt(
                    "disk_full",
                    f"The disk of {os.path.dirname(parent)} is full, so nothing more can be built. "
                    "Free some space, or set TMPDIR.",
                ) from None
            raise
        return Built(reply["artifact"], reply["digest"])

    async def _attempt(
        self, plan: Plan, arguments: tuple[Any, ...], policy: Policy, bill: Bill, *, fresh: bool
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


async def _build(child: Child, builder: Parcel, arguments: tuple[Any, ...], policy: Policy) -> Any:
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
