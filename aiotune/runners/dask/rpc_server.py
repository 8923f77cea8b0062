"""The functions that a host calls on a Dask worker, through the scheduler, with `Client.run`.

Dask cannot cancel running work, so none is given to it as a task. The host posts letters, which
return at once, and collects replies. Collecting also renews a lease: when a host stops, because it
has died or is cut off, its session ends and takes every process with it.
"""

import asyncio
import json
import logging
from collections.abc import Sequence
from typing import Any

import anyio

from aiotune.runners.dask import wire
from aiotune.runners.dask.agent import WorkerAgent, open_agent
from aiotune.runners.dask.wire import Letter, SessionConfig

_TICKS = 10
"""In a lease. They are counted, so that a stall of this process is not taken for the host's."""


async def aiotune_greet() -> str:
    return json.dumps(wire.introduction())


async def aiotune_begin(key: str, terms: SessionConfig, lease: float, dask_worker: Any) -> None:
    desk = dask_worker.extensions.get("aiotune") or WorkerExtension()
    dask_worker.extensions["aiotune"] = desk
    session = desk.sessions[key] = _Session(terms, lease, dask_worker)
    session.task.add_done_callback(lambda _: desk.sessions.pop(key))


async def aiotune_post(key: str, letters: Sequence[Letter], dask_worker: Any) -> None:
    if (session := _find(key, dask_worker)) is not None:
        session.take(letters)


async def aiotune_collect(key: str, dask_worker: Any) -> str:
    """A list of replies, perhaps empty; or null if the session is over."""
    session = _find(key, dask_worker)
    return json.dumps(None if session is None else await session.collect())


async def aiotune_end(key: str, dask_worker: Any) -> None:
    if (session := _find(key, dask_worker)) is not None:
        await session.end()


def _find(key: str, dask_worker: Any) -> "_Session | None":
    desk: WorkerExtension | None = dask_worker.extensions.get("aiotune")
    return None if desk is None else desk.sessions.get(key)


def _is_news(record: logging.LogRecord) -> bool:
    """Dask logs every call of `Client.run`, and we make several a second."""
    return not record.getMessage().startswith("Run out-of-band function 'aiotune_")


class WorkerExtension:
    """An extension of the Dask worker, which closes it when it closes."""

    def __init__(self) -> None:
        self.sessions: dict[str, _Session] = {}
        logging.getLogger("distributed.worker").addFilter(_is_news)

    async def close(self) -> None:
        await asyncio.gather(*(session.end() for session in self.sessions.values()))


class _Session:
    def __init__(self, terms: SessionConfig, lease: float, dask_worker: Any) -> None:
        self._tick = lease / _TICKS
        self._silent_ticks = 0
        self._letters: asyncio.Queue[Letter] = asyncio.Queue()
        self._calls: dict[int, anyio.CancelScope] = {}
        self._replies: list[dict[str, Any]] = []
        self._news = asyncio.Event()
        self._scope = anyio.CancelScope()
        self.task = asyncio.create_task(self._serve(terms, dask_worker))

    def take(self, letters: Sequence[Letter]) -> None:
        for letter in letters:
            self._letters.put_nowait(letter)

    async def collect(self) -> list[dict[str, Any]]:
        self._silent_ticks = 0
        with anyio.move_on_after(2 * self._tick):
            await self._news.wait()
        self._news.clear()
        replies, self._replies = self._replies, []
        return replies

    async def end(self) -> None:
        self._scope.cancel()
        await asyncio.wait([self.task])

    def _send(self, **reply: Any) -> None:
        self._replies.append(reply)
        self._news.set()

    async def _serve(self, terms: SessionConfig, dask_worker: Any) -> None:
        with self._scope:
            async with anyio.create_task_group() as calls:
                calls.start_soon(self._watch_lease)
                try:
                    async with open_agent(terms, dask_worker, self._notify) as outpost:
                        await self._dispatch(outpost)
                except Exception as error:
                    self._send(fatal=wire.pack_error(error))
        self._news.set()

    def _notify(self, message: str) -> None:
        self._send(notice=message)

    async def _watch_lease(self) -> None:
        while self._silent_ticks < _TICKS:
            await anyio.sleep(self._tick)
            self._silent_ticks += 1
        self._scope.cancel()

    async def _dispatch(self, outpost: WorkerAgent) -> None:
        async with anyio.create_task_group() as calls:
            while True:
                number, method, arguments = await self._letters.get()
                if method != wire.CANCEL:
                    self._calls[number] = anyio.CancelScope()
                    calls.start_soon(self._answer, number, getattr(outpost, method), arguments)
                elif number in self._calls:
                    self._calls[number].cancel()

    async def _answer(self, number: int, method: Any, arguments: Sequence[Any]) -> None:
        with self._calls[number]:
            try:
                self._send(number=number, value=await method(*arguments))
            except Exception as error:
                self._send(number=number, error=wire.pack_error(error))
        del self._calls[number]
