"""A run's events as server-sent events."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncGenerator, Callable

import anyio
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

Frames = AsyncGenerator[bytes, None]

PING = b": ping\n\n"

_PING_SECONDS = 15.0
_AT_ONCE = 256


def frame(number: int, line: bytes) -> bytes:
    return b"id: %d\ndata: %b\n\n" % (number, line)


class Feed:
    """Each event is encoded once, however many read it. A reader has a position, and no queue."""

    def __init__(self) -> None:
        self.frames: list[bytes] = []
        self.closed = False
        self._grown = asyncio.Event()

    def publish(self, frames: list[bytes], *, last: bool) -> None:
        self.frames += frames
        self.closed = last
        self._grown.set()
        self._grown = asyncio.Event()

    async def stream(self, after: int) -> Frames:
        while after < len(self.frames) or not self.closed:
            if after >= len(self.frames):
                with anyio.move_on_after(_PING_SECONDS) as quiet:
                    await self._grown.wait()
                if quiet.cancelled_caught:
                    yield PING
            else:
                frames = self.frames[after : after + _AT_ONCE]
                after += len(frames)
                yield b"".join(frames)
                await asyncio.sleep(0)  # A reader far behind must not hog the loop.


# MERGED: The open event streams, and how they end when the server is told to stop.

MAX_STREAMS = 1000

_POLL_SECONDS = 0.1
_LAST_WORDS_SECONDS = 1.0
_HEADERS = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")]


class Streams:
    """uvicorn ends its lifespan only once every response has ended, so these must not outstay."""

    def __init__(self, on_exit: Callable[[], None]) -> None:
        self._on_exit = on_exit
        self.open: set[anyio.CancelScope] = set()
        self._watcher: asyncio.Task[None] | None = None

    def respond(self, frames: Frames) -> Response:
        if len(self.open) >= MAX_STREAMS:
            raise HTTPException(429, f"{MAX_STREAMS} streams are open.", {"Retry-After": "5"})
        return _EventStream(self, frames)

    async def pour(self, frames: Frames, receive: Receive, send: Send) -> None:
        async def until_disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            group.cancel_scope.cancel()

        await send({"type": "http.response.start", "status": 200, "headers": [*_HEADERS]})
        async with contextlib.aclosing(frames), anyio.create_task_group() as group:
            self._enter(group.cancel_scope)
            try:
                group.start_soon(until_disconnected)
                with contextlib.suppress(OSError):  # How some servers tell of a disconnection.
                    async for chunk in frames:
                        await send({"type": "http.response.body", "body": chunk, "more_body": True})
                group.cancel_scope.cancel()
            finally:
                self._leave(group.cancel_scope)
        with contextlib.suppress(OSError):
            await send({"type": "http.response.body", "body": b""})

    def _enter(self, scope: anyio.CancelScope) -> None:
        self.open.add(scope)
        # ASGI has no word for "about to stop". The server is found as the owner of the handler.
        server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
        if self._watcher is None and hasattr(server, "should_exit"):
            self._watcher = asyncio.create_task(self._watch(server))

    def _leave(self, scope: anyio.CancelScope) -> None:
        self.open.discard(scope)
        if not self.open and self._watcher is not None:
            self._watcher.cancel()
            self._watcher = None

    async def _watch(self, server: object) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if getattr(server, "should_exit", False):
                self._on_exit()
                await asyncio.sleep(_LAST_WORDS_SECONDS)
                for scope in self.open:
                    scope.cancel()


class _EventStream(Response):
    def __init__(self, streams: Streams, frames: Frames) -> None:
        super().__init__()
        self._streams = streams
        self._frames = frames

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._streams.pour(self._frames, receive, send)
