"""Talks to a service in this process, with no socket."""

import asyncio
import contextlib
import json

import httpx

import aiotune as at
from tests.compatibility import tasks


@contextlib.asynccontextmanager
async def serving(records):
    from aiotune import web

    async with at.Engine(records=records, workers=1) as engine:
        transport = httpx.ASGITransport(web.create_app(engine, tasks.served()))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            yield client


async def answer(client, path):
    response = (await client.get(path)).raise_for_status()
    if not path.partition("?")[0].endswith("/events"):
        return response.json()
    events = [block.splitlines() for block in response.text.split("\n\n")]
    events = [dict(line.partition(": ")[::2] for line in lines) for lines in events]
    return [
        {"id": event["id"], "data": json.loads(event["data"])}
        for event in events
        if "data" in event
    ]


async def wait_for(client, run, condition):
    async with asyncio.timeout(60):
        while not condition(state := await answer(client, f"/runs/{run}")):
            await asyncio.sleep(0.02)
    return state


def has_ended(state):
    return state["state"] not in ("queued", "running")
