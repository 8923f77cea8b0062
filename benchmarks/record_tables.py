"""Times every config of three C kernels at every one of 120 shapes, for workloads_replay.py.

The search was developed on sgemm and stencil. Transpose is held out. A table is gzipped JSON:
`knobs`, `where`, `default`, `configs`, `workloads`, `flops` (null if unknown), `build_seconds`, and
`nanoseconds[workload][config]`, which is null where `where` forbids the pair.
"""

import argparse
import ctypes
import gzip
import itertools
import json
import math
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np
from common import aligned, print_machine
from numpy.lib.stride_tricks import sliding_window_view

TABLES = Path(__file__).with_name("tables")
FLOATS = 2**21  # In each buffer.
TIMER = """
#include <time.h>
typedef void kernel(float *, float *, float *, long, long, long);
static long now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000000 + t.tv_nsec;
}
/* The least time of a call, over two calls or 150 us. */
long least(kernel *call, float *out, float *a, float *b, long x, long y, long z) {
    long best = 1L << 62, begun = now();
    for (int calls = 0; calls < 2 || now() - begun < 150000; calls++) {
        long start = now();
        call(out, a, b, x, y, z);
        long took = now() - start;
        if (took < best) best = took;
    }
    return best;
}
"""


@dataclass(frozen=True)
class Kernel:
    knobs: dict
    where: list
    default: dict
    draw: Callable  # A random shape.
    work: Callable  # What its time is proportional to.
    work_range: tuple
    reference: Callable
    has_flops: bool = True
    allows: Callable = lambda values: True  # What `where` says of knobs and entries.


def size(rng, low, high):
    """Log-uniform. As in real use, some are powers of two, and some multiples of eight."""
    drawn, kind = math.exp(rng.uniform(math.log(low), math.log(high))), rng.random()
    if kind < 0.25:
        return 2 ** round(math.log2(drawn))
    return 8 * round(drawn / 8) if kind < 0.5 and drawn > 8 else round(drawn)


def matrix(buffer, *shape):
    return buffer[: math.prod(shape)].reshape(shape)


def filtered(image, weights, h, w, taps):
    windows = sliding_window_view(matrix(image, h + taps - 1, w + taps - 1), (taps, taps))
    return np.einsum("yxij,ij->yx", windows, matrix(weights, taps, taps))


KERNELS = {
    "sgemm": Kernel(
        {
            "MR": [1, 2, 4, 6, 8],
            "NV": [1, 2, 3, 4],
            "VL": [4, 8, 16],
            "KC": [64, 256],
            "PACK": [0, 1],
        },
        [],
        {"MR": 4, "NV": 2, "VL": 8, "KC": 256, "PACK": 1},
        lambda rng: {"m": size(rng, 1, 512), "n": size(rng, 8, 1024), "k": size(rng, 8, 1024)},
        lambda m, n, k: 2 * m * n * k,
        (2e4, 1.2e7),
        lambda a, b, m, n, k: matrix(a, m, k) @ matrix(b, k, n),
    ),
    "stencil": Kernel(
        {
            "ROWS": [1, 2, 3, 4, 8],
            "NV": [1, 2, 3, 4],
            "VL": [4, 8, 16],
            "STRIP": [2, 64],
            "OVERLAP": [0, 1],
        },
        ["ROWS <= h"],
        {"ROWS": 1, "NV": 2, "VL": 8, "STRIP": 64, "OVERLAP": 1},
        lambda rng: {
            "h": size(rng, 2, 1024),
            "w": size(rng, 8, 2048),
            "taps": rng.choice([2, 3, 5, 7]),
        },
        lambda h, w, taps: 2 * h * w * taps**2,
        (1e4, 2e6),
        filtered,
        allows=lambda values: values["ROWS"] <= values["h"],
    ),
    "transpose": Kernel(
        {
            "TI": [16, 32, 64, 128, 256, 1024],
            "TJ": [16, 32, 64, 256, 1024],
            "BLOCK": [2, 4, 8, 16],
            "BY_OUTPUT": [0, 1],
        },
        [],
        {"TI": 32, "TJ": 32, "BLOCK": 8, "BY_OUTPUT": 0},
        lambda rng: {
            "batch": size(rng, 1, 16),
            "rows": size(rng, 4, 2048),
            "columns": size(rng, 4, 2048),
        },
        lambda batch, rows, columns: batch * rows * columns,
        (2e3, 4e5),
        lambda a, _, *shape: matrix(a, *shape).transpose(0, 2, 1),
        has_flops=False,
    ),
}


