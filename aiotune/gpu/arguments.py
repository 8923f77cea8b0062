"""The templates' arguments, and their right answers by NumPy."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.gpu.shapes import Convolution
from aiotune.gpu.templates import COUNTERS, workspace_floats
from aiotune.measure.arg_roles import Scratch, out
from aiotune.space.expression import Expression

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
    """Adds one product for each row of the filter, to need less memory than unfolding it all."""
    conv = Convolution(*sizes)
    batch, rows, columns, _ = conv.output
    padded = np.pad(image, [(0, 0), (conv.padding_y,) * 2, (conv.padding_x,) * 2, (0, 0)])
    pixels, groups, inputs = batch * rows * columns, conv.groups, conv.weights[2]
    sums = np.zeros((groups, pixels, conv.filters // groups), np.float32)
    for y in range(conv.size_y):
        lines = padded[:, y * conv.dilation_y :: conv.stride_y][:, :rows]
        starts = range(0, conv.size_x * conv.dilation_x, conv.dilation_x)
        taps = np.stack([lines[:, :, x :: conv.stride_x][:, :, :columns] for x in starts], axis=3)
        left = taps.reshape(pixels, conv.size_x, groups, inputs).transpose(2, 0, 1, 3)
        right = weights[y].reshape(conv.size_x * inputs, groups, -1).swapaxes(0, 1)
        sums += left.reshape(groups, pixels, -1) @ right
    return sums.swapaxes(0, 1).reshape(conv.output)


def _arrays(
    rng: np.random.Generator, output: tuple[int, ...], *inputs: tuple[int, ...]
) -> tuple[Any, ...]:
    """The output, the inputs, and split-K's workspace and counters."""
    floats = Expression(workspace_floats("outputs"))({"outputs": math.prod(output)})
    return (
        out(output, np.float32),
        *(rng.standard_normal(shape, np.float32) for shape in inputs),
        Scratch(np.zeros(floats, np.int32)),  # As floats, the check would take it for data.
        Scratch(np.zeros(COUNTERS, np.int32)),
    )
