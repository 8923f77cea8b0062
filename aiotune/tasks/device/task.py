"""`OpenCLKernel` and `CudaKernel`, the tasks that build a kernel and time it on a device."""

import dataclasses
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Unpack

from aiotune.core.advice import advice
from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.jsonvalue import canonical
from aiotune.measure.arg_roles import InOut, Out
from aiotune.space.expression import Formula, FormulaLike
from aiotune.tasks.c.builder import c_header
from aiotune.tasks.c.source import CSource, read_words, require_macros
from aiotune.tasks.checked_task import CheckedTask
from aiotune.tasks.device import discovery
from aiotune.tasks.device.device import Device
from aiotune.tasks.device.launch import LaunchGeometry, Sizes
from aiotune.tasks.fingerprint import digest
from aiotune.tasks.task import Args, KernelOptions, Plan, SpaceLike
from aiotune.tasks.workloads import parent_of

if TYPE_CHECKING:
    from aiotune.tasks.device.backend import TranslationUnit

SizesLike = int | FormulaLike | Sequence[int | FormulaLike]

_CUDA_FUNCTION = re.compile(r"[^\W\d][\w:]*(<[^\n;{}]*>)?")
_CUDA_VARIABLE = re.compile(r"[^\W\d][\w:]*")


class DeviceOptions(KernelOptions, total=False):
    args: Args
    reference: Callable[..., Any] | None
    flags: str | Sequence[str | os.PathLike[str]] | None
    problem_size: SizesLike | None
    grid_divisors: SizesLike | None
    device: discovery.DeviceSelector
    flush_l2: bool


