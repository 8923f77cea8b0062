"""How long a folder of records takes to load, and how much memory, as it grows tenfold.

Each figure is that of a whole new process, start included. The records are those of a timed C
kernel with six knobs: 200 tasks, one trial in ten a failure, in ten files.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import print_machine

from aiotune.core import machine
from aiotune.core.trial import Status, Trial
from aiotune.records.record import Record, TaskKey

TASKS, FILES = 200, 10
PARTS = ("source", "flags", "toolchain", "arguments", "check", "threads", "caches")
KNOBS = ("MR", "NR", "KC", "MC", "NC", "UNROLL")
LOAD = "import sys, aiotune; print(len(aiotune.Best.load(sys.argv[1])))"


def write_records(folder, count):
    """Returns each task's least cost."""
    rng, least = random.Random(0), {}
    fingerprint = {part: f"{rng.getrandbits(64):016x}" for part in PARTS}
    subjects = [
        TaskKey(
            "matmul", {"n": n}, machine.cpu_name(), fingerprint, flops=2.0 * n**3, space="0" * 16
        )
        for n in range(1, TASKS + 1)
    ]
    folder.mkdir()
    for number in range(FILES):
        with open(folder / f"{number}.jsonl", "w") as file:
            for _ in range(count // FILES):
                task_key = rng.choice(subjects)
                config = {knob: rng.getrandbits(8) for knob in KNOBS}
                trial = Trial(config, Status.BUILD_ERROR, error="error: too many registers")
                if rng.random() < 0.9:
                    trial = Trial(config, Status.OK, cost := rng.random(), None, 7, True, 0.25)
                    least[task_key.workload["n"]] = min(cost, least.get(task_key.workload["n"], 1))
                file.write(Record(task_key, trial).to_line())
    return least


def measure(temporary, *words):
    """The seconds, the peak megabytes and the output. The cache is kept under `temporary`."""
    temporary.mkdir(exist_ok=True)
    start = time.perf_counter()
    environment = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen(
        [sys.executable, *words], stdout=subprocess.PIPE, env=environment
    ) as child:
        output = child.stdout.read()
        _, _, usage = os.wait4(child.pid, 0)
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_maxrss * unit / 1e6, json.loads(output)


def figures(count):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        least = write_records(folder := root / "records", count)
        size = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
        seconds, memory, tasks = measure(root / "a", "-c", LOAD, folder)
        assert tasks == len(least)
        best = [measure(root / "b", "-m", "aiotune", "best", folder, "--json") for _ in range(2)]
        for _, _, winners in best:
            assert {winner["workload"]["n"]: winner["cost"] for winner in winners} == least
    print(
        f"{count:>9,} records, {size:,.0f} MB: Best.load {seconds:.2f} s and {memory:.0f} MB; "
        f"`best` {best[0][0]:.2f} s, then {best[1][0]:.2f} s"
    )
    return seconds, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    count = parser.parse_args().records
    print_machine()
    small, large = figures(count // 10), figures(count)
    print("Targets for a million: loaded in under 15 s and 500 MB; the second `best` within 1 s")
    print(
        f"Ten times the records: {large[0] / small[0]:.1f} times the time and "
        f"{large[1] / small[1]:.1f} times the memory (target: at most 10)"
    )


if __name__ == "__main__":
    main()
