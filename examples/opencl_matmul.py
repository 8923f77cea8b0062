"""A tiled matrix product in OpenCL, on a GPU or else on the CPU. Needs the `opencl` extra.

aiotune tune examples/opencl_matmul.py --seconds 60
"""

from pathlib import Path

import numpy as np

import aiotune as at

n = 512
a, b = np.random.default_rng(0).random((2, n, n), dtype=np.float32)

tasks = [
    at.OpenCLKernel(
        Path(__file__).with_name("matmul.cl"),
        function="matmul",
        space=at.Space(
            {
                "BX": at.pow2(4, 32),
                "BY": at.pow2(4, 32),
                "TX": at.pow2(1, 16),
                "TY": at.pow2(1, 8),
                "KT": at.pow2(8, 32),
            },
            where=["TX * TY <= 64"],
        ),
        problem_size=(n, n),
        local_size=("BX", "BY"),
        grid_divisors=("BX * TX", "BY * TY"),
        args=(at.out((n, n), np.float32), a, b, n),
        reference=lambda a, b, n: a @ b,
        default={"BX": 16, "BY": 16, "TX": 1, "TY": 1, "KT": 16},
        workload={"n": n},
        flops=2 * n**3,
    )
]
