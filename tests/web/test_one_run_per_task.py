"""However runs start, one at a time tunes a task, and no config is measured twice."""

import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import aiotune as at
from tests.helpers import ROOT, STRAY_SECONDS, write

pytest.importorskip("fastapi")

from aiotune.web import create_app
from tests.web.servers import read_events, serving

JOB = {"trials": 8, "strategy": "grid"}


def gated(name="gated"):
    """Logs each config that it measures. From the fourth on, it waits for the file `go`."""

    def cost(x):
        deadline = time.monotonic() + STRAY_SECONDS
        while x >= 3 and not os.path.exists("go") and time.monotonic() < deadline:
            time.sleep(0.02)
        with open(f"{name}.log", "a") as log:
            log.write(f"{x}\n")
        return -x

    return at.Objective(cost, {"x": range(20)}, name=name)


def measured(name="gated"):
    return sorted(map(int, Path(f"{name}.log").read_text().split()))


async def post(client, path, **body):
    response = await client.post(path, json=body or None)
    assert response.status_code == 201, response.text
    assert response.headers["location"].endswith(response.json()["id"])
    return response.json()["id"]


async def cancel_at_the_gate(client, run):
    def at_the_gate(event):
        return event.get("best") in (-2, {"gated": -2})

    await read_events(client, run, until=at_the_gate)
    await client.post(f"runs/{run}/cancel")
    await read_events(client, run)


async def test_requests_to_any_process_and_resumes_of_any_row_join_the_run_under_way():
    engines = [at.Engine("r", workers=1, max_runs=1, max_queued=40) for _ in range(2)]
    apps = [create_app(engine, gated()) for engine in engines]
    async with serving(apps[0]) as first, serving(apps[1]) as second:
        (oldest,) = {*await asyncio.gather(*(post(c, "runs", **JOB) for c in [first, second] * 15))}
        await cancel_at_the_gate(first, oldest)
        await cancel_at_the_gate(second, older := await post(second, f"runs/{oldest}/resume"))
        engines[0].start(gated(), **JOB)
        while len(runs := (await first.get("runs")).json()) < 3:
            await asyncio.sleep(0.02)
        for client in (first, second):
            joined = {await post(client, f"runs/{row}/resume") for row in (oldest, older)}
            assert joined == {await post(client, "runs", **JOB)} == {runs[0]["id"]}
        longer = await post(second, "runs", **JOB | {"trials": 10})
        await read_events(second, longer, until=lambda event: "Queued" in event.get("message", ""))
        assert (await second.get(f"runs/{longer}")).json()["state"] == "queued"
        write("go", "")
        await read_events(second, longer)
    assert measured() == [*range(10)]


async def test_an_overlapping_run_waits_without_a_slot_and_can_be_cancelled():
    async with at.Engine("r", workers=3, max_runs=2) as engine:
        first = engine.start(gated(), trials=4, strategy="grid")
        dropped = engine.start(gated(), **JOB)
        both = engine.start([gated("other"), gated()], trials=40, strategy="grid")
        dropped.cancel()
        assert (await dropped.result()).reason == "cancelled"
        async for event in both.events():
            if "gated is being tuned by another run" in event.message:
                break
        free = at.Objective(lambda x: x, {"x": [1]}, name="free")
        assert (await engine.start(free, strategy="grid").result())["free"].cost == 1
        write("go", "")
        await first.result()
        assert len((await both.result())["gated"].trials) == 20
    assert measured() == measured("other") == [*range(20)]


async def test_a_run_waits_for_another_process_and_goes_on_when_that_is_killed():
    script = (
        f"import asyncio, aiotune as at; from {__name__} import JOB, gated; "
        "asyncio.run(at.tune(gated(), records='r', workers=1, on_event=lambda e: "
        "getattr(e, 'best', 0) == -2 and print(flush=True), **JOB))"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as other:
        try:
            assert await asyncio.to_thread(other.stdout.readline)
            async with at.Engine("r") as engine:
                run = engine.start(gated(), trials=3, strategy="grid")
                assert "being tuned by a run of process" in (await anext(run.events())).message
                other.kill()
                assert (await run.result())["gated"].cost == -2
        finally:
            other.kill()
    assert measured() == [0, 1, 2]
