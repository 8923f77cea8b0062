"""Stands between the host and one worker, and leaves nothing of the worker's alive.

Its arguments: HOST_PID SCRATCH_FOLDER MEMORY_LIMIT NICE CORES WORKER_COMMAND...

A worker cannot do this for itself, as it may crash or spin in C. The supervisor runs no user code.
It kills the whole tree when the worker ends, when the host says so or dies, and when the tree holds
too much memory. Then it exits as the worker did.
"""

import os
import sys

from aiotune.process import trees
from aiotune.process.cpu_quota import CpuQuota

OUT_OF_MEMORY = b"\0out of memory\0"
"""The last bytes on standard error, if the tree was killed for that."""

_LONGEST_WAIT, _SHORTEST_WAIT = 0.2, 0.02
_FASTEST_GROWTH = 8e9
"""Bytes a second. Looks come often only near the limit, as each disturbs a timing a little."""


def main() -> None:
    host, scratch, limit, nice, cores, *command = sys.argv[1:]
    if sys.platform != "win32" and os.getpgrp() != os.getpid():
        os.setpgid(0, 0)  # Out of the way of Ctrl-C, which is for the host.
    CpuQuota(int(nice), int(cores)).take()
    tree = trees.kind()(int(host), command)
    os.close(0)  # A write to a dead worker must fail, not wait on our copy of the pipe.
    code, room = None, int(limit)
    try:
        while code is None and room >= 0 and tree.has_host():
            code = tree.wait(min(max(room / _FASTEST_GROWTH, _SHORTEST_WAIT), _LONGEST_WAIT))
            if code is None:
                room = int(limit) - tree.memory(int(limit))
    finally:
        tree.sweep()
    # A dying host closes our pipes first, so the worker may end before the host is seen to.
    if not tree.has_host() or (code == 0 and _loses_host(tree)):
        import shutil

        shutil.rmtree(scratch, ignore_errors=True)
    elif room < 0:
        os.write(2, OUT_OF_MEMORY)
    tree.exit_like(1 if code is None else code)


def _loses_host(tree: trees.Tree) -> bool:
    import time

    time.sleep(_SHORTEST_WAIT)
    return not tree.has_host()
