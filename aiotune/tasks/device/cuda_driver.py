"""Runs kernels through CUDA's driver API.

All work goes to the default stream, with which the synchronous copies are ordered too.
"""

import ctypes
import functools
import math
import os
import struct
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from cuda.bindings import driver as cu

from aiotune.core.errors import InputError
from aiotune.core.imports import install_command
from aiotune.core.trial import Failure, Status
from aiotune.measure.harness import DeviceFault
from aiotune.tasks.device import cuda_compiler
from aiotune.tasks.device.backend import Artifact, Bytes, Launcher, Memory
from aiotune.tasks.device.device import DEVICE_VARIABLE, Device, pci_location
from aiotune.tasks.device.launch import invalid

_FOR_CUDA_12 = "cuda-bindings==12.*", "cuda-toolkit[cccl,cudart,nvcc,nvrtc]==12.*"
_OLDEST_IN_CUDA_12 = 50  # A compute capability.
_FIRST_FOR_BINDINGS_13 = 12, 8  # They time events by a call that this driver brought.
_STREAM = cu.CUstream(0)
_DEFAULT_MAX_SHARED = 48 << 10  # A kernel has to opt in to use more shared memory than this.
_REFUSALS = (cu.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, cu.CUresult.CUDA_ERROR_INVALID_VALUE)
_UNLOADABLE = (  # These leave the context sound.
    cu.CUresult.CUDA_ERROR_NO_BINARY_FOR_GPU,
    cu.CUresult.CUDA_ERROR_INVALID_PTX,
    cu.CUresult.CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
    cu.CUresult.CUDA_ERROR_JIT_COMPILER_NOT_FOUND,
)


