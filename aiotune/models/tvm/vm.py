"""A compiled model inside TVM's virtual machine."""

import contextlib
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core import machine, system_faults
from aiotune.core.errors import AiotuneError, InputError
from aiotune.models.runtime.memory import aligned
from aiotune.models.tvm import artifact
from aiotune.models.tvm.tvm_runtime import call_with_threads, runtime

_CPU, _POOLED = 1, 2  # DLPack's device type, and TVM's kind of allocator.


class VirtualMachine:
    """Runs an executable's `main`, which takes the inputs and then the weights."""

    def __init__(self, module: Any, weights: Sequence[NDArray[Any]], gpu: Any = None) -> None:
        self._module, self._gpu = module, gpu
        self._vm = self._start()
        self._main = self._vm["main"]
        self._weights = [runtime().from_dlpack(array) for array in weights]
        self._inputs: list[NDArray[Any]] = []
        self._profiling_vm = self._start()
        timestamps: list[tuple[str, float]] = []

        def before_and_after_each(function: Any, name: str, *_: Any) -> None:
            if gpu is not None:
                gpu.sync()
            timestamps.append((name, time.perf_counter()))

        self._timestamps = timestamps  # The callback must not hold `self`, or TVM would keep it.
        self._profiling_vm["set_instrument"](before_and_after_each)

    def run(self, arrays: Sequence[NDArray[Any]], threads: int) -> list[NDArray[Any]]:
        return list(self._flatten(self._call(self._main, arrays, threads)))

    def profile(self, arrays: Sequence[NDArray[Any]], threads: int) -> list[tuple[str, float]]:
        """Run once, and give the name and the seconds of each function that was called."""
        self._timestamps.clear()
        self._call(self._profiling_vm["main"], arrays, threads)
        pairs = zip(self._timestamps[::2], self._timestamps[1::2], strict=True)
        return [(str(name), end - start) for (name, start), (_, end) in pairs]

    def _call(self, main: Any, arrays: Sequence[NDArray[Any]], threads: int) -> Any:
        return call_with_threads(threads, lambda: main(*self._tensors(arrays), *self._weights))

    def _start(self) -> Any:
        started = self._module["vm_load_executable"]()
        gpu = () if self._gpu is None else (int(self._gpu.dlpack_device_type()), 0, _POOLED)
        started["vm_initialization"](*gpu, _CPU, 0, _POOLED)
        return started

    def _tensors(self, arrays: Sequence[NDArray[Any]]) -> list[Any]:
        if self._gpu is not None:
            from aiotune.models.backend.tvm_import import tvm

            return [tvm.runtime.tensor(array, self._gpu) for array in arrays]
        self._inputs = self._inputs or [aligned(array.shape, array.dtype) for array in arrays]
        for copy, array in zip(self._inputs, arrays, strict=True):
            copy[...] = array
        return [runtime().from_dlpack(copy) for copy in self._inputs]

    def _flatten(self, value: Any) -> Iterator[NDArray[Any]]:
        if isinstance(value, runtime().Tensor):
            yield np.from_dlpack(value).copy() if self._gpu is None else value.numpy()
        elif isinstance(value, runtime().Shape | int | float):
            yield np.array(value)
        else:
            for part in value:
                yield from self._flatten(part)


class LoadedModule(VirtualMachine):
    """A virtual machine that is loaded from a compiled model's file."""

    def __init__(self, path: Path) -> None:
        try:
            # Load a copy: the system would hand back the old code of a path that it has seen, and
            # crash if that file were overwritten.
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                self.manifest, weights = artifact.unpack(path, copy := Path(folder, "model.so"))
                gpu = _require_runnable(path, self.manifest)
                with contextlib.nullcontext() if gpu is None else _compiling_for_own_gpu():
                    module = runtime().load_module(str(copy), keep_module_alive=False)
        except InputError:
            raise
        except Exception as error:
            if fault := system_faults.explain(str(error)):
                raise AiotuneError(f"Cannot load {path}: {fault}") from None
            reason = str(error).strip().rpartition("model.so: ")[2].partition("\n")[0]
            raise InputError(
                f"{path} is not a library that `aiotune compile` made for this machine: {reason}"
            ) from None
        super().__init__(module, weights, gpu)


def _require_runnable(path: Path, manifest: dict[str, Any]) -> Any:
    """Return the model's GPU, if it needs one. A GPU or another CPU imports TVM's compiler."""
    spec = manifest["target"]["spec"]
    if spec["kind"] == "llvm" and manifest["runs_on"] == machine.cpu_name():
        return None
    from aiotune.models.backend import cuda_runtime
    from aiotune.models.backend.host_support import unsupported_reason
    from aiotune.models.backend.tvm_import import tvm

    if spec["kind"] == "llvm":
        why_not = unsupported_reason(spec)
    else:
        why_not = cuda_runtime.why_no_gpu(manifest.get("gpu_binary"))
    if why_not:
        target = manifest["target"]["label"]
        raise InputError(f"{path} was compiled for {target}, but {why_not}.")
    return None if spec["kind"] == "llvm" else tvm.device(spec["kind"])


def _compiling_for_own_gpu() -> contextlib.AbstractContextManager[None]:
    from aiotune.models.backend import cuda_runtime

    return cuda_runtime.compiling_for(cuda_runtime.own_architecture())
