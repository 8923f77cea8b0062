"""A FastAPI service that answers with a C kernel, and gets faster as it tunes that behind its back.

    uvicorn --app-dir examples service:app
    curl "localhost:8000/similar?item=7"       # again and again; then look at /tuning/

The first request is answered with the default config, and starts one run. Once that has a winner,
requests get it. So does the next start of the service, from the records.
"""

import asyncio
import contextlib
import time
from typing import Annotated

import numpy as np
from fastapi import FastAPI, Query

import aiotune as at
from aiotune.web import create_app

SOURCE = """
/* The score of each item against each of the queries: items[n][DIM] . queries[QUERIES][DIM] */
enum { DIM = 128, QUERIES = 16 };
typedef float vector __attribute__((vector_size(4 * WIDTH)));

void score(float *scores, const float *items, const float *queries, int n) {
    for (int i = 0; i < n; i += ROWS)
        for (int q = 0; q < QUERIES; q += AT_ONCE) {
            vector sums[ROWS][AT_ONCE] = {{{0}}};
            for (int k = 0; k < DIM; k += WIDTH)
                for (int r = 0; r < ROWS; r++)
                    for (int c = 0; c < AT_ONCE; c++)
                        sums[r][c] += *(const vector *)&items[(i + r) * DIM + k]
                                    * *(const vector *)&queries[(q + c) * DIM + k];
            for (int r = 0; r < ROWS; r++)
                for (int c = 0; c < AT_ONCE; c++) {
                    float sum = 0;
                    for (int lane = 0; lane < WIDTH; lane++) sum += sums[r][c][lane];
                    scores[(q + c) * n + i + r] = sum;
                }
        }
}"""
COUNT, DIM, QUERIES = 16384, 128, 16


def aligned(values):
    """A tuned kernel copies an array that is not aligned, which here would be 8 MB a request."""
    memory = np.empty(values.size + 16, np.float32)
    array = memory[-memory.ctypes.data % 64 // 4 :][: values.size].reshape(values.shape)
    array[...] = values
    return array


items = aligned(np.random.default_rng(0).standard_normal((COUNT, DIM), dtype=np.float32))
task = at.CKernel(
    SOURCE,
    function="score",
    space={"WIDTH": at.pow2(4, 16), "ROWS": at.pow2(1, 8), "AT_ONCE": at.pow2(1, 16)},
    args=(at.out((QUERIES, COUNT), np.float32), items, items[:QUERIES], COUNT),
    reference=lambda items, queries, n: queries @ items.T,
    default={"WIDTH": 4, "ROWS": 1, "AT_ONCE": 1},
    workload={"items": COUNT},
    flops=2 * COUNT * DIM * QUERIES,
)
engine = at.Engine(records="tuning")


@contextlib.asynccontextmanager
async def lifespan(app):
    async with engine:
        yield


app = FastAPI(lifespan=lifespan)
app.mount("/tuning", create_app(engine, [task]))


@app.get("/similar")
async def similar(item: Annotated[int, Query(ge=0, le=COUNT - QUERIES)] = 0):
    """For 16 items from this one on, the other item that is most like each."""
    kernel = await engine.tuned(task, trials=30)
    start = time.perf_counter()
    scores = await asyncio.to_thread(kernel, items, items[item : item + QUERIES], COUNT)
    milliseconds = round(1000 * (time.perf_counter() - start), 2)
    scores[range(QUERIES), range(item, item + QUERIES)] = -np.inf
    similar = scores.argmax(axis=1).tolist()
    return {"similar": similar, "kernel_ms": milliseconds, "config": kernel.config}
