"""A softmax over rows in Triton. Needs PyTorch, Triton, the `cuda` extra and a GPU.

aiotune tune examples/triton_softmax.py
"""

import torch
import triton
import triton.language as tl

import aiotune as at

rows, columns = 4096, 8192


@triton.jit
def softmax_rows(result, x, width, BLOCK: tl.constexpr):
    start = tl.program_id(0) * width
    lanes = tl.arange(0, BLOCK)
    # Each lane keeps its greatest value, and its sum of exponentials relative to that.
    peaks, sums = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    for offset in range(0, width, BLOCK):
        inside = offset + lanes < width
        values = tl.load(x + start + offset + lanes, mask=inside, other=-float("inf"))
        higher = tl.maximum(peaks, values)
        sums = sums * tl.exp(peaks - higher) + tl.exp(values - higher)
        peaks = higher
    peak = tl.max(peaks, axis=0)
    total = tl.sum(sums * tl.exp(peaks - peak), axis=0)
    for offset in range(0, width, BLOCK):
        inside = offset + lanes < width
        values = tl.load(x + start + offset + lanes, mask=inside)
        tl.store(result + start + offset + lanes, tl.exp(values - peak) / total, mask=inside)


def softmax(x, block, warps):
    result = torch.empty_like(x)
    softmax_rows[(x.shape[0],)](result, x, x.shape[1], BLOCK=block, num_warps=warps)
    return result


def arguments(rng):
    """Made in the worker, on the GPU that it has been given."""
    return (torch.from_numpy(rng.standard_normal((rows, columns), "float32")).cuda(),)


tasks = [
    at.Function(
        softmax,
        space={"block": at.pow2(256, 8192), "warps": at.pow2(1, 16)},
        args=arguments,
        reference=lambda x: x.softmax(dim=1),
        default={"block": 1024, "warps": 4},
        workload={"rows": rows, "columns": columns},
        device="cuda",
    )
]
