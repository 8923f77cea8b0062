"""`OpenCLKernel` and `CudaKernel`, the tasks that build a kernel and time it on a device."""

import dataclasses
import functools
import itertools
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Unpack

from aiotune.core.advice import advice
from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.jsonvalue import canonical
from aiotune.core.kernel_source import IMPLEMENTATION
from aiotune.measure.arg_roles import InOut, Out
from aiotune.space.expression import Formula, FormulaLike
from aiotune.space.knobs import Knob
from aiotune.tasks.c.builder import c_header
from aiotune.tasks.c.source import CSource, read_words, require_macros
from aiotune.tasks.checked_task import CheckedTask, MakeHarness, Reference
from aiotune.tasks.device import discovery
from aiotune.tasks.device.device import Device
from aiotune.tasks.device.launch import LaunchGeometry, Sizes
from aiotune.tasks.fingerprint import digest
from aiotune.tasks.rival_builder import RivalBuilder
from aiotune.tasks.rivals import (
    ForEach,
    Rivals,
    RivalSpace,
    joint_fingerprint,
    kernel_keywords,
    names_in,
)
from aiotune.tasks.task import Args, KernelOptions, Plan
from aiotune.tasks.workloads import parent_of

if TYPE_CHECKING:
    from aiotune.tasks.device.backend import TranslationUnit

SizesLike = int | FormulaLike | Sequence[int | FormulaLike]

_CUDA_FUNCTION = re.compile(r"[^\W\d][\w:]*(<[^\n;{}]*>)?")
_CUDA_VARIABLE = re.compile(r"[^\W\d][\w:]*")


class DeviceOptions(KernelOptions, total=False):
    args: Args
    reference: Reference | None
    flags: ForEach[str | Sequence[str | os.PathLike[str]] | None]
    problem_size: ForEach[SizesLike | None]
    grid_divisors: ForEach[SizesLike | None]
    device: discovery.DeviceSelector
    flush_l2: bool


class _Unit(NamedTuple):
    """What is compiled, the digests of its sources and flags, and the knobs that those name."""

    unit: "TranslationUnit"
    built_from: dict[str, str]
    knobs: set[str]


