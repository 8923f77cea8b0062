"""The memory of each kind of worker, over 2,000 generated candidates of one small convolution."""

import argparse
import asyncio
import contextlib

import psutil
from common import print_machine
from tvm import te, topi

import aiotune as at
from aiotune import models

MARKS = 10
ROLES = {"search": "libxgboost", "build": "libtvm_compiler", "run": ""}
"""A worker's role is that of the first of these libraries that it has loaded."""


def megabytes():
    """The resident size of each worker, by its role and its pid."""
    sizes = {role: {} for role in ROLES}
    for supervisor in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            for worker in supervisor.children():
                loaded = " ".join(region.path for region in worker.memory_maps())
                role = next(role for role, library in ROLES.items() if library in loaded)
                sizes[role][worker.pid] = worker.memory_info().rss / 1e6
    return sizes


async def main(trials):
    print_machine()
    image, weights = te.placeholder((1, 8, 12, 12)), te.placeholder((8, 8, 1, 1))
    task = models.TVMKernel([image, weights, topi.nn.conv2d_nchw(image, weights, 1, 0, 1)])
    async with at.Engine() as engine:
        marks = {role: [] for role in ROLES}
        count = 0
        async for event in engine.start(task, trials=trials).events():
            count += isinstance(event, at.TrialFinished)
            if isinstance(event, at.TrialFinished) and count % (trials // MARKS) == 0:
                for role, by_pid in megabytes().items():
                    marks[role].append(by_pid)
    print(f"{count} candidates. MB of the largest worker, at each tenth of the run:")
    for name, seen in marks.items():
        sizes = " ".join(f"{max(by_pid.values(), default=0):.0f}" for by_pid in seen)
        print(f"{name}: {sizes} ({len(set().union(*seen))} process(es) in all)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    asyncio.run(main(parser.parse_args().trials))
