"""The host's side of one worker: how it is started (`WorkerSpec`), and called (`Child`)."""

import asyncio
import contextlib
import importlib.util
import json
import os
import pickle
import sys
import time
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio

from aiotune.core import system_faults
from aiotune.core.errors import AiotuneError
from aiotune.core.excerpt import shorten
from aiotune.core.machine import show_bytes
from aiotune.process import transport, trees
from aiotune.process.exit_status import describe_exit
from aiotune.process.offload import offload, uninterrupted
from aiotune.process.payload import Payload
from aiotune.process.supervisor import OUT_OF_MEMORY, UNLIMITED, CpuQuota
from aiotune.process.worker_main import FRAME_HEADER, pack_frame

_OUTPUT_BYTES = 4000  # Of each end of a worker's output: more than an error shows.
_OUTPUT_CHARACTERS = 3000
_MAX_REPLY_BYTES = 256 << 20  # A longer reply is taken for corrupt.
_CHUNK_BYTES = 1 << 20
_EXIT_SECONDS = 5.0 + trees.GRACE_SECONDS
_MIN_PAYLOADS = 4  # A worker keeps so many, however large they are.
_MIN_PAYLOAD_BYTES = 128 << 10  # A payload counts as at least this, which bounds their number.

_ROOT = str(Path(__file__).resolve().parents[2])
_WORKER = (
    "import sys; sys.path.insert(0, sys.argv.pop()); import aiotune; del sys.path[0]; "
    "from aiotune.process.worker_main import main; main()"
)
_SUPERVISOR = (
    "import os, sys; sys.path += sys.argv.pop(1).split(os.pathsep); "
    "from aiotune.process.supervisor import main; main()"
)


@dataclass(frozen=True)
class WorkerSpec:
    """How to start a supervisor, and a worker under it."""

    scratch: Path  # The folder that the supervisor removes if the host dies.
    environment: Mapping[str, str]  # Variables to add to the host's.
    memory_limit: int  # The most bytes that the worker and its descendants may hold together.
    quota: CpuQuota = UNLIMITED
    payload_limit: int | None = None
    """The bytes that its payloads may hold, before the least recently used are dropped."""

    @property
    def in_hosts_session(self) -> bool:
        """Linux may schedule each session as a group, and niceness counts only within a group."""
        return bool(self.quota.nice) and sys.platform == "linux" and not trees.is_portable()

    def variables(self, base: Mapping[str, str]) -> dict[str, str]:
        # Python passes over a temporary folder that it cannot use, but a candidate may not.
        spare = {"TMPDIR": str(self.scratch)} if system_faults.skipped_temporary_folder() else {}
        return {**self.quota.environment(), **base, **spare, **self.environment}

    def command(self) -> list[str]:
        # Without `site`, the supervisor starts in milliseconds. On Windows it must be the real
        # Python and not a venv's launcher, for killing it to end its job.
        python = getattr(sys, "_base_executable", "") if sys.platform == "win32" else ""
        supervisor = [python or sys.executable, "-I", "-S", "-c", _SUPERVISOR, _supervisor_path()]
        worker = [sys.executable, "-P", "-c", _WORKER, _ROOT]
        arguments = os.getpid(), self.scratch, self.memory_limit, self.quota.nice, self.quota.cores
        return [*supervisor, *map(str, arguments), *worker]


class ChildDied(Exception):
    """The worker ended in the middle of a call. The text says how, then what it last printed."""


class RemoteError(Exception):
    """A method raised in the worker, or its object could not be loaded there."""

    def __init__(self, reply: Mapping[str, Any]) -> None:
        super().__init__(reply["error"])
        self._types: list[str] = reply["types"]
        self._loaded: bool = reply["loaded"]

    def is_a(self, kind: type[Exception]) -> bool:
        """Whether the worker's exception was a `kind`, going by class names."""
        return kind.__name__ in self._types

    def explain(self) -> str:
        text = str(self) if self.is_a(AiotuneError) else f"{self._types[0]}: {self}"
        return text if self._loaded else f"a worker process cannot unpickle it: {text}"


