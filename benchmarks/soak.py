"""A long job with faulty candidates, whose host is killed again and again, and resumed.

A trial is finished once it has been announced. It is lost if the records then lack it, and repeated
if it is announced or recorded again, or if its candidate runs in a later host.
"""

import argparse
import asyncio
import contextlib
import ctypes
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from pathlib import Path

import psutil

TIMEOUT = 0.25
FAULTS = ("segfault", "abort", "exit", "raise", "hang", "daemon", "flood", "corrupt")
STATUSES = ("crashed", "crashed", "crashed", "run_error", "timeout", "crashed", "ok", "ok")


def fault_of(x):
    return FAULTS[x // 10 % len(FAULTS)] if x % 10 == 3 else None


def candidate(x):
    # A `with` or `finally` block would earn its worker a grace, and the kill is to be at once.
    os.write(calls := os.open(os.environ["CALLS"], os.O_WRONLY | os.O_APPEND), b"%d\n" % x)
    os.close(calls)
    assert os.environ.get("CORRUPTED") in (None, str(x))
    match fault_of(x):
        case "segfault":
            ctypes.string_at(0)
        case "abort":
            os.abort()
        case "exit":
            os._exit(0)
        case "raise":
            raise ValueError(x)
        case "hang":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            ctypes.PyDLL(None).sleep(40)
        case "daemon":
            subprocess.run(["sh", "-c", "sleep 40 &"], start_new_session=True)
            os.abort()
        case "flood":
            os.write(1, bytes(1_000_000))
        case "corrupt":
            os.environ["CORRUPTED"] = str(x)
    return x


def host(trials):
    import aiotune as at

    def announce(event):
        if isinstance(event, at.TrialFinished):
            os.write(1, b"%d\n" % event.trial.config["x"])

    task = at.Objective(candidate, {"x": range(trials)})
    options = {"strategy": "random", "run_timeout": TIMEOUT, "on_event": announce}
    asyncio.run(at.tune(task, trials=trials, records="records", **options))


def survivors(mark):
    count = 0
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            count += process.environ().get("SOAK") == mark
    return count


def run_host(folder, trials, mark, quota, rng):
    """Start a host, and end it once it has announced `quota` trials. Returns what it announced."""
    environment = os.environ | {"SOAK": mark, "CALLS": str(folder / "calls"), "TMPDIR": str(folder)}
    command = [sys.executable, Path(__file__).resolve(), "--host", "--trials", str(trials)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as process:
        lines = [process.stdout.readline() for _ in range(quota or 0)]
        if quota is not None:
            time.sleep(rng.random() * (0.05 if quota else 0.6))
            assert process.poll() is None, "the job ended before this kill"
            process.send_signal(rng.choice([signal.SIGKILL] * 3 + [signal.SIGTERM]))
        lines += process.stdout.readlines()
    assert quota is not None or process.returncode == 0
    return [int(line) for line in lines]


def recorded(folder):
    for file in sorted(folder.glob("records/*.jsonl")):
        for line in file.read_text().splitlines():
            with contextlib.suppress(ValueError):  # A kill may cut the last line.
                if (record := json.loads(line))["kind"] == "trial":
                    yield record["config"]["x"], record["status"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20_000)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--host", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.host:
        return host(flags.trials)
    rng, mark, start = random.Random(0), uuid.uuid4().hex, time.monotonic()
    finished, counts = set(), Counter()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for kills_left in range(flags.kills, -1, -1):
            share = (flags.trials - len(finished)) // (kills_left + 2)
            quota = rng.randrange(3 * share // 2) * (rng.random() > 0.1)  # Some die as they start.
            (folder / "calls").write_text("")
            announced = run_host(folder, flags.trials, mark, quota if kills_left else None, rng)
            time.sleep(1)
            counts["processes left after 1 s"] += survivors(mark)
            called = set(map(int, (folder / "calls").read_text().split()))
            counts["finished, and run again"] += len(finished & {*called, *announced})
            finished |= set(announced)
            counts["lost"] += len(finished - dict(recorded(folder)).keys())
        records = list(recorded(folder))
        counts["recorded twice"] = len(records) - len(dict(records))
        counts["folders left"] = len([*folder.glob("aiotune*/run-*")])
    expected = dict(zip(FAULTS, STATUSES, strict=True))
    counts["with a wrong status"] = sum(
        got != expected.get(fault_of(x), "ok") for x, got in records
    )
    faulty = sum(fault_of(x) is not None for x, _ in records)
    seconds = time.monotonic() - start
    print(f"{len(records):,} trials, {faulty:,} faulty, {flags.kills} kills, in {seconds:.0f} s")
    for what, count in counts.items():
        print(f"{what}: {count}")
    return sys.exit(any(counts.values()) or len(records) != flags.trials)


if __name__ == "__main__":
    main()
