"""What a `LocalRunner` keeps for each task: its builds, and its session on each device."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import anyio

from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.trial import Trial
from aiotune.process.payload import Payload
from aiotune.runners.local.builds import ArtifactCache, Build, BuildId, Finalists
from aiotune.runners.local.device_slots import DeviceSlot
from aiotune.runners.local.measure_session import MeasureSession
from aiotune.runners.local.shared_artifacts import SharedArtifacts
from aiotune.runners.protocol import MeasureOptions
from aiotune.tasks.task import Plan


@dataclass
class SharedBuilds:
    """What the runner keeps for the plans that compile the same code, while any of them lives."""

    artifacts: ArtifactCache
    limit: anyio.Semaphore
    builders: dict[str | None, Payload] = field(default_factory=dict)
    """One for each `build_key`, so that a build worker loads no other."""
    in_workers: SharedArtifacts = field(default_factory=SharedArtifacts)
    seconds: float = 0.0  # What a build takes.
    built_share: float = 1.0  # Of recent trials.
    successes: int = 0


@dataclass
class TaskResources:
    """What the runner keeps for one task, for as long as its `Plan` lives."""

    builds: SharedBuilds
    finalists: Finalists
    sessions: dict[DeviceSlot, MeasureSession]
    free_slots: anyio.Semaphore
    load_lock: anyio.Lock = field(default_factory=anyio.Lock)
    by_binary: dict[str, Trial] = field(default_factory=dict)
    """The trial of each binary, by digest, so that identical binaries are timed once."""
    duplicate_binaries: int = 0
    baseline: Build | None = None
    """The baseline's build is never released, since a harness may load it again at any time."""

    @property
    def first_slot(self) -> DeviceSlot:
        """Devices of one model differ a little, so all close comparisons use the first."""
        return next(iter(self.sessions))

    @property
    def first_session(self) -> MeasureSession:
        return self.sessions[self.first_slot]

    @contextlib.asynccontextmanager
    async def least_loaded_session(self, options: MeasureOptions) -> AsyncIterator[MeasureSession]:
        # With one slot, its lock is the only queue, which keeps a batch together.
        async with self.free_slots if len(self.sessions) > 1 else contextlib.nullcontext():
            slot = min(self.sessions, key=lambda slot: slot.load)
            async with slot.hold(options.notify):
                yield self.sessions[slot]

    @contextlib.asynccontextmanager
    async def ready_to_build(self, options: MeasureOptions) -> AsyncIterator[None]:
        """Hold the shared CPU lock, with the types of the arguments known."""
        slot, session = self.first_slot, self.first_session
        if slot.device is not None and session.arg_types is None:
            async with slot.hold(options.notify, timing=False):
                await self._load_arg_types(options)
        # One hold for both, or the build would queue behind the timings of its own batch.
        async with slot.cpu.hold(options.notify, exclusive=False):
            await self._load_arg_types(options)
            yield

    async def _load_arg_types(self, options: MeasureOptions) -> None:
        if self.first_session.arg_types is None:
            async with self.load_lock:
                if self.first_session.arg_types is None:
                    await self.first_session.load_arg_types(options)

    def build_id(self, plan: Plan, config: Config) -> BuildId:
        return BuildId.of(canonical([plan.build_key, self.first_session.arg_types]), config)

    def has_built(self, plan: Plan, config: Config) -> bool:
        return self.build_id(plan, config) in self.builds.artifacts
