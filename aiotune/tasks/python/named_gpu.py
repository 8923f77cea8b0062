"""Lets a build worker compile Triton's kernels for a named GPU, without a context on any GPU.

A binary depends on its target, and on the types and alignment of its arguments, but not on what
tensors hold. So Triton gets a driver that only names the run worker's target, and what would be a
CUDA tensor is made on another device. The run worker then finds the binary in Triton's disk cache.
"""

import contextlib
import functools
import importlib
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from aiotune.tasks.python.jit import patched


def current_target() -> list[Any] | None:
    """The GPU that Triton compiles for in this process, as JSON. None if it finds no GPU."""
    try:
        target = _drivers().active.get_current_target()
    except Exception:  # A function need not launch a kernel. One that does will get this error.
        return None
    return [target.backend, target.arch, target.warp_size]


@contextlib.contextmanager
def compiling_for(target: Sequence[Any], tensor_device: str) -> Iterator[None]:
    """Meanwhile Triton compiles for `target`, and CUDA tensors are made on `tensor_device`."""
    torch, drivers = importlib.import_module("torch"), _drivers()
    gpu = importlib.import_module("triton.backends.compiler").GPUTarget(*target)
    autotuner = importlib.import_module("triton.runtime.autotuner").Autotuner
    with (
        patched(type(drivers), "active", _NamedGpuDriver(gpu)),
        patched(autotuner, "_bench", _refuse_to_time),
        patched(torch.cuda, "synchronize", lambda device=None: None),
        _redirecting_mode()(tensor_device),
    ):
        yield


class _NamedGpuDriver:
    """Answers what compiling asks of a driver. Other questions go to the real one."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        return importlib.import_module("torch").device("cuda", 0)

    def __getattr__(self, name: str) -> Any:
        return getattr(_drivers().default, name)


def _drivers() -> Any:
    return importlib.import_module("triton.runtime").driver


def _refuse_to_time(*args: object, **keywords: object) -> NoReturn:
    """Nothing is launched here, so `triton.autotune` would store meaningless times on the disk."""
    raise RuntimeError("a build worker times nothing")


@functools.cache
def _redirecting_mode() -> Any:
    torch = importlib.import_module("torch")
    tensor, gpu = torch.Tensor, torch.device("cuda", 0)
    answers = {tensor.device.__get__: gpu, tensor.is_cuda.__get__: True, tensor.get_device: 0}

    class Redirecting(torch.overrides.TorchFunctionMode):  # type: ignore[misc,name-defined]
        """Puts CUDA tensors on another device, whose tensors then claim to be on the first GPU."""

        def __init__(self, device: str) -> None:
            super().__init__()
            self._device = torch.device(device)

        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), keywords: Any = None
        ) -> Any:
            keywords = dict(keywords or {})
            if function in answers and args[0].device == self._device:
                return answers[function]
            if function is tensor.cuda:
                return args[0].to(self._device)
            if function is tensor.to:
                args = args[0], *map(self._redirected, args[1:2]), *args[2:]
            if "device" in keywords:
                keywords["device"] = self._redirected(keywords["device"])
            return function(*args, **keywords)

        def _redirected(self, device: Any) -> Any:
            is_named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
            return self._device if is_named or type(device) is int else device

    return Redirecting
