"""Races `aiotune.autotune` against `triton.autotune` on one matmul and the same configs.

Each tuner runs in a process of its own, with an empty cache, and is timed over its first call. Then
`triton.testing.do_bench` times the two winners in turns. The goals are twice Triton's pace, and a
winner that is no slower. Without a GPU, --rehearse runs it all through Triton's interpreter.
"""

import argparse
import functools
import importlib.util
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

from common import load_example, print_machine, verdict

import aiotune as at

KEY = ["M", "N", "K"]
NOISE = 1.02  # A winner within this of the other is taken to be as fast.


def wall_ms(call, quantiles=(0.5,)):
    """Stands in for `do_bench` in the interpreter, where times mean nothing."""
    start = time.perf_counter()
    call()
    return [(time.perf_counter() - start) * 1e3] * len(quantiles)


class Problem:
    def __init__(self, options):
        import torch

        example, size = load_example("triton_matmul.py"), 32 if options.rehearse else options.size
        self.kernel, self.workload = example["matmul_kernel"], dict.fromkeys(KEY, size)
        count, every = 2 if options.rehearse else options.configs, example["configs"]
        self.configs = random.Random(0).sample(every, min(count, len(every)))
        device = "cpu" if options.rehearse else "cuda"
        a, b = (torch.randn(size, size, device=device, dtype=torch.float16) for _ in "ab")
        self.call, self.expected = functools.partial(example["matmul"], a=a, b=b), a @ b

    def check(self, kernel):
        import torch

        torch.testing.assert_close(self.call(kernel), self.expected, rtol=1e-2, atol=0.2)


def tune(options):
    """Prints the seconds of the first call, and the winner."""
    import triton

    problem = Problem(options)
    if options.tuner == "triton":
        timer = wall_ms if options.rehearse else None
        kernel = triton.autotune(problem.configs, KEY, do_bench=timer)(problem.kernel)
    else:
        brief = {"confirm": False, "run_timeout": 60} if options.rehearse else {}
        kernel = at.autotune(problem.configs, key=KEY, records="records", **brief)(problem.kernel)
    start = time.perf_counter()
    problem.check(kernel)
    seconds = time.perf_counter() - start
    if options.tuner == "triton":
        winner = kernel.best_config.all_kwargs()
    else:
        winner = at.Best.load("records").get("matmul_kernel", problem.workload)
    print(json.dumps([seconds, winner]))


def tune_apart(tuner, folder):
    environment = os.environ | {"TRITON_CACHE_DIR": os.path.join(folder, tuner)}
    # The tuner works in another folder, where relative entries of the path would lead nowhere.
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    command = [sys.executable, os.path.abspath(__file__), *sys.argv[1:], "--tuner", tuner]
    printed = subprocess.check_output(command, cwd=folder, env=environment, text=True)
    return json.loads(printed.splitlines()[-1])


def time_winners(options, winners):
    """The median milliseconds of each."""
    import triton

    problem, times = Problem(options), {name: [] for name in winners}
    bench = wall_ms if options.rehearse else triton.testing.do_bench
    for _ in range(5):
        for name, winner in winners.items():
            config = triton.Config(winner, None, None, None)  # The winner holds those options.
            problem.check(kernel := triton.autotune([config], KEY)(problem.kernel))
            times[name].append(
                bench(functools.partial(problem.call, kernel), quantiles=(0.5, 0.5))[0]
            )
    return {name: statistics.median(values) for name, values in times.items()}


def what_is_missing(options):
    for package in ("torch", "triton"):
        if importlib.util.find_spec(package) is None:
            return package
    import torch

    return None if options.rehearse or torch.cuda.is_available() else "an NVIDIA GPU"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2048, help="each side of the matrices")
    parser.add_argument("--configs", type=int, default=48, help="how many of the example's 48")
    parser.add_argument("--rehearse", action="store_true", help="a tiny one, in the interpreter")
    parser.add_argument("--tuner", choices=["triton", "aiotune"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ["TRITON_INTERPRET"] = str(int(options.rehearse))
    if options.tuner:
        return tune(options)
    if missing := what_is_missing(options):
        return print(f"skipped: it needs {missing}")
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        tuned = {name: tune_apart(name, folder) for name in ("triton", "aiotune")}
        os.environ["TRITON_CACHE_DIR"] = os.path.join(folder, "triton")
        ms = time_winners(options, {name: winner for name, (_, winner) in tuned.items()})
    for name, (seconds, winner) in tuned.items():
        print(f"{name}: tuned in {seconds:.1f} s; {ms[name]:.4f} ms with {winner}")
    pace, speed = tuned["triton"][0] / tuned["aiotune"][0], ms["triton"] / ms["aiotune"]
    is_as_fast = speed * NOISE >= 1 or tuned["triton"][1] == tuned["aiotune"][1]
    goals = [verdict(met) for met in (pace >= 2, is_as_fast)]
    goals = ["a rehearsal"] * 2 if options.rehearse else goals
    print(
        f"aiotune's pace: {pace:.2f}x ({goals[0]}); its winner's speed: {speed:.3f}x ({goals[1]})"
    )
    return None


if __name__ == "__main__":
    main()
