"""A convolution in CUDA, with constant and dynamic shared memory. Needs the `cuda` extra and a GPU.

aiotune tune examples/cuda_convolution.py --seconds 60
"""

from pathlib import Path

import numpy as np

import aiotune as at

n, side = 2048, 7


def arguments(rng):
    image = rng.random((n + side - 1, n + side - 1), np.float32)
    return at.out((n, n), np.float32), image, rng.random((side, side), np.float32), n, n


def reference(image, weights, width, height):
    return sum(by * image[y : y + height, x : x + width] for (y, x), by in np.ndenumerate(weights))


tasks = [
    at.CudaKernel(
        Path(__file__).with_name("convolution.cu"),
        function="convolve",
        space=at.Space(
            {
                "BX": at.pow2(16, 128),
                "BY": at.pow2(1, 16),
                "TX": [1, 2, 4],
                "TY": [1, 2, 4],
                "SHARED": [0, 1],
            },
            where=["32 <= BX * BY <= 512"],
        ),
        flags=[f"-DSIDE={side}"],
        problem_size=(n, n),
        block=("BX", "BY"),
        grid_divisors=("BX * TX", "BY * TY"),
        shared_memory="SHARED * 4 * (BX * TX + side - 1) * (BY * TY + side - 1)",
        constant_memory={"weights": 2},  # From args[2], for which the kernel has no parameter.
        args=arguments,
        reference=reference,
        default={"BX": 16, "BY": 16, "TX": 1, "TY": 1, "SHARED": 0},
        workload={"n": n, "side": side},
        flops=2 * n**2 * side**2,
    )
]
