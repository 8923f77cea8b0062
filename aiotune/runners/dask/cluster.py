"""One run's use of a cluster: finds workers, sends them the tasks, and groups them by device."""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any

import anyio

from aiotune.core.errors import AiotuneError, InputError
from aiotune.core.jsonvalue import canonical
from aiotune.process.lock_holders import LockWait
from aiotune.process.offload import HEAVY, offload, uninterrupted
from aiotune.process.payload import Payload
from aiotune.runners.dask import bundle
from aiotune.runners.dask.agent import NAME_VARIABLE
from aiotune.runners.dask.device_group import (
    DeviceGroupRunner,
    TaskWorkers,
    WorkerBuilds,
    WorkerSlot,
)
from aiotune.runners.dask.rpc import WorkerConnection, is_own_wait
from aiotune.runners.dask.runner import DaskRunner, connect, wait_seconds
from aiotune.runners.dask.wire import SessionConfig
from aiotune.runners.protocol import Placement, RunCallbacks, Runner, RunnerProvider, WorkerLost
from aiotune.tasks.task import Plan, Task

Offers = dict[str, dict[str, Any]]
"""A worker's answer for each task, by its key, from `WorkerAgent.unpack`."""

_POLL_SECONDS = 0.5
_STRAGGLER_SECONDS = 10.0  # How long the start waits for more workers, once there are enough.
_CHUNK_BYTES, _CHUNKS_AT_ONCE = 2 << 20, 4  # Few, so a slow link is not taken for a silent worker.
_NO_PAYLOAD = Payload(b"", "", [])


class DaskProvider(RunnerProvider):
    """Gives a run a runner for each model of device in a cluster. `runner` is the host's own."""

    wind_down_seconds = 0.4
    starting = "it was still waiting for the cluster's scheduler or workers"

    def __init__(self, runner: Runner, dask: DaskRunner, config: SessionConfig) -> None:
        super().__init__(runner)
        self.dask, self.config = dask, config

    @contextlib.asynccontextmanager
    async def open(self, tasks: Sequence[Task], callbacks: RunCallbacks) -> AsyncIterator[None]:
        """When the block ends, so have the run's processes on every worker that can be reached."""
        packed = await offload(lambda: bundle.pack(tasks), executor=HEAVY)
        async with connect(self.dask) as client:
            cluster = Cluster(self, client, tasks, packed, callbacks)
            try:
                await cluster.wait_for_workers()
                yield
            finally:
                await uninterrupted(cluster.close())


