"""A real `dask scheduler` and real `dask worker`s, with every port on loopback."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

HOST = "127.0.0.1"
_QUIET = ("--host", HOST, "--no-dashboard", "--dashboard-address", f"{HOST}:0")
_NO_PROFILER = {"DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False"}
# So that a test that is killed leaves no cluster behind.
_WATCHDOG = """
import os, threading, time, psutil
def watch():
    while psutil.pid_exists({owner}):
        time.sleep(5)
    os._exit(1)
threading.Thread(target=watch, daemon=True).start()
"""


class DaskCluster:
    def __init__(self, folder, *flags):
        """`flags` go to the scheduler and to each worker."""
        self.folder = Path(folder)
        self.workers = []
        self._watchdog = self.folder / "watchdog_preload.py"
        self._watchdog.write_text(_WATCHDOG.format(owner=os.getpid()))
        self._flags = "--preload", self._watchdog, *flags
        self._started = []
        file = self.folder / "scheduler.json"
        self.scheduler = self._start("scheduler", "--port", 0, "--scheduler-file", file)
        self._file = file

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in reversed(self._started):
            self.kill(process, nanny_too=True)

    @property
    def address(self):
        deadline = time.monotonic() + 60
        while True:
            with contextlib.suppress(OSError, ValueError):
                return json.loads(self._file.read_text())["address"]
            assert self.scheduler.poll() is None and time.monotonic() < deadline, self.log()
            time.sleep(0.05)

    def add_worker(self, *, nanny=False, threads=1, python=sys.executable, **environment):
        words = [self.address, "--nthreads", threads, "--death-timeout", 30]
        words += [
            "--memory-limit",
            0,
            *(["--preload-nanny", self._watchdog] if nanny else ["--no-nanny"]),
        ]
        self.workers.append(self._start("worker", *words, python=python, **environment))
        return self.workers[-1]

    def wait_for_workers(self):
        from distributed import Client

        with Client(self.address, set_as_default=False) as client:
            client.wait_for_workers(len(self.workers), timeout=120)

    def kill(self, process, *, nanny_too=False):
        """As a power cut would. What aiotune started under it is left to end by itself."""
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(process.pid).children() if nanny_too else []
            process.kill()
            for child in children:
                with contextlib.suppress(psutil.Error):
                    if not _is_ours(child):
                        child.kill()
        process.kill()
        process.wait()
        if process in self.workers:
            self.workers.remove(process)

    def kill_under_nanny(self, nanny):
        """The nanny starts another."""
        for child in psutil.Process(nanny.pid).children():
            if any("spawn_main" in word for word in child.cmdline()):
                child.kill()

    def descendants(self):
        """The live processes that aiotune has started on the workers, and all below those."""
        found = set()
        for worker in self.workers:
            for child in psutil.Process(worker.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if _is_ours(child):
                        found |= {child, *child.children(recursive=True)}
        return found

    def log(self):
        return (self.folder / "dask.log").read_text(errors="replace")

    def _start(self, role, *words, python=sys.executable, **environment):
        command = [python, "-m", "dask", role, *map(str, (*words, *_QUIET, *self._flags))]
        environment = os.environ | _NO_PROFILER | {"TMPDIR": str(self.folder)} | environment
        with open(self.folder / "dask.log", "ab") as log:
            self._started.append(
                subprocess.Popen(
                    command, cwd=self.folder, env=environment, stdout=log, stderr=subprocess.STDOUT
                )
            )
        return self._started[-1]


def _is_ours(process):
    return any("aiotune.process" in word for word in process.cmdline())
