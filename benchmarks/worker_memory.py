"""The memory of each kind of worker, over 2,000 generated candidates of one small convolution."""

import argparse
import asyncio

import psutil
from common import print_machine
from tvm import te, topi

import aiotune as at
from aiotune import models

MARKS = 10


def megabytes(pool):
    supervisors = [psutil.Process(child._process._process.pid) for child in pool._children]
    workers = [supervisor.children() for supervisor in supervisors]
    return {one.pid: one.memory_info().rss / 1e6 for some in workers for one in some}


async def main(trials):
    print_machine()
    image, weights = te.placeholder((1, 8, 12, 12)), te.placeholder((8, 8, 1, 1))
    task = models.TVMKernel([image, weights, topi.nn.conv2d_nchw(image, weights, 1, 0, 1)])
    async with at.Engine() as engine:
        runner, searchers = engine._runner, engine._commons.searchers
        pools = {"search": searchers, "build": runner._builds.pool, "run": runner._timer.pool}
        marks = {name: [] for name in pools}
        count = 0
        async for event in engine.start(task, trials=trials).events():
            count += isinstance(event, at.TrialFinished)
            if isinstance(event, at.TrialFinished) and count % (trials // MARKS) == 0:
                for name, pool in pools.items():
                    marks[name].append(megabytes(pool))
    print(f"{count} candidates. MB of the largest worker, at each tenth of the run:")
    for name, seen in marks.items():
        sizes = " ".join(f"{max(one.values(), default=0):.0f}" for one in seen)
        print(f"{name}: {sizes} ({len(set().union(*seen))} process(es) in all)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    asyncio.run(main(parser.parse_args().trials))
