"""The host's calls to one Dask worker. Any number can be under way, on two connections."""

import asyncio
import contextlib
import itertools
import json
import secrets
from collections.abc import Callable
from typing import Any

from aiotune.core.errors import AiotuneError, InputError
from aiotune.runners.dask import rpc_server, wire
from aiotune.runners.dask.wire import Letter, SessionConfig
from aiotune.runners.protocol import WorkerLost

LEASE_SECONDS = 10.0
"""A worker ends a run's processes when it has not heard from the host for this long."""
_SILENCE = 2
"""After so many leases with no answer, the host gives a worker up."""
_END_SECONDS = 3.0


class WorkerConnection:
    """Once it is `lost`, every call raises `WorkerLost`: those under way, and those to come."""

    def __init__(
        self, client: Any, address: str, notify: Callable[["WorkerConnection", str], None]
    ) -> None:
        self.address = address
        self.host = ""
        self._client = client
        self._notify = notify
        self._key = secrets.token_hex(8)
        self._numbers = itertools.count()
        self._outbox: list[Letter] = []
        self._written = asyncio.Event()
        self._waiting: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._pumps: list[asyncio.Task[None]] = []
        self._begun = False
        self._failure: dict[str, Any] | None = None
        self.lost = asyncio.Event()

    @property
    def under_way(self) -> int:
        return len(self._waiting)

    async def open(self, terms: SessionConfig) -> None:
        """Raises `InputError` if this worker can never serve us."""
        theirs, ours = json.loads(await self._run(rpc_server.aiotune_greet)), wire.introduction()
        self.host = theirs["host"]
        for part in ("Python", "aiotune"):
            if theirs[part] != ours[part]:
                there, here = (one[part].removeprefix("CPython ") for one in (theirs, ours))
                raise InputError(
                    f"it has {part} {there}, but this program has {here}. Tasks are sent "
                    "as pickles, so the two must be the same."
                )
        self._begun = True
        await self._run(rpc_server.aiotune_begin, self._key, terms, LEASE_SECONDS)
        self._pumps = [asyncio.create_task(self._pump(one)) for one in (self._post, self._collect)]

    async def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the worker's `Outpost`. Cancelling this cancels it there too."""
        reply = None
        if not self.lost.is_set():
            number = next(self._numbers)
            future = self._waiting[number] = asyncio.get_running_loop().create_future()
            self._send((number, method, arguments))
            try:
                reply = await future
            except asyncio.CancelledError:
                self._send((number, wire.CANCEL, ()))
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
        self.lost.set()
        for future in self._waiting.values():
            if not future.done():
                future.set_result({})

    async def close(self) -> None:
        """Wait until the worker has ended our processes. If it is lost, its lease sees to that."""
        was_lost = self.lost.is_set()
        self.drop()
        if self._begun and not was_lost:
            with contextlib.suppress(AiotuneError, TimeoutError):
                async with asyncio.timeout(_END_SECONDS):
                    await self._run(rpc_server.aiotune_end, self._key)
        for pump in self._pumps:
            pump.cancel()
        await asyncio.gather(*self._pumps, return_exceptions=True)

    def _send(self, letter: Letter) -> None:
        self._outbox.append(letter)
        self._written.set()

    async def _pump(self, step: Callable[[], Any]) -> None:
        try:
            with contextlib.suppress(WorkerLost):
                while not self.lost.is_set():
                    await step()
        finally:
            self.drop()

    async def _post(self) -> None:
        await self._written.wait()
        self._written.clear()
        letters, self._outbox = self._outbox, []
        await self._run(rpc_server.aiotune_post, self._key, letters)

    async def _collect(self) -> None:
        replies = json.loads(await self._run(rpc_server.aiotune_collect, self._key))
        if replies is None:
            self.drop()
        for reply in replies or ():
            if "fatal" in reply:
                self._failure = reply["fatal"]
                self.drop()
            elif "notice" in reply:
                self._notify(self, reply["notice"])
            elif (future := self._waiting.get(reply["number"])) is not None and not future.done():
                future.set_result(reply)

    async def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            async with asyncio.timeout(_SILENCE * LEASE_SECONDS):
                answers = await self._client.run(function, *arguments, workers=[self.address])
            return answers[self.address]
        except Exception as error:
            if function is rpc_server.aiotune_greet and not isinstance(error, OSError):
                # A worker that fails to unpickle a call says so in several ways.
                raise InputError(
                    f"it cannot load aiotune ({error}). Install there the same aiotune as here."
                ) from None
            raise WorkerLost(f"the worker {self.address} was lost: {error!r}") from None
