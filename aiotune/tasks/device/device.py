"""The identity and the limits of an OpenCL or CUDA device, and the listing of all devices."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass

DEVICE_VARIABLE = "AIOTUNE_DEVICE"
"""Tells a run worker the `index` of its device."""


@dataclass(frozen=True)
class Device:
    api: str
    """`opencl` or `cuda`."""
    index: int
    """The device's position among all the devices that its API shows to the host."""
    name: str
    driver: str
    kind: str
    """`gpu`, `cpu` or `accelerator`."""
    location: str
    """Names its lock in every process. If possible it is the PCI address, which both APIs share."""
    max_threads: int
    max_block: Sequence[int]
    max_grid: Sequence[int]
    max_shared: int
    max_constant: int
    flush_bytes: int
    """How many bytes to write in order to flush its cache."""
    architecture: int = 0
    """CUDA's compute capability, as in 86."""
    compiles_at_launch: bool = False
    """Whether, as in PoCL, machine code is made for each work-group size at its first launch."""
    unsupported_reason: str | None = None
    """Why we cannot compile for it. Code that brings its own compiler can still use it."""
    exclusive: bool = False
    """Whether, as in CUDA's exclusive-process mode, only one process may have a context on it."""
    reads_ptx: bool = True
    """Whether its driver is as new as NVRTC, as it must be to finish that compiler's PTX."""


def pci_location(domain: int, bus: int, device: int) -> str:
    """The GPUs of a virtual machine often share one bus, and differ only in `device`."""
    return f"pci {domain}:{bus}:{device}"


def print_devices(api: str) -> None:
    """Prints JSON. A driver may crash or hang, so this runs in a process of its own."""
    try:
        if api == "cuda":
            from aiotune.tasks.device.cuda_driver import list_devices
        else:
            from aiotune.tasks.device.opencl import list_devices
        found = list_devices()
    except Exception as error:
        sys.exit(" ".join(str(error).split()) or type(error).__name__)
    print(f"\n{json.dumps([asdict(device) for device in found])}")
