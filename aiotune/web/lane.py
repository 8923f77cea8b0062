"""A thread of the app's own."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class Lane:
    """Does one piece of work at a time, so that the loop has one rival for the GIL, not dozens."""

    def __init__(self) -> None:
        self._thread: ThreadPoolExecutor | None = None

    async def __call__(self, work: Callable[..., T], *arguments: Any) -> T:
        self._thread = self._thread or ThreadPoolExecutor(1, "aiotune-web")
        return await asyncio.wrap_future(self._thread.submit(work, *arguments))

    def close(self) -> None:
        if self._thread is not None:
            self._thread.shutdown(wait=False)
            self._thread = None
