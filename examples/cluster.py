"""The matmul example on a Dask cluster, with a winner for each model of CPU in it.

python examples/cluster.py                    # starts two workers on this machine
python examples/cluster.py tcp://host:8786    # uses yours
"""

import asyncio
import runpy
import sys
from pathlib import Path

from distributed import Client, LocalCluster

import aiotune as at

matmul_task = runpy.run_path(str(Path(__file__).with_name("matmul.py")))["matmul_task"]


async def main(scheduler, trials=40):
    async with Client(scheduler, asynchronous=True) as client:
        task = matmul_task(n=256, threads=1)
        result = await at.tune(task, runner=client, trials=trials, progress=True)
    for device, best in result["matmul"].by_device.items():
        print(f"{device}: {best.config}, {best.speedup:.1f}x the default's speed")
    return result


async def on_this_machine():
    private = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    async with LocalCluster(n_workers=2, asynchronous=True, **private) as cluster:
        await main(cluster)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]) if sys.argv[1:] else on_this_machine())
