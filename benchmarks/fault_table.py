"""What each tuner, or the pool that it is built on, does when a candidate misbehaves.

Every cell is a fresh host that runs the same C function three times: well, badly, then well again,
with a timeout of 2 s where the tool has one. The host `dies` if it ends before the third, `hangs`
if it is still there after 15 s, and `leaks` if a process that it started lives 1 s after its end.
"""

import argparse
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil

TIMEOUT, PATIENCE = 2, 15
FAULTS = {
    "Segfault": (1, None),
    "Spins in C, holding the GIL": (2, None),
    "Leaves a child, then crashes": (3, None),
    "Leaves a daemon, then hangs": (4, None),
    "Leaves a daemon, and returns": (5, None),
    "Host gets SIGKILL": (2, signal.SIGKILL),
    "Ctrl-C while in C": (2, signal.SIGINT),
}
SOURCE = r"""
#include <fcntl.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>
extern "C" float kernel(int *unused) {
    int way = STEP == 1 ? atoi(getenv("FAULT")) : 0;
    close(open(STEP == 2 ? "third" : STEP == 1 ? "second" : "first", O_CREAT, 0600));
    if (way >= 3 && fork() == 0) {
        if (way > 3 && (setsid(), fork())) _exit(0);
        for (int file = 0; file < 256; file++) close(file);
        execlp("sleep", "sleep", "40", (char *)0);
    }
    if (way == 1 || way == 3) *(volatile int *)0 = 1;
    if (way == 2 || way == 4) for (time_t start = time(0); time(0) < start + 40;) {}
    return 1;
}
"""


def candidate(STEP):
    ctypes.PyDLL(os.path.abspath(f"{STEP}.so")).kernel(None)
    return STEP


def with_aiotune(timeout):
    import asyncio

    import aiotune as at

    task = at.Objective(candidate, {"STEP": range(3)})
    asyncio.run(at.tune(task, strategy="grid", workers=1, run_timeout=timeout))


def with_tvm(timeout):
    from tvm.support.popen_pool import PopenPoolExecutor

    pool = PopenPoolExecutor(max_workers=1, timeout=timeout)
    list(pool.map_with_error_catching(candidate, range(3)))
    pool.shutdown()


def with_loky(timeout):
    from loky import get_reusable_executor

    for step in range(3):
        pool = get_reusable_executor(1)
        try:
            pool.submit(candidate, step).result(timeout)
        except Exception:
            pool.shutdown(kill_workers=True)  # It has no timeout of its own.


def with_pebble(timeout):
    from pebble import ProcessPool

    pool = ProcessPool(1)
    try:
        for step in range(3):
            with contextlib.suppress(Exception):
                pool.schedule(candidate, [step], timeout=timeout).result()
    finally:
        pool.stop()
        pool.join()


def with_kernel_tuner(_):
    import numpy as np
    from kernel_tuner import tune_kernel

    space, options = {"STEP": [0, 1, 2]}, {"lang": "C", "compiler": "g++", "iterations": 1}
    tune_kernel("kernel", SOURCE, 1, [np.zeros(1, np.int32)], space, **options)


HOSTS = {
    "aiotune": with_aiotune,
    "TVM's pool": with_tvm,
    "loky": with_loky,
    "pebble": with_pebble,
    "Kernel Tuner": with_kernel_tuner,
}


def marked(mark):
    """The live processes that descend from one cell's host."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("CELL") == mark and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def cell(tool, way, ending, folder):
    for name in ("first", "second", "third"):
        (folder / name).unlink(missing_ok=True)
    mark = uuid.uuid4().hex
    command = [sys.executable, Path(__file__).resolve(), "--host", tool]
    host = subprocess.Popen(
        [*command, "--timeout", str(60 if ending else TIMEOUT)],
        cwd=folder,
        env=os.environ | {"CELL": mark, "FAULT": str(way)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not (folder / "second").exists():
        assert host.poll() is None or (folder / "second").exists(), f"{tool} did not start"
        time.sleep(0.05)
    if ending:  # A terminal sends Ctrl-C to the whole group.
        (os.killpg if ending == signal.SIGINT else os.kill)(host.pid, ending)
    try:
        host.wait(PATIENCE)
        time.sleep(1)
        outcome = ["dies"] * (not ending and not (folder / "third").exists())
        outcome += ["leaks"] * bool(marked(mark))
    except subprocess.TimeoutExpired:
        outcome = ["hangs"]
    for process in marked(mark):
        with contextlib.suppress(psutil.Error):
            process.kill()
    host.wait()
    return ", ".join(outcome) or "ok"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", help=argparse.SUPPRESS)
    parser.add_argument("--timeout", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--faults", nargs="+", default=FAULTS, choices=FAULTS, metavar="NAME")
    flags = parser.parse_args()
    if flags.host:
        HOSTS[flags.host](flags.timeout)
        return
    with tempfile.TemporaryDirectory() as folder:
        for step in range(3):
            build = ["g++", "-shared", "-fPIC", f"-DSTEP={step}", "-x", "c++", "-"]
            subprocess.run([*build, "-o", f"{folder}/{step}.so"], input=SOURCE.encode(), check=True)
        print(f"| Fault | {' | '.join(HOSTS)} |\n{'|---' * (len(HOSTS) + 1)}|")
        for fault in flags.faults:
            cells = [cell(tool, *FAULTS[fault], Path(folder)) for tool in HOSTS]
            print(f"| {fault} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
