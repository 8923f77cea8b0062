"""Runs kernels through pyopencl."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from aiotune.core.trial import Failure, Status
from aiotune.measure.harness import DeviceFault
from aiotune.tasks.c.builder import from_first_error
from aiotune.tasks.device.artifact import Artifact
from aiotune.tasks.device.device import Device
from aiotune.tasks.device.driver import Bytes, Launcher, Memory
from aiotune.tasks.device.launch import invalid

_LEAST_FLUSH = 128 << 20
"""Many drivers give the size of a GPU's first cache, where its last is wanted."""
_REFUSALS = (
    cl.status_code.INVALID_WORK_GROUP_SIZE,
    cl.status_code.INVALID_WORK_ITEM_SIZE,
    cl.status_code.INVALID_GLOBAL_WORK_SIZE,
)


def survey() -> list[Device]:
    devices, seen = [], Counter[str]()
    for index, one in enumerate(_handles()):
        name, platform = one.name.strip(), one.platform.name.strip()
        kinds = {"gpu": cl.device_type.GPU, "cpu": cl.device_type.CPU}
        kind = next((word for word, bit in kinds.items() if one.type & bit), "accelerator")
        flush = max(2 * one.global_mem_cache_size, 1 << 20 if kind == "cpu" else _LEAST_FLUSH)
        seen[model := f"{platform} {name}"] += 1
        device = Device(
            "opencl",
            index,
            name,
            f"{platform} {one.driver_version.strip()}",
            kind,
            _pci_place(one) or f"{model} {seen[model]}",
            one.max_work_group_size,
            list(one.max_work_item_sizes),
            [],
            one.local_mem_size,
            one.max_constant_buffer_size,
            min(flush, one.max_mem_alloc_size // 2) // 4 * 4,
            compiles_at_launch=kind == "cpu" and platform == "Portable Computing Language",
        )
        devices.append(device)
    return devices


def context_for(device: Device) -> Any:
    handles = _handles()
    if device.index >= len(handles) or handles[device.index].name.strip() != device.name:
        raise DeviceFault(f"that it is no longer OpenCL's device {device.index}")
    with _reported():
        return cl.Context([handles[device.index]])


def kernel_of(context: Any, code: bytes, options: Sequence[str] | None, entry: str) -> Any:
    """From source; or without `options`, from a binary."""
    try:
        if options is None:
            program = cl.Program(context, context.devices, [code]).build()
        else:
            # A ready-made program goes past pyopencl's cache, which would keep every candidate.
            program = cl.Program(cl._Program(context, code)).build(list(options))
    except cl.Error as error:
        log = str(error).partition("\n(options: ")[0]
        raise Failure(Status.BUILD_ERROR, from_first_error(log) or log[:2000]) from None
    names = program.get_info(cl.program_info.KERNEL_NAMES).split(";")
    if entry not in names:
        found = ", ".join(filter(None, names)) or "none"
        raise Failure(Status.BUILD_ERROR, f"there is no kernel {entry}. The source has {found}.")
    with _reported():
        return cl.Kernel(program, entry)


def launcher(
    queue: Any, kernel: Any, artifact: Artifact, arrays: Mapping[int, Memory], extent: Sequence[int]
) -> Launcher:
    makers = {"array": arrays.__getitem__, "value": bytes.fromhex, "local": cl.LocalMemory}
    for at, (kind, given) in enumerate(artifact.bindings):
        try:
            kernel.set_arg(at, makers[kind](given))
        except cl.Error as error:
            cause = f"cannot call {artifact.entry}: parameter {at} does not take its argument"
            raise Failure(Status.BUILD_ERROR, f"{cause}: {error}") from None
    sizes = tuple(extent), artifact.launch.block and tuple(artifact.launch.block)
    launched = False

    def launch() -> Any:
        nonlocal launched
        try:
            event = cl.enqueue_nd_range_kernel(queue, kernel, *sizes)
        except cl.Error as error:
            # Later, NVIDIA's driver says the same of an earlier call's bad address.
            lacking = error.code == cl.status_code.OUT_OF_RESOURCES and not launched
            if lacking or error.code in _REFUSALS:
                raise invalid(f"the device refuses this launch: {error}") from None
            raise
        launched = True
        return event

    return launch


class Driver:
    def __init__(self, device: Device) -> None:
        self._context = context_for(device)
        with _reported():
            timed = cl.command_queue_properties.PROFILING_ENABLE
            self._queue = cl.CommandQueue(self._context, properties=timed)

    def allocate(self, size: int) -> Memory:
        with _reported():
            return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)

    def view(self, memory: Memory, offset: int, size: int) -> Memory:
        with _reported():
            return memory.get_sub_region(offset, max(size, 1))

    def write(self, memory: Memory, offset: int, data: Bytes) -> None:
        with _reported():
            cl.enqueue_copy(self._queue, memory, data, dst_offset=offset)

    def read(self, memory: Memory, offset: int, into: Bytes) -> None:
        with _reported():
            cl.enqueue_copy(self._queue, into, memory, src_offset=offset)

    def copy(self, memory: Memory, offset: int, source: Memory, size: int) -> None:
        with _reported():
            cl.enqueue_copy(self._queue, memory, source, byte_count=size, dst_offset=offset)

    def clear(self, memory: Memory, size: int) -> None:
        with _reported():
            cl.enqueue_fill_buffer(self._queue, memory, np.uint32(0), 0, size)

    def load(
        self, artifact: Artifact, arrays: Mapping[int, Memory], constants: Mapping[str, Bytes]
    ) -> Launcher:
        kernel = kernel_of(self._context, artifact.code, artifact.options, artifact.entry)
        return launcher(self._queue, kernel, artifact, arrays, artifact.launch.extent)

    def time(self, launch: Launcher, calls: int, before_each: Callable[[], None] | None) -> float:
        events = []
        with _reported():
            for _ in range(calls):
                if before_each is not None:
                    before_each()
                events.append(launch())
            cl.wait_for_events(events)
            return math.fsum(event.profile.end - event.profile.start for event in events) / 1e9


@contextlib.contextmanager
def _reported() -> Iterator[None]:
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


def _pci_place(handle: Any) -> str | None:
    with contextlib.suppress(cl.Error):
        if "cl_nv_device_attribute_query" in handle.extensions:
            return f"pci {handle.pci_domain_id_nv}:{handle.pci_bus_id_nv}"
        if "cl_amd_device_attribute_query" in handle.extensions:
            return f"pci 0:{handle.topology_amd.bus % 256}"
    return None
