"""Tuned models against ONNX Runtime: latency, the estimate of it, error and peak memory.

Each model is tuned from nothing, for each count of threads. It then takes turns with ONNX Runtime,
as does the library that `compile` makes with no records.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import time

import numpy as np
from common import load_model, print_machine, spread, turn

import aiotune as at
from aiotune import models
from aiotune.models.runtime import ort_reference

PEAK = """import json, sys, numpy as np
kind, path, threads, inputs = json.loads(sys.argv[1])
inputs = dict(np.load(inputs))
if kind == "ours":
    from aiotune import models
    run = models.load(path, threads)
else:
    import onnxruntime
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    run = lambda inputs: session.run(None, inputs)
for _ in range(5):
    run(inputs)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def peak_megabytes(*job):
    """Of a process that only loads the model and runs it."""
    done = subprocess.run([sys.executable, "-c", PEAK, json.dumps(job)], capture_output=True)
    assert done.returncode == 0, done.stderr
    return int(done.stdout) / 1024


async def make(path, folder, seconds, **options):
    await models.compile_model(path, f"{folder}/untuned.so", **options)
    start = time.perf_counter()
    tasks = await models.extract_tasks(path, **options)
    result = await at.tune(tasks, seconds=seconds - (time.perf_counter() - start), records=folder)
    tuned = time.perf_counter()
    report = await models.compile_model(path, f"{folder}/tuned.so", records=folder, **options)
    trials = [trial for task in result.values() for trial in task.trials]
    failed = sum(trial.cost is None for trial in trials)
    return report, (
        f"{len(tasks)} tasks, {len(trials)} trials ({failed} failed) in {tuned - start:.0f} s, "
        f"compiled in {time.perf_counter() - tuned:.0f} s"
    )


def compare(name, path, shapes, inputs, threads, flags):
    with tempfile.TemporaryDirectory() as folder:
        report, how = asyncio.run(
            make(path, folder, flags.seconds, input_shapes=shapes, threads=threads)
        )
        tuned, untuned = (models.load(f"{folder}/{stem}.so") for stem in ("tuned", "untuned"))
        calls = [lambda: tuned(inputs), lambda: untuned(inputs)]
        calls.append(ort_reference.start(path, inputs, threads))
        error = ort_reference.difference(calls[0](), calls[2]())
        times = np.array([[turn(call) for call in calls] for _ in range(flags.rounds)])
        np.savez(arrays := f"{folder}/inputs.npz", **inputs)
        ours = peak_megabytes("ours", str(report.path), threads, arrays)
        theirs = peak_megabytes("theirs", str(path), threads, arrays)
    ms = np.median(times, axis=0) * 1e3
    print(
        f"{name}, {threads} thread(s): {how}.\n"
        f"  {ms[0]:.2f} ms against {ms[2]:.2f}: {spread(times[:, 0] / times[:, 2])}; untuned "
        f"{ms[1]:.2f} ms: {spread(times[:, 1] / times[:, 2])}\n"
        f"  estimated over measured {(report.estimated_latency or np.nan) * 1e3 / ms[0]:.2f}; "
        f"error {error:.1e}; peak {ours:.0f} MB against {theirs:.0f}: {ours / theirs:.2f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["resnet18", "resnet50", "mobilenetv2", "minilm"]
    parser.add_argument("--models", nargs="+", default=usual, help="names, or .onnx files")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seconds", type=float, default=45, help="for reading and tuning")
    parser.add_argument("--folder", default="hub-models", help="where the models are kept")
    parser.add_argument("--rounds", type=int, default=9)
    flags = parser.parse_args()
    print_machine()
    for name in flags.models:
        path, shapes, inputs = load_model(name, flags.folder)
        for threads in flags.threads:
            compare(name, path, shapes, inputs, threads, flags)


if __name__ == "__main__":
    main()
