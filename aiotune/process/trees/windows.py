"""On Windows the tree is a Job Object that kills its processes when its last handle closes.

The supervisor holds that handle, and joins the job before it starts the worker. So there is no
moment at which a process is outside it, and ending the supervisor in any way ends them all.
"""

import ctypes
import os
import subprocess
import sys
import time

from aiotune.process import win32
from aiotune.process.trees import ProcessTree

assert sys.platform == "win32"

kernel32 = win32.kernel32

_JOB_NAME = "AIOTUNE_JOB"
_KILL_SECONDS = 3.0


class WindowsTree(ProcessTree):
    _name: str

    def __init__(self, host: int, command: list[str]) -> None:
        self._host = kernel32.OpenProcess(win32.SYNCHRONIZE, False, host)
        name = os.environ[_JOB_NAME] = f"aiotune-{os.urandom(8).hex()}-{os.getpid()}"
        self._job = win32.checked(kernel32.CreateJobObjectW(None, name))
        win32.limit_job(self._job, win32.KILL_ON_JOB_CLOSE | win32.DIE_ON_UNHANDLED_EXCEPTION)
        win32.checked(kernel32.AssignProcessToJobObject(self._job, kernel32.GetCurrentProcess()))
        # A venv's python.exe only launches the real one, in a job of its own. This variable is
        # how it tells that one which venv it is in, so we can do without it.
        if os.path.normcase(command[0]) != os.path.normcase(sys.executable):
            os.environ["__PYVENV_LAUNCHER__"] = command[0]
        self._worker = subprocess.Popen([sys.executable, *command[1:]], stdin=0, stdout=1, stderr=2)

    def wait(self, seconds: float) -> int | None:
        try:
            return self._worker.wait(seconds)
        except subprocess.TimeoutExpired:
            return None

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
    def descendants() -> set[int]:
        # Opened only for this moment, as a handle that stayed would keep the job alive.
        job = kernel32.OpenJobObjectW(win32.JOB_OBJECT_QUERY, False, WindowsTree._name)
        if not job:
            return set()
        try:
            supervisor = int(WindowsTree._name.rpartition("-")[2])
            return set(win32.pids_in(job)) - {os.getpid(), supervisor}
        finally:
            kernel32.CloseHandle(job)

    @staticmethod
    def peak_memory() -> int:
        return int(win32.memory_of(kernel32.GetCurrentProcess()).PeakWorkingSetSize)
