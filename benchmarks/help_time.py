"""How long the command takes to show its help, and to refuse a file that asks for too much."""

import argparse
import gzip
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import print_machine, spread

AIOTUNE = Path(sys.executable).with_name("aiotune")
TOO_MUCH = (
    "[9**9**9]",
    "range(10**12)",
    "[0 for a in range(999) for b in range(999) if a < 0]",
)


def measure(label, words, runs, status=0, target=None):
    seconds, peak = [], 0
    for _ in range(runs + 1):  # The first may write bytecode.
        start = time.perf_counter()
        with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
            _, ending, usage = os.wait4(child.pid, 0)
        seconds.append(time.perf_counter() - start)
        if os.waitstatus_to_exitcode(ending) != status:
            sys.exit(f"{label} did not end with status {status}.")
        peak = max(peak, usage.ru_maxrss << (0 if sys.platform == "darwin" else 10))
    goal = f"; target {target} s" if target else ""
    print(f"{label}: {spread(seconds[1:], 3)} s, at most {peak / 1e6:.0f} MB{goal}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=15)
    runs = parser.parse_args().runs
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        # With bytecode, as an installed package has.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = folder
        measure("Python alone", [sys.executable, "-c", ""], runs)
        measure("aiotune --help", [AIOTUNE, "--help"], runs, target=0.3)
        measure("aiotune tune --help", [AIOTUNE, "tune", "--help"], runs, target=0.3)
        file = Path(folder, "task.toml")
        for values in TOO_MUCH:
            file.write_text(f'run = ["true"]\nspace.knob = "{values}"\n')
            measure(f"Refusing {values}", [AIOTUNE, "tune", file], runs, status=2, target=1)
        file.write_bytes(gzip.compress(bytes(1 << 20)) * 900)
        measure("Refusing a gzip bomb", [AIOTUNE, "tune", file], runs, status=2, target=1)


if __name__ == "__main__":
    main()