class DeviceKernel(CheckedTask):
    """All that the two tasks share. They differ only in their keywords for a launch's sizes."""

    api: ClassVar[str]
    keywords = tuple(DeviceOptions.__annotations__)

    def __init__(
        self,
        source: str | os.PathLike[str],
        function: str,
        space: SpaceLike,
        sizes: Mapping[str, SizesLike | None],
        constants: Mapping[str, Any],
        **options: Unpack[DeviceOptions],
    ) -> None:
        """`sizes` has the API's own keywords for the grid, the block and the shared memory."""
        flags, selector = options.pop("flags", None), options.pop("device", None)
        problem, divisors = options.pop("problem_size", None), options.pop("grid_divisors", None)
        self._flush = bool(options.pop("flush_l2", True))
        args, reference = options.pop("args", ()), options.pop("reference", None)
        super().__init__(space, function, args, reference, **options)  # type: ignore[misc]
        require_macros(self.space, self.name)
        if not callable(args):
            from aiotune.tasks.device.parameters import describe

            for index, value in enumerate(args):
                if not isinstance(value, Out | InOut):
                    describe(value, f"{self.name}: args[{index}]")  # It refuses other types.
        self._source = CSource(source)
        self._function = function
        self._flags = read_words(flags or (), f"{self.name}: flags")
        self._selector = discovery.require_selector(selector)
        self._constants = constants
        (outer, extent), (inner, block), (memory, shared) = sizes.items()
        if (extent is None) == (problem is None):
            raise InputError(f"{self.name}: give either {outer}= or problem_size=.")
        if divisors is not None and (problem is None or block is None):
            raise InputError(f"{self.name}: grid_divisors goes with problem_size and {inner}.")
        self._geometry = LaunchGeometry(
            self._sizes("problem_size", problem) if extent is None else self._sizes(outer, extent),
            None if block is None else self._sizes(inner, block),
            None if divisors is None else self._sizes("grid_divisors", divisors),
            self._sizes(memory, () if shared is None else shared, dimensions=False),
            self.workload,
        )

    def header(self, config: Mapping[str, Any]) -> str:
        """`config` as a header, with the macros that it was built with."""
        return c_header(self.name, self._require_valid(config))

    def files(self) -> list[Path]:
        find = self._source.files
        return self._once("files", lambda: find(self.space, self._flags, on_device=True))

    def plan(self) -> Plan:
        from aiotune.tasks.device.builder import DeviceBuilder
        from aiotune.tasks.device.harness import DeviceHarness

        found = self._once("devices", self._find_devices)
        unit, built_from = self._once("sources", self._translation_unit)
        flush = self._flush and found[0].kind != "cpu"
        options = parent_of(self)._geometry, dict(self._constants), flush
        fingerprint = {
            **built_from,
            "options": self._once("options", lambda: digest(options)),
            **self._fingerprint(),
        }
        compile_key = self._once("compile key", lambda: digest((unit, built_from, found[0])))
        geometry = dataclasses.replace(self._geometry, workload=self.workload)
        # An artifact holds its launch, so workloads share one only if their launches are the same.
        named = {name: self.workload[name] for name in self._names_in_sizes & self.workload.keys()}
        plan = self._plan_with_builder(
            fingerprint,
            DeviceHarness(self._check_spec(), found, self._constants, flush),
            DeviceBuilder(unit, geometry, found[0], self._origin),
            canonical([compile_key, fingerprint["options"], named]),
            compile_key=compile_key,
            baseline=self._baseline,
        )
        return discovery.with_devices(plan, found)

    @property
    def _names_in_sizes(self) -> set[str]:
        geometry = self._geometry
        sizes = filter(None, (geometry.outer, geometry.block, geometry.divisors, geometry.shared))
        formulas = (part for each in sizes for part in each.parts if isinstance(part, Formula))
        return {name for formula in formulas for name in formula.names}

    def _find_devices(self) -> Sequence[Device]:
        found = discovery.find(self.api, self._selector)
        if found[0].unsupported_reason is not None:
            raise InputError(f"Cannot compile for {found[0].name}: {found[0].unsupported_reason}")
        on_cpu = found[0].kind == "cpu"
        if not on_cpu and self._scoring.reads("memory"):
            raise InputError("memory is the host's, so it says nothing of a kernel on a device.")
        if not on_cpu and self._scoring.reads("energy") and self._meter is None:
            where = advice("", " Only a task in Python can have one.", origin=self._origin)
            raise InputError(
                "A device's energy needs energy_meter=, a function that returns the joules so "
                f"far.{where}"
            )
        return found

    def _translation_unit(self) -> tuple["TranslationUnit", dict[str, str]]:
        """Return what is compiled, and the digests of its sources and flags."""
        from aiotune.tasks.device.backend import TranslationUnit

        text = self._source.read()
        included = self._source.dependencies(text, self.space, self._flags, on_device=True)
        indices = {
            name: data if isinstance(data, int) else None for name, data in self._constants.items()
        }
        unit = TranslationUnit(text, self._source.path, self._function, self._flags, indices)
        return unit, {
            "source": digest((text, [*included.values()], self._function)),
            "flags": digest(self._flags),
        }

    def _sizes(self, keyword: str, given: Any, *, dimensions: bool = True) -> Sizes:
        what, known = f"{self.name}: {keyword}", [*self.space.knobs, *self._entries.values]
        listed = list(given) if isinstance(given, list | tuple) else [given]
        if dimensions and not 1 <= len(listed) <= 3:
            raise InputError(f"{what} has 1 to 3 dimensions, not {len(listed)}.")
        parts: list[int | Formula] = []
        for size in listed:
            if isinstance(size, numbers.Integral) and not isinstance(size, bool):
                if int(size) < (1 if dimensions else 0):
                    raise InputError(f"{what} cannot be {size}.")
                parts.append(int(size))
                continue
            parts.append(formula := Formula(size, f"{what}, if it is no whole number,"))
            if unknown := [name for name in formula.names if name not in known]:
                raise InputError(
                    f"{what} uses {unknown[0]!r}, which is no knob, and not in workload."
                    f"{did_you_mean(unknown[0], known)}"
                )
        return Sizes(keyword, parts)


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


class CudaKernel(DeviceKernel):
    """Builds `source` once per config, with the knobs as macros, and times `function` by events.

    Sizes are numbers, or expressions over the knobs. In place of `grid`, `problem_size` is covered
    by blocks that each take `grid_divisors` of it (by default `block`). `shared_memory` is the
    bytes of dynamic shared memory. `constant_memory` maps the names of `__constant__` variables to
    arrays, or to indices in `args`.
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
        if not isinstance(function, str) or not _CUDA_FUNCTION.fullmatch(function):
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
        is_index = type(value) is int and value >= 0
        if not (isinstance(name, str) and _CUDA_VARIABLE.fullmatch(name) and (is_data or is_index)):
            raise InputError(
                f"constant_memory[{name!r}] must be a variable's NumPy array, or its place in args."
            )
    return dict(given or {})
