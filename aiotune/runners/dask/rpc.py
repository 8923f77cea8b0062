"""Remote calls from the host to a Dask worker's agent: the host's side, then the worker's.

Dask cannot cancel running work, so none is given to it as a task. Through `Client.run`, the host
posts requests, which returns at once, and long-polls for replies. Polling also renews a lease:
when a host stops, because it has died or is cut off, its session ends, with every process in it.
"""

import asyncio
import contextlib
import itertools
import json
import logging
import os
import platform
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import anyio

from aiotune.core.errors import AiotuneError, InputError
from aiotune.process.lock_holders import LockWait
from aiotune.process.offload import uninterrupted
from aiotune.process.trees import GRACE_SECONDS
from aiotune.runners.dask import wire
from aiotune.runners.dask.agent import WorkerAgent, open_agent
from aiotune.runners.dask.wire import Request, SessionConfig
from aiotune.runners.protocol import WorkerLost

LEASE_SECONDS = 10.0  # A worker ends a run's processes if the host is silent for this long.
_SILENT_LEASES = 2  # After so many with no answer, the host gives a worker up.
_END_SECONDS = GRACE_SECONDS + 2.0
_TICKS_PER_LEASE = 10  # Ticks are counted, so that a worker's stall is not taken for the host's.


def is_own_wait(notice: str, host: str, others: Iterable["WorkerConnection"]) -> bool:
    """Whether a notice from `host` only says that it waits for this process, or one of `others`."""
    if not isinstance(notice, LockWait):
        return False
    workers = {worker.pid for worker in others if worker.host == host}
    if not notice.holders:
        return bool(workers)
    return notice.holders <= workers | ({os.getpid()} if host == platform.node() else set())


class WorkerConnection:
    """The host's calls to one worker, any number at once. Once it is `lost`, every call raises."""

    def __init__(
        self, client: Any, address: str, notify: Callable[["WorkerConnection", str], None]
    ) -> None:
        self.address = address
        self.host, self.pid = "", 0
        self._client = client
        self._notify = notify
        self._key = secrets.token_hex(8)
        self._numbers = itertools.count()
        self._outbox: list[Request] = []
        self._has_requests = asyncio.Event()
        self._waiting: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._io_tasks: list[asyncio.Task[None]] = []
        self._has_session = False
        self._failure: dict[str, Any] | None = None
        self.lost = asyncio.Event()
        self.halted: str | None = None  # The message of a teardown that has failed there.

    @property
    def under_way(self) -> int:
        return len(self._waiting)

    async def open(self, config: SessionConfig) -> None:
        """Start a session on the worker. Raises `InputError` if it can never serve this host."""
        theirs, ours = await self._run(wire.introduction), wire.introduction()
        self.host, self.pid = theirs["host"], theirs.get("pid", 0)
        for part in ("Python", "aiotune"):
            if theirs[part] != ours[part]:
                there, here = (side[part].removeprefix("CPython ") for side in (theirs, ours))
                raise InputError(
                    f"it has {part} {there}, but this program has {here}. Tasks are sent "
                    "as pickles, so the two must be the same."
                )
        if (protocol := theirs.get("protocol", 1)) != wire.PROTOCOL:
            raise InputError(
                f"it has another aiotune, though both are {ours['aiotune']}: its protocol is "
                f"{protocol}, not {wire.PROTOCOL}. Install there the same aiotune as here."
            )
        self._has_session = True
        await self._run(aiotune_begin, self._key, config, LEASE_SECONDS)
        steps = self._post, self._collect
        self._io_tasks = [asyncio.create_task(self._repeat(step)) for step in steps]

    async def call(self, method: str, *arguments: Any, tears_down: bool = False) -> Any:
        """Call a method of the worker's `WorkerAgent`. Cancelling this cancels it there too.

        If the call `tears_down`, its cancellation waits until it has, or the worker is lost.
        """
        reply = None
        if not self.lost.is_set():
            number = next(self._numbers)
            future = self._waiting[number] = asyncio.get_running_loop().create_future()
            self._send((number, method, arguments))
            try:
                reply = await (asyncio.shield(future) if tears_down else future)
            except asyncio.CancelledError:
                self._send((number, wire.CANCEL, ()))
                if tears_down:
                    await uninterrupted(asyncio.wait([future]))
                raise
            finally:
                del self._waiting[number]
        if not reply:
            if self._failure is not None:
                raise wire.unpack_error(self._failure)
            raise WorkerLost(f"the worker {self.address} was lost")
        if "error" in reply:
            raise wire.unpack_error(reply["error"])
        return reply["value"]

    def drop(self) -> None:
        """Mark the worker as lost, which fails the calls under way."""
        self.lost.set()
        for future in self._waiting.values():
            if not future.done():
                future.set_result({})

    async def close(self) -> None:
        """Wait until the worker has ended our processes. If it is lost, its lease sees to that."""
        was_lost = self.lost.is_set()
        self.drop()
        if self._has_session and not was_lost:
            with contextlib.suppress(AiotuneError, TimeoutError):
                async with asyncio.timeout(_END_SECONDS):
                    await self._run(aiotune_end, self._key)
        for task in self._io_tasks:
            task.cancel()
        await asyncio.gather(*self._io_tasks, return_exceptions=True)

    def _send(self, request: Request) -> None:
        self._outbox.append(request)
        self._has_requests.set()

    async def _repeat(self, step: Callable[[], Any]) -> None:
        try:
            with contextlib.suppress(WorkerLost):
                while not self.lost.is_set():
                    await step()
        finally:
            self.drop()

    async def _post(self) -> None:
        await self._has_requests.wait()
        self._has_requests.clear()
        requests, self._outbox = self._outbox, []
        await self._run(aiotune_post, self._key, requests)

    async def _collect(self) -> None:
        replies = json.loads(await self._run(aiotune_collect, self._key))
        if replies is None:
            self.drop()
        for reply in replies or ():
            if "fatal" in reply:
                self._failure = reply["fatal"]
                self.drop()
            elif "halt" in reply:
                self.halted = reply["halt"]
            elif "holders" in reply:
                self._notify(self, LockWait.of(reply["notice"], reply["holders"]))
            elif "notice" in reply:
                self._notify(self, reply["notice"])
            elif (future := self._waiting.get(reply["number"])) is not None and not future.done():
                future.set_result(reply)

    async def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            async with asyncio.timeout(_SILENT_LEASES * LEASE_SECONDS):
                answers = await self._client.run(function, *arguments, workers=[self.address])
            return answers[self.address]
        except Exception as error:
            if function in (wire.introduction, aiotune_begin) and not isinstance(error, OSError):
                # A worker that fails to unpickle a call says so in several ways.
                raise InputError(
                    f"it cannot load aiotune ({error}). Install there the same aiotune as here."
                ) from None
            raise WorkerLost(f"the worker {self.address} was lost: {error!r}") from None


