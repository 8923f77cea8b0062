"""A task that builds and times an OpenCL kernel."""

import os
from typing import Unpack

from aiotune.errors import InputError
from aiotune.tasks.device_kernel import DeviceKernel, DeviceOptions, SizesLike
from aiotune.tasks.task import SpaceLike


class OpenCLKernel(DeviceKernel):
    """Builds `source` once per config, with the knobs as macros, and times `function` by events.

    Sizes are numbers, or expressions over the knobs. In place of `global_size`, `problem_size` is
    covered by work-groups that each take `grid_divisors` of it (by default `local_size`).
    `local_memory` has the bytes of each `__local` parameter, which `args` leaves out.
    """

    api = "opencl"

    def __init__(
        self,
        source: str | os.PathLike[str],
        function: str,
        space: SpaceLike,
        *,
        global_size: SizesLike | None = None,
        local_size: SizesLike | None = None,
        local_memory: SizesLike | None = None,
        **options: Unpack[DeviceOptions],
    ) -> None:
        if not isinstance(function, str) or not function.isidentifier():
            raise InputError(f"function must be the name of an OpenCL kernel, not {function!r}.")
        sizes = {"global_size": global_size, "local_size": local_size, "local_memory": local_memory}
        super().__init__(source, function, space, sizes, {}, **options)
