"""On Windows the tree is a Job Object that kills its processes when its last handle closes.

The supervisor holds that handle, and joins the job before it starts the worker. So there is no
moment at which a process is outside it, and ending the supervisor in any way ends them all.
"""

import ctypes
import mmap
import os
import signal
import subprocess
import sys
import threading
import time
from ctypes import wintypes

from aiotune.process import win32
from aiotune.process.trees import ProcessTree

assert sys.platform == "win32"

kernel32 = win32.kernel32

_JOB_NAME = "AIOTUNE_JOB"
_KILL_SECONDS = 3.0


class WindowsTree(ProcessTree):
    _name: str
    _workers_grace: mmap.mmap | None = None

    def __init__(self, host: int, command: list[str]) -> None:
        self._host = kernel32.OpenProcess(win32.SYNCHRONIZE, False, host)
        name = os.environ[_JOB_NAME] = f"aiotune-{os.urandom(8).hex()}-{os.getpid()}"
        self._job = win32.checked(kernel32.CreateJobObjectW(None, name))
        win32.limit_job(self._job, win32.KILL_ON_JOB_CLOSE | win32.DIE_ON_UNHANDLED_EXCEPTION)
        win32.checked(kernel32.AssignProcessToJobObject(self._job, kernel32.GetCurrentProcess()))
        self._grace = _shared_byte(name)
        stop = win32.stop_event_name(os.getpid())
        self._stop = win32.checked(kernel32.CreateEventW(None, True, False, stop))
        # A venv's python.exe only launches the real one, in a job of its own. This variable is
        # how it tells that one which venv it is in, so we can do without it.
        if os.path.normcase(command[0]) != os.path.normcase(sys.executable):
            os.environ["__PYVENV_LAUNCHER__"] = command[0]
        self._worker = subprocess.Popen([sys.executable, *command[1:]], stdin=0, stdout=1, stderr=2)
        worker = win32.checked(kernel32.OpenProcess(win32.SYNCHRONIZE, False, self._worker.pid))
        self._awaited = (wintypes.HANDLE * 2)(worker, self._stop)

    def wait(self, seconds: float) -> int | None:
        which = kernel32.WaitForMultipleObjects(2, self._awaited, False, int(seconds * 1000))
        return 1 if which == 1 else self._worker.poll()

    def interrupt(self) -> int:
        kernel32.SetEvent(self._stop)
        return self._grace[0] if self._worker.poll() is None else 0

    def has_ended(self, seconds: float) -> bool:
        return bool(kernel32.WaitForSingleObject(self._awaited[0], int(seconds * 1000)) == 0)

    def host_is_alive(self) -> bool:
        return bool(self._host) and kernel32.WaitForSingleObject(self._host, 0) != 0

    def memory(self, limit: int) -> int:
        return sum(win32.memory_of(other).WorkingSetSize for other in win32.open_others(self._job))

    def kill_all(self) -> None:
        """Kill each and wait for it to free its files. Ending the job would end us too."""
        deadline, found = time.monotonic() + _KILL_SECONDS, True
        while found and time.monotonic() < deadline:
            found = False
            for handle in win32.open_others(self._job):
                if kernel32.WaitForSingleObject(handle, 0) != 0:
                    found = True
                    kernel32.TerminateProcess(handle, 1)
                    kernel32.WaitForSingleObject(handle, 500)

    def exit_like(self, code: int) -> None:
        os._exit(ctypes.c_int(code).value)

    @staticmethod
    def init_worker() -> None:
        WindowsTree._name = os.environ[_JOB_NAME]
        kernel32.SetErrorMode(win32.NO_ERROR_DIALOGS)  # A dialog about a crash would be a hang.

    @staticmethod
    def ask_for_grace(seconds: int) -> None:
        if WindowsTree._workers_grace is None:
            WindowsTree._workers_grace = _shared_byte(WindowsTree._name)
            threading.Thread(target=_interrupt_when_stopped, daemon=True).start()
        WindowsTree._workers_grace[0] = seconds

    @staticmethod
    def interrupt_main_thread() -> None:
        signal.raise_signal(signal.SIGINT)

    @staticmethod
    def descendants() -> set[int]:
        # Opened only for this moment, as a handle that stayed would keep the job alive.
        job = kernel32.OpenJobObjectW(win32.JOB_OBJECT_QUERY, False, WindowsTree._name)
        if not job:
            return set()
        try:
            return set(win32.pids_in(job)) - {os.getpid(), _supervisor_pid()}
        finally:
            kernel32.CloseHandle(job)

    @staticmethod
    def peak_memory() -> int:
        return int(win32.memory_of(kernel32.GetCurrentProcess()).PeakWorkingSetSize)


def _shared_byte(job: str) -> mmap.mmap:
    """The worker writes its grace here, in seconds, for the supervisor to read."""
    return mmap.mmap(-1, 1, tagname=f"{job}-grace")


def _supervisor_pid() -> int:
    return int(WindowsTree._name.rpartition("-")[2])


def _interrupt_when_stopped() -> None:
    name = win32.stop_event_name(_supervisor_pid())
    event = kernel32.OpenEventW(win32.SYNCHRONIZE, False, name)
    if event and kernel32.WaitForSingleObject(event, win32.INFINITE) == 0:
        WindowsTree.interrupt_main_thread()
