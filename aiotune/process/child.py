"""The host's handle on one worker process."""

import asyncio
import contextlib
import json
import os
import pickle
import sys
import time
import weakref
from collections.abc import Mapping
from typing import Any

import anyio

from aiotune.core.errors import AiotuneError
from aiotune.core.machine import show_bytes
from aiotune.process import frames, transport
from aiotune.process.exit_status import describe_exit
from aiotune.process.payload import Payload
from aiotune.process.supervisor import OUT_OF_MEMORY
from aiotune.process.worker_spec import WorkerSpec

_OUTPUT_KEPT = 2000
_CHUNK = 1 << 20
_EXIT_SECONDS = 5.0


class ChildDied(Exception):
    """The worker ended in the middle of a call. The text says how, then what it last printed."""


class RemoteError(Exception):
    """A method raised in the worker, or its object could not be loaded there."""

    def __init__(self, reply: Mapping[str, Any]) -> None:
        super().__init__(reply["error"])
        self._types: list[str] = reply["types"]
        self._loaded: bool = reply["loaded"]

    def was(self, kind: type[Exception]) -> bool:
        return kind.__name__ in self._types

    def explain(self) -> str:
        text = str(self) if self.was(AiotuneError) else f"{self._types[0]}: {self}"
        return text if self._loaded else f"a worker process cannot unpickle it: {text}"


class Child:
    """Serves one call at a time. A call that is interrupted kills it, with all that it started."""

    def __init__(self, process: transport.Transport, memory_limit: int, born: float) -> None:
        self._process = process
        self._memory_limit = memory_limit
        self._output = b""
        self._drainer = asyncio.create_task(self._drain(process.stderr))
        self._parcels: dict[int, weakref.ref[Payload]] = {}
        self._next_key = 0
        self._killed = False
        self._memory_when_loaded = 0
        self.memory_growth = 0
        self.calls = 0
        self.born = self.booted = born
        """When it was spawned and, once it has answered, when it was ready. In Unix time."""
        self.offspring: set[int] = set()
        """The processes that the worker had running at the end of its latest call."""
        self.used = False
        """Set this once it has run code that may have damaged it."""
        self.tainted = False
        """Set this to have the worker replaced once its lease ends."""

    @classmethod
    async def spawn(cls, launch: WorkerSpec, base: Mapping[str, str] | None = None) -> "Child":
        """Start a worker. Never cancel this: asyncio would kill the supervisor alone, and hang."""
        born = time.time()
        try:
            process = await transport.spawn(launch, os.environ if base is None else base)
        except OSError as error:
            raise AiotuneError(f"Cannot start a worker with {sys.executable}: {error}") from error
        return cls(process, launch.memory_limit, born)

    @property
    def usable(self) -> bool:
        return not self._killed and self._process.returncode is None

    @property
    def output(self) -> str:
        """The end of what the worker printed during its latest call."""
        return self._output.decode(errors="replace").strip()

    def holds(self, payload: Payload) -> bool:
        return self._key(payload) is not None

    async def call(self, payload: Payload, method: str, *arguments: Any) -> Any:
        """Call a method of the worker's copy of the parcel's object."""
        dropped = [key for key, held in self._parcels.items() if held() is None]
        for old in dropped:
            del self._parcels[old]
        key, setting = self._key(payload), None
        if key is None:
            key = self._next_key = self._next_key + 1
            setting = (payload.folder, payload.path)
        self._output = b""
        try:
            request = pickle.dumps((key, setting, dropped, method, arguments))
            reply = await self._exchange(request, payload.pickled if setting else None)
        except (asyncio.IncompleteReadError, ConnectionError):
            raise await self._post_mortem() from None
        except BaseException:
            self.kill()  # Half a frame may be on the wire.
            raise
        self.calls += 1
        self.offspring, self.booted = set(reply["offspring"]), reply["booted"]
        if setting:
            self._memory_when_loaded = reply["memory"] - self.memory_growth
            if reply.get("loaded", True):
                self._parcels[key] = weakref.ref(payload)
        self.memory_growth = reply["memory"] - self._memory_when_loaded
        if "error" in reply:
            raise RemoteError(reply)
        return reply["value"]

    def kill(self) -> None:
        """Have the supervisor end the whole tree. Needs no await, so nothing can cancel it."""
        if not self._killed:
            self._killed = True
            self._process.terminate()

    async def wait(self) -> None:
        """After `kill`, wait until the tree is gone and our descriptors are closed."""
        with anyio.move_on_after(_EXIT_SECONDS):
            # `Process.wait` never returns while unread output is waiting.
            while await self._process.stdout.read(_CHUNK):
                pass
            await self._process.wait()
            await asyncio.wait([self._drainer])
        self._drainer.cancel()
        self._process.close()

    def _key(self, payload: Payload) -> int | None:
        return next((key for key, held in self._parcels.items() if held() is payload), None)

    async def _exchange(self, request: bytes, pickled: bytes | None) -> Any:
        self._process.write(frames.pack(request))
        if pickled is not None:
            self._process.write(frames.HEADER.pack(len(pickled)))
            for start in range(0, len(pickled), _CHUNK):
                self._process.write(pickled[start : start + _CHUNK])
                await self._process.drain()
        replies = self._process.stdout
        (size,) = frames.HEADER.unpack(await replies.readexactly(frames.HEADER.size))
        if size <= frames.MAX_REPLY:
            with contextlib.suppress(ValueError):
                return json.loads(await replies.readexactly(size))
        self.kill()
        raise ChildDied("the worker's reply was corrupt")

    async def _post_mortem(self) -> ChildDied:
        try:
            with anyio.move_on_after(_EXIT_SECONDS):
                await self._process.wait()
                await asyncio.wait([self._drainer])
        finally:
            code = self._process.returncode
            self.kill()
        if not self._output.endswith(OUT_OF_MEMORY):
            return ChildDied(f"{describe_exit(code)}\n{self.output}".strip())
        self._output = self._output.removesuffix(OUT_OF_MEMORY)
        cause = f"it took more than {show_bytes(self._memory_limit)}, the limit set by memory_limit"
        return ChildDied(f"{cause}\n{self.output}".strip())

    async def _drain(self, stream: asyncio.StreamReader) -> None:
        with contextlib.suppress(ConnectionError):
            while chunk := await stream.read(_CHUNK):
                self._output = (self._output + chunk[-_OUTPUT_KEPT:])[-_OUTPUT_KEPT:]
