"""Lists OpenCL devices, and compiles and runs kernels on them, through pyopencl."""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import math
import mmap
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from aiotune.core import machine
from aiotune.core.errors import InputError
from aiotune.core.excerpt import shorten
from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Failure, Status
from aiotune.measure.harness import DeviceFault
from aiotune.tasks.c.builder import from_first_error
from aiotune.tasks.device.backend import Artifact, Bytes, Launcher, Memory, Program, TranslationUnit
from aiotune.tasks.device.device import Device, pci_location
from aiotune.tasks.device.launch import Launch, invalid
from aiotune.tasks.device.parameters import Argument, Parameter, bind

_MIN_GPU_FLUSH = 128 << 20  # Bytes. Many drivers report a GPU's L1 cache, not its last level.
_REFUSALS = (
    cl.status_code.INVALID_WORK_GROUP_SIZE,
    cl.status_code.INVALID_WORK_ITEM_SIZE,
    cl.status_code.INVALID_GLOBAL_WORK_SIZE,
)
_WIDTHS = {"char": 8, "short": 16, "int": 32, "long": 64}
_DTYPES = {
    **{word: f"int{bits}" for word, bits in _WIDTHS.items()},
    **{f"{u}{word}": f"uint{bits}" for word, bits in _WIDTHS.items() for u in ("u", "unsigned ")},
    "half": "float16",
    "float": "float32",
    "double": "float64",
}
_ADDRESS_SPACES = {
    cl.kernel_arg_address_qualifier.GLOBAL: "global",
    cl.kernel_arg_address_qualifier.CONSTANT: "constant",
    cl.kernel_arg_address_qualifier.LOCAL: "local",
}
_LARGE_GRID = 65535  # PoCL compiles a separate variant of a kernel for grids this wide or more.
_MARGIN = 1 << 20  # Spare bytes around an array in `precompile`, for a kernel that overruns it.
_PRECOMPILE_SECONDS, _POLL_SECONDS = 0.5, 0.002


