"""Whether aiotune passes, within 40 s, the latency that MetaSchedule has after 400 s.

The two libraries then take turns on the same inputs. Both clocks include reading the model, and
aiotune's includes compiling it too.
"""

import argparse
import asyncio
import functools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import zoo
from common import print_machine, spread, turn

import aiotune as at
from aiotune import models
from aiotune.core import machine


def tune_peer(path, shapes, flags, output):
    job = {"model": str(path), "shapes": shapes or {}, "threads": flags.threads}
    job |= {"seconds": flags.peer_seconds, "seed": flags.seed, "output": output}
    job |= {"round_trials": flags.round_trials}
    script = Path(__file__).with_name("metaschedule_peer.py")
    done = subprocess.run([sys.executable, script, json.dumps(job)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


async def tune_ours(path, shapes, flags, records, output):
    options = {"input_shapes": shapes, "threads": flags.threads}
    start = time.perf_counter()
    tasks = await models.extract_tasks(path, **options)
    result = await at.tune(tasks, seconds=flags.seconds, records=records)
    await models.compile_model(path, output, records=records, **options)
    return time.perf_counter() - start, sum(len(task.trials) for task in result.values())


def compare(name, path, shapes, inputs, flags):
    with tempfile.TemporaryDirectory() as folder:
        libraries = ours, peer = f"{folder}/ours.so", f"{folder}/peer.so"
        facts = tune_peer(path, shapes, flags, peer)
        seconds, trials = asyncio.run(tune_ours(path, shapes, flags, folder, ours))
        calls = [functools.partial(models.load(library), inputs) for library in libraries]
        times = np.array([[turn(call) for call in calls] for _ in range(flags.rounds)])
    ms = np.median(times, axis=0) * 1e3
    print(
        f"{name}: aiotune after {seconds:.0f} s and {trials} trials {ms[0]:.1f} ms; MetaSchedule "
        f"after {facts['seconds']:.0f} s and {facts['trials']} trials {ms[1]:.1f} ms "
        f"({facts['scheduled']} scheduled). Ratio {spread(times[:, 0] / times[:, 1])}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["resnet18"], help="folders in the zoo")
    parser.add_argument("--threads", type=int, default=machine.usable_cores())
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--peer-seconds", type=float, default=400)
    # With MetaSchedule's default of 64, most tasks would get no turn in 400 s.
    parser.add_argument("--round-trials", type=int, default=16, help="in each of its rounds")
    parser.add_argument("--seconds", type=float, default=15, help="of aiotune's search")
    zoo.add_flag(parser)
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    print_machine()
    for name in flags.models:
        model = zoo.fetch(name, flags.zoo)
        feed = model.largest_sample
        compare(name, model.path, zoo.shapes_of(feed), feed, flags)


if __name__ == "__main__":
    main()
