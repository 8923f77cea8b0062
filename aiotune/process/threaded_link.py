"""A `Link` for event loops that cannot spawn: a thread serves each pipe."""

import asyncio
import contextlib
import queue
import subprocess
import threading
from collections.abc import Callable
from typing import IO, Any

_CHUNK = 1 << 16
_UNREAD_CHUNKS = 16


class ThreadedLink:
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
