"""Waits for the GPU work that PyTorch, Triton or CuPy has queued, and times it by device events.

None of those libraries is imported here: only one that is loaded can have work under way.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from aiotune.core.excerpt import shorten
from aiotune.measure.arg_roles import is_tensor
from aiotune.measure.harness import DeviceFault

TORCH_GPUS = "cuda", "xpu"
"""The types of PyTorch's devices that have timing events. AMD's is called `cuda` too."""

_FLUSH_BYTES = 256 << 20  # As in `triton.testing.do_bench`. It is twice the largest L2 cache.
# A second pass keeps an H100 busy for about 0.17 ms in all. Python queues the call meanwhile, so
# the GPU does not wait for it between the two events.
_FLUSH_PASSES = 2
_MAX_SEARCHED = 1000  # The parts of one argument, which may be a large graph of objects.


@dataclass(frozen=True)
class EventTimer:
    """Times calls on the current stream, each after a flush of the L2 cache."""

    new_event: Callable[[], Any]
    elapsed_ms: Callable[[Any, Any], float]
    flush: Callable[[], object]

    def time(self, calls: int, prepare: Callable[[], None], call: Callable[[], object]) -> float:
        """The seconds that the calls take on the device. Nothing waits until all are queued."""
        pairs = [(self.new_event(), self.new_event()) for _ in range(calls)]
        try:
            for start, end in pairs:
                prepare()
                for _ in range(_FLUSH_PASSES):
                    self.flush()
                start.record()
                call()
                end.record()
        finally:
            synchronise()  # If the device has faulted, that is the cause of any other error.
        return math.fsum(self.elapsed_ms(start, end) for start, end in pairs) / 1e3


def has_events() -> bool:
    """Whether a library is using a GPU that has timing events."""
    return bool(_torch_backends()) or _cupy_on_gpu()


def event_timer() -> EventTimer:
    """PyTorch and CuPy have one default stream, so either's events can time both."""
    for kind, backend in _torch_backends().items():
        return _torch_timer(kind, backend.current_device())
    return _cupy_timer(sys.modules["cupy"].cuda.runtime.getDevice())


def make_current(array: Any) -> None:
    """Select the GPU that holds an array. Events, waits and Triton's launches go to that one."""
    if is_tensor(array):
        getattr(sys.modules["torch"], array.device.type).set_device(array.device.index)
    else:
        array.device.use()


def is_cupy_array(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_on_gpu(value: Any) -> bool:
    return bool(value.is_cuda or value.is_xpu) if is_tensor(value) else is_cupy_array(value)


def first_on_gpu(arguments: Sequence[Any]) -> Any:
    """The first array in these arguments that is on a GPU, or None."""
    if "torch" not in sys.modules and "cupy" not in sys.modules:
        return None
    from aiotune.measure.check import flatten  # A program whose keys are tuned needs no NumPy.

    parts = (part for given in arguments for part in islice(flatten(given), _MAX_SEARCHED))
    return next(filter(is_on_gpu, parts), None)


def uses_cuda() -> bool:
    """Whether a library has begun to use an NVIDIA GPU."""
    is_cuda = "cuda" in _torch_backends() and not sys.modules["torch"].version.hip
    return is_cuda or _cupy_on_gpu()


def synchronise() -> None:
    try:
        for backend in _torch_backends().values():
            backend.synchronize()
        torch = sys.modules.get("torch")
        if sys.platform == "darwin" and torch is not None and torch.backends.mps.is_available():
            torch.mps.synchronize()
        if _cupy_on_gpu():
            sys.modules["cupy"].cuda.runtime.deviceSynchronize()
    except Exception as error:
        raise DeviceFault(shorten(f"an error: {error}", 1000)) from None


def _torch_backends() -> dict[str, Any]:
    """The backends that are in use, by the type of their devices."""
    torch = sys.modules.get("torch")
    backends = {kind: getattr(torch, kind, None) for kind in TORCH_GPUS}
    return {kind: it for kind, it in backends.items() if it is not None and it.is_initialized()}


def _cupy_on_gpu() -> bool:
    return "cupy" in sys.modules and _has_gpu(sys.modules["cupy"])


@functools.cache
def _has_gpu(cupy: Any) -> bool:
    try:
        return bool(cupy.cuda.runtime.getDeviceCount())
    except RuntimeError:
        return False


@functools.cache
def _torch_timer(kind: str, index: int) -> EventTimer:
    torch = sys.modules["torch"]
    with torch.inference_mode(False):  # A later task may write it in either mode.
        buffer = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=f"{kind}:{index}")
    new_event = functools.partial(getattr(torch, kind).Event, enable_timing=True)
    return EventTimer(new_event, lambda start, end: start.elapsed_time(end), buffer.zero_)


@functools.cache
def _cupy_timer(current_device: int) -> EventTimer:
    cupy = sys.modules["cupy"]
    buffer = cupy.empty(_FLUSH_BYTES // 4, "int32")
    return EventTimer(cupy.cuda.Event, cupy.cuda.get_elapsed_time, lambda: buffer.fill(0))
