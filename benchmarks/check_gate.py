"""How often `aiotune check` raises a false alarm, and how often it catches a 15% regression.

The matmul example is tuned and exported through the command line, anew for every few runs. Each
run then checks the unchanged source, and a source in which the pinned config alone spins for a
further 15% of the time that its call took.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import EXAMPLES, print_machine, spread, verdict

TASK = "import runpy\ntasks = runpy.run_path('matmul.py')['matmul_task'](n=256, threads=1)\n"
WRAPPER = """
#include <time.h>
static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}
void matmul(float *c, const float *a, const float *b, long m, long n, long k, int threads) {
    double start = now();
    inner(c, a, b, m, n, k, threads);
    for (double end = now(), until = end + (%s) * (end - start); now() < until;) {}
}
"""


def write_source(folder, extra):
    source = (EXAMPLES / "matmul.c").read_text().replace("void matmul(", "void inner(")
    (folder / "matmul.c").write_text(source + WRAPPER % extra)


def aiotune(folder, *words):
    command = [sys.executable, "-m", "aiotune", *map(str, words), "--json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode in (0, 1) and done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def pin(folder, trials, seed):
    """Returns a C condition that holds for the pinned config."""
    shutil.copy(EXAMPLES / "matmul.py", folder)
    (folder / "task.py").write_text(TASK)
    write_source(folder, 0)
    (result,) = aiotune(folder, "tune", "task.py", "--trials", trials, "--seed", seed)[1]
    aiotune(folder, "export", "-o", "best.json")
    return " && ".join(f"{knob} == {value}" for knob, value in result["config"].items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--runs-per-tuning", type=int, default=5)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--regression", type=float, default=0.15)
    parser.add_argument("--seconds", type=float, help="for check, in place of its default")
    flags = parser.parse_args()
    print_machine()
    words = ["check", "task.py", "--against", "best.json"]
    words += ["--seconds", flags.seconds] if flags.seconds else []
    alarms, changes, seconds = [0, 0], ([], []), []
    with tempfile.TemporaryDirectory() as root:
        for run in range(flags.runs):
            if run % flags.runs_per_tuning == 0:
                (folder := Path(root, str(run))).mkdir()
                is_pinned = pin(folder, flags.trials, run)
            for side, extra in enumerate([0, f"{is_pinned} ? {flags.regression} : 0"]):
                write_source(folder, extra)
                start = time.perf_counter()
                status, (found,) = aiotune(folder, *words)
                assert found["status"] in ("ok", "regression"), found
                seconds.append(time.perf_counter() - start)
                alarms[side] += status
                if status != side:
                    print(f"Run {run} was judged wrongly: {found}, against", flush=True)
                    print((folder / "best.json").read_text().splitlines()[-2])
                changes[side].append(100 * found["regression"])
    false, caught = alarms
    print(f"A check takes {spread(seconds, 1)} s.")
    print(f"Unchanged: it measures {spread(changes[0], 1)}% worse.")
    print(f"  {false} false alarms in {flags.runs}: {verdict(false <= flags.runs / 50)}")
    print(f"{flags.regression:.0%} slower: it measures {spread(changes[1], 1)}% worse.")
    print(f"  caught {caught} of {flags.runs}: {verdict(caught >= flags.runs * 49 / 50)}")


if __name__ == "__main__":
    main()
