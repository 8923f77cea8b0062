"""An fp32 matrix product tuned over many shapes at once, and shipped as one C file.

aiotune tune examples/matmul_shapes.py --seconds 60
aiotune export --variants 6 -o matmul_tuned.c
"""

from pathlib import Path

import numpy as np

import aiotune as at


def random_shapes(count, seed, smallest=4, largest=768):
    """Each side is as likely to be between 8 and 16 as between 256 and 512."""
    rng = np.random.default_rng(seed)
    sides = np.exp(rng.uniform(np.log(smallest), np.log(largest), (count, 3))).round().astype(int)
    return [{"m": m, "n": n, "k": k} for m, n, k in dict.fromkeys(map(tuple, sides.tolist()))]


def arguments(rng, m, n, k):
    a, b = rng.random((m, k), np.float32), rng.random((k, n), np.float32)
    return at.out((m, n), np.float32), a, b, m, n, k


def matmul_task(shapes):
    return at.CKernel(
        Path(__file__).with_name("matmul_shapes.c"),
        function="matmul",
        space=at.Space(
            {
                "MR": [3, 4, 5, 6, 8, 12],
                "NV": [1, 2, 3, 4, 6],
                "KC": [64, 256, 512],
                "NC": [128, 512],
                "PACK_FROM": [16, 64, 256],
                "UNROLL": [1, 2],
            },
            where=["8 <= MR * NV <= 24"],  # Enough to hide latency, and few enough for registers.
        ),
        workloads=shapes,
        args=arguments,
        reference=lambda a, b, *sizes: a @ b,
        default={"MR": 4, "NV": 2, "KC": 256, "NC": 128, "PACK_FROM": 64, "UNROLL": 1},
        flops="2 * m * n * k",
    )


tasks = [matmul_task(random_shapes(40, seed=0))]
