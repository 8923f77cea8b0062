"""The command's event loop."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def run_async(work: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=_new_loop) as runner:
        return runner.run(work)


def on_stop_signals(stop: Callable[[int], None]) -> None:
    """Call `stop`, with the signal's number, on Ctrl-C or a request to end."""
    loop = asyncio.get_running_loop()
    if sys.platform == "win32":

        def handle(*_: object) -> None:
            if loop.is_closed():  # The handler outlives it.
                raise KeyboardInterrupt
            loop.call_soon_threadsafe(stop, signal.SIGINT)

        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, handle)
    else:
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stop, number)


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform != "win32":
        with contextlib.suppress(ImportError):
            import uvloop

            return uvloop.new_event_loop()
    return asyncio.new_event_loop()
