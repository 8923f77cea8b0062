"""Server-sent events (SSE): a run's frames, and the responses that stream them to clients."""

import asyncio
import contextlib
import functools
import signal
from collections.abc import AsyncGenerator, Callable
from typing import Any

import anyio
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

Frames = AsyncGenerator[bytes, None]

PING = b": ping\n\n"
MAX_STREAMS = 1000

_PING_SECONDS, _POLL_SECONDS = 15.0, 0.1
_GRACE_SECONDS = 1.0  # What the streams get to send their last events, when the server stops.
_FRAMES_PER_CHUNK = 256
_HEADERS = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")]


def frame(number: int, line: bytes) -> bytes:
    return b"id: %d\ndata: %b\n\n" % (number, line)


class Feed:
    """A live run's frames, each encoded once. A reader has a position in them, and no queue."""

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
                frames = self.frames[after : after + _FRAMES_PER_CHUNK]
                after += len(frames)
                yield b"".join(frames)
                await asyncio.sleep(0)  # A reader far behind must not hog the loop.


class Streams:
    """The open streams. They are ended when the server is told to stop, or uvicorn would wait."""

    def __init__(self, on_exit: Callable[[], None]) -> None:
        self._on_exit = on_exit
        self.open: set[anyio.CancelScope] = set()
        self._watcher: asyncio.Task[None] | None = None

    def respond(self, frames: Frames) -> Response:
        if len(self.open) >= MAX_STREAMS:
            raise HTTPException(429, f"{MAX_STREAMS} streams are open.", {"Retry-After": "5"})
        return _AsgiResponse(functools.partial(self._send, frames))

    async def _send(self, frames: Frames, _: Scope, receive: Receive, send: Send) -> None:
        async def until_disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            group.cancel_scope.cancel()

        await send({"type": "http.response.start", "status": 200, "headers": [*_HEADERS]})
        async with contextlib.aclosing(frames), anyio.create_task_group() as group:
            self.open.add(group.cancel_scope)
            self._watcher = self._watcher or asyncio.create_task(self._watch_server())
            try:
                group.start_soon(until_disconnected)
                with contextlib.suppress(OSError):  # How some servers tell of a disconnection.
                    async for chunk in frames:
                        await send({"type": "http.response.body", "body": chunk, "more_body": True})
                group.cancel_scope.cancel()
            finally:
                self.open.discard(group.cancel_scope)
                if not self.open and self._watcher is not None:
                    self._watcher.cancel()
                    self._watcher = None
        with contextlib.suppress(OSError):
            await send({"type": "http.response.body", "body": b""})

    async def _watch_server(self) -> None:
        """ASGI does not say that a stop is coming, so poll the server that handles SIGTERM."""
        server: Any = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
        while hasattr(server, "should_exit"):
            await asyncio.sleep(_POLL_SECONDS)
            if server.should_exit:
                self._on_exit()
                await asyncio.sleep(_GRACE_SECONDS)
                for scope in self.open:
                    scope.cancel()


class _AsgiResponse(Response):
    """A bare ASGI app, as the `Response` that FastAPI requires of a route."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)
