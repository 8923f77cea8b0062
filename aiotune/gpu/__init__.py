"""GPU templates: float32 kernels for CUDA and OpenCL, as tasks over any list of shapes."""

from aiotune.gpu.tasks import conv2d, matmul, winograd

__all__ = ["conv2d", "matmul", "winograd"]
