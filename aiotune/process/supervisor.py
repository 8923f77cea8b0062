"""The process between the host and one worker, which leaves nothing of the worker's alive.

Its arguments are HOST_PID SCRATCH_FOLDER MEMORY_LIMIT NICE CORES WORKER_COMMAND...

A worker cannot clean up after itself, as it may crash or spin in C. The supervisor runs no user
code. It applies the `CpuQuota`, starts the worker, and kills the whole process tree when the worker
ends, when the host says so or dies, or when the tree holds too much memory. Then it exits as the
worker did. A worker with something to clean up is first given its grace (`termination.py`). The
supervisor starts with every worker, so it imports as little as it can.
"""

import os
import sys
import time

from aiotune.process import trees

OUT_OF_MEMORY = b"\0out of memory\0"  # Ends standard error, if the tree was killed for that.
LOWEST_PRIORITY = 19

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.02, 0.2
"""How often memory and the host are checked. A dead host is noticed within the longer time."""
_FASTEST_GROWTH = 8e9
"""Bytes a second. Checks disturb timings, so are frequent only near the limit."""
_THREADED_LIBRARIES = ("OMP", "OPENBLAS", "MKL", "NUMBA")  # `core.machine` is too slow to import.
_BELOW_NORMAL_PRIORITY_CLASS, _IDLE_PRIORITY_CLASS = 0x4000, 0x40


def main() -> None:
    host, scratch, limit, nice, cores, *command = sys.argv[1:]
    if sys.platform != "win32" and os.getpgrp() != os.getpid():
        os.setpgid(0, 0)  # Out of the way of Ctrl-C, which is for the host.
    CpuQuota(int(nice), int(cores)).apply()
    tree = trees.tree_class()(int(host), command)
    os.close(0)  # A write to a dead worker must fail, not wait on our copy of the pipe.
    code, headroom = None, int(limit)
    try:
        while code is None and headroom >= 0 and tree.host_is_alive():
            seconds = min(max(headroom / _FASTEST_GROWTH, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)
            code = tree.wait(seconds)
            if code is None:
                headroom = int(limit) - tree.memory(int(limit))
        if headroom >= 0:
            _allow_grace(tree, int(limit))
    finally:
        tree.kill_all()
    # A dying host closes our pipes first, so the worker may end before the host is seen to.
    if not tree.host_is_alive() or (code == 0 and _host_dies_soon(tree)):
        import shutil

        shutil.rmtree(scratch, ignore_errors=True)
    elif headroom < 0:
        os.write(2, OUT_OF_MEMORY)
    tree.exit_like(1 if code is None else code)


def _allow_grace(tree: trees.ProcessTree, memory_limit: int) -> None:
    """A living host has given a teardown its time already, and now waits for the tree's end."""
    wanted, start = tree.interrupt(), time.monotonic()
    while time.monotonic() - start < (
        min(wanted, trees.GRACE_SECONDS) if tree.host_is_alive() else wanted
    ):
        if tree.has_ended(_MIN_POLL_SECONDS) or tree.memory(memory_limit) > memory_limit:
            return


def _host_dies_soon(tree: trees.ProcessTree) -> bool:
    time.sleep(_MIN_POLL_SECONDS)
    return not tree.host_is_alive()


class CpuQuota:
    """A worker's share of the CPU. `nice` adds to the host's niceness, and 0 `cores` means all."""

    def __init__(self, nice: int = 0, cores: int = 0) -> None:
        self.nice = nice
        self.cores = cores

    def environment(self) -> dict[str, str]:
        """Thread counts to set, as not every library obeys affinity, and macOS has none."""
        names = [f"{library}_NUM_THREADS" for library in _THREADED_LIBRARIES]
        return dict.fromkeys(names, str(self.cores)) if self.cores else {}

    def apply(self) -> None:
        """Limit this process, and so all that it goes on to start."""
        if sys.platform == "win32":
            from aiotune.process.win32 import kernel32

            process = kernel32.GetCurrentProcess()
            if self.nice:
                idle = self.nice == LOWEST_PRIORITY
                priority = _IDLE_PRIORITY_CLASS if idle else _BELOW_NORMAL_PRIORITY_CLASS
                kernel32.SetPriorityClass(process, priority)
            if self.cores:
                chosen = range(min(os.cpu_count() or 1, 64))[-self.cores :]
                kernel32.SetProcessAffinityMask(process, sum(1 << core for core in chosen))
        else:
            if self.nice:
                os.nice(self.nice)
            if self.cores and sys.platform == "linux":
                # The last ones, since the first tends to serve the interrupts.
                os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-self.cores :])


UNLIMITED = CpuQuota()
