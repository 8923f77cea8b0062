"""`uninterrupted`: clean-up that runs to its end, however often its caller is cancelled."""

import asyncio
from collections.abc import Coroutine
from typing import Any

import anyio


async def uninterrupted(cleanup: Coroutine[Any, Any, None]) -> None:
    """Run `cleanup`, then re-raise any cancellation that came meanwhile.

    An anyio shield alone gives way to a second `Task.cancel()`, and `asyncio.shield` alone spins
    under an anyio scope, which cancels again at every await. Together they hold.
    """
    task = asyncio.create_task(cleanup)
    cancelled = None
    with anyio.CancelScope(shield=True):
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancelled = error
    task.result()
    if cancelled is not None:
        raise cancelled
