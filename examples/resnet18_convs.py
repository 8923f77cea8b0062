"""The twenty convolutions of ResNet-18 in C: eleven shapes, each weighted by how often it occurs.

aiotune tune examples/resnet18_convs.py --seconds 60
"""

from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import aiotune as at

# Input side, channels, filters, filter size, stride, and how many layers have that shape.
LAYERS = [
    (224, 3, 64, 7, 2, 1),
    (56, 64, 64, 3, 1, 4),
    (56, 64, 128, 3, 2, 1),
    (56, 64, 128, 1, 2, 1),
    (28, 128, 128, 3, 1, 3),
    (28, 128, 256, 3, 2, 1),
    (28, 128, 256, 1, 2, 1),
    (14, 256, 256, 3, 1, 3),
    (14, 256, 512, 3, 2, 1),
    (14, 256, 512, 1, 2, 1),
    (7, 512, 512, 3, 1, 3),
]

SPACE = at.Space(
    {
        "VL": [4, 8, 16],
        "PX": [2, 3, 4, 5, 6, 7, 8],
        "NV": [1, 2, 4],
        "GROUP": [8, 64, 256, 1024],
        "DEPTH": [64, 192, 1536],
        "UNROLL": [1, 2, 4],
    },
    where=["4 <= PX * NV <= 28"],
)


def reference(image, weights, side, channels, filters, size, stride):
    windows = sliding_window_view(image, (size, size), axis=(0, 1))[::stride, ::stride]
    blocks = np.einsum("yxcij,bijcf->yxbf", windows, weights, optimize=True)
    return blocks.reshape(*blocks.shape[:2], filters)


def conv_task(side, channels, filters, size, stride, layers):
    pad, out_side = size // 2, side // stride

    def make_args(rng):
        image = rng.standard_normal((side, side, channels), dtype=np.float32)
        weights = rng.standard_normal((filters // 64, size, size, channels, 64), dtype=np.float32)
        padded = np.pad(image, ((pad, pad), (pad, pad), (0, 0)))
        output = at.out((out_side, out_side, filters), np.float32)
        return output, padded, weights, side + 2 * pad, channels, filters, size, stride

    return at.CKernel(
        Path(__file__).with_name("conv2d.c"),
        function="conv2d",
        name=f"{size}x{size}/{stride} {channels}>{filters}",
        space=SPACE,
        args=make_args,
        reference=reference,
        default={"VL": 4, "PX": 4, "NV": 2, "GROUP": 64, "DEPTH": 192, "UNROLL": 1},
        workload={
            "side": side,
            "channels": channels,
            "filters": filters,
            "size": size,
            "stride": stride,
        },
        weight=layers,
        flops=2 * out_side**2 * filters * size**2 * channels,
    )


tasks = [conv_task(*layer) for layer in LAYERS]
