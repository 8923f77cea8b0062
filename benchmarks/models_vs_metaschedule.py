"""How soon aiotune reaches the latency that MetaSchedule has after 400 s.

For each model and seed, MetaSchedule tunes, then aiotune does, in stages until it is ahead. The two
libraries and ONNX Runtime then take turns on the same inputs. Both clocks include reading the
model, and neither the final compile.
"""

import argparse
import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
from common import load_example, print_machine, spread, turn

import aiotune as at
from aiotune import machine, models

THREADS = machine.usable_cores()
ROUNDS = 7


def tune_peer(path, shapes, seconds, seed, output):
    job = {"model": str(path), "shapes": shapes or {}, "threads": THREADS}
    job |= {"seconds": seconds, "seed": seed, "output": output}
    script = Path(__file__).with_name("metaschedule_peer.py")
    done = subprocess.run([sys.executable, script, json.dumps(job)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


async def watch_search(engine, seen):
    """The search worker's CPU time, its start and its imports included."""
    while True:
        for child in engine._searchers._children:
            with contextlib.suppress(psutil.Error):
                for worker in psutil.Process(child._process.pid).children():
                    seen[worker.pid] = sum(worker.cpu_times()[:2])
        await asyncio.sleep(0.25)


async def tune_ours(path, shapes, seconds, seed, records):
    """The count of trials so far, and the CPU seconds of the search and of all the tuning."""
    start = time.perf_counter()
    tasks = await models.extract_tasks(path, input_shapes=shapes)
    before, seen = sum(os.times()[:4]), {}
    async with at.Engine(records) as engine:
        watcher = asyncio.create_task(watch_search(engine, seen))
        left = seconds - (time.perf_counter() - start)
        result = await engine.start(tasks, seconds=left, seed=seed).result()
        watcher.cancel()
    trials = sum(len(task.trials) for task in result.values())
    return trials, np.array([sum(seen.values()), sum(os.times()[:4]) - before])


def race(path, inputs, libraries):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(str(path), options)
    ours, peer = map(models.load, libraries)
    calls = [lambda: ours(inputs), lambda: peer(inputs), lambda: session.run(None, inputs)]
    got, _, wanted = (call() for call in calls)
    pairs = zip(got, wanted, strict=True)
    error = max(np.abs(mine - theirs).max() / np.abs(theirs).max() for mine, theirs in pairs)
    return np.array([[turn(call) for call in calls] for _ in range(ROUNDS)]), error


def compare(name, path, shapes, inputs, seed, flags):
    with tempfile.TemporaryDirectory() as folder:
        libraries = ours, peer = f"{folder}/ours.so", f"{folder}/peer.so"
        facts = tune_peer(path, shapes, flags.peer_seconds, seed, peer)
        spent, cpu = 0, 0
        for stage in flags.stages:
            trials, used = asyncio.run(tune_ours(path, shapes, stage - spent, seed, folder))
            spent, cpu = stage, cpu + used
            report = asyncio.run(
                models.compile_model(path, ours, records=folder, input_shapes=shapes)
            )
            times, error = race(path, inputs, libraries)
            estimate = (report.estimated_latency or np.nan) * 1e3
            ms = np.median(times, axis=0) * 1e3
            print(
                f"{name}, seed {seed}: aiotune after {stage:g} s and {trials} trials "
                f"{ms[0]:.1f} ms (estimated {estimate:.1f}); MetaSchedule after "
                f"{facts['seconds']:.0f} s and {facts['trials']} trials {ms[1]:.1f} ms "
                f"({facts['scheduled']} scheduled); ONNX Runtime {ms[2]:.1f} ms. Ratios: to "
                f"MetaSchedule {spread(times[:, 0] / times[:, 1])}, to ONNX Runtime "
                f"{spread(times[:, 0] / times[:, 2])}. Search {cpu[0] / cpu[1]:.1%} of CPU. "
                f"Error {error:.1e}",
                flush=True,
            )
            if statistics.median(times[:, 0] / times[:, 1]) <= 1:
                break


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["resnet18", "minilm"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--peer-seconds", type=float, default=400)
    parser.add_argument("--stages", nargs="+", type=float, default=[60, 130])
    parser.add_argument("--folder", default="hub-models", help="where the models are kept")
    flags = parser.parse_args()
    hub = load_example("hub_models.py")
    print_machine()
    for seed in flags.seeds:
        for name in flags.models:
            path, shapes = hub["fetch"](name, flags.folder)
            compare(name, path, shapes, hub["example_inputs"](name), seed, flags)


if __name__ == "__main__":
    main()
