"""Real servers on loopback, and a reader of their event streams."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys

import httpx


@contextlib.asynccontextmanager
async def serving(app, prefix="", **client_options):
    """uvicorn on this loop, and a client of it."""
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    server.capture_signals = contextlib.nullcontext
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}{prefix}"
        task = asyncio.create_task(server.serve([listener]))
        try:
            async with client_of(url, **client_options) as client:
                yield client
        finally:
            server.should_exit = True
            await task


@contextlib.contextmanager
def serve_command(*words):
    """`aiotune serve`, as a process and its URL."""
    command = [sys.executable, "-m", "aiotune", "serve", *map(str, words), "--port", "0", "--json"]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            yield process, json.loads(line)["url"]
        finally:
            process.kill()


def client_of(url, **options):
    return httpx.AsyncClient(base_url=url, timeout=60, trust_env=False, verify=False, **options)


async def read_events(client, run, *, until=lambda event: False, **options):
    """To the end of the stream, or to the first event that passes `until`."""
    events = []
    async with client.stream("GET", f"runs/{run}/events", **options) as response:
        assert response.headers["content-type"] == "text/event-stream"
        lines = aiter(response.aiter_lines())
        async with contextlib.aclosing(lines):
            async for line in lines:
                if line.startswith("id: "):
                    events.append(json.loads((await anext(lines)).removeprefix("data: ")))
                    assert events[-1]["number"] == int(line[4:])
                    if until(events[-1]):
                        break
    return events
