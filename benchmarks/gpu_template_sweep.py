"""Runs random configs of the GPU templates on odd shapes, and compiles each with NVRTC.

A config is built once, and checked against NumPy on several shapes, between guard zones, by the
builder and the harness that tuning uses. NVRTC compiles the task's `header` for each generation of
GPU in turn, and its log says which configs spill registers. The exit status is 1 if any fails.
"""

import argparse
import multiprocessing
import os
import random
import re
import sys
import tempfile
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

from aiotune import gpu
from aiotune.core import machine
from aiotune.core.jsonvalue import show
from aiotune.core.trial import Failure, Status
from aiotune.tasks.workloads import members

TEMPLATES = "matmul", "conv2d", "winograd", "matmul", "conv2d"  # Winograd's space is the smallest.
ARCHITECTURES = 90, 80, 120, 75
SHAPES = 3
COUNTERS = 4  # Their place among the arguments.


def roomy_shape(template):
    """A shape for which nearly every config is valid."""
    if template == "matmul":
        return {"m": 64, "n": 256, "k": 4096}
    return {"height": 8, "width": 8, "channels": 1024, "filters": 128, "padding": 1}


def odd_shape(template, config, rng):
    """A shape with tails, of one to three tiles each way, and deep enough for the splits."""

    def length(tile, vector=1, least=1):
        return vector * -(-rng.randint(least, least + 2 * tile) // vector)

    columns = length(config["BN"], config["VEC_B"])
    least, vector = (
        config["BK"] * config["SPLIT_K"] * (config["SPLIT_K"] > 1),
        config.get("VEC_A", 1),
    )
    if template == "matmul":
        depth = length(3 * config["BK"], vector, least + 1)
        return {"m": length(config["BM"]), "n": columns, "k": depth}
    shape = {"size": [3, 3], "stride": [1, 1], "dilation": [1, 1]}
    if template == "conv2d":
        largest = {"size": 5, "stride": 3, "dilation": 2}
        shape = {key: [rng.randint(1, most) for _ in "yx"] for key, most in largest.items()}
        least //= shape["size"][0] * shape["size"][1]
    shape |= {"padding": [rng.randint(0, 2) for _ in "yx"], "batch": rng.randint(1, 3)}
    for axis, side in enumerate(("height", "width")):
        reach = shape["dilation"][axis] * (shape["size"][axis] - 1) + 1
        shape[side] = max(reach - 2 * shape["padding"][axis], 1) + rng.randint(0, 14)
    groups, channels = rng.choice([1, 1, 2, 3]), length(2 * config["BK"], vector, least + 1)
    return shape | {"groups": groups, "channels": groups * channels, "filters": groups * columns}


def draw_config(template, api, rng):
    """Uniform over the valid configs, but half have no split."""
    space = members(getattr(gpu, template)([roomy_shape(template)], api=api))[0].space
    knobs = {name: list(knob) for name, knob in space.knobs.items()}
    if rng.random() < 0.5:
        knobs["SPLIT_K"] = [1]
    while (config := {name: rng.choice(values) for name, values in knobs.items()}) not in space:
        pass
    return config


def fitting_tasks(template, config, api, rng):
    """Tasks of one odd shape each, for which the config is valid."""
    tasks = []
    while len(tasks) < SHAPES:
        (task,) = members(getattr(gpu, template)([odd_shape(template, config, rng)], api=api))
        tasks += [task] * task.admits(config)
    return tasks


def run_on_device(tasks, config):
    """What went wrong, or None. Raises a `Failure` if the device has no room for the config."""
    artifact = None
    with tempfile.TemporaryDirectory() as folder:
        for task in tasks:
            plan = task.plan()
            builder, harness = plan.builder.load(), plan.harness.load()
            builder.open()
            built = builder.build(config, harness.open(), folder, artifact)
            try:
                if built["status"] != Status.OK:
                    raise Failure(built["status"], built["error"])
                kernel = harness.load(config, artifact := built["artifact"])
                harness.verify(kernel)
            except Failure as failure:
                if failure.status == Status.INVALID:
                    raise
                return f"({show(task.workload)}): {failure}"
            if harness.arguments.values[COUNTERS].any():
                return f"({show(task.workload)}): the counters are not zero afterwards"
    return None


def compile_with_nvrtc(source, architecture):
    """The log, which has ptxas's counts, and whether it compiled."""
    from cuda.bindings import nvrtc

    known = [arch for arch in nvrtc.nvrtcGetSupportedArchs()[1] if arch <= architecture]
    options = [b"--gpu-architecture=sm_%d" % max(known), b"--ptxas-options=--verbose"]
    options += [b"--no-cache"] * (nvrtc.nvrtcVersion()[1:] >= (12, 9))  # A hit has no log.
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"template.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    return log.rstrip(b"\0").decode(), not status


def check(number, seed, api):
    """One config's description, its fault if any, whether it ran, and the bytes that it spills."""
    rng = random.Random(f"{seed} {number}")
    template = TEMPLATES[number % len(TEMPLATES)]
    config = draw_config(template, api, rng)
    tasks = fitting_tasks(template, config, api, rng)
    label = f"{number}: {template} {show(config)}"
    architecture = ARCHITECTURES[number % len(ARCHITECTURES)]
    log, compiled = compile_with_nvrtc(tasks[0].header(config), architecture)
    if not compiled or "warning" in log:
        return label, f"NVRTC: {log}", False, 0
    spilled = int(re.search(r"(\d+) bytes spill stores", log)[1])
    try:
        return label, run_on_device(tasks, config), True, spilled
    except Failure:
        return label, None, False, spilled


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configs", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the number of the first config")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--api", choices=["opencl", "cuda"], default="opencl")
    parser.add_argument("--jobs", type=int, default=min(machine.usable_cores(), 8))
    flags = parser.parse_args()
    start, count, faults, ran, spills = time.perf_counter(), flags.configs, 0, 0, []
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(flags.jobs, spawn) as pool:
        os.environ |= {"POCL_CACHE_DIR": cache, "OPENBLAS_NUM_THREADS": "1"}
        numbers = range(flags.first, flags.first + count)
        checks = {number: pool.submit(check, number, flags.seed, flags.api) for number in numbers}
        for number, outcome in checks.items():
            try:
                label, fault, has_run, spilled = outcome.result()
            except BrokenExecutor:
                sys.exit(f"A config crashed. To find which, add: --first {number} --jobs 1")
            faults, ran = faults + bool(fault), ran + has_run
            spills += [spilled] * bool(spilled)
            if fault or spilled:
                print(f"{label}\n  {fault or f'spills {spilled} bytes'}", flush=True)
    print(
        f"{count} configs in {time.perf_counter() - start:.0f} s: {ran} fit the device and ran on "
        f"{SHAPES} shapes each ({flags.api}), {faults} failed. With NVRTC, {len(spills)} spill, "
        f"at most {max(spills, default=0)} bytes."
    )
    sys.exit(1 if faults or not ran else 0)


if __name__ == "__main__":
    main()
