"""A task that builds and times a CUDA kernel."""

import os
import re
from collections.abc import Mapping
from typing import Any, Unpack

from aiotune.errors import InputError
from aiotune.tasks.device_kernel import DeviceKernel, DeviceOptions, SizesLike
from aiotune.tasks.task import SpaceLike

_FUNCTION = re.compile(r"[^\W\d][\w:]*(<[^\n;{}]*>)?")
_VARIABLE = re.compile(r"[^\W\d][\w:]*")


class CudaKernel(DeviceKernel):
    """Builds `source` once per config, with the knobs as macros, and times `function` by events.

    Sizes are numbers, or expressions over the knobs. In place of `grid`, `problem_size` is covered
    by blocks that each take `grid_divisors` of it (by default `block`). `shared_memory` is the
    bytes of dynamic shared memory. `constant_memory` maps the names of `__constant__` variables to
    arrays, or to places in `args`.
    """

    api = "cuda"

    def __init__(
        self,
        source: str | os.PathLike[str],
        function: str,
        space: SpaceLike,
        *,
        grid: SizesLike | None = None,
        block: SizesLike | None = None,
        shared_memory: SizesLike | None = None,
        constant_memory: Mapping[str, Any] | None = None,
        **options: Unpack[DeviceOptions],
    ) -> None:
        if not isinstance(function, str) or not _FUNCTION.fullmatch(function):
            raise InputError(f"function must be the name of a CUDA kernel, not {function!r}.")
        sizes = {"grid": grid, "block": block, "shared_memory": shared_memory}
        super().__init__(source, function, space, sizes, _constants(constant_memory), **options)
        if block is None:
            raise InputError(f"{self.name}: give block=, the threads in a block.")


def _constants(given: Any) -> dict[str, Any]:
    import numpy as np

    if not isinstance(given, Mapping | None):
        raise InputError(f"constant_memory must be a dict, not {type(given).__name__}.")
    for name, value in (given or {}).items():
        is_data = isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject
        is_place = type(value) is int and value >= 0
        if not (isinstance(name, str) and _VARIABLE.fullmatch(name) and (is_data or is_place)):
            raise InputError(
                f"constant_memory[{name!r}] must be a variable's NumPy array, or its place in args."
            )
    return dict(given or {})
