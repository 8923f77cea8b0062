"""One run's dealings with a cluster: finds workers, hands them the tasks, and forms crews."""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import anyio

from aiotune.core.errors import AiotuneError, InputError
from aiotune.core.jsonvalue import canonical
from aiotune.process.offload import HEAVY, offload
from aiotune.process.payload import Payload
from aiotune.process.shield import uninterrupted
from aiotune.runners.dask import bundle
from aiotune.runners.dask.agent import NAME_VARIABLE
from aiotune.runners.dask.device_group import DeviceGroupRunner, TaskWorkers, WorkerSlot
from aiotune.runners.dask.rpc_client import WorkerConnection
from aiotune.runners.dask.runner import DaskRunner, connect, patience_of
from aiotune.runners.dask.wire import SessionConfig
from aiotune.runners.protocol import Runner, WorkerLost
from aiotune.tasks.task import Plan, Task

Offers = dict[str, dict[str, Any]]
"""A worker's answer for each task, from `Outpost.unpack`."""

_LOOK_SECONDS = 0.5
_STRAGGLER_SECONDS = 10.0
_PIECE, _PIECES_AT_ONCE = 2 << 20, 4
"""Few enough that a slow link is not taken for a silent worker."""
_NO_PARCEL = Payload(b"", "", [])


@contextlib.asynccontextmanager
async def open_cluster(
    runner: DaskRunner,
    tasks: Sequence[Task],
    terms: SessionConfig,
    here: Runner,
    notify: Callable[..., None],
) -> AsyncIterator["Cluster"]:
    """When the block ends, so have the run's processes on every worker that can be reached."""
    packed = await offload(lambda: bundle.pack(tasks), executor=HEAVY)
    async with connect(runner) as client:
        names = [task.name for task in tasks]
        cluster = Cluster(client, names, packed, terms, here, patience_of(runner), notify)
        try:
            yield cluster
        finally:
            await uninterrupted(cluster.close())