def draw_shapes(kernel, count):
    rng, shapes = Random(0), []
    low, high = kernel.work_range
    while len(shapes) < count:
        shape = kernel.draw(rng)
        if shape not in shapes and low <= kernel.work(**shape) <= high:
            shapes.append(shape)
    return shapes


def build(source, library, config):
    macros = [f"-D{name}={value}" for name, value in config.items()]
    command = ["cc", "-O2", "-march=native", "-shared", "-fPIC", *macros, source, "-o", library]
    subprocess.run(command, check=True)
    return ctypes.CDLL(str(library))


def record(name, flags, folder):
    kernel = KERNELS[name]
    knobs = {knob: values[: flags.values] for knob, values in kernel.knobs.items()}
    configs = [dict(zip(knobs, row, strict=True)) for row in itertools.product(*knobs.values())]
    shapes = draw_shapes(kernel, flags.shapes)
    (folder / "timer.c").write_text(TIMER)
    least = build(folder / "timer.c", folder / f"{name}-timer.so", {}).least
    least.restype, least.argtypes = ctypes.c_long, [ctypes.c_void_p] * 4 + [ctypes.c_long] * 3
    paths = [folder / f"{name}-{index}.so" for index in range(len(configs))]
    started = time.perf_counter()
    with ThreadPoolExecutor(2) as pool:
        built = list(pool.map(build, itertools.repeat(TABLES / f"{name}.c"), paths, configs))
    build_seconds = 2 * (time.perf_counter() - started) / len(configs)
    out, a, b = map(aligned, np.random.default_rng(0).random((3, FLOATS), np.float32))
    addresses = [buffer.ctypes.data for buffer in (out, a, b)]
    times = np.full((len(shapes), len(configs)), np.inf)
    # Passes lie far apart, and each has its own order, so that a slow spell spoils no pair twice.
    for turn in range(flags.passes):
        for row, shape in enumerate(shapes):
            expected = kernel.reference(a, b, *shape.values()).ravel()
            for column in Random(f"{turn} {row}").sample(range(len(configs)), len(configs)):
                if not kernel.allows(shape | configs[column]):
                    continue
                if not turn:
                    out[: expected.size] = np.nan
                took = least(built[column].kernel, *addresses, *shape.values())
                times[row, column] = min(times[row, column], took)
                if not turn and not abs(out[: expected.size] - expected).max() < 0.01:
                    raise SystemExit(f"{name} is wrong at {shape} with {configs[column]}")
    return {
        "knobs": knobs,
        "where": kernel.where,
        "default": kernel.default if kernel.default in configs else configs[0],
        "configs": configs,
        "workloads": shapes,
        "flops": [kernel.work(**shape) for shape in shapes] if kernel.has_flops else None,
        "build_seconds": round(build_seconds, 3),
        "nanoseconds": [[int(took) if took < np.inf else None for took in row] for row in times],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=list(KERNELS))
    parser.add_argument("--to", type=Path, default=TABLES, metavar="FOLDER")
    parser.add_argument("--shapes", type=int, default=120)
    parser.add_argument("--values", type=int, help="use only so many values of each knob")
    parser.add_argument("--passes", type=int, default=7)
    flags = parser.parse_args()
    print_machine()
    for name in flags.kernels:
        started = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            table = record(name, flags, Path(folder))
        text = json.dumps(table, separators=(",", ":"))
        (flags.to / f"{name}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
        pairs = f"{len(table['configs'])} configs by {len(table['workloads'])} shapes"
        print(f"{name}: {pairs} in {time.perf_counter() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
