"""ResNet-18's layers on a GPU, by the templates. Each shape is weighted by how often it occurs.

aiotune tune examples/gpu_resnet18.py --seconds 300
"""

import shutil

from aiotune import gpu

API = "cuda" if shutil.which("nvidia-smi") else "opencl"
BATCH = 1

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


def convolutions(template, layers, batch=BATCH, api=API):
    shapes = [
        {"batch": batch, "height": side, "width": side, "channels": channels, "filters": filters}
        | {"size": size, "stride": stride, "padding": size // 2}
        for side, channels, filters, size, stride, _ in layers
    ]
    return template(shapes, weight=[layer[-1] for layer in layers], api=api)


# Both algorithms fit the 3x3 layers of stride 1. Take the faster for each.
WINOGRAD_LAYERS = [layer for layer in LAYERS if layer[3:5] == (3, 1)]

tasks = [
    convolutions(gpu.conv2d, LAYERS),
    convolutions(gpu.winograd, WINOGRAD_LAYERS),
    gpu.matmul([{"m": BATCH, "n": 1000, "k": 512}], api=API),
]