class Cluster:
    def __init__(
        self,
        client: Any,
        names: Sequence[str],
        packed: bytes,
        terms: SessionConfig,
        here: Runner,
        patience: float,
        notify: Callable[..., None],
    ) -> None:
        self._client = client
        self._address = client.scheduler.address
        self._names = names
        self._packed = packed
        self._terms = terms
        self._here = here
        self._patience = patience
        self._notify = notify
        self._lines: dict[str, WorkerConnection] = {}
        self._refused: set[str] = set()
        self._obstacles: dict[str, tuple[str, str]] = {}
        """For each task, a worker that cannot run it, and why."""
        self._arrived: dict[WorkerConnection, Offers] | None = {}
        """Until the first crews are formed."""
        self._uplink = asyncio.Semaphore(_PIECES_AT_ONCE)
        self._mishap = ""
        self._unsaid: list[str] = []
        self._teams: dict[tuple[str, str], tuple[DeviceGroupRunner, TaskWorkers]] = {}
        self._changed = asyncio.Event()
        self.on_crew: Callable[[DeviceGroupRunner], object] = lambda _: None
        """Told of each crew that forms after `wait_for_workers`."""
        # Plain tasks, since Dask's own clean-up cannot bear anyio's repeated cancellation.
        self._chores = {asyncio.create_task(self._watch())}

    async def wait_for_workers(self) -> list[DeviceGroupRunner]:
        """Wait for the first workers. The crew with this machine's CPU, or the largest, leads."""
        assert self._arrived is not None
        arrived, give_up, start = self._arrived, anyio.current_time() + self._patience, math.inf
        while True:
            await self._changed.wait()
            self._changed.clear()
            able = {name for one in arrived.values() for name in one if "outline" in one[name]}
            lacking = [name for name in self._names if name not in able]
            joining = len(self._lines) > len(arrived)
            if not lacking:
                start = min(start, anyio.current_time() + _STRAGGLER_SECONDS)
                if not joining or anyio.current_time() > start:
                    break
            elif not joining:
                self._wait_or_fail(lacking[0], give_up)
        self._arrived = None
        for message in self._unsaid:
            self._notify(message)
        kinds = Counter(map(_kind, arrived.values()))

        def rank(line: WorkerConnection) -> tuple[bool, int, str]:
            kind = _kind(arrived[line])
            return self._here.device not in _devices(arrived[line]), -kinds[kind], kind

        crews = [self._enrol(line, arrived[line]) for line in sorted(arrived, key=rank)]
        self._notify(f"Tuning on {_count(len(arrived))} of {self._address}.", warn=False)
        return [crew for crew in crews if crew is not None]

    async def close(self) -> None:
        while going := [chore for chore in self._chores if chore.cancel()]:
            await asyncio.wait(going, timeout=_LOOK_SECONDS)  # Dask may swallow a cancellation.

    def _wait_or_fail(self, task: str, give_up: float) -> None:
        if task in self._obstacles:
            address, why = self._obstacles[task]
            raise InputError(f"{task}: no worker can run it. On {address}, {why}")
        if self._client.status == "closed":
            raise AiotuneError(f"The Dask scheduler at {self._address} has gone.")
        command = f"dask worker {self._address}"
        if anyio.current_time() > give_up:
            raise AiotuneError(
                f"No worker joined the scheduler within {self._patience:g} s. Start one with "
                f"`{command}`, or allow longer with wait= (--wait).{self._mishap}"
            )
        self._notify(f"Waiting for a worker. Start one with: {command}", warn=False)

    async def _watch(self) -> None:
        while self._client.status != "closed":
            with contextlib.suppress(Exception):  # Its client may yet reconnect.
                async with asyncio.timeout(_STRAGGLER_SECONDS):
                    present = await self._client.nthreads()
                for address in self._lines.keys() - present.keys():
                    self._lines[address].drop()
                self._refused &= present.keys()
                for address in present.keys() - self._lines.keys() - self._refused:
                    self._lines[address] = WorkerConnection(self._client, address, self._relay)
                    self._chores.add(chore := asyncio.create_task(self._employ(address)))
                    chore.add_done_callback(self._chores.discard)
            self._changed.set()
            await asyncio.sleep(_LOOK_SECONDS)
        self._notify(f"The connection to the Dask scheduler at {self._address} has closed.")
        for line in self._lines.values():
            line.drop()
        for crew, _ in self._teams.values():
            crew.despair()
        self._changed.set()

    def _report(self, refusal: str) -> None:
        """At the start it waits: if every worker is refused, the run's error says it once."""
        (self._notify if self._arrived is None else self._unsaid.append)(refusal)

    def _relay(self, sender: WorkerConnection, message: str) -> None:
        """Workers that share a machine take turns at its CPU as a matter of course."""
        if not message.startswith("Waiting for another"):
            self._notify(message)
        elif sum(line.host == sender.host for line in self._lines.values()) == 1:
            self._notify(f"On {sender.host}: {message}")

    async def _employ(self, address: str) -> None:
        """The whole of one worker's time with us."""
        line = self._lines[address]
        try:
            await self._join(line)
            await line.lost.wait()
            self._notify(f"The worker {address} was lost. What it had is measured again.")
        except WorkerLost as error:
            # It had no candidates yet. If it is still there, it is asked again.
            self._mishap = f" One came, but {error}"
        except AiotuneError as error:
            self._refused.add(address)
            self._obstacles |= dict.fromkeys(self._names, (address, str(error)))
            self._report(f"The worker {address} is not used: {error}")
        finally:
            for crew, _ in self._teams.values():
                crew.unseat(line)
            if self._arrived is not None:
                self._arrived.pop(line, None)
            del self._lines[address]
            self._changed.set()
            await uninterrupted(line.close())

    async def _join(self, line: WorkerConnection) -> None:
        await line.open(self._terms)
        for start in range(0, len(self._packed), _PIECE):
            async with self._uplink:
                await line.call("carry", self._packed[start : start + _PIECE])
        offers: Offers = await line.call("unpack")
        obstacles = {name: one["obstacle"] for name, one in offers.items() if "obstacle" in one}
        if len(obstacles) == len(offers):
            raise InputError(obstacles[self._names[0]])
        for name, obstacle in obstacles.items():
            self._obstacles[name] = line.address, obstacle
            self._report(f"{name}: the worker {line.address} is not used: {obstacle}")
        await line.call("warm", [name for name in offers if name not in obstacles])
        if self._arrived is not None:
            self._arrived[line] = offers
            self._changed.set()
            return
        self._notify(f"The worker {line.address} has joined.", warn=False)
        if (crew := self._enrol(line, offers)) is not None:
            self.on_crew(crew)

    def _enrol(self, line: WorkerConnection, offers: Offers) -> DeviceGroupRunner | None:
        """Seat a worker in its teams. Those that it is the first of make a new crew."""
        able = {name: one for name, one in offers.items() if "outline" in one}
        new = [
            TaskWorkers(
                Plan(name, harness=_NO_PARCEL, **one["outline"]), one["memory_limit"], one["pace"]
            )
            for name, one in able.items()
            if (name, one["outline"]["device"]) not in self._teams
        ]
        formed = DeviceGroupRunner(new, self._here, self._patience) if new else None
        for team in new:
            assert formed is not None
            self._teams[team.plan.name, str(team.plan.device)] = formed, team
        for name, offer in able.items():
            device, fingerprint = offer["outline"]["device"], offer["outline"]["fingerprint"]
            crew, team = self._teams[name, device]
            if fingerprint == team.plan.fingerprint:
                crew.seat(team, WorkerSlot(line, offer["workers"], offer["pace"]))
                continue
            parts = sorted(
                {part for part, _ in fingerprint.items() ^ team.plan.fingerprint.items()}
            )
            self._notify(
                f"{name}: the worker {line.address} is not used, as it differs from the others "
                f"with {device} in: {', '.join(parts)}. To tune for it apart, start it with "
                f"{NAME_VARIABLE} set to a name of its own."
            )
        return formed


def _devices(offers: Offers) -> set[str]:
    return {one["outline"]["device"] for one in offers.values() if "outline" in one}


def _kind(offers: Offers) -> str:
    return canonical([one.get("outline") for one in offers.values()])


def _count(workers: int) -> str:
    return "1 worker" if workers == 1 else f"{workers} workers"