class Cluster:
    """Polls the scheduler for workers, and keeps a connection to each one that can run a task."""

    def __init__(
        self,
        owner: DaskProvider,
        client: Any,
        tasks: Sequence[Task],
        packed: bytes,
        run: RunCallbacks,
    ) -> None:
        self._client = client
        self._address = client.scheduler.address
        self._names = {task.key: task.name for task in tasks}
        self._packed = packed
        self._config = owner.config
        self._local = owner.runner
        self._wait_seconds = wait_seconds(owner.dask)
        self._run = run
        self._notify = run.notify
        self._workers: dict[str, WorkerConnection] = {}
        self._refused: set[str] = set()
        self._task_errors: dict[str, tuple[str, str]] = {}  # By task: a worker's address and error.
        self._unplanned: dict[str, str] = {}  # By task: why not, until a runner has passed that on.
        self._arrived: dict[WorkerConnection, Offers] | None = {}  # None once the run has started.
        self._uploads = asyncio.Semaphore(_CHUNKS_AT_ONCE)
        self._last_loss = ""
        self._outage: str | None = None
        self._unreported_losses: list[str] = []
        self._held_refusals: list[str] = []
        self._groups: dict[tuple[str, str], tuple[DeviceGroupRunner, TaskWorkers]] = {}
        """By task and device."""
        self._changed = asyncio.Event()
        # Plain tasks, since Dask's own clean-up cannot bear anyio's repeated cancellation.
        self._background_tasks = {asyncio.create_task(self._watch())}

    async def wait_for_workers(self) -> None:
        """Wait until each task has a worker. This host's CPU, or else the commonest, goes first."""
        assert self._arrived is not None
        arrived, give_up, start = self._arrived, anyio.current_time() + self._wait_seconds, math.inf
        while True:
            await self._changed.wait()
            self._changed.clear()
            runnable = {key for offers in arrived.values() for key in _runnable(offers)}
            lacking = [key for key in self._names if key not in runnable]
            joining = len(self._workers) > len(arrived)
            if not joining:  # A workload that no worker can run does not stop the others.
                names = {self._names[key] for key in runnable}
                self._unplanned = {
                    key: "No worker can run it. On {}, {}".format(*self._task_errors[key])
                    for key in lacking
                    if self._names[key] in names
                }
                lacking = [key for key in lacking if key not in self._unplanned]
            if not lacking:
                start = min(start, anyio.current_time() + _STRAGGLER_SECONDS)
                if not joining or anyio.current_time() > start:
                    break
            elif not joining:
                self._wait_or_fail(lacking[0], give_up)
        self._arrived = None
        for message in self._held_refusals:
            self._notify(message)
        kinds = Counter(map(_kind, arrived.values()))

        def rank(worker: WorkerConnection) -> tuple[bool, int, str]:
            devices = {offer["plan"]["device"] for offer in _runnable(arrived[worker]).values()}
            kind = _kind(arrived[worker])
            return self._local.device not in devices, -kinds[kind], kind

        for worker in sorted(arrived, key=rank):
            self._add_to_groups(worker, arrived[worker])
        count = "1 worker" if len(arrived) == 1 else f"{len(arrived)} workers"
        self._notify(f"Tuning on {count} of {self._address}.", warn=False)

    async def close(self) -> None:
        self._report_losses(len(self._unreported_losses))
        while running := [task for task in self._background_tasks if task.cancel()]:
            await asyncio.wait(running, timeout=_POLL_SECONDS)  # Dask may swallow a cancellation.

    def _wait_or_fail(self, key: str, give_up: float) -> None:
        if key in self._task_errors:
            address, why = self._task_errors[key]
            raise InputError(f"{self._names[key]}: no worker can run it. On {address}, {why}")
        if self._outage and (self._client.status == "closed" or anyio.current_time() > give_up):
            raise AiotuneError(self._outage)
        command = f"dask worker {self._address}"
        if anyio.current_time() > give_up:
            raise AiotuneError(
                f"No worker joined the scheduler within {self._wait_seconds:g} s. Start one with "
                f"`{command}`, or allow longer with wait= (--wait).{self._last_loss}"
            )
        if not self._outage:
            self._notify(f"Waiting for a worker. Start one with: {command}", warn=False)

    async def _watch(self) -> None:
        while self._client.status != "closed":
            if (present := await self._list_workers()) is not None:
                for address in self._workers.keys() - present:
                    self._workers[address].drop()
                self._refused &= present
                for address in present - self._workers.keys() - self._refused:
                    self._workers[address] = WorkerConnection(self._client, address, self._relay)
                    task = asyncio.create_task(self._use_worker(address))
                    self._background_tasks.add(task)
                    task.add_done_callback(self._background_tasks.discard)
            self._changed.set()
            await asyncio.sleep(_POLL_SECONDS)
        self._set_reachable(False)
        for worker in self._workers.values():
            worker.drop()
        for group, _ in self._groups.values():
            group.stop_waiting()
        self._changed.set()

    async def _list_workers(self) -> set[str] | None:
        """Their addresses, or None if the scheduler does not answer. It may yet do so again."""
        present, losses = None, len(self._unreported_losses)
        with contextlib.suppress(Exception):
            if self._client.status == "running":
                async with asyncio.timeout(_STRAGGLER_SECONDS):
                    present = set(await self._client.nthreads())
        self._set_reachable(present is not None)
        self._report_losses(losses)
        return present

    def _report_losses(self, count: int) -> None:
        """A loss waits for the scheduler's next answer, since all workers are lost with that."""
        for address in self._unreported_losses[: 0 if self._outage else count]:
            self._notify(f"The worker {address} was lost. What it had is measured again.")
        del self._unreported_losses[:count]

    def _set_reachable(self, reachable: bool) -> None:
        if reachable and self._outage:
            self._notify(f"The Dask scheduler at {self._address} answers again.", warn=False)
        self._outage = None
        if not reachable:
            self._outage = (
                f"The Dask scheduler at {self._address} has gone, or does not answer. Unless it "
                "is back soon, the run ends. Start it again, and the same call resumes."
            )
            if self._arrived is None:  # Before the start, the run's error says it.
                self._notify(self._outage)
        for group, _ in self._groups.values():
            group.outage = self._outage

    def _report_refusal(self, refusal: str) -> None:
        """Hold it back until the start: if every worker is refused, the run's error says why."""
        if self._arrived is None:
            self._notify(refusal)
        else:
            self._held_refusals.append(refusal)

    def _relay(self, sender: WorkerConnection, message: str) -> None:
        """Pass on a worker's notice, except that it waits for another of ours on its machine."""
        others = (worker for worker in self._workers.values() if worker is not sender)
        if not is_own_wait(message, sender.host, others):
            self._notify(
                f"On {sender.host}: {message}" if isinstance(message, LockWait) else message
            )

    async def _use_worker(self, address: str) -> None:
        """Set a worker up, and keep it in its groups until it is lost or the run ends."""
        worker = self._workers[address]
        try:
            await self._set_up(worker)
            await worker.lost.wait()
            self._unreported_losses.append(address)
        except WorkerLost as error:
            # It had no candidates yet. If it is still there, it is asked again.
            self._last_loss = f" One came, but {error}"
        except AiotuneError as error:
            self._refused.add(address)
            self._task_errors |= dict.fromkeys(self._names, (address, str(error)))
            self._report_refusal(f"The worker {address} is not used: {error}")
        finally:
            for group, _ in self._groups.values():
                group.remove_worker(worker)
            if self._arrived is not None:
                self._arrived.pop(worker, None)
            del self._workers[address]
            self._changed.set()
            await uninterrupted(worker.close())

    async def _set_up(self, worker: WorkerConnection) -> None:
        await worker.open(self._config)
        for start in range(0, len(self._packed), _CHUNK_BYTES):
            async with self._uploads:
                await worker.call("upload_chunk", self._packed[start : start + _CHUNK_BYTES])
        offers: Offers = await worker.call("unpack")
        errors = {key: offer["error"] for key, offer in offers.items() if "error" in offer}
        if len(errors) == len(offers):
            raise InputError(errors[next(iter(self._names))])
        runnable = {self._names[key] for key in offers if key not in errors}
        for key, error in errors.items():
            self._task_errors[key] = worker.address, error
            name = self._names[key]
            which = " for a workload" if name in runnable else ""
            self._report_refusal(f"{name}: the worker {worker.address} is not used{which}: {error}")
        await worker.call("warm", [key for key in offers if key not in errors])
        if self._arrived is not None:
            self._arrived[worker] = offers
            self._changed.set()
            return
        self._notify(f"The worker {worker.address} has joined.", warn=False)
        self._add_to_groups(worker, offers)

    def _add_to_groups(self, worker: WorkerConnection, offers: Offers) -> None:
        """Add a worker to each task's group. Tasks for which its device is new get a new group."""
        runnable, new = _runnable(offers), []
        for key, offer in runnable.items():
            if (key, offer["plan"]["device"]) not in self._groups:
                around = _NO_PAYLOAD if offer["has_around"] else None
                plan = Plan(harness=_NO_PAYLOAD, around=around, **offer["plan"])
                new.append(TaskWorkers(plan, offer["memory_limit"], offer["capacity_info"]))
        if new:
            group = DeviceGroupRunner(new, self._local, self._wait_seconds)
            self._groups |= {(task.plan.key, str(task.plan.device)): (group, task) for task in new}
            names = {task.plan.name for task in new}
            keys = [key for key in self._unplanned if self._names[key] in names]
            errors = {key: self._unplanned.pop(key) for key in keys}
            self._run.on_runner(Placement(group, _Plans(group.plans, errors)))
        shared: dict[str, WorkerBuilds] = {}
        for key, offer in runnable.items():
            device, fingerprint = offer["plan"]["device"], offer["plan"]["fingerprint"]
            group, task = self._groups[key, device]
            if fingerprint == task.plan.fingerprint:
                builds = WorkerBuilds(offer["capacity_info"]["capacity"])
                if (build_key := offer["shares_builds"]) is not None:
                    builds.configs = set()
                    builds = shared.setdefault(build_key, builds)
                group.add_slot(task, WorkerSlot(worker, offer["workers"], builds))
                self._run.on_growth()
                continue
            differences = fingerprint.items() ^ task.plan.fingerprint.items()
            parts = sorted({part for part, _ in differences})
            self._notify(
                f"{task.plan.name}: the worker {worker.address} is not used, as it differs from "
                f"the others with {device} in: {', '.join(parts)}. To tune for it apart, start it "
                f"with {NAME_VARIABLE} set to a name of its own."
            )


class _Plans(Mapping[str, Plan]):
    """A `Placement`'s plans, with the errors of workloads that have none."""

    def __init__(self, plans: Mapping[str, Plan], errors: Mapping[str, str]) -> None:
        self._entries: dict[str, Plan | str] = {**errors, **plans}

    def __getitem__(self, key: str) -> Plan:
        if isinstance(entry := self._entries[key], str):
            raise InputError(entry)
        return entry

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _runnable(offers: Offers) -> Offers:
    return {key: offer for key, offer in offers.items() if "plan" in offer}


def _kind(offers: Offers) -> str:
    """A key that workers share if their plans agree in everything."""
    return canonical([offer.get("plan") for offer in offers.values()])
