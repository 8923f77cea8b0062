"""A Python function: each query's distance to its nearest point, in blocks that fit the cache.

python examples/nearest.py
"""

import asyncio

import numpy as np

import aiotune as at


def nearest(queries, points, rows, columns, layout):
    best = np.full(len(queries), np.inf, np.float32)
    points = np.asarray(points, order=layout)
    for i in range(0, len(queries), rows):
        block = queries[i : i + rows]
        for j in range(0, len(points), columns):
            some = points[j : j + columns]
            squares = sum((block[:, [axis]] - some[:, axis]) ** 2 for axis in range(3))
            best[i : i + rows] = np.minimum(best[i : i + rows], squares.min(axis=1))
    return np.sqrt(best)


tasks = [
    at.Function(
        nearest,
        space={"rows": at.pow2(8, 1024), "columns": at.pow2(256, 4096), "layout": ["C", "F"]},
        args=lambda rng: (rng.random((1024, 3), np.float32), rng.random((4096, 3), np.float32)),
        # With no reference, every candidate's answer is checked against the default's.
        default={"rows": 1024, "columns": 4096, "layout": "C"},
    )
]

if __name__ == "__main__":
    best = asyncio.run(at.tune(tasks, trials=40))["nearest"]
    print(f"{best.config}: {best.cost * 1e3:.2f} ms, {best.speedup:.1f}x the default's speed")
