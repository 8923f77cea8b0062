"""Stands between the host and one worker, and leaves nothing of the worker's alive.

Usage: python supervisor.py HOST_PID SCRATCH_FOLDER WORKER_COMMAND...

A worker cannot do this for itself, as it may crash or spin in C. The supervisor runs no user code,
and on Linux it is a subreaper: orphans, daemons too, become its children instead of init's. It
sweeps when the worker ends, on SIGTERM, and when the host dies; then it exits as the worker did.

It is run as a script, with the standard library alone, so that it starts in milliseconds.
"""

import os
import resource
import select
import signal
import sys

_PR_SET_CHILD_SUBREAPER = 36
_HOST_POLL_SECONDS = 0.2


def main() -> None:
    host, scratch, command = int(sys.argv[1]), sys.argv[2], sys.argv[3:]
    wakeup, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    worker = os.posix_spawn(command[0], command, os.environ, setpgroup=0)
    os.close(0)  # A write to a dead worker must fail, not wait on our copy of the pipe.
    status = _watch(worker, host, wakeup)
    _sweep(worker)
    if os.getppid() != host:
        import shutil

        shutil.rmtree(scratch, ignore_errors=True)
    _exit_like(status)


def _watch(worker: int, host: int, wakeup: int) -> int:
    """Wait for a reason to stop, reaping orphans meanwhile. Returns the worker's exit code."""
    while os.getppid() == host:
        ready, _, _ = select.select([wakeup], [], [], _HOST_POLL_SECONDS)
        if ready and signal.SIGTERM in os.read(wakeup, 4096):
            break
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == worker:
                return os.waitstatus_to_exitcode(ended[1])
    return -signal.SIGKILL


def _sweep(worker: int) -> None:
    """Kill the worker's group, then each generation of orphans as it is handed to us."""
    _kill(-worker)
    while True:
        children = _children()
        for child in children:
            _kill(child)  # Not yet reaped, so the id cannot have passed to a stranger.
        try:
            for _ in range(max(len(children), 1)):
                os.waitpid(-1, 0)
        except ChildProcessError:
            return


def _children() -> list[int]:
    if sys.platform != "linux":
        return []
    me = os.getpid()
    try:
        with open(f"/proc/{me}/task/{me}/children") as listing:
            return [int(pid) for pid in listing.read().split()]
    except FileNotFoundError:  # Some kernels are built without that file.
        return [int(pid) for pid in os.listdir("/proc") if pid.isdigit() and _parent(pid) == me]


def _parent(pid: str) -> int | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return int(stat.read().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return None


def _kill(pid: int) -> None:
    try:  # noqa: SIM105 (contextlib is slow to import)
        os.kill(pid, signal.SIGKILL)
    except (ProcessLookupError, PermissionError):  # macOS says EPERM of a group of zombies.
        pass


def _exit_like(code: int) -> None:
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


if __name__ == "__main__":
    main()