@dataclass
class _Loaded:
    """A payload that a worker has."""

    key: int
    size: int = 0  # An estimate of the bytes that it holds there.
    cleans_up: bool = False  # Whether it has a grace, in which to run its `finally` blocks.


class Child:
    """A worker that serves one call at a time. An interrupted call kills its process tree."""

    def __init__(self, process: transport.Transport, spec: WorkerSpec, spawned_at: float) -> None:
        self._process = process
        self._spec = spec
        self._output = b""
        self._drainer = asyncio.create_task(self._drain(process.stderr))
        self._reaper: asyncio.Task[None] | None = None
        self._loaded: OrderedDict[weakref.ref[Payload], _Loaded] = OrderedDict()  # By latest use.
        self._payload_bytes = 0
        self._dropped: list[int] = []  # The keys of payloads that the next call will free.
        self._collected: list[weakref.ref[Payload]] = []  # Any thread's GC may append to this.
        self._next_key = 0
        self._killed = False
        self._peak_memory = 0
        self.memory_growth = 0  # Of its peak, in bytes, not counting what payloads hold.
        self.calls = 0
        self.spawned_at = self.ready_at = spawned_at  # Unix times. A reply brings `ready_at`.
        self.descendants: set[int] = set()
        """The ids of the processes that the worker had running at the end of its latest call."""
        self.used = False  # Set this once it has run code that may have damaged it.
        self.tainted = False  # Set this to have the worker replaced once its lease ends.

    @classmethod
    async def spawn(cls, spec: WorkerSpec, base: Mapping[str, str] | None = None) -> "Child":
        """Start a worker. Never cancel this: asyncio would kill the supervisor alone, and hang."""
        spawned_at = time.time()
        variables = await offload(spec.variables, os.environ if base is None else base)
        try:
            process = await transport.spawn(spec.command(), variables, spec.in_hosts_session)
        except OSError as error:
            cause = system_faults.describe(error)
            raise AiotuneError(f"Cannot start a worker with {sys.executable}: {cause}") from error
        return cls(process, spec, spawned_at)

    @property
    def usable(self) -> bool:
        return not self._killed and self._process.returncode is None

    @property
    def output(self) -> str:
        """The start and the end of what the worker printed during its latest call."""
        return shorten(self._output.decode(errors="replace").strip(), _OUTPUT_CHARACTERS)

    @property
    def payloads(self) -> int:
        return len(self._loaded)

    def holds(self, payload: Payload) -> bool:
        """Whether the worker has it. A call to another payload may drop it."""
        return weakref.ref(payload) in self._loaded

    def forget(self, payload: Payload) -> None:
        """Have the next call free the worker's copy."""
        self._drop(weakref.ref(payload))

    async def call(self, payload: Payload, method: str, *arguments: Any) -> Any:
        """Call a method of the worker's copy of the payload, which is sent first if need be."""
        reference, context = weakref.ref(payload), None
        if (loaded := self._loaded.get(reference)) is not None:
            self._loaded.move_to_end(reference)
        else:
            shared = None
            if payload.shared is not None:
                shared = await self._share(payload.shared)
            self._next_key += 1
            loaded, context = _Loaded(self._next_key), (payload.folder, payload.path, shared)
        self._drop_payloads()
        dropped, self._dropped = self._dropped, []
        self._output = b""
        try:
            request = pickle.dumps((loaded.key, context, dropped, method, arguments))
            reply = await self._exchange(request, payload.pickled if context else None)
        except (asyncio.IncompleteReadError, ConnectionError):
            raise await self._explain_death() from None
        except BaseException:
            self.kill()  # Half a frame may be on the wire.
            if loaded.cleans_up:  # Its clean-up must not undo what the next candidate sets.
                await uninterrupted(self.wait())
            raise
        self.calls += 1
        loaded.cleans_up = bool(reply["grace"])
        self.descendants, self.ready_at = set(reply["descendants"]), reply["ready_at"]
        growth, self._peak_memory = reply["memory"] - self._peak_memory, reply["memory"]
        size = max(loaded.size, reply["held"] + len(payload.pickled), _MIN_PAYLOAD_BYTES)
        if context and self.calls > 1:  # A first call's growth is mostly the worker's imports.
            size = max(size, growth)
        if not context and size == loaded.size:
            self.memory_growth += growth
        if not context or reply.get("loaded", True):
            self._loaded.setdefault(weakref.ref(payload, self._collected.append), loaded)
            self._payload_bytes += size - loaded.size
            loaded.size = size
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
        self._reaper = self._reaper or asyncio.create_task(self._reap())
        await asyncio.shield(self._reaper)

    async def _reap(self) -> None:
        with anyio.move_on_after(_EXIT_SECONDS):
            # `Process.wait` never returns while unread output is waiting.
            while await self._process.stdout.read(_CHUNK_BYTES):
                pass
            await self._process.wait()
            await asyncio.wait([self._drainer])
        self._drainer.cancel()
        self._process.close()

    async def _share(self, parts: Payload) -> int:
        """Have the worker hold these parts, as its latest payload. Returns their key."""
        if not self.holds(parts):
            await self.call(parts, "__len__")
        self._loaded.move_to_end(reference := weakref.ref(parts))
        loaded = self._loaded[reference]
        # Dropping them would free nothing while other payloads refer to them.
        self._payload_bytes -= loaded.size
        loaded.size = 0
        return loaded.key

    def _drop_payloads(self) -> None:
        """Drop those that the host has let go, and then any over the limit."""
        while self._collected:
            self._drop(self._collected.pop())
        limit = self._spec.payload_limit or sys.maxsize
        while self._payload_bytes > limit and self.payloads > _MIN_PAYLOADS:
            self._drop(next(iter(self._loaded)))

    def _drop(self, reference: weakref.ref[Payload]) -> None:
        if (loaded := self._loaded.pop(reference, None)) is not None:
            self._payload_bytes -= loaded.size
            self._dropped.append(loaded.key)

    async def _exchange(self, request: bytes, pickled: bytes | None) -> Any:
        self._process.write(pack_frame(request))
        if pickled is not None:
            self._process.write(FRAME_HEADER.pack(len(pickled)))
            for start in range(0, len(pickled), _CHUNK_BYTES):
                self._process.write(pickled[start : start + _CHUNK_BYTES])
                await self._process.drain()
        replies = self._process.stdout
        (size,) = FRAME_HEADER.unpack(await replies.readexactly(FRAME_HEADER.size))
        if size <= _MAX_REPLY_BYTES:
            with contextlib.suppress(ValueError):
                return json.loads(await replies.readexactly(size))
        self.kill()
        raise ChildDied("the worker's reply was corrupt")

    async def _explain_death(self) -> ChildDied:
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
        limit = show_bytes(self._spec.memory_limit)
        cause = f"it took more than {limit}, the limit set by memory_limit"
        return ChildDied(f"{cause}\n{self.output}".strip())

    async def _drain(self, stream: asyncio.StreamReader) -> None:
        with contextlib.suppress(ConnectionError):
            while chunk := await stream.read(_CHUNK_BYTES):
                output = self._output + chunk
                self._output = output[:_OUTPUT_BYTES] + output[_OUTPUT_BYTES:][-_OUTPUT_BYTES:]


def _supervisor_path() -> str:
    """What a supervisor adds to `sys.path`: this package and, for the portable tree, psutil."""
    psutil = importlib.util.find_spec("psutil") if trees.is_portable() else None
    found = [str(Path(psutil.origin).parents[1])] if psutil and psutil.origin else []
    return os.pathsep.join([_ROOT, *found])
