"""How a worker with something to clean up ends: by `SystemExit`, which runs `finally` blocks.

An object asks for that with `grace_seconds`. While it is called, and until another object is, the
supervisor sends SIGTERM and waits before it kills the tree. Any other worker is killed at once.
"""

import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from aiotune.process import trees

_SIGNAL = signal.SIGINT if sys.platform == "win32" else signal.SIGTERM  # One that ends a sleep.
_MAX_DEFERRAL_SECONDS = 0.75 * trees.GRACE_SECONDS  # The rest is for the outer `finally` blocks.

teardowns = contextlib.ExitStack()
"""What `tear_down` closes. A worker calls that as it ends."""

_grace = 0
_has_asked = False
_requested_at: float | None = None
_has_raised = False
_deferral = 0.0


def ask_for_grace(seconds: int) -> None:
    global _grace, _has_asked
    if seconds == _grace:
        return
    if not _has_asked:
        _has_asked = True
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=_reset_signal)
    signal.signal(_SIGNAL, _on_signal if seconds else signal.SIG_DFL)
    _grace = seconds
    trees.tree_class().ask_for_grace(seconds)


def grace() -> int:
    return _grace


def exit_if_requested() -> None:
    """User code may have caught the `SystemExit`, and must not be called again."""
    global _has_raised
    if _requested_at is not None:
        _has_raised = True
        raise SystemExit(0)


@contextlib.contextmanager
def deferred(seconds: float) -> Iterator[None]:
    """Let the block go on for so long after a request to end."""
    global _deferral
    outer, _deferral = _deferral, seconds
    try:
        yield
    finally:
        _deferral = outer


def tear_down() -> None:
    with deferred(math.inf):
        teardowns.close()


def finish() -> None:
    """Tear down as the worker ends. If it was asked to, it ends here, as by the signal."""
    global _has_raised
    _has_raised = True
    if _grace:
        _discard_output()
        with contextlib.suppress(BaseException):  # There is nobody left to tell.
            tear_down()
    if _requested_at is not None:
        signal.signal(_SIGNAL, signal.SIG_DFL)
        signal.raise_signal(_SIGNAL)


def _discard_output() -> None:
    """If the host has died, a `print` would raise, and cut a clean-up short."""
    devnull = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(devnull, descriptor)
    os.close(devnull)


def _reset_signal() -> None:
    """A forked copy has nothing of its own to clean up, and multiprocessing ends it by SIGTERM."""
    global _grace
    _grace = 0
    if signal.getsignal(_SIGNAL) is _on_signal:
        signal.signal(_SIGNAL, signal.SIG_DFL)


def _on_signal(number: int, frame: FrameType | None) -> None:
    """Raise once, but not into a clean-up that is under way, unless that lasts too long."""
    global _requested_at
    if _has_raised:
        return
    if _requested_at is None:
        _requested_at = time.monotonic()
        _discard_output()
    cleaning = None if _deferral else _outermost_clean_up(frame)
    left = (_MAX_DEFERRAL_SECONDS if cleaning else _deferral) - (time.monotonic() - _requested_at)
    if left <= 0:
        exit_if_requested()
    if left < math.inf:
        threading.Timer(left, trees.tree_class().interrupt_main_thread).start()
    if cleaning is not None:
        sys.settrace(lambda *_: None)  # Without this, no frame's own tracer is called.
        cleaning.f_trace = _exit_after_clean_up


def _exit_after_clean_up(frame: FrameType, event: str, argument: object) -> Any:
    if not _has_raised and (event == "return" or (event == "line" and not is_cleaning_up(frame))):
        exit_if_requested()
    return _exit_after_clean_up


def _outermost_clean_up(frame: FrameType | None) -> FrameType | None:
    found = None
    while frame is not None:
        found, frame = frame if is_cleaning_up(frame) else found, frame.f_back
    return found


def is_cleaning_up(frame: FrameType) -> bool:
    """Whether a frame runs clean-up code.

    Python compiles a `finally` block twice, as a handler of exceptions and in line. Both copies
    have the same positions in the source.
    """
    import dis  # Few workers ever need it.

    bytecode = dis.Bytecode(frame.f_code)
    instructions = {instruction.offset: instruction for instruction in bytecode}
    entries = bytecode.exception_entries  # type: ignore[attr-defined]

    def handler_of(offset: int) -> int | None:
        return next((entry.target for entry in entries if entry.start <= offset < entry.end), None)

    def in_handler(offset: int | None) -> bool:
        """Every handler has one of its own, which starts by restoring the outer exception."""
        while offset is not None and (offset := handler_of(offset)) is not None:
            if instructions[offset].opname == "COPY":
                return True
            if instructions[offset].opname == "PUSH_EXC_INFO":
                offset = handler_of(offset)  # It is in that handler's `try`, so look further out.
        return False

    here = instructions[max(offset for offset in instructions if offset <= max(frame.f_lasti, 0))]
    copies = (at for at, other in instructions.items() if other.positions == here.positions)
    return any(map(in_handler, copies))
