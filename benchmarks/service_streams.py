"""200 clients follow one run's events: most steadily, some stalled, and some reconnecting.

A stalled client has a small buffer, and reads nothing until the run has ended. Each client's bytes
are held against what the server wrote to disk, and that against the number of trials.
"""

import argparse
import asyncio
import hashlib
import json
import random
import socket
import time

import httpx
from common import print_machine, verdict
from service_app import service, start


async def follow(client, run, *, leave_after=None, stall=None):
    """A digest of all that it was sent, its last event's number, and how often it connected."""
    seen, number, connections = hashlib.sha256(), 0, 0
    while True:
        headers, rest = {"Last-Event-ID": str(number)}, b""
        async with client.stream("GET", f"/tuning/runs/{run}/events", headers=headers) as response:
            if response.raise_for_status().status_code == 204:
                return seen.digest(), number, connections
            connections, budget = connections + 1, leave_after() if leave_after else float("inf")
            if stall is not None:
                await stall.wait()
            async for chunk in response.aiter_raw():
                whole, end, rest = (rest + chunk).rpartition(b"\n\n")
                if frames := (whole + end).replace(b": ping\n\n", b""):
                    seen.update(frames)
                    number = int(frames[frames.rfind(b"\nid: ") + 1 :].split(b"\n")[0][4:])
                if (budget := budget - len(chunk)) < 0:
                    break


async def alone(client, trials):
    run = await start(client, "free", 0, trials=trials, strategy="random")
    await follow(client, run)
    return (await client.get(f"/tuning/runs/{run}")).json()["elapsed"]


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--trials", type=int, default=20_000)
    flags = parser.parse_args()
    print_machine()
    odd, rng, ended = flags.clients // 5, random.Random(0), asyncio.Event()
    small = [(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)]
    transport = httpx.AsyncHTTPTransport(limits=httpx.Limits(), socket_options=small)
    async with (
        service() as (client, server),
        httpx.AsyncClient(base_url=client.base_url, transport=transport, timeout=120) as narrow,
    ):
        seconds_alone = await alone(client, flags.trials)
        run = await start(client, "free", 1, trials=flags.trials, strategy="random")
        before = time.perf_counter()
        readers = asyncio.gather(
            *(follow(narrow, run, stall=ended) for _ in range(odd)),
            *(follow(client, run, leave_after=lambda: rng.randrange(1 << 19)) for _ in range(odd)),
            *(follow(client, run) for _ in range(flags.clients - 2 * odd)),
        )
        peak = 0
        while (state := (await client.get(f"/tuning/runs/{run}")).json())["reason"] is None:
            peak = max(peak, server.memory_info().rss)
            await asyncio.sleep(0.25)
        ended.set()
        outcomes = await readers
        seconds = time.perf_counter() - before
        saved = (await client.get(f"/tuning/runs/{run}/events")).content
    events = [json.loads(line[6:]) for line in saved.splitlines() if line.startswith(b"data: ")]
    assert [event["number"] for event in events] == list(range(1, len(events) + 1))
    assert sum(event["type"] == "trial_finished" for event in events) == flags.trials
    whole = sum(
        outcome[:2] == (hashlib.sha256(saved).digest(), len(events)) for outcome in outcomes
    )
    reconnections = sum(connections - 1 for *_, connections in outcomes)
    print(
        f"{whole} of {flags.clients} clients ({odd} stalled, {odd} reconnecting {reconnections} "
        f"times in all) had each of {len(events):,} events once and in order, "
        f"{len(saved) / 1e6:.1f} MB each, in {seconds:.0f} s: {verdict(whole == flags.clients)}"
    )
    print(
        f"The run took {state['elapsed']:.1f} s, and {seconds_alone:.1f} s with one client; the "
        f"clients share its cores. The server held {peak / 1e6:.0f} MB at most."
    )


if __name__ == "__main__":
    asyncio.run(main())
