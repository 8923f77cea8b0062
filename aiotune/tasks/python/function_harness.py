"""Checks and times a Python function, which may work on a GPU through PyTorch, Triton or CuPy.

None of those is imported here: only one that the user's code has loaded can have work under way.
"""

import dataclasses
import functools
import gc
import os
import sys
from collections.abc import Callable
from itertools import repeat
from typing import Any

from aiotune.core.jsonvalue import Config
from aiotune.core.peak_speed import cores_if_alone
from aiotune.core.trial import Failure, Status
from aiotune.measure.harness import DeviceFault
from aiotune.measure.kernel_harness import Candidate, CheckSpec, KernelHarness
from aiotune.tasks.device.device import DEVICE_VARIABLE

_BFLOAT16_RTOL = 4 * 2.0**-7  # Four times the machine epsilon of bfloat16.


class FunctionHarness(KernelHarness):
    compiled = False

    def __init__(self, function: Callable[..., Any], spec: CheckSpec) -> None:
        super().__init__(spec)
        self.function = function
        self._returned_bfloat16 = False

    @property
    def note(self) -> str | None:
        if DEVICE_VARIABLE in os.environ or not _synchronisers().keys() & {"cuda", "cupy"}:
            return None
        return (
            'it uses a GPU. With device="cuda" its records name that GPU, and no other run uses it '
            "during a timing."
        )

    @functools.cached_property
    def cpu_cores(self) -> int | None:
        return cores_if_alone()

    def to_host(self, returned: Any) -> Any:
        self._returned_bfloat16 = str(getattr(returned, "dtype", "")) == "torch.bfloat16"
        return _to_numpy(returned)

    def _set_reference(self, compute: Callable[[], Any]) -> None:
        super()._set_reference(compute)
        # The host's copy of a bfloat16 tensor looks more exact than it is.
        if self._returned_bfloat16 and self.tolerance.rtol is None:
            self.tolerance = dataclasses.replace(self.tolerance, rtol=_BFLOAT16_RTOL)
            super()._set_reference(compute)

    def load(self, config: Config, artifact: str | None) -> Candidate:
        function, values, modules = self.function, self.arguments.values, sys.modules

        def call(calls: int) -> Any:
            gc.disable()  # A collection would be charged to whichever candidate it lands on.
            try:
                for _ in repeat(None, calls - 1):
                    function(*values, **config)
                returned = function(*values, **config)
            except Exception as error:
                _synchronise()  # If the device has faulted, that is the real cause.
                kind = type(error)
                if kind.__name__ == "OutOfResources" and kind.__module__.startswith("triton"):
                    raise Failure(Status.INVALID, str(error)) from None
                raise
            finally:
                gc.enable()
            if "torch" in modules or "cupy" in modules:  # This is timed, so it is kept cheap.
                _synchronise()
            return returned

        return call


def _synchronisers() -> dict[str, Callable[[], Any]]:
    """For each kind of device that is in use, the function that waits until it is idle."""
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


def _synchronise() -> None:
    for wait in _synchronisers().values():
        try:
            wait()
        except Exception as error:
            raise DeviceFault(f"an error: {error}"[:1000]) from None


def _to_numpy(value: Any) -> Any:
    """Replace the tensors in a value, at any depth, by NumPy arrays."""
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
        return {key: _to_numpy(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_to_numpy, value))
    return value


@functools.cache
def _has_gpu(cupy: Any) -> bool:
    try:
        return bool(cupy.cuda.runtime.getDeviceCount())
    except RuntimeError:
        return False
