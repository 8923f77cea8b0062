"""Compiles an OpenCL candidate with its device's driver."""

import contextlib
import hashlib
import mmap
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

import pyopencl as cl

from aiotune.core import machine
from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Failure
from aiotune.tasks.device.artifact import Artifact
from aiotune.tasks.device.builder import TranslationUnit
from aiotune.tasks.device.device import Device
from aiotune.tasks.device.launch import Launch, invalid
from aiotune.tasks.device.opencl_driver import context_for, kernel_of, launcher
from aiotune.tasks.device.parameters import Argument, Parameter, bind

_WIDTHS = {"char": 8, "short": 16, "int": 32, "long": 64}
_DTYPES = {
    **{f"{word}": f"int{bits}" for word, bits in _WIDTHS.items()},
    **{f"{u}{word}": f"uint{bits}" for word, bits in _WIDTHS.items() for u in ("u", "unsigned ")},
    "half": "float16",
    "float": "float32",
    "double": "float64",
}
_SPACES = {
    cl.kernel_arg_address_qualifier.GLOBAL: "global",
    cl.kernel_arg_address_qualifier.CONSTANT: "constant",
    cl.kernel_arg_address_qualifier.LOCAL: "local",
}
_LARGE_GRID = 65535
"""From this extent on, PoCL makes other code."""
_MARGIN = 1 << 20
_REHEARSAL_SECONDS, _LOOK_SECONDS = 0.5, 0.002


class Compiler:
    def __init__(self, unit: TranslationUnit, device: Device) -> None:
        self._unit = unit
        self._device = device
        try:
            self._context = context_for(device)
        except Failure as failure:
            raise InputError(f"Cannot compile for {device.name}: {failure}") from None
        words = ["-I", unit.folder, *unit.flags, "-cl-kernel-arg-info"]
        self._options = [*map(_as_one_word, words)]

    def compile(self, config: Config, launch: Launch, arguments: Sequence[Argument]) -> Artifact:
        text, function = self._unit.text_for(config), self._unit.function
        kernel = kernel_of(self._context, text, self._options, function)
        parameters = [_parameter(kernel, at) for at in range(kernel.num_args)]
        bindings = bind(function, parameters, arguments, launch.shared, ())
        self._require_fit(kernel, launch)
        for parameter, (_, at) in zip(parameters, bindings, strict=True):
            if parameter.kind == "constant" and arguments[at]["bytes"] > self._device.max_constant:
                raise invalid(
                    f"args[{at}] is larger than the device's {self._device.max_constant} bytes of "
                    "constant memory"
                )
        if self._device.compiles_at_launch:
            # Its binary would cost another compilation, of code that no launch uses.
            self._latest = kernel, Artifact(text, function, launch, bindings, self._options)
            return self._latest[1]
        (binary,) = kernel.program.get_info(cl.program_info.BINARIES)
        return Artifact(bytes(binary), function, launch, bindings)

    def rehearse(self, arguments: Sequence[Argument]) -> bool:
        """Launch as little as puts the machine code into PoCL's cache. Returns whether it ended.

        It works on zeros, so nothing that it does says anything of the candidate.
        """
        kernel, artifact = self._latest
        with contextlib.suppress(Failure, cl.Error):
            arrays = {
                at: self._zeros(one["bytes"]) for at, one in enumerate(arguments) if "bytes" in one
            }
            queue = cl.CommandQueue(self._context)
            event = launcher(queue, kernel, artifact, arrays, _least_extent(artifact.launch))()
            queue.flush()
            while event.command_execution_status > cl.command_execution_status.RUNNING:
                time.sleep(_LOOK_SECONDS)
            deadline = time.monotonic() + _REHEARSAL_SECONDS
            while event.command_execution_status > cl.command_execution_status.COMPLETE:
                if time.monotonic() > deadline:
                    self._in_use = arrays, queue  # Releasing a queue waits for it.
                    return False
                time.sleep(_LOOK_SECONDS)
        return True

    def _zeros(self, size: int) -> Any:
        """Pages of their own, which cost nothing until touched, and are far from the heap."""
        pages = memoryview(mmap.mmap(-1, size + 2 * _MARGIN))[_MARGIN:]
        return cl.Buffer(self._context, cl.mem_flags.USE_HOST_PTR, max(size, 1), pages)

    def _require_fit(self, kernel: Any, launch: Launch) -> None:
        info = cl.kernel_work_group_info
        most, declared, required = (
            kernel.get_work_group_info(what, self._context.devices[0])
            for what in (info.WORK_GROUP_SIZE, info.LOCAL_MEM_SIZE, info.COMPILE_WORK_GROUP_SIZE)
        )
        # NVIDIA's driver says 256 of kernels that it launches with more, so there the launch tells.
        launch.require_fit(
            self._device, None if "NVIDIA" in self._device.driver else most, declared
        )
        if any(required) and launch.block and [*launch.block, 1, 1][:3] != list(required):
            raise invalid(
                f"the kernel requires work-groups of {list(required)}, not {launch.block}"
            )


def _as_one_word(option: str) -> str:
    """Options are one string. Not every driver takes quotes, so a folder goes by a link."""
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


def _parameter(kernel: Any, at: int) -> Parameter:
    space = kernel.get_arg_info(at, cl.kernel_arg_info.ADDRESS_QUALIFIER)
    name = kernel.get_arg_info(at, cl.kernel_arg_info.TYPE_NAME)
    return Parameter(_SPACES.get(space, "value"), _DTYPES.get(name.strip("* \0")))


def _least_extent(launch: Launch) -> list[int]:
    if launch.block is None:
        return launch.extent
    least, widest = list(launch.block), max(launch.extent)
    if widest >= _LARGE_GRID:
        axis = launch.extent.index(widest)
        least[axis] *= -(-_LARGE_GRID // least[axis])
    return least
