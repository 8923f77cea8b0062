"""The service that the service benchmarks measure: a user's app on uvicorn, with ours mounted."""

import argparse
import asyncio
import contextlib
import gc
import json
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np
import psutil

import aiotune as at

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
TICK_SECONDS = 0.002
SUM = """
void total(double *sum, const float *x, int n) {
    double sums[LANES] = {0};
    for (int block = 0; block < n; block += BLOCK)
        for (int i = block; i + LANES <= n && i < block + BLOCK; i += LANES)
            for (int lane = 0; lane < LANES; lane++) sums[lane] += x[i + lane];
    *sum = 0;
    for (int lane = 0; lane < LANES; lane++) *sum += sums[lane];
}"""


def make_app(records, ballast_mb, argument_mb, nice):
    from fastapi import FastAPI

    from aiotune.web import create_app

    ballast = np.ones(ballast_mb << 20, np.uint8)
    x = np.ones(argument_mb << 18, np.float32)
    a, b = np.random.default_rng(0).random((2, 256, 256), dtype=np.float32)

    def matmul(copy: int):
        knobs = {"VL": [4, 8], "MR": range(2, 8), "NV": [1, 2, 3, 4], "UNROLL": [1, 2, 4]}
        return at.CKernel(
            EXAMPLES / "matmul.c",
            "matmul",
            knobs | {"KC": at.pow2(64, 256), "NC": at.pow2(64, 256), "BY_ROWS": [0, 1]},
            args=(at.out(a.shape, a.dtype), a, b, 256, 256, 256, 2),
            reference=lambda a, b, *sizes: a @ b,
            workload={"copy": copy},
        )

    def large(copy: int):
        return at.CKernel(
            SUM,
            "total",
            {"LANES": at.pow2(1, 64), "BLOCK": range(64, 1 << 16, 64)},
            args=(at.out(1, np.float64), x, x.size),
            reference=lambda x, n: np.array([x.sum(dtype=np.float64)]),
            workload={"copy": copy},
        )

    def free(copy: int):
        space = dict.fromkeys("abcd", range(100))
        return at.Objective(lambda a, b, c, d: abs(a - b) + c * d, space, workload={"copy": copy})

    engine = at.Engine(records, nice=nice)
    lags, collections = [], []

    def time_collection(phase, _):
        now = time.perf_counter()
        collections.append(now if phase == "start" else now - collections.pop())

    async def tick():
        while True:
            start = time.perf_counter()
            await asyncio.sleep(TICK_SECONDS)
            lags.append(max(time.perf_counter() - start - TICK_SECONDS, 0))

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with engine:
            yield

    app = FastAPI(lifespan=lifespan)
    app.mount("/tuning", create_app(engine, [matmul, large, free]))

    @app.get("/ping")
    async def ping():
        return ballast.size

    @app.post("/lag")
    async def watch_lag(seconds: float):
        """How late a timer fires, each time, over so many seconds; and the longest collection."""
        gc.callbacks.append(time_collection)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(tick(), seconds)
        gc.callbacks.remove(time_collection)
        seen = {"lags": lags[:], "collection": max(collections, default=0)}
        lags.clear()
        collections.clear()
        return seen

    @app.post("/freeze")
    async def freeze():
        gc.freeze()

    @app.post("/collect")
    async def collect():
        gc.collect()
        return {"objects": len(gc.get_objects()), "tasks": len(asyncio.all_tasks())}

    return app


@contextlib.asynccontextmanager
async def service(*, loop="uvloop", ballast_mb=0, argument_mb=1, nice=10):
    """A client of a new service, and its process. That has its own session, as a daemon does."""
    with tempfile.TemporaryDirectory() as records:
        words = map(str, (records, loop, ballast_mb, argument_mb, nice))
        command = [sys.executable, __file__, *words]
        with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as server:
            try:
                url = f"http://127.0.0.1:{int(server.stdout.readline())}"
                options = {"timeout": 120, "limits": httpx.Limits(), "trust_env": False}
                async with httpx.AsyncClient(base_url=url, **options) as client:
                    await client.get("/ping")
                    yield client, psutil.Process(server.pid)
            finally:
                server.terminate()


async def start(client, task, copy, **options):
    body = {"tasks": [{"name": task, "parameters": {"copy": copy}}], **options}
    return (await client.post("/tuning/runs", json=body)).raise_for_status().json()["id"]


async def wait_for(client, run):
    """Its last event."""
    text = (await client.get(f"/tuning/runs/{run}/events")).raise_for_status().text
    return json.loads(text.rpartition("data: ")[2])


def main():
    import uvicorn

    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("records", "loop"):
        parser.add_argument(name)
    parser.add_argument("numbers", type=int, nargs=3, help="ballast_mb, argument_mb and nice")
    flags = parser.parse_args()
    app = make_app(flags.records, *flags.numbers)
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(listener.getsockname()[1], flush=True)
    options = {"log_level": "warning", "timeout_graceful_shutdown": 2, "timeout_keep_alive": 600}
    uvicorn.Server(uvicorn.Config(app, loop=flags.loop, **options)).run([listener])


if __name__ == "__main__":
    main()