def list_devices() -> list[Device]:
    devices, seen = [], Counter[str]()
    for index, handle in enumerate(_handles()):
        name, platform = handle.name.strip(), handle.platform.name.strip()
        kinds = {"gpu": cl.device_type.GPU, "cpu": cl.device_type.CPU}
        kind = next((word for word, bit in kinds.items() if handle.type & bit), "accelerator")
        flush = max(2 * handle.global_mem_cache_size, 1 << 20 if kind == "cpu" else _MIN_GPU_FLUSH)
        seen[model := f"{platform} {name}"] += 1
        # Records hold the driver, so timings that took these ticks for nanoseconds are not reused.
        ticks = "" if (tick := _tick_nanoseconds(handle)) == 1 else f", ticks of {tick:.1f} ns"
        device = Device(
            "opencl",
            index,
            name,
            f"{platform} {handle.driver_version.strip()}{ticks}",
            kind,
            _pci_address(handle) or f"{model} {seen[model]}",
            handle.max_work_group_size,
            list(handle.max_work_item_sizes),
            [],
            handle.local_mem_size,
            handle.max_constant_buffer_size,
            min(flush, handle.max_mem_alloc_size // 2) // 4 * 4,
            compiles_at_launch=kind == "cpu" and platform == "Portable Computing Language",
        )
        devices.append(device)
    return devices


class OpenCLCompiler:
    def __init__(self, unit: TranslationUnit, device: Device) -> None:
        self._unit = unit
        self._device = device
        try:
            self._context = _context_for(device)
        except Failure as failure:
            raise InputError(f"Cannot compile for {device.name}: {failure}") from None
        words = ["-I", unit.folder, *unit.flags, "-cl-kernel-arg-info"]
        self._options = [*map(_as_one_word, words)]

    def compile(self, config: Config) -> Program:
        text, function = self._unit.text_for(config), self._unit.function
        self._kernel = kernel = _build_kernel(self._context, text, self._options, function)
        parameters = [_parameter(kernel, index) for index in range(kernel.num_args)]
        program = Program(text, function, parameters, self._options, **self._limits(kernel))
        if self._device.compiles_at_launch:
            return program  # Its binary would cost another compilation, of code no launch uses.
        (binary,) = kernel.program.get_info(cl.program_info.BINARIES)
        return dataclasses.replace(program, code=bytes(binary), options=None)

    def can_rebind(self, artifact: Artifact, launch: Launch) -> bool:
        same_code = _min_extent(artifact.launch) == _min_extent(launch)
        return same_code or not self._device.compiles_at_launch

    def bind(self, program: Program, launch: Launch, arguments: Sequence[Argument]) -> Artifact:
        bindings = bind(program.entry, program.parameters, arguments, launch.shared, ())
        launch.require_fit(self._device, program.max_threads, program.shared)
        if (
            (required := [*program.block])
            and launch.block
            and [*launch.block, 1, 1][:3] != required
        ):
            raise invalid(f"the kernel requires work-groups of {required}, not {launch.block}")
        limit = self._device.max_constant
        for parameter, (_, index) in zip(program.parameters, bindings, strict=True):
            if parameter.kind == "constant" and arguments[index]["bytes"] > limit:
                room = f"the device's {limit} bytes of constant memory"
                raise invalid(f"args[{index}] is larger than {room}")
        self._artifact = program.bound(launch, bindings)
        return self._artifact

    def precompile(self, arguments: Sequence[Argument]) -> bool:
        """Launch the smallest grid that puts the machine code in PoCL's cache."""
        kernel, artifact = self._kernel, self._artifact
        # It works on zeros, so its failures say nothing of the candidate.
        with contextlib.suppress(Failure, cl.Error):
            sizes = {index: arg["bytes"] for index, arg in enumerate(arguments) if "bytes" in arg}
            arrays = {index: self._zeros(size) for index, size in sizes.items()}
            queue = cl.CommandQueue(self._context)
            event = _launcher(queue, kernel, artifact, arrays, _min_extent(artifact.launch))()
            queue.flush()
            while event.command_execution_status > cl.command_execution_status.RUNNING:
                time.sleep(_POLL_SECONDS)
            deadline = time.monotonic() + _PRECOMPILE_SECONDS
            while event.command_execution_status > cl.command_execution_status.COMPLETE:
                if time.monotonic() > deadline:
                    self._in_use = arrays, queue  # Releasing a queue waits for it.
                    return False
                time.sleep(_POLL_SECONDS)
        return True

    def _zeros(self, size: int) -> Any:
        """A buffer in fresh pages, which cost nothing until touched, and are far from the heap."""
        pages = memoryview(mmap.mmap(-1, size + 2 * _MARGIN))[_MARGIN:]
        return cl.Buffer(self._context, cl.mem_flags.USE_HOST_PTR, max(size, 1), pages)

    def _limits(self, kernel: Any) -> dict[str, Any]:
        info = cl.kernel_work_group_info
        max_threads, declared, required = (
            kernel.get_work_group_info(what, self._context.devices[0])
            for what in (info.WORK_GROUP_SIZE, info.LOCAL_MEM_SIZE, info.COMPILE_WORK_GROUP_SIZE)
        )
        if "NVIDIA" in self._device.driver:
            max_threads = None  # It says 256 for kernels that can have more, so the launch decides.
        block = [*required] if any(required) else []
        return {"max_threads": max_threads, "shared": declared, "block": block}


class OpenCLDriver:
    def __init__(self, device: Device) -> None:
        self._context = _context_for(device)
        with _as_device_fault():
            timed = cl.command_queue_properties.PROFILING_ENABLE
            self._queue = cl.CommandQueue(self._context, properties=timed)
            self._tick_seconds = _tick_nanoseconds(self._context.devices[0]) / 1e9

    def allocate(self, size: int) -> Memory:
        with _as_device_fault():
            return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)

    def view(self, memory: Memory, offset: int, size: int) -> Memory:
        with _as_device_fault():
            return memory.get_sub_region(offset, max(size, 1))

    def write(self, memory: Memory, offset: int, data: Bytes) -> None:
        with _as_device_fault():
            cl.enqueue_copy(self._queue, memory, data, dst_offset=offset)

    def read(self, memory: Memory, offset: int, into: Bytes) -> None:
        with _as_device_fault():
            cl.enqueue_copy(self._queue, into, memory, src_offset=offset)

    def copy(self, memory: Memory, offset: int, source: Memory, size: int) -> None:
        with _as_device_fault():
            cl.enqueue_copy(self._queue, memory, source, byte_count=size, dst_offset=offset)

    def clear(self, memory: Memory, size: int) -> None:
        with _as_device_fault():
            cl.enqueue_fill_buffer(self._queue, memory, np.uint32(0), 0, size)

    def load(
        self, artifact: Artifact, arrays: Mapping[int, Memory], constants: Mapping[str, Bytes]
    ) -> Launcher:
        kernel = _build_kernel(self._context, artifact.code, artifact.options, artifact.entry)
        return _launcher(self._queue, kernel, artifact, arrays, artifact.launch.extent)

    def time(self, launch: Launcher, calls: int, before_each: Callable[[], None] | None) -> float:
        events = []
        with _as_device_fault():
            for _ in range(calls):
                if before_each is not None:
                    before_each()
                events.append(launch())
            cl.wait_for_events(events)
            ticks = math.fsum(event.profile.end - event.profile.start for event in events)
        return ticks * self._tick_seconds


def _tick_nanoseconds(handle: Any) -> float:
    """Apple's driver gives events in Mach's ticks, which on its own chips are no nanoseconds."""
    if handle.platform.name.strip() != "Apple":
        return 1
    timebase = (ctypes.c_uint32 * 2)()
    ctypes.CDLL(None).mach_timebase_info(timebase)
    numerator, denominator = timebase
    return float(numerator / denominator)


