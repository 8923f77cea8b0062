"""Gets a session on a board from TVM's tracker, in the run worker."""

import contextlib
import math
import socket
import time
from collections.abc import Iterator
from typing import Any

from aiotune.core.errors import InputError, did_you_mean
from aiotune.models.backend.tvm_import import tvm
from aiotune.models.types import Board

_ANSWER_SECONDS = 5.0
_POLL_SECONDS = 0.02


def require_registered(board: Board) -> None:
    try:
        with _tracker(board) as tracker:
            keys = sorted(tracker.summary()["queue_info"])
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Cannot reach {board.tracker}: {error}. Start it: python -m tvm.exec.rpc_tracker"
        ) from None
    if board.key not in keys:
        known = f"{did_you_mean(board.key, keys)} It has: {', '.join(keys)}." if keys else ""
        raise InputError(f"No server has registered as {board.key!r} with {board.tracker}.{known}")


def request(board: Board, seconds: float, patience: float) -> Any:
    """A session that the board itself ends after `seconds`, should a candidate hang there.

    The tracker and the board may be busy or restarting meanwhile. Raises `TimeoutError`.
    """
    whole = math.ceil(seconds)  # TVM's C++ server takes only digits.
    end, why = time.monotonic() + patience, "none was free"
    while time.monotonic() < end:
        try:
            with _tracker(board) as tracker:
                # A request cannot be withdrawn, so it is made only when it would be granted.
                if tracker.summary()["queue_info"].get(board.key, {}).get("free"):
                    return tracker.request(board.key, session_timeout=whole, max_retry=1)
            why = "none was free"
        except (OSError, RuntimeError) as error:
            why = str(error).strip().partition("\n")[0]
        time.sleep(_POLL_SECONDS)
    raise TimeoutError(f"{board.tracker} gave no {board.key!r} within {patience:g} s: {why}")


@contextlib.contextmanager
def _tracker(board: Board) -> Iterator[Any]:
    socket.setdefaulttimeout(_ANSWER_SECONDS)  # TVM sets none.
    # TVM would try a closed port for a minute.
    socket.create_connection((board.host, board.port)).close()
    with contextlib.closing(tvm.rpc.connect_tracker(board.host, board.port)) as tracker:
        yield tracker
