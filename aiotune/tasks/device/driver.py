"""What a run worker needs of OpenCL or CUDA."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from aiotune.tasks.device.artifact import Artifact

Bytes = NDArray[np.uint8]
Memory = Any
Launcher = Callable[[], Any]
"""Queues one call of a kernel."""


class Driver(Protocol):
    """One device, and one queue on it that works in order. Any method may raise `DeviceFault`."""

    def allocate(self, size: int) -> Memory: ...

    def view(self, memory: Memory, offset: int, size: int) -> Memory:
        """A part of it, to give to a kernel."""

    def write(self, memory: Memory, offset: int, data: Bytes) -> None:
        """Returns once `data` may change."""

    def read(self, memory: Memory, offset: int, into: Bytes) -> None:
        """Returns once `into` is filled."""

    def copy(self, memory: Memory, offset: int, source: Memory, size: int) -> None: ...

    def clear(self, memory: Memory, size: int) -> None: ...

    def load(
        self, artifact: Artifact, arrays: Mapping[int, Memory], constants: Mapping[str, Bytes]
    ) -> Launcher: ...

    def time(self, launch: Launcher, calls: int, before_each: Callable[[], None] | None) -> float:
        """The seconds that the calls take by the device's own clock, once they have ended."""