def _context_for(device: Device) -> Any:
    handles = _handles()
    if device.index >= len(handles) or handles[device.index].name.strip() != device.name:
        raise DeviceFault(f"that it is no longer OpenCL's device {device.index}")
    with _as_device_fault():
        try:
            return _context_of(handles[device.index])
        except cl.Error as error:
            if "NVIDIA" not in device.driver:
                raise
            raise DeviceFault(
                f"an error: {error}. If nvidia-smi shows the GPU in exclusive mode, OpenCL cannot "
                "be tuned on it, as each build needs a context of its own"
            ) from None


@functools.cache
def _context_of(handle: Any) -> Any:
    """All of a worker's tasks share one, since a context takes much of a GPU's memory."""
    return cl.Context([handle])


def _build_kernel(context: Any, code: bytes, options: Sequence[str] | None, entry: str) -> Any:
    """Builds the kernel `entry` from source; or if `options` is None, from a binary."""
    try:
        if options is None:
            program = cl.Program(context, context.devices, [code]).build()
        else:
            # A ready-made program goes past pyopencl's cache, which would keep every candidate.
            program = cl.Program(cl._Program(context, code)).build(list(options))
    except cl.Error as error:
        log = str(error).partition("\n(options: ")[0]
        raise Failure(Status.BUILD_ERROR, from_first_error(log) or shorten(log)) from None
    names = program.get_info(cl.program_info.KERNEL_NAMES).split(";")
    if entry not in names:
        found = ", ".join(filter(None, names)) or "none"
        raise Failure(Status.BUILD_ERROR, f"there is no kernel {entry}. The source has {found}.")
    with _as_device_fault():
        return cl.Kernel(program, entry)


def _launcher(
    queue: Any, kernel: Any, artifact: Artifact, arrays: Mapping[int, Memory], extent: Sequence[int]
) -> Launcher:
    makers = {"array": arrays.__getitem__, "value": bytes.fromhex, "local": cl.LocalMemory}
    for index, (kind, given) in enumerate(artifact.bindings):
        try:
            kernel.set_arg(index, makers[kind](given))
        except cl.Error as error:
            cause = f"cannot call {artifact.entry}: parameter {index} does not take its argument"
            raise Failure(Status.BUILD_ERROR, f"{cause}: {error}") from None
    sizes = tuple(extent), artifact.launch.block and tuple(artifact.launch.block)
    launched = False

    def launch() -> Any:
        nonlocal launched
        try:
            event = cl.enqueue_nd_range_kernel(queue, kernel, *sizes)
        except cl.Error as error:
            # After the first launch, NVIDIA's driver gives this for an earlier call's bad address.
            lacking = error.code == cl.status_code.OUT_OF_RESOURCES and not launched
            if lacking or error.code in _REFUSALS:
                raise invalid(f"the device refuses this launch: {error}") from None
            raise
        launched = True
        return event

    return launch


@contextlib.contextmanager
def _as_device_fault() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise DeviceFault(f"an error: {error}") from None


def _handles() -> list[Any]:
    handles = []
    with contextlib.suppress(cl.Error):  # To have no platform, or no device, counts as an error.
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                handles += platform.get_devices()
    return handles


def _pci_address(handle: Any) -> str | None:
    with contextlib.suppress(cl.Error):
        if "cl_nv_device_attribute_query" in handle.extensions:
            number = handle.pci_slot_id_nv >> 3  # The slot's three lowest bits are the function.
            return pci_location(handle.pci_domain_id_nv, handle.pci_bus_id_nv, number)
        if "cl_amd_device_attribute_query" in handle.extensions:
            return pci_location(0, handle.topology_amd.bus % 256, handle.topology_amd.device)
    return None


def _as_one_word(option: str) -> str:
    """Drivers split options at spaces, and not all take quotes, so a folder goes by a symlink."""
    if " " not in option:
        return option
    prefix, folder = ("-I", option[2:]) if option.startswith("-I") else ("", option)
    if sys.platform == "win32" or not os.path.isdir(folder):
        return f'{prefix}"{folder}"'
    target = os.path.abspath(folder)
    link = machine.user_folder() / f"include-{hashlib.sha256(os.fsencode(target)).hexdigest()[:12]}"
    with contextlib.suppress(FileExistsError):
        link.symlink_to(target)
    return f"{prefix}{link}"


def _parameter(kernel: Any, index: int) -> Parameter:
    space = kernel.get_arg_info(index, cl.kernel_arg_info.ADDRESS_QUALIFIER)
    name = kernel.get_arg_info(index, cl.kernel_arg_info.TYPE_NAME)
    return Parameter(_ADDRESS_SPACES.get(space, "value"), _DTYPES.get(name.strip("* \0")))


def _min_extent(launch: Launch) -> list[int]:
    """The smallest global size for which PoCL makes the same code as for `launch`."""
    if launch.block is None:
        return launch.extent
    extent, widest = list(launch.block), max(launch.extent)
    if widest >= _LARGE_GRID:
        axis = launch.extent.index(widest)
        extent[axis] *= -(-_LARGE_GRID // extent[axis])
    return extent