# The host calls these on the worker. Their prefix lets `_is_worth_logging` tell them from others.
async def aiotune_begin(key: str, config: SessionConfig, lease: float, dask_worker: Any) -> None:
    extension = dask_worker.extensions.get("aiotune") or WorkerExtension()
    dask_worker.extensions["aiotune"] = extension
    session = extension.sessions[key] = _WorkerSession(config, lease, dask_worker)
    session.task.add_done_callback(lambda _: extension.sessions.pop(key))


async def aiotune_post(key: str, requests: Sequence[Request], dask_worker: Any) -> None:
    if (session := _find(key, dask_worker)) is not None:
        for request in requests:
            session.requests.put_nowait(request)


async def aiotune_collect(key: str, dask_worker: Any) -> str:
    """A list of replies, perhaps empty; or null if the session is over."""
    session = _find(key, dask_worker)
    return json.dumps(None if session is None else await session.collect())


async def aiotune_end(key: str, dask_worker: Any) -> None:
    if (session := _find(key, dask_worker)) is not None:
        await session.end()


def _find(key: str, dask_worker: Any) -> "_WorkerSession | None":
    extension: WorkerExtension | None = dask_worker.extensions.get("aiotune")
    return None if extension is None else extension.sessions.get(key)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Dask logs every call of `Client.run`, and we make several a second."""
    return not record.getMessage().startswith("Run out-of-band function 'aiotune_")


class WorkerExtension:
    """Holds the sessions. As an extension of the Dask worker, it is closed when that closes."""

    def __init__(self) -> None:
        self.sessions: dict[str, _WorkerSession] = {}
        logging.getLogger("distributed.worker").addFilter(_is_worth_logging)

    async def close(self) -> None:
        await asyncio.gather(*(session.end() for session in self.sessions.values()))


class _WorkerSession:
    """One run's session on one worker: serves its requests until it ends or its lease expires."""

    def __init__(self, config: SessionConfig, lease: float, dask_worker: Any) -> None:
        self._tick = lease / _TICKS_PER_LEASE
        self._silent_ticks = 0
        self.requests: asyncio.Queue[Request] = asyncio.Queue()
        self._calls: dict[int, anyio.CancelScope] = {}
        self._replies: list[dict[str, Any]] = []
        self._has_replies = asyncio.Event()
        self._scope = anyio.CancelScope()
        self.task = asyncio.create_task(self._serve(config, dask_worker))

    async def collect(self) -> list[dict[str, Any]]:
        self._silent_ticks = 0
        with anyio.move_on_after(2 * self._tick):
            await self._has_replies.wait()
        self._has_replies.clear()
        replies, self._replies = self._replies, []
        return replies

    async def end(self) -> None:
        self._scope.cancel()
        await asyncio.wait([self.task])

    def _send(self, **reply: Any) -> None:
        self._replies.append(reply)
        self._has_replies.set()

    async def _serve(self, config: SessionConfig, dask_worker: Any) -> None:
        with self._scope:
            async with anyio.create_task_group() as calls:
                calls.start_soon(self._watch_lease)
                try:
                    async with open_agent(config, dask_worker, self._notify, self._halt) as agent:
                        await self._dispatch(agent)
                except Exception as error:
                    self._send(fatal=wire.pack_error(error))
        self._has_replies.set()

    def _notify(self, message: str) -> None:
        wait = {"holders": [*message.holders]} if isinstance(message, LockWait) else {}
        self._send(notice=message, **wait)

    def _halt(self, message: str) -> None:
        self._send(halt=message)

    async def _watch_lease(self) -> None:
        while self._silent_ticks < _TICKS_PER_LEASE:
            await anyio.sleep(self._tick)
            self._silent_ticks += 1
        self._scope.cancel()

    async def _dispatch(self, agent: WorkerAgent) -> None:
        async with anyio.create_task_group() as calls:
            while True:
                number, method, arguments = await self.requests.get()
                if method != wire.CANCEL:
                    self._calls[number] = anyio.CancelScope()
                    calls.start_soon(self._answer, number, getattr(agent, method), arguments)
                elif number in self._calls:
                    self._calls[number].cancel()

    async def _answer(self, number: int, method: Any, arguments: Sequence[Any]) -> None:
        with self._calls[number] as scope:
            try:
                self._send(number=number, value=await method(*arguments))
            except Exception as error:
                self._send(number=number, error=wire.pack_error(error))
        if scope.cancelled_caught:
            self._send(number=number, value=None)
        del self._calls[number]
