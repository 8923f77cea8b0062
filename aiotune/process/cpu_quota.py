"""How much of the CPU workers may take. Supervisors import this, so it imports little."""

import os
import sys

_THREAD_COUNTS = ("OMP", "OPENBLAS", "MKL", "NUMBA")
_BELOW_NORMAL_PRIORITY, _IDLE_PRIORITY = 0x4000, 0x40
LOWEST_PRIORITY = 19


class CpuQuota:
    """`nice` is added to the host's niceness. `cores` is how many may be used; 0 is all."""

    def __init__(self, nice: int = 0, cores: int = 0) -> None:
        self.nice = nice
        self.cores = cores

    def environment(self) -> dict[str, str]:
        """Not every library sizes its threads by the affinity, and macOS has none."""
        names = [f"{library}_NUM_THREADS" for library in _THREAD_COUNTS]
        return dict.fromkeys(names, str(self.cores)) if self.cores else {}

    def take(self) -> None:
        """Apply it to this process, and so to all that it goes on to start."""
        if sys.platform == "win32":
            from aiotune.process.win32 import kernel32

            me = kernel32.GetCurrentProcess()
            if self.nice:
                idle = self.nice == LOWEST_PRIORITY
                kernel32.SetPriorityClass(me, _IDLE_PRIORITY if idle else _BELOW_NORMAL_PRIORITY)
            if self.cores:
                chosen = range(min(os.cpu_count() or 1, 64))[-self.cores :]
                kernel32.SetProcessAffinityMask(me, sum(1 << core for core in chosen))
        else:
            if self.nice:
                os.nice(self.nice)
            if self.cores and sys.platform == "linux":
                # The last ones, since the first tends to serve the interrupts.
                os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-self.cores :])


ALL = CpuQuota()
