"""1,000 short runs in one service, each of a new workload, and what the server holds meanwhile.

Four go at once. One in ten is a C kernel, and one in ten is cancelled as soon as it has started.
"""

import argparse
import asyncio
import time

from common import print_machine, verdict
from service_app import service, start, wait_for

AT_ONCE, STAGES = 4, 10
SLACK = {"MB": 0.05, "objects": 0.02}
"""How much more than after the first tenth of the runs counts as flat."""
SPARE_PROCESSES, DESCRIPTORS_EACH = 4, 3
"""A cancelled run's workers are replaced only when next needed, so the count goes up and down."""


async def one_run(client, copy):
    task, trials = ("large", 1) if copy % 10 == 3 else ("free", 3)
    options = {"trials": trials, "strategy": "random", "confirm": False}
    run = await start(client, task, copy, **options)
    if copy % 10 == 7:
        await client.post(f"/tuning/runs/{run}/cancel")
    last = await wait_for(client, run)
    assert last["reason"] in ("trials", "cancelled"), last


async def resources(client, server):
    await asyncio.sleep(0.5)
    held = server.memory_info().rss  # Before the collection, which a real service does not force.
    counts = (await client.post("/collect")).json()
    workers = server.children(recursive=True)
    return counts | {
        "MB": round(held / 1e6, 1),
        "workers' MB": round(sum(worker.memory_info().rss for worker in workers) / 1e6),
        "descriptors": server.num_fds(),
        "processes": len(workers),
        "threads": server.num_threads(),
    }


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    runs = parser.parse_args().runs
    print_machine()
    rows = []
    async with service() as (client, server):

        async def take_turns(copies):
            for copy in copies:
                await one_run(client, copy)

        for stage in range(STAGES):
            done = runs * (stage + 1) // STAGES
            copies = iter(range(runs * stage // STAGES, done))
            begun = time.perf_counter()
            await asyncio.gather(*(take_turns(copies) for _ in range(AT_ONCE)))
            each = 1e3 * (time.perf_counter() - begun) * STAGES / runs
            rows.append(await resources(client, server))
            row = ", ".join(f"{count} {name}" for name, count in rows[-1].items())
            print(f"{done:5} runs, {each:3.0f} ms each: {row}", flush=True)
    first, last = rows[0], rows[-1]
    flat = all(last[name] <= first[name] * (1 + slack) for name, slack in SLACK.items())
    flat &= last["processes"] <= first["processes"] + SPARE_PROCESSES
    flat &= last["descriptors"] <= first["descriptors"] + SPARE_PROCESSES * DESCRIPTORS_EACH // 2
    growth = (last["MB"] - first["MB"]) / first["MB"]
    print(f"Since the first row, memory has changed by {growth:+.1%}. All flat: {verdict(flat)}")


if __name__ == "__main__":
    asyncio.run(main())
