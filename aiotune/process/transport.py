"""A child process and its three pipes, on any event loop."""

import asyncio
import contextlib
import functools
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import IO, Any, Protocol

from aiotune.process.offload import offload
from aiotune.process.worker_spec import WorkerSpec

# Ctrl-C is for the host, which decides what to keep.
if sys.platform == "win32":
    DETACHED: dict[str, Any] = {
        "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
    }
else:
    DETACHED: dict[str, Any] = {"start_new_session": True}


class Transport(Protocol):
    stdout: asyncio.StreamReader
    stderr: asyncio.StreamReader

    @property
    def returncode(self) -> int | None: ...

    def write(self, data: bytes) -> None:
        """Raises `ConnectionError` if the child is known to have gone."""

    async def drain(self) -> None: ...

    async def wait(self) -> object: ...

    def terminate(self) -> None:
        """Ask the child to end, and drop what is still to be written."""

    def close(self) -> None:
        """Kill the child if it lives, and free the pipes."""


async def spawn(launch: WorkerSpec, base: Mapping[str, str]) -> Transport:
    """Never cancel this: asyncio would kill the direct child alone, and hang."""
    options: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command, environment = launch.command(), launch.variables(base)
    if not launch.in_hosts_session:
        options |= DETACHED
    elif not _is_uvloop():  # That one refuses the option, so the supervisor sees to it as well.
        options["process_group"] = 0
    if not _may_race():
        # Windows' selector loop cannot spawn, and Jupyter and `uvicorn --reload` choose it. Nor can
        # asyncio's loop under uvloop's policy.
        with contextlib.suppress(RuntimeError):
            process = await asyncio.create_subprocess_exec(*command, env=environment, **options)
            return _LoopTransport(process)
    start = subprocess.Popen
    return ThreadedTransport(
        await offload(functools.partial(start, command, env=environment, **options))
    )


def _may_race() -> bool:
    """If two uvloops spawn at once, one raises, and then hangs when it is closed."""
    return _is_uvloop() and threading.current_thread() is not threading.main_thread()


def _is_uvloop() -> bool:
    return type(asyncio.get_running_loop()).__module__.startswith("uvloop")


class _LoopTransport:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process = process
        self._stdin, self.stdout, self.stderr = process.stdin, process.stdout, process.stderr

    @property
    def returncode(self) -> int | None:
        return self._process.returncode

    def write(self, data: bytes) -> None:
        if self._stdin.is_closing():  # uvloop would raise RuntimeError.
            raise BrokenPipeError
        self._stdin.write(data)

    async def drain(self) -> None:
        await self._stdin.drain()

    async def wait(self) -> object:
        return await self._process.wait()

    def terminate(self) -> None:
        self._signal(gently=True)
        if not self._stdin.is_closing():
            self._stdin.transport.abort()

    def close(self) -> None:
        self._signal(gently=False)
        self._process._transport.close()  # type: ignore[attr-defined]

    def _signal(self, *, gently: bool) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if sys.platform == "win32":
                    self._process.kill()
                else:
                    # Not `send_signal`: it polls, and may take the status from asyncio's watcher.
                    os.kill(self._process.pid, signal.SIGTERM if gently else signal.SIGKILL)


# MERGED: A `Link` for event loops that cannot spawn: a thread serves each pipe.

_CHUNK = 1 << 16
_UNREAD_CHUNKS = 16


class ThreadedTransport:
    def __init__(self, process: "subprocess.Popen[Any]") -> None:
        self._process = process
        self._loop = asyncio.get_running_loop()
        self.stdout, self.stderr = asyncio.StreamReader(), asyncio.StreamReader()
        self.returncode: int | None = None
        self._exited = asyncio.Event()
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._unsent = 0
        self._sent = asyncio.Event()
        self._broken = False
        _start(self._send, process.stdin)
        _start(self._receive, process.stdout, self.stdout)
        _start(self._receive, process.stderr, self.stderr)
        _start(lambda: self._tell(self._exit, process.wait()))

    def write(self, data: bytes) -> None:
        if self._broken:
            raise BrokenPipeError
        self._unsent += 1
        self._outbox.put(data)

    async def drain(self) -> None:
        while self._unsent and not self._broken:
            self._sent.clear()
            await self._sent.wait()

    async def wait(self) -> object:
        return await self._exited.wait()

    def terminate(self) -> None:
        self._note_sent(broken=True)
        self._outbox.put(None)
        with contextlib.suppress(OSError):
            self._process.terminate()

    def close(self) -> None:
        self._outbox.put(None)
        with contextlib.suppress(OSError):
            self._process.kill()

    def _send(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:
            while (data := self._outbox.get()) is not None:
                pipe.write(data)
                pipe.flush()
                self._tell(self._note_sent)
        self._tell(lambda: self._note_sent(broken=True))

    def _receive(self, pipe: Any, reader: asyncio.StreamReader) -> None:
        room = threading.Semaphore(_UNREAD_CHUNKS)  # A flood must not pile up behind a busy loop.

        def feed(chunk: bytes) -> None:
            reader.feed_data(chunk)
            room.release()

        with contextlib.suppress(OSError), pipe:
            while (chunk := pipe.read1(_CHUNK)) and not self._loop.is_closed():
                room.acquire(timeout=1)
                self._tell(feed, chunk)
        self._tell(reader.feed_eof)

    def _note_sent(self, *, broken: bool = False) -> None:
        self._unsent -= 1
        self._broken |= broken
        self._sent.set()

    def _exit(self, code: int) -> None:
        self.returncode = code
        self._exited.set()

    def _tell(self, callback: Callable[..., object], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback, *arguments)


def _start(work: Callable[..., object], *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, name="aiotune-pipe", daemon=True).start()
