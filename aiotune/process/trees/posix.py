"""What Linux and the other Unix systems share: a process group, signals and waiting."""

import os
import resource
import select
import signal
import sys
from abc import ABC

from aiotune.process.trees import ProcessTree

assert sys.platform != "win32"


class PosixTree(ProcessTree, ABC):
    def __init__(self, host: int, command: list[str]) -> None:
        self._host = host
        self._wakeup, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGTERM, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
        self.worker = os.posix_spawn(command[0], command, os.environ, setpgroup=0)

    def wait(self, seconds: float) -> int | None:
        ready, _, _ = select.select([self._wakeup], [], [], seconds)
        if ready and signal.SIGTERM in os.read(self._wakeup, 4096):
            return -signal.SIGKILL
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == self.worker:
                return os.waitstatus_to_exitcode(ended[1])
        return None

    def host_is_alive(self) -> bool:
        return os.getppid() == self._host

    def exit_like(self, code: int) -> None:
        if code < 0:
            if -code != signal.SIGKILL:
                signal.signal(-code, signal.SIG_DFL)
            os.kill(os.getpid(), -code)
        os._exit(code)

    @staticmethod
    def peak_memory() -> int:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak << 10


def has_children() -> bool:
    """Whether a child still runs. This reaps the others, so call it only between candidates."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def kill(pid: int) -> None:
    try:  # noqa: SIM105 (contextlib is slow to import)
        os.kill(pid, signal.SIGKILL)
    except (ProcessLookupError, PermissionError):  # macOS says EPERM of a group of zombies.
        pass
