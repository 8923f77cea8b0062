"""A Numba kernel, compiled anew for each config. Compiling is not timed. Needs the `numba` extra.

aiotune tune examples/numba_transpose.py
"""

import functools

import numba
import numpy as np

import aiotune as at


@functools.cache
def specialise(rows, columns):
    @numba.njit
    def kernel(result, matrix):
        for i0 in range(0, matrix.shape[0], rows):
            for j0 in range(0, matrix.shape[1], columns):
                for j in range(columns):
                    for i in range(rows):
                        result[j0 + j, i0 + i] = matrix[i0 + i, j0 + j]

    return kernel


def transpose(result, matrix, rows, columns):
    specialise(rows, columns)(result, matrix)


tasks = [
    at.Function(
        transpose,
        space={"rows": [1, 8, 32, 128], "columns": [1, 8, 32, 128]},
        args=lambda rng: (at.out((2048, 2048), np.float32), rng.random((2048, 2048), np.float32)),
        reference=lambda matrix: matrix.T,
        default={"rows": 1, "columns": 1},
    )
]
