"""A user's app with aiotune mounted in it. Run with a port, it prints the one that it has."""

import contextlib
import os
import socket
import sys
import threading
import time
from typing import Literal

import uvicorn
from fastapi import FastAPI

import aiotune as at
from aiotune.web import create_app
from tests.records.sample_records import HOSTILE

PREFIX, TOKEN = "/ops/tuning tools", "s3cret+/=&"


def bowl(x, label):
    if x == 0:
        raise ValueError(f"{HOSTILE}\nin {label}")
    return -((x - 7) ** 2)


def endless(size: int, mode: Literal["near", "far"] = "near", flip: bool = False):
    def slow(x):
        time.sleep(0.05)
        return x

    if size == 13:
        raise ValueError(f"unlucky {HOSTILE}")
    workload = {"size": size, "mode": mode, "flip": flip}
    return at.Objective(slow, {"x": range(10**6)}, name="endless", workload=workload)


def layers():
    def nap(ms):
        time.sleep(ms / 1000)

    weights = {"light": 1, "heavy": 50}
    return [
        at.Function(nap, space={"ms": [1, 30]}, default={"ms": 30}, name=name, weight=weight)
        for name, weight in weights.items()
    ]


def packer():
    def pack(level, waste):
        return {"latency": level + waste, "ratio": level}

    space = {"level": [1, 2, 3], "waste": [0, 1]}
    return at.Objective(pack, space, objectives={"latency": "min", "ratio": "max"})


def main():
    engine = at.Engine(records="records", workers=1, nice=0)
    space = {"x": range(12), "label": [HOSTILE, "b"]}
    tasks = [at.Objective(bowl, space, name=HOSTILE, maximize=True), endless, layers, packer]

    @contextlib.asynccontextmanager
    async def lifespan(_):
        async with engine:
            yield

    app = FastAPI(lifespan=lifespan)
    app.mount(PREFIX, create_app(engine, tasks, token=TOKEN, strategy="random"))
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
    print(listener.getsockname()[1], flush=True)
    # It ends with whoever started it.
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


if __name__ == "__main__":
    main()
