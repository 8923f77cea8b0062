"""Deals with Python code that works on a GPU, through PyTorch (as Triton does) or CuPy.

Neither is imported here: only one that the user's code has loaded can have work under way.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from aiotune.core.trial import Failure, Status
from aiotune.measure.harness import DeviceFault

_BFLOAT16_RTOL = 4 * 2.0**-7


def waits() -> dict[str, Callable[[], Any]]:
    """For each kind of device that is in use, what waits until it is idle."""
    found = {}
    if (torch := sys.modules.get("torch")) is not None:
        for kind in ("cuda", "xpu"):
            if hasattr(torch, kind) and (backend := getattr(torch, kind)).is_initialized():
                found["hip" if getattr(torch.version, "hip", None) else kind] = backend.synchronize
        if sys.platform == "darwin" and torch.backends.mps.is_available():
            found["mps"] = torch.mps.synchronize
    if (cupy := sys.modules.get("cupy")) is not None and _has_gpu(cupy):
        found["cupy"] = cupy.cuda.runtime.deviceSynchronize
    return found


def synchronise() -> None:
    for wait in waits().values():
        try:
            wait()
        except Exception as error:
            raise DeviceFault(f"an error: {error}"[:1000]) from None


def judge(error: Exception) -> None:
    """Raise what a candidate's exception really is, if it is more than a `run_error`."""
    synchronise()
    kind = type(error)
    if kind.__name__ == "OutOfResources" and kind.__module__.startswith("triton"):
        raise Failure(Status.INVALID, str(error)) from None


def to_host(value: Any) -> Any:
    """With NumPy arrays in place of tensors."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is None and cupy is None:
        return value
    if torch is not None and isinstance(value, torch.Tensor):
        tensor = value.detach().cpu().resolve_conj()
        try:
            return tensor.numpy()
        except TypeError:  # NumPy lacks bfloat16 and float8.
            return tensor.float().numpy()
    if cupy is not None and isinstance(value, cupy.ndarray):
        return value.get()
    if isinstance(value, dict):
        return {key: to_host(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(to_host, value))
    return value


def coarse_rtol(value: Any) -> float | None:
    """For a bfloat16 tensor, whose copy on the host looks more exact than it is."""
    return _BFLOAT16_RTOL if str(getattr(value, "dtype", "")) == "torch.bfloat16" else None


@functools.cache
def _has_gpu(cupy: Any) -> bool:
    try:
        return bool(cupy.cuda.runtime.getDeviceCount())
    except RuntimeError:
        return False