class DeviceKernel(CheckedTask):
    """All that the two tasks share. They differ only in their keywords for a launch's sizes.

    `source` may be a dict of rival implementations. `function`, `flags` and each size may then be
    dicts too.
    """

    api: ClassVar[str]
    keywords = tuple(DeviceOptions.__annotations__)
    _function_pattern: ClassVar[re.Pattern[str]]
    _kind_of_kernel: ClassVar[str]
    _source: CSource
    _function: str
    _flags: list[str]
    _selector: discovery.DeviceSelector
    _constants: Mapping[str, Any]
    _geometry: LaunchGeometry

    def __init__(
        self,
        source: ForEach[str | os.PathLike[str]],
        function: ForEach[str],
        space: RivalSpace,
        sizes: Mapping[str, ForEach[SizesLike | None]],
        constants: Mapping[str, Any],
        **options: Unpack[DeviceOptions],
    ) -> None:
        """`sizes` has the API's own keywords for the grid, the block and the shared memory."""
        keywords = {
            "flags": options.pop("flags", None),
            **sizes,
            "problem_size": options.pop("problem_size", None),
            "grid_divisors": options.pop("grid_divisors", None),
        }
        given = kernel_keywords(source, function, space, keywords, options)
        for own in given.values():
            if not isinstance(name := own["function"], str) or not self._function_pattern.fullmatch(
                name
            ):
                raise InputError(
                    f"function must be the name of {self._kind_of_kernel}, not {name!r}."
                )
        first = next(iter(given.values()))["function"]
        label = options.get("name") or first
        sources = {name: CSource(own["source"]) for name, own in given.items()}
        flags = {
            name: read_words(own["flags"] or (), f"{label}: flags") for name, own in given.items()
        }

        def reads(name: str, knobs: Mapping[str, Knob]) -> set[str]:
            in_sizes = names_in(
                [given[name][keyword] for keyword in keywords if keyword != "flags"]
            )
            in_code = sources[name].knobs_named(knobs, [given[name]["function"], *flags[name]])
            return in_code | (in_sizes & knobs.keys())

        selector = options.pop("device", None)
        self._flush = bool(options.pop("flush_l2", True))
        args, reference = options.pop("args", ()), options.pop("reference", None)
        rivals = None if None in given else Rivals(label, given, space, reads, options)
        super().__init__(rivals or space, first, args, reference, **options)  # type: ignore[misc]
        require_macros(self.space, self.name)
        if not callable(args):
            from aiotune.tasks.device.parameters import describe

            for index, value in enumerate(args):
                if not isinstance(value, Out | InOut):
                    describe(value, f"{self.name}: args[{index}]")  # It refuses other types.
        self._set_implementations(
            {
                name: {
                    "_source": sources[name],
                    "_function": own["function"],
                    "_flags": flags[name],
                    "_selector": discovery.require_selector(selector),
                    "_constants": constants,
                    "_geometry": self._read_geometry(own, *sizes),
                }
                for name, own in given.items()
            }
        )

    def _read_geometry(
        self, given: Mapping[str, Any], outer: str, inner: str, memory: str
    ) -> LaunchGeometry:
        extent, block, shared = given[outer], given[inner], given[memory]
        problem, divisors = given["problem_size"], given["grid_divisors"]
        if (extent is None) == (problem is None):
            raise InputError(f"{self.name}: give either {outer}= or problem_size=.")
        if divisors is not None and (problem is None or block is None):
            raise InputError(f"{self.name}: grid_divisors goes with problem_size and {inner}.")
        if block is None and self.api == "cuda":
            raise InputError(f"{self.name}: give block=, the threads in a block.")
        return LaunchGeometry(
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
        def find() -> list[Path]:
            tasks = self._implementations().values()
            own = (task._source.files(task.space, task._flags, on_device=True) for task in tasks)
            return [*dict.fromkeys([*itertools.chain(*own), *CheckedTask.files(self)])]

        return self._once("files", find)

    def _make_plan(self) -> Plan:
        found, units = self._devices, self._units
        builder, built_from = self._build_parts()
        code = [(unit.unit, unit.built_from) for unit in units.values()], [*units], found[0]
        compile_key = self._once("compile key", lambda: digest(code))
        # An artifact holds its launch, so workloads share one only if their launches are the same.
        in_sizes = set().union(*map(_names_in_sizes, self._geometries.values()))
        named = {name: self.workload[name] for name in in_sizes & self.workload.keys()}
        in_code = set().union(*(unit.knobs for unit in units.values()))
        in_code |= {IMPLEMENTATION} if self._rivals else set()
        plan = self._plan_with_builder(
            self._fingerprint(built_from),
            self._make_harness(),
            builder,
            canonical([compile_key, built_from, named]),
            compile_key=compile_key,
            baseline=self._baseline,
            by_binary=self._checks_binaries_alike,
            run_knobs=frozenset(in_sizes & (self.space.knobs.keys() - in_code)),
        )
        return discovery.with_devices(plan, found)

    def _harness_maker(self, *, for_case: bool = False) -> MakeHarness:
        from aiotune.tasks.device.harness import DeviceHarness

        return functools.partial(
            DeviceHarness,
            devices=self._devices,
            constants=self._constants,
            flush=self._flushes,
            geometries=self._geometries if for_case else None,
        )

    def _build_parts(self) -> tuple[Any, dict[str, str]]:
        from aiotune.tasks.device.builder import DeviceBuilder

        units = self._units
        builders = {
            name: DeviceBuilder(units[name].unit, geometry, self._devices[0], self._origin)
            for name, geometry in self._geometries.items()
        }

        def digests() -> dict[str, str]:
            shared = dict(self._constants), self._flushes
            if self._rivals is None:
                options = parent_of(self)._geometry, *shared
                return {**units[None].built_from, "options": digest(options)}
            own = {
                name: units[name].built_from | {"launch": digest(attributes["_geometry"])}
                for name, attributes in self._rivals.attributes.items()
            }
            return {**joint_fingerprint(own), "options": digest(shared)}

        builder = builders[None] if self._rivals is None else RivalBuilder(builders)
        return builder, self._once("digests", digests)

    @property
    def _devices(self) -> Sequence[Device]:
        return self._once("devices", self._find_devices)

    @property
    def _flushes(self) -> bool:
        return self._flush and self._devices[0].kind != "cpu"

    @property
    def _units(self) -> dict[Any, _Unit]:
        def read() -> dict[Any, _Unit]:
            return {name: task._read_unit() for name, task in self._implementations().items()}

        return self._once("sources", read)

    @property
    def _geometries(self) -> dict[Any, LaunchGeometry]:
        """Each implementation's launch, for this workload."""
        own = self._rivals.attributes if self._rivals else {None: {"_geometry": self._geometry}}
        return {
            name: dataclasses.replace(attributes["_geometry"], workload=self.workload)
            for name, attributes in own.items()
        }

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

    def _read_unit(self) -> _Unit:
        from aiotune.tasks.device.backend import TranslationUnit

        text = self._source.read()
        included = self._source.dependencies(text, self.space, self._flags, on_device=True)
        indices = {
            name: data if isinstance(data, int) else None for name, data in self._constants.items()
        }
        unit = TranslationUnit(text, self._source.path, self._function, self._flags, indices)
        built_from = {
            "source": digest((text, [*included.values()], self._function)),
            "flags": digest(self._flags),
        }
        words = [self._function, *self._flags]
        knobs = self._source.knobs_named(self.space.knobs, words, included.values())
        return _Unit(unit, built_from, knobs)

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
    _function_pattern, _kind_of_kernel = re.compile(r"[^\W\d]\w*"), "an OpenCL kernel"

    def __init__(
        self,
        source: ForEach[str | os.PathLike[str]],
        function: ForEach[str],
        space: RivalSpace = None,
        *,
        global_size: ForEach[SizesLike | None] = None,
        local_size: ForEach[SizesLike | None] = None,
        local_memory: ForEach[SizesLike | None] = None,
        **options: Unpack[DeviceOptions],
    ) -> None:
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
    _function_pattern, _kind_of_kernel = _CUDA_FUNCTION, "a CUDA kernel"

    def __init__(
        self,
        source: ForEach[str | os.PathLike[str]],
        function: ForEach[str],
        space: RivalSpace = None,
        *,
        grid: ForEach[SizesLike | None] = None,
        block: ForEach[SizesLike | None] = None,
        shared_memory: ForEach[SizesLike | None] = None,
        constant_memory: Mapping[str, Any] | None = None,
        **options: Unpack[DeviceOptions],
    ) -> None:
        sizes = {"grid": grid, "block": block, "shared_memory": shared_memory}
        super().__init__(source, function, space, sizes, _constants(constant_memory), **options)


def _names_in_sizes(geometry: LaunchGeometry) -> set[str]:
    sizes = filter(None, (geometry.outer, geometry.block, geometry.divisors, geometry.shared))
    formulas = (part for each in sizes for part in each.parts if isinstance(part, Formula))
    return {name for formula in formulas for name in formula.names}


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
