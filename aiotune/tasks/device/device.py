"""What is known of an OpenCL or CUDA device."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

DEVICE_VARIABLE = "AIOTUNE_DEVICE"
"""Tells a run worker the `index` of its device."""


@dataclass(frozen=True)
class Device:
    api: str
    """`opencl` or `cuda`."""
    index: int
    """Among all the devices that its API shows to the host."""
    name: str
    driver: str
    kind: str
    """`gpu`, `cpu` or `accelerator`."""
    place: str
    """The same in every process and, where that can be told, in both APIs. It names its lock."""
    max_threads: int
    max_block: Sequence[int]
    max_grid: Sequence[int]
    max_shared: int
    max_constant: int
    flush_bytes: int
    """Writing so many empties its cache."""
    architecture: int = 0
    """CUDA's compute capability, as in 86."""
    compiles_at_launch: bool = False
    """PoCL makes machine code for each size of work-group, when that is first launched."""
    obstacle: str | None = None
    """Why we cannot compile for it. Code that brings its own compiler can still use it."""


def part_of(api: str, role: str) -> Any:
    """The module that has an API's `driver` or its `compiler`."""
    return importlib.import_module(f"{__package__}.{api}_{role}")
