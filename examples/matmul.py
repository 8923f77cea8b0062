"""An fp32 matrix product in C, with packing, register tiles, vectors and threads.

aiotune tune examples/matmul.py --seconds 20
"""

from pathlib import Path

import numpy as np

import aiotune as at


def matmul_task(n, threads):
    a, b = np.random.default_rng(0).random((2, n, n), dtype=np.float32)
    return at.CKernel(
        Path(__file__).with_name("matmul.c"),
        function="matmul",
        space=at.Space(
            {
                "VL": [4, 8, 16],
                "MR": [2, 3, 4, 5, 6, 8, 12],
                "NV": [1, 2, 3, 4],
                "KC": at.pow2(64, 1024),
                "NC": at.pow2(64, 1024),
                "UNROLL": [1, 2, 4],
                "BY_ROWS": [0, 1] if threads > 1 else [0],
            },
            where=["4 <= MR * NV <= 28"],  # No CPU has more than 32 vector registers.
        ),
        args=(at.out((n, n), np.float32), a, b, n, n, n, threads),
        reference=lambda a, b, *sizes: a @ b,
        default={"VL": 4, "MR": 4, "NV": 2, "KC": 256, "NC": 256, "UNROLL": 1, "BY_ROWS": 0},
        workload={"n": n, "threads": threads},
        flops=2 * n**3,
    )


tasks = [matmul_task(n=512, threads=2)]
