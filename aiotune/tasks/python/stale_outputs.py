"""Takes the answer out of an unmarked output that holds it already, as a reused array may.

Otherwise a candidate that wrote only a part of that output, or none, would pass its check.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.measure.buffers import Buffer
from aiotune.measure.harness import Corrupted

_MAX_SECONDS = 2.0  # For all the arrays, each of which costs a call.


def spoil_stale_outputs(buffers: list[Buffer], call: Callable[[], bool]) -> None:
    """`call` restores the arguments, makes a right call, and says whether that returned a result.

    An array keeps other initial values if the call overwrites them with the same answer as before.
    """
    has_result = call()
    numeric = [
        buffer
        for buffer in buffers
        if buffer.original is not None and buffer.dtype.kind in "biufc"
        if buffer.original.size % buffer.dtype.itemsize == 0  # A field of a struct may not be.
    ]
    answers = [_contents(buffer) for buffer in numeric]
    has_effect = has_result or any(buffer.has_changed() for buffer in numeric)
    deadline = time.monotonic() + _MAX_SECONDS
    for buffer, answer in zip(numeric, answers, strict=True):
        assert buffer.original is not None
        initial = buffer.original.view(buffer.dtype)
        is_stale = initial == answer
        # Integers that are only read may be indices, which must not be changed.
        may_be_indices = "int" in str(buffer.value.dtype) and is_stale.all() and has_effect
        if is_stale.any() and not may_be_indices and time.monotonic() < deadline:
            before = initial.copy()
            with np.errstate(all="ignore"):
                initial[...] = before / 2 + 1 if buffer.dtype.kind in "fc" else 0
            if not _is_overwritten(buffer, call, answer, is_stale):
                initial[...] = before


def _is_overwritten(
    buffer: Buffer, call: Callable[[], bool], answer: NDArray[Any], is_stale: NDArray[np.bool_]
) -> bool:
    try:
        call()
    except Corrupted:
        raise
    except Exception:  # The function refuses those values, so it reads them.
        return False
    assert buffer.original is not None
    now = _contents(buffer)
    written = now != buffer.original.view(buffer.dtype)
    is_same = np.allclose(now[written], answer[written], equal_nan=True)
    return bool(is_same and (written & is_stale).any())


def _contents(buffer: Buffer) -> NDArray[Any]:
    return buffer._on_host(buffer.raw).view(buffer.dtype).copy()
