"""Upper bounds on what a device can do in a second, which tell a time that cannot be true."""

import os
import sys

from aiotune.core import machine

# Each is above the best of today's hardware, on its narrowest type: a core with a matrix unit and
# two 64-byte stores a cycle, at 6 GHz; and a data centre's GPU, with room to spare.
_CORE_FLOPS, _CORE_BYTES = 1.3e13, 8e11
_ACCELERATOR_FLOPS, _ACCELERATOR_BYTES = 1e17, 1e14
_ACCELERATORS = "nvidiactl", "kfd", "dri", "accel", "accel0", "dxg", "neuron0", "vfio"


def cores_if_alone() -> int | None:
    """This machine's cores, if it has no other device that a program could hand its work to."""
    if sys.platform != "linux" or any(os.path.exists(f"/dev/{name}") for name in _ACCELERATORS):
        return None
    return machine.usable_cores()


def beyond_peak(
    seconds: float, cores: int | None, *, flops: float | None = None, written: int = 0
) -> str | None:
    """Say why a call cannot take so little time. `cores` is None unless it runs on a CPU."""
    peak_flops, peak_bytes = _ACCELERATOR_FLOPS, _ACCELERATOR_BYTES
    if cores is not None:
        peak_flops, peak_bytes = cores * _CORE_FLOPS, cores * _CORE_BYTES
    if flops and flops > peak_flops * seconds > 0:
        speed, doubt = f"{flops / seconds / 1e12:,.0f} TFLOP/s", ", or flops= is too high"
    elif written > peak_bytes * seconds > 0:
        speed, doubt = f"writing its output at {written / seconds / 1e12:,.1f} TB/s", ""
    else:
        return None
    return f"its speed, {speed}, is beyond what the device can do: it skips work{doubt}."
