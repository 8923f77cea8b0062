"""Small tools that tests share. Workers import this too, so it stays light."""

import ctypes
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
WINDOWS = sys.platform == "win32"
WINE = WINDOWS and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")
SEGFAULT = "access violation" if WINDOWS else "SIGSEGV"
STRAY_SECONDS = 45
"""A process that a test leaves behind by mistake ends by itself after this long."""


class SharedLog:
    """A log file that workers append to and a test reads."""

    def __init__(self, path):
        self.path = str(path)

    def write(self, *words):
        from aiotune.process import filelock

        lock = filelock.open_lock(f"{self.path}.lock")  # On Windows an append is not atomic.
        while not filelock.try_lock(lock, exclusive=True):
            time.sleep(0.001)
        with open(self.path, "a") as file:
            file.write(" ".join(map(str, words)) + "\n")
        filelock.release(lock)

    def lines(self):
        return Path(self.path).read_text().splitlines() if os.path.exists(self.path) else []


def spin(seconds):
    """Busy-wait, which unlike sleeping takes as long as it says."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def hang_holding_the_gil():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if WINDOWS:
        ctypes.PyDLL("kernel32").Sleep(STRAY_SECONDS * 1000)
    else:
        ctypes.PyDLL(None).sleep(STRAY_SECONDS)


def leave_strays(shared_log, *, clear_environment=False):
    """Start a child and a daemon that keep running, and log their ids and this process's."""
    python = [getattr(sys, "_base_executable", sys.executable), "-S", "-c"]
    sleep = [*python, f"import time; time.sleep({STRAY_SECONDS})"]
    child = subprocess.Popen(sleep)
    child.returncode = 0  # Or it would warn when it is garbage-collected.
    detach = "creationflags=subprocess.DETACHED_PROCESS" if WINDOWS else "start_new_session=True"
    bare = ", env={}" if clear_environment and not WINDOWS else ""
    quiet = "stdin={0}, stdout={0}, stderr={0}".format("subprocess.DEVNULL")
    start = f"import subprocess; print(subprocess.Popen({sleep}, {quiet}, {detach}{bare}).pid)"
    for pid in (child.pid, int(subprocess.check_output([*python, start])), os.getpid()):
        shared_log.write(pid)


def compiler_script(path, before, after=""):
    """The command of a compiler that runs the Python in `before` and `after` around each build."""
    from aiotune.tasks.c import toolchain

    command = list(toolchain.find(None, cplusplus=False).command)
    lines = [
        "import os, subprocess, sys, time",
        f"run = lambda: subprocess.call({command} + sys.argv[1:])",
        "'-shared' in sys.argv or sys.exit(run())",
        *(textwrap.dedent(before), "status = run()", after, "sys.exit(status)"),
    ]
    return [sys.executable, "-S", str(write(path, "\n".join(lines)))]


async def tune_one(task, **options):
    """Tune one task, by default over its whole grid, and return its result."""
    import aiotune as at

    (result,) = (await at.tune(task, **{"strategy": "grid"} | options)).values()
    return result


def statuses(result, knob):
    return {trial.config[knob]: trial.status for trial in result.trials}


def trial_at(result, **config):
    (trial,) = (trial for trial in result.trials if config.items() <= trial.config.items())
    return trial


def is_alive(pid):
    import psutil

    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def write(path, text):
    Path(path).write_text(textwrap.dedent(text), encoding="utf-8")
    return Path(path)


def python(*words, **options):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def aiotune(*words, **options):
    return python("-m", "aiotune", *words, **options)


def run_shown_command(error):
    """Run the command that an error message offers for reproducing the failure."""
    command = str(error).rpartition("To see it again: ")[2]
    return subprocess.run(command, shell=True, capture_output=True, text=True, timeout=60)
