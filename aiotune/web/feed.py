"""A run's events as server-sent events."""

import asyncio
from collections.abc import AsyncGenerator

import anyio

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
