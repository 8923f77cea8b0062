"""What 8 runs cost a live service: its loop's lag, its requests' latency, and the time to cancel.

The runs start inside the measured time, so pickling and spawning count. Each case has a new server.
"""

import argparse
import asyncio
import time

import numpy as np
from common import print_machine, verdict
from service_app import service, start, wait_for

RUNS = 8
PAUSE_SECONDS = 0.01
MIXED = ["matmul"] * 6 + ["free"] * 2
LARGE = {"ballast_mb": 2048, "argument_mb": 100}
CASES = [
    ("6 C matmuls and 2 free objectives", MIXED, {}),
    ("the same, on asyncio's loop", MIXED, {"loop": "asyncio"}),
    ("the same, with nice=0", MIXED, {"nice": 0}),
    ("100 MB of arguments each, 2 GB host", ["large"] * RUNS, LARGE),
    ("the same, on asyncio's loop", ["large"] * RUNS, LARGE | {"loop": "asyncio"}),
]


async def watch(client, seconds):
    """The loop's lags, the requests' latencies and the longest garbage collection, in ms."""
    lags, latencies = asyncio.create_task(client.post(f"/lag?seconds={seconds}")), []
    end = time.perf_counter() + seconds
    while (before := time.perf_counter()) < end:
        (await client.get("/ping")).raise_for_status()
        latencies.append(time.perf_counter() - before)
        await asyncio.sleep(PAUSE_SECONDS)
    seen = (await lags).json()
    return 1e3 * np.array(seen["lags"]), 1e3 * np.array(latencies), 1e3 * seen["collection"]


async def cancel(client, run):
    """The ms until the run is known to have ended, and its trials."""
    before = time.perf_counter()
    state = (await client.post(f"/tuning/runs/{run}/cancel")).json()
    reason = state["reason"] or (await wait_for(client, run))["reason"]
    assert reason == "cancelled", state
    return 1e3 * (time.perf_counter() - before), state["tasks"][0]["trials"]


def show(values):
    middle, high = np.percentile(values, [50, 99])
    return f"p50 {middle:5.2f}  p99 {high:6.2f}  worst {values.max():6.1f} ms"


async def measure(title, tasks, options, seconds, freeze):
    async with service(**options) as (client, _):
        if freeze:
            await client.post("/freeze")
        idle_lags, idle_latencies, _ = await watch(client, seconds / 5)
        seconds *= 2 if "large" in tasks else 1  # Eight such tasks are long in loading.
        watching = asyncio.create_task(watch(client, seconds))
        await asyncio.sleep(0.05)
        runs = [await start(client, task, at, seconds=3000) for at, task in enumerate(tasks)]
        lags, latencies, collection = await watching
        waits, trials = zip(*[await cancel(client, run) for run in runs], strict=True)
    met = np.percentile(lags, 99) < 10 and lags.max() < 100
    unfinished = "" if all(trials) else " (too short to judge: raise --seconds)"
    print(f"{title}: trials {' '.join(map(str, trials))}{unfinished}")
    print(f"  loop lag   idle   {show(idle_lags)}")
    print(f"             tuning {show(lags)}  (under 10 and 100: {verdict(met)})")
    print(f"             of which the longest garbage collection: {collection:.0f} ms")
    print(f"  a request  idle   {show(idle_latencies)}")
    print(f"             tuning {show(latencies)}")
    print(f"  cancel     worst {max(waits):.0f} ms  (under 200: {verdict(max(waits) < 200)})")


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=12, help="of tuning; twice that if large")
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)), help="from 0")
    parser.add_argument("--freeze", action="store_true", help="gc.freeze(), as in `aiotune serve`")
    flags = parser.parse_args()
    print_machine()
    for case in flags.cases:
        await measure(*CASES[case], flags.seconds, flags.freeze)


if __name__ == "__main__":
    asyncio.run(main())