def list_devices() -> list[Device]:
    try:
        (result,) = cu.cuInit(0)
    except RuntimeError:
        raise RuntimeError("NVIDIA's driver is not installed") from None
    if result == cu.CUresult.CUDA_ERROR_NO_DEVICE:
        return []
    _require(result, "cuInit")
    driver = divmod(_call(cu.cuDriverGetVersion) // 10, 100)
    try:
        nvrtc = cuda_compiler.version()
    except (RuntimeError, OSError):
        nvrtc = None
    return [_describe(index, driver, nvrtc) for index in range(_call(cu.cuDeviceGetCount))]


def _unsupported_reason(
    capability: int, driver: tuple[int, int], nvrtc: tuple[int, int] | None
) -> str | None:
    use_12 = install_command(*_FOR_CUDA_12)
    if nvrtc is None:
        fix = use_12 if cuda_compiler.BINDINGS_MAJOR == 12 else install_command("aiotune[cuda]")
        return f"NVRTC is not installed. To install it, run: {fix}"
    if capability < min(cuda_compiler.architectures()):
        cause = f"NVRTC {nvrtc[0]} no longer compiles for compute capability {capability / 10}"
        return f"{cause}. For CUDA 12, run: {use_12}" if capability >= _OLDEST_IN_CUDA_12 else cause
    if driver[0] < nvrtc[0]:
        major, minor = driver
        cause = f"its driver, of CUDA {major}.{minor}, cannot run what NVRTC {nvrtc[0]} makes"
    elif cuda_compiler.BINDINGS_MAJOR > 12 and driver < _FIRST_FOR_BINDINGS_13:
        cause = f"its driver is too old for cuda-bindings {cuda_compiler.BINDINGS_MAJOR}"
    else:
        return None
    return f"{cause}. Update the driver" + (f", or run: {use_12}" if driver[0] == 12 else "")


def _describe(index: int, driver: tuple[int, int], nvrtc: tuple[int, int] | None) -> Device:
    handle = _call(cu.cuDeviceGet, index)

    def get(word: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{word}")
        return int(_call(cu.cuDeviceGetAttribute, attribute, handle))

    name = _call(cu.cuDeviceGetName, 256, handle).partition(b"\0")[0].decode().strip()
    location = pci_location(get("PCI_DOMAIN_ID"), get("PCI_BUS_ID"), get("PCI_DEVICE_ID"))
    if "MIG" in name:  # Its slices share an address, but not their cores or their memory.
        location += f" {bytes(_call(cu.cuDeviceGetUuid, handle).bytes).hex()}"
    capability = 10 * get("COMPUTE_CAPABILITY_MAJOR") + get("COMPUTE_CAPABILITY_MINOR")
    reason, mode = _unsupported_reason(capability, driver, nvrtc), get("COMPUTE_MODE")
    if mode == int(cu.CUcomputemode.CU_COMPUTEMODE_PROHIBITED):
        reason = "its compute mode prohibits all use. Ask the machine's administrator"
    return Device(
        "cuda",
        index,
        name,
        "CUDA {}.{}".format(*driver) + (", NVRTC {}.{}".format(*nvrtc) if nvrtc else ""),
        "gpu",
        location,
        get("MAX_THREADS_PER_BLOCK"),
        [get(f"MAX_BLOCK_DIM_{axis}") for axis in "XYZ"],
        [get(f"MAX_GRID_DIM_{axis}") for axis in "XYZ"],
        get("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        get("TOTAL_CONSTANT_MEMORY"),
        max(2 * get("L2_CACHE_SIZE"), 1 << 20),
        capability,
        unsupported_reason=reason,
        exclusive=mode == int(cu.CUcomputemode.CU_COMPUTEMODE_EXCLUSIVE_PROCESS),
        reads_ptx=nvrtc is None or driver >= nvrtc,
    )


class CudaDriver:
    def __init__(self, device: Device) -> None:
        self._device = device
        _call(cu.cuInit, 0)
        # In a device's own worker, CUDA_VISIBLE_DEVICES hides all others.
        handle = _call(cu.cuDeviceGet, 0 if DEVICE_VARIABLE in os.environ else device.index)
        result, context = cu.cuDevicePrimaryCtxRetain(handle)
        if device.exclusive and result == cu.CUresult.CUDA_ERROR_DEVICE_UNAVAILABLE:
            raise InputError(
                f"{device.name} (device {device.index}) is in exclusive mode, and another process "
                "is using it: perhaps the one that called aiotune. nvidia-smi shows which."
            )
        _require(result, "cuDevicePrimaryCtxRetain")
        _call(cu.cuCtxSetCurrent, context)
        self._events: list[tuple[Any, Any]] = []
        # The worker may outlast this task. At its exit the driver frees all by itself.
        self._allocations: list[int] = []
        weakref.finalize(self, _release, self._allocations, self._events).atexit = False

    def allocate(self, size: int) -> Memory:
        self._allocations.append(int(_call(cu.cuMemAlloc, size)))
        return self._allocations[-1]

    def view(self, memory: Memory, offset: int, size: int) -> Memory:
        return memory + offset

    def write(self, memory: Memory, offset: int, data: Bytes) -> None:
        _call(cu.cuMemcpyHtoD, memory + offset, data.ctypes.data, data.size)

    def read(self, memory: Memory, offset: int, into: Bytes) -> None:
        _call(cu.cuMemcpyDtoH, into.ctypes.data, memory + offset, into.size)

    def copy(self, memory: Memory, offset: int, source: Memory, size: int) -> None:
        _call(cu.cuMemcpyDtoDAsync, memory + offset, source, size, _STREAM)

    def clear(self, memory: Memory, size: int) -> None:
        _call(cu.cuMemsetD8Async, memory, 0, size, _STREAM)

    def load(
        self, artifact: Artifact, arrays: Mapping[int, Memory], constants: Mapping[str, Bytes]
    ) -> Launcher:
        kernel = _Kernel(artifact, arrays, self._device)
        for name, data in constants.items():
            address, size = kernel.symbol(artifact.symbols[name])
            if data.size > size:
                cause = f"{name} has {size} bytes, too few for the {data.size} of constant_memory"
                raise Failure(Status.BUILD_ERROR, cause)
            self.write(address, 0, data)
        return kernel

    def time(self, launch: Launcher, calls: int, before_each: Callable[[], None] | None) -> float:
        """Nothing waits until all is queued, which hides what it can of the host's delays."""
        batches = [calls] if before_each is None else [1] * calls
        make = functools.partial(_call, cu.cuEventCreate, int(cu.CUevent_flags.CU_EVENT_DEFAULT))
        self._events += [(make(), make()) for _ in batches[len(self._events) :]]
        pairs = self._events[: len(batches)]
        for batch, (start, end) in zip(batches, pairs, strict=True):
            if before_each is not None:
                before_each()
            _call(cu.cuEventRecord, start, _STREAM)
            for _ in range(batch):
                launch()
            _call(cu.cuEventRecord, end, _STREAM)
        _call(cu.cuStreamSynchronize, _STREAM)
        return math.fsum(_call(cu.cuEventElapsedTime, *pair) for pair in pairs) / 1e3


class _Kernel:
    """A loaded module, and its packed parameters. Calling it queues one launch."""

    def __init__(self, artifact: Artifact, arrays: Mapping[int, Memory], device: Device) -> None:
        image = ctypes.create_string_buffer(artifact.code)
        result, self._module = cu.cuModuleLoadData(ctypes.addressof(image))
        if result in _UNLOADABLE:
            cause = f"the driver ({device.driver}) cannot load what was built: {result.name}"
            raise Failure(Status.BUILD_ERROR, cause)
        _require(result, "cuModuleLoadData")
        weakref.finalize(self, cu.cuModuleUnload, self._module).atexit = False
        function = _call(cu.cuModuleGetFunction, self._module, artifact.entry.encode())
        launch, attributes = artifact.launch, cu.CUfunction_attribute
        get = functools.partial(_call, cu.cuFuncGetAttribute)
        max_threads = get(attributes.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function)
        declared = get(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        launch.require_fit(device, max_threads, declared)
        if declared + (shared := sum(launch.shared)) > _DEFAULT_MAX_SHARED:
            limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call(cu.cuFuncSetAttribute, function, limit, shared)
        self._values = [
            ctypes.create_string_buffer(
                struct.pack("Q", arrays[given]) if kind == "array" else bytes.fromhex(given)
            )
            for kind, given in artifact.bindings
        ]
        addresses = [*map(ctypes.addressof, self._values)]
        self._addresses = (ctypes.c_void_p * len(addresses))(*addresses)
        sizes = [size for part in (launch.grid, launch.block or []) for size in [*part, 1, 1][:3]]
        parameters = ctypes.addressof(self._addresses) if self._values else 0
        self._arguments = function, *sizes, shared, _STREAM, parameters, 0

    def symbol(self, name: str) -> tuple[int, int]:
        result, address, size = cu.cuModuleGetGlobal(self._module, name.encode())
        _require(result, "cuModuleGetGlobal")
        return int(address), size

    def __call__(self) -> None:
        (result,) = cu.cuLaunchKernel(*self._arguments)
        if result in _REFUSALS:
            raise invalid(f"the device refuses this launch: {result.name}")
        _require(result, "cuLaunchKernel")


def _release(allocations: list[int], events: list[tuple[Any, Any]]) -> None:
    for address in allocations:
        cu.cuMemFree(address)
    for event in (event for pair in events for event in pair):
        cu.cuEventDestroy(event)


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    result, *values = function(*arguments)
    _require(result, function.__name__)
    return values[0] if values else None


def _require(result: Any, call: str) -> None:
    if result != cu.CUresult.CUDA_SUCCESS:
        raise DeviceFault(f"{result.name}, in {call}")
