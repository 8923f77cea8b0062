"""The templates' arguments, and their right answers by NumPy."""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.gpu.shapes import Convolution
from aiotune.gpu.templates import COUNTERS, WORKSPACE_FLOATS, WORKSPACE_PER_OUTPUT
from aiotune.measure.arg_roles import Scratch, out

Array = NDArray[np.float32]


def matmul_args(rng: np.random.Generator, m: int, n: int, k: int) -> tuple[Any, ...]:
    return *_arrays(rng, (m, n), (m, k), (k, n)), m, n, k


def convolution_args(rng: np.random.Generator, **workload: Any) -> tuple[Any, ...]:
    conv = Convolution.of(workload)
    return *_arrays(rng, conv.output, conv.image, conv.weights), *conv


def matmul_reference(a: Array, b: Array, *_: Any) -> Array:
    return a @ b


def convolution_reference(
    image: Array, weights: Array, _workspace: Array, _counters: Any, *sizes: int
) -> Array:
    """Adds one product for each tap, which needs far less memory than unfolding the image."""
    conv = Convolution(*sizes)
    batch, rows, columns, _ = conv.output
    padded = np.pad(image, [(0, 0), (conv.padding_y,) * 2, (conv.padding_x,) * 2, (0, 0)])
    pixels, groups, inputs = batch * rows * columns, conv.groups, conv.weights[2]
    sums = np.zeros((groups, pixels, conv.filters // groups), np.float32)
    for y, x in itertools.product(range(conv.size_y), range(conv.size_x)):
        shifted = padded[:, y * conv.dilation_y :: conv.stride_y][:, :rows]
        shifted = shifted[:, :, x * conv.dilation_x :: conv.stride_x][:, :, :columns]
        left = shifted.reshape(pixels, groups, inputs).swapaxes(0, 1)
        sums += left @ weights[y, x].reshape(inputs, groups, -1).swapaxes(0, 1)
    return sums.swapaxes(0, 1).reshape(conv.output)


def _arrays(
    rng: np.random.Generator, output: tuple[int, ...], *inputs: tuple[int, ...]
) -> tuple[Any, ...]:
    """The output, the inputs, and split-K's workspace and counters."""
    floats = min(WORKSPACE_FLOATS, WORKSPACE_PER_OUTPUT * math.prod(output))
    return (
        out(output, np.float32),
        *(rng.standard_normal(shape, np.float32) for shape in inputs),
        Scratch(np.zeros(floats, np.int32)),  # As floats, the check would take it for data.
        Scratch(np.zeros(COUNTERS, np.int32)),
    )
