"""What commands share as they run: output, warnings, exit statuses, the event loop and Ctrl-C."""

import contextlib
import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import Any, TypeVar

from aiotune.core import system_faults
from aiotune.ui.text import printable

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

T = TypeVar("T")
Line = list[tuple[str, str]]
"""A line of output: pieces of text, each with its style in the `rich` library."""


def print_result(flags: Namespace, document: Any, lines: Iterable[Line]) -> None:
    if flags.json:
        print_json(document)
    else:
        print_lines(lines)


def print_lines(lines: Iterable[Line]) -> None:
    if not sys.stdout.isatty():
        for line in lines:
            print("".join(printable(piece) for piece, _ in line))
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True)  # A wrapped command could not be pasted.
    for line in lines:
        console.print(Text.assemble(*((printable(piece), style) for piece, style in line)))


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def print_warning(message: str) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep what the user's code prints, from Python or from C, apart from the result."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def show_warnings() -> Callable[[], None]:
    """Print what the library logs, as `print_warning` would, until the result is called."""
    import logging

    class Handler(logging.StreamHandler[Any]):
        def format(self, record: logging.LogRecord) -> str:
            return f"warning: {printable(record.getMessage())}"

    logger, handler = logging.getLogger("aiotune"), Handler()
    logger.addHandler(handler)
    return lambda: logger.removeHandler(handler)


def run_async(work: Coroutine[Any, Any, T]) -> T:
    import asyncio

    try:
        system_faults.require_descriptors()
    except OSError:
        work.close()  # Or Python would warn that it was never awaited.
        raise
    new_loop: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop
    if sys.platform != "win32":
        with contextlib.suppress(ImportError):
            from uvloop import new_event_loop as new_loop
    with asyncio.Runner(loop_factory=new_loop) as runner:
        return runner.run(work)


def on_interrupt(stop: Callable[[int], None]) -> None:
    """Call `stop`, with the signal's number, on Ctrl-C or a request to end."""
    import asyncio
    import signal

    loop = asyncio.get_running_loop()
    if sys.platform == "win32":

        def handle(*_: object) -> None:
            if loop.is_closed():  # The handler outlives the loop.
                raise KeyboardInterrupt
            loop.call_soon_threadsafe(stop, signal.SIGINT)

        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, handle)
    else:
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stop, number)
