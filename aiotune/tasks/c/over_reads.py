"""Finds a C kernel's read past the end of an array, even one that leaves its answer right.

The kernel is called in a process of its own, on arrays that end where unreadable memory begins.
Their starts then lack the promised alignment, so a fault counts only if it goes away once that
memory is readable. A kernel that needs the alignment gets it, and up to 127 bytes go unwatched.
"""

import marshal
import subprocess
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from aiotune.measure.buffers import ALIGNMENT
from aiotune.tasks.c import guarded_call

# Without its alignment a kernel may never end. It gets some seconds, and a multiple of its time.
_SECONDS, _CALLS = 2.0, 5


@dataclass(frozen=True)
class OverReadSearch:
    library: str
    dll_folders: Sequence[str]
    arguments: Sequence[bytes]
    arrays: Collection[int]
    """The indices of the arguments that are arrays."""
    seconds: float
    """What a usual call takes."""

    def find(self) -> int | None:
        """The index of an array that the kernel reads past, if that can be shown."""
        for alignment in (1, ALIGNMENT):  # An array's size is a multiple of its element's.
            if (status := self._exit_status(alignment, self.arrays)) == 0:
                return None
            if status is not None and self._exit_status(alignment, ()) == 0:
                faults = (at for at in self.arrays if self._faults_past(at, alignment))
                return next(faults, None)
        return None

    def _faults_past(self, index: int, alignment: int) -> bool:
        return self._exit_status(alignment, [index]) not in (0, None)

    def _exit_status(self, alignment: int, guarded: Collection[int]) -> int | None:
        """None if the call took too long."""
        arguments = [
            (data, alignment if index in self.arrays else ALIGNMENT, index in guarded)
            for index, data in enumerate(self.arguments)
        ]
        try:
            return subprocess.run(
                [sys.executable, "-I", "-S", guarded_call.__file__],
                input=marshal.dumps((self.library, [*self.dll_folders], arguments)),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=_SECONDS + _CALLS * self.seconds,
                check=False,
            ).returncode
        except subprocess.TimeoutExpired:
            return None
