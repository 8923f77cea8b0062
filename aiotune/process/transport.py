"""A child process and its three pipes, on any event loop, even one that cannot spawn."""

import asyncio
import contextlib
import functools
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, Protocol

from aiotune.core import system_faults
from aiotune.process.offload import offload

_CHUNK_BYTES = 1 << 16
_MAX_UNREAD_CHUNKS = 16

# Popen's options that keep Ctrl-C from a child. It is for the host, which decides what to keep.
if sys.platform == "win32":
    from aiotune.process import win32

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


async def spawn(
    command: Sequence[str], environment: Mapping[str, str], same_session: bool
) -> Transport:
    """Start a process. Never cancel this: asyncio would kill the direct child alone, and hang."""
    options: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    if not same_session:
        options |= DETACHED
    elif not _is_uvloop():  # uvloop refuses this option, so the supervisor also calls setpgid.
        options["process_group"] = 0
    if _is_uvloop():
        system_faults.require_descriptors()
    if not _may_race():
        # Windows' selector loop cannot spawn, and Jupyter and `uvicorn --reload` choose it. Nor can
        # asyncio's loop under uvloop's policy.
        with contextlib.suppress(RuntimeError):
            process = await asyncio.create_subprocess_exec(*command, env=environment, **options)
            return _LoopTransport(process)
    start = functools.partial(subprocess.Popen, command, env=environment, **options)
    return _ThreadedTransport(await offload(start))


def _may_race() -> bool:
    """Whether another uvloop may spawn at the same time. One would raise, then hang on close."""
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
        self._signal(graceful=True)
        if not self._stdin.is_closing():
            self._stdin.transport.abort()

    def close(self) -> None:
        self._signal(graceful=False)
        self._process._transport.close()  # type: ignore[attr-defined]

    def _signal(self, *, graceful: bool) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if sys.platform == "win32":
                    if not (graceful and win32.ask_to_stop(self._process.pid)):
                        self._process.kill()
                else:
                    # Not `send_signal`: it polls, and may take the status from asyncio's watcher.
                    os.kill(self._process.pid, signal.SIGTERM if graceful else signal.SIGKILL)


class _ThreadedTransport:
    """A `Transport` for event loops that cannot spawn: a thread serves each pipe."""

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
        _start_thread(self._send, process.stdin)
        _start_thread(self._receive, process.stdout, self.stdout)
        _start_thread(self._receive, process.stderr, self.stderr)
        _start_thread(lambda: self._call_in_loop(self._exit, process.wait()))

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
        if sys.platform == "win32" and win32.ask_to_stop(self._process.pid):
            return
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
                self._call_in_loop(self._note_sent)
        self._call_in_loop(lambda: self._note_sent(broken=True))

    def _receive(self, pipe: Any, reader: asyncio.StreamReader) -> None:
        room = threading.Semaphore(_MAX_UNREAD_CHUNKS)  # Output must not pile up in a busy loop.

        def feed(chunk: bytes) -> None:
            reader.feed_data(chunk)
            room.release()

        with contextlib.suppress(OSError), pipe:
            while (chunk := pipe.read1(_CHUNK_BYTES)) and not self._loop.is_closed():
                room.acquire(timeout=1)
                self._call_in_loop(feed, chunk)
        self._call_in_loop(reader.feed_eof)

    def _note_sent(self, *, broken: bool = False) -> None:
        self._unsent -= 1
        self._broken |= broken
        self._sent.set()

    def _exit(self, code: int) -> None:
        self.returncode = code
        self._exited.set()

    def _call_in_loop(self, callback: Callable[..., object], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback, *arguments)


def _start_thread(work: Callable[..., object], *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, name="aiotune-pipe", daemon=True).start()
