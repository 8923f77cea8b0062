"""The process tree on Unix: what all systems share (`PosixTree`), and Linux's subreaper."""

import os
import resource
import select
import signal
import sys
import time
from abc import ABC

from aiotune.process.trees import ProcessTree

assert sys.platform != "win32"

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_RESCAN_SECONDS = 2.0
_GRACE_DESCRIPTOR = 3  # In the worker: a pipe, on which each byte is its new grace in seconds.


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
        self._graces, theirs = os.pipe()
        os.set_blocking(self._graces, False)
        self._grace, self._ended = 0, False
        actions = [(os.POSIX_SPAWN_DUP2, theirs, _GRACE_DESCRIPTOR)]
        self.worker = os.posix_spawn(
            command[0], command, os.environ, file_actions=actions, setpgroup=0
        )

    def wait(self, seconds: float) -> int | None:
        ready, _, _ = select.select([self._wakeup], [], [], seconds)
        if ready and signal.SIGTERM in os.read(self._wakeup, 4096):
            return -signal.SIGKILL
        self._read_grace()  # Or the pipe could fill.
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == self.worker:
                self._ended = True
                return os.waitstatus_to_exitcode(ended[1])
        return None

    def interrupt(self) -> int:
        """The signal goes first, so a worker that asks for a grace too late starts no work."""
        if self._ended:
            return 0
        os.kill(self.worker, signal.SIGTERM)
        return self._read_grace()

    def has_ended(self, seconds: float) -> bool:
        self.wait(seconds)
        return self._ended

    def _read_grace(self) -> int:
        try:
            while True:
                self._grace = os.read(self._graces, 4096)[-1]
        except BlockingIOError:
            return self._grace

    def host_is_alive(self) -> bool:
        return os.getppid() == self._host

    def exit_like(self, code: int) -> None:
        if code < 0:
            if -code != signal.SIGKILL:
                signal.signal(-code, signal.SIG_DFL)
            os.kill(os.getpid(), -code)
        os._exit(code)

    @staticmethod
    def init_worker() -> None:
        os.set_inheritable(_GRACE_DESCRIPTOR, False)

    @staticmethod
    def ask_for_grace(seconds: int) -> None:
        os.write(_GRACE_DESCRIPTOR, bytes([seconds]))

    @staticmethod
    def interrupt_main_thread() -> None:
        import threading

        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    @staticmethod
    def peak_memory() -> int:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak << 10


class LinuxTree(PosixTree):
    """The supervisor is a subreaper: orphans, daemons too, become its children, not init's."""

    def __init__(self, host: int, command: list[str]) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self._seen = _all_pids()
        self._members: set[int] = set()
        self._newest_pid, self._scanned_at = b"", 0.0
        super().__init__(host, command)

    def memory(self, limit: int) -> int:
        self._update_members()
        total = sum(map(_anonymous_bytes, self._members))
        # Forked processes share pages. Counting each page once is slow, so it is done last.
        return total if total <= limit else sum(map(_proportional_bytes, self._members))

    def kill_all(self) -> None:
        """Kill the worker's group, then each generation of orphans as it is handed to us."""
        kill(-self.worker)
        while True:
            children = _children()
            for child in children:
                kill(child)  # Not yet reaped, so the id cannot have been reused.
            try:
                for _ in range(max(len(children), 1)):
                    os.waitpid(-1, 0 if children else os.WNOHANG)
            except ChildProcessError:
                return

    @staticmethod
    def init_worker() -> None:
        PosixTree.init_worker()
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # So that one `waitpid` tells of any daemon.
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        try:
            with open("/proc/self/oom_score_adj", "w") as score:
                score.write("1000")  # Short of memory, the kernel takes a worker, not the host.
        except OSError:
            pass

    @staticmethod
    def descendants() -> set[int]:
        return _children() if has_children() else set()

    def _update_members(self) -> None:
        """Add new descendants. Only new processes are read, and only if there may be some."""
        newest_pid, now = _read("/proc/loadavg").rpartition(b" ")[2], time.monotonic()
        if newest_pid == self._newest_pid and now < self._scanned_at + _RESCAN_SECONDS:
            return
        self._newest_pid, self._scanned_at = newest_pid, now
        pids = _all_pids()
        parents = {pid: _parent(pid) for pid in pids - self._seen}
        self._seen = pids
        self._members &= pids
        generation = self._members | {os.getpid()}
        while generation:
            children = {pid for pid, parent in parents.items() if parent in generation}
            generation = children - self._members
            self._members |= generation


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


def _prctl(option: int, value: int) -> None:
    import ctypes

    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _all_pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def _children() -> set[int]:
    me = os.getpid()
    if os.path.exists(f"/proc/{me}/task/{me}/children"):  # Some kernels are built without it.
        lists = [_read(f"/proc/{me}/task/{tid}/children") for tid in os.listdir(f"/proc/{me}/task")]
        return set(map(int, b" ".join(lists).split()))
    return {pid for pid in _all_pids() if _parent(pid) == me}


def _parent(pid: int) -> int | None:
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    return int(fields[1]) if fields else None


def _anonymous_bytes(pid: int) -> int:
    """Resident memory without mapped files, whose pages the system can drop."""
    return _kilobytes(_read(f"/proc/{pid}/status"), b"Rss") << 10


def _proportional_bytes(pid: int) -> int:
    """The proportional set size (PSS), which splits each shared page among its users."""
    return _kilobytes(_read(f"/proc/{pid}/smaps_rollup"), b"Pss_") << 10 or _anonymous_bytes(pid)


def _kilobytes(table: bytes, prefix: bytes) -> int:
    wanted = (prefix + b"Anon:", prefix + b"Shmem:")
    return sum(int(line.split()[1]) for line in table.splitlines() if line.startswith(wanted))


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""
