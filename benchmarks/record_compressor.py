"""Builds lz4 by its Makefile, and records the speed and ratio of every config on real text.

The text is lz4's own sources and manuals. A time is the least CPU time of several runs. Replay the
table with `at.Replay(TABLE, objectives={"speed": "max", "ratio": "max"})`.
"""

import argparse
import csv
import gzip
import io
import itertools
import math
import os
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

from common import print_machine

TABLE = Path(__file__).with_name("tables") / "lz4.csv.gz"
KNOBS = {
    "optimize": [1, 2],
    "hash_bits": [10, 12, 14, 16],
    "level": [-32, -16, -8, -4, -2, 1, 3, 4, 5, 6, 7, 8, 9, 10],  # Below zero, --fast.
    "block_kb": [1, 4, 16, 64, 1024],
    "linked": [0, 1],
}


def build(source, folder, optimize, hash_bits):
    tree = shutil.copytree(source, folder / f"{optimize}-{hash_bits}")
    flags = f"CFLAGS=-O{optimize} -DLZ4_MEMORY_USAGE={hash_bits}"
    subprocess.run(["make", "-s", "-B", "-C", tree / "programs", "lz4", flags], check=True)
    return tree / "programs" / "lz4"


def compress(program, text, config):
    """The CPU seconds of one run, and what it wrote."""
    level = config["level"]
    words = [f"--fast={-level}" if level < 0 else f"-{level}", f"-B{config['block_kb'] * 1024}"]
    words += ["-BD" if config["linked"] else "-BI", "-c", text]
    with subprocess.Popen([program, "-q", *words], stdout=subprocess.PIPE) as process:
        packed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"lz4 failed with {config}")
    return usage.ru_utime + usage.ru_stime, packed


def record(flags, folder):
    knobs = {name: values[: flags.values] for name, values in KNOBS.items()}
    configs = [dict(zip(knobs, row, strict=True)) for row in itertools.product(*knobs.values())]
    files = sorted(path for path in flags.source.rglob("*") if path.suffix in (".c", ".h", ".md"))
    original, text = b"".join(path.read_bytes() for path in files), folder / "text"
    text.write_bytes(original)
    builds = list(itertools.product(knobs["optimize"], knobs["hash_bits"]))
    with ThreadPoolExecutor(2) as pool:
        built = pool.map(lambda values: build(flags.source, folder, *values), builds)
        programs = dict(zip(builds, built, strict=True))
    seconds, sizes = [math.inf] * len(configs), [0] * len(configs)
    # Each pass has its own order, so that a slow spell spoils no config twice.
    for turn in range(flags.passes):
        for index in Random(turn).sample(range(len(configs)), len(configs)):
            config = configs[index]
            program = programs[config["optimize"], config["hash_bits"]]
            took, packed = compress(program, text, config)
            seconds[index], sizes[index] = min(seconds[index], took), len(packed)
            if not turn and subprocess.check_output([program, "-dc"], input=packed) != original:
                raise SystemExit(f"lz4 does not restore the text with {config}")
    return [
        config
        | {
            "time_ms": round(1e3 * took, 3),
            "metric:speed": round(len(original) / took / 1e6, 2),  # In MB/s.
            "metric:ratio": round(len(original) / size, 4),
        }
        for config, took, size in zip(configs, seconds, sizes, strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=os.environ.get("LZ4_SOURCE") or None)
    parser.add_argument("--to", type=Path, default=TABLE, metavar="FILE")
    parser.add_argument("--values", type=int, help="use only so many values of each knob")
    parser.add_argument("--passes", type=int, default=3)
    flags = parser.parse_args()
    if flags.source is None:
        parser.error("give --source, or set LZ4_SOURCE. scripts/fetch_lz4.sh fetches it.")
    print_machine()
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        rows = record(flags, Path(folder))
    writer = csv.DictWriter(table := io.StringIO(), rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    flags.to.write_bytes(gzip.compress(table.getvalue().encode(), mtime=0))
    print(f"lz4: {len(rows)} configs in {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    main()
