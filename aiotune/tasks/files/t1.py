"""Reads a T1 file: the description of a tuning problem that Kernel Tuner and KTT share."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from random import Random
from typing import Any

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, to_json
from aiotune.engine.options import Options
from aiotune.space.expression import Expression
from aiotune.space.knobs import Knob
from aiotune.space.space import Space, require_config
from aiotune.tasks.c.source import CSource
from aiotune.tasks.device import discovery
from aiotune.tasks.device.task import CudaKernel, OpenCLKernel
from aiotune.tasks.files.located_value import LocatedTable, LocatedValue, portable_path
from aiotune.tasks.files.task_file import TaskFile, make_space, read_knob, with_constants

_TOP = ("ConfigurationSpace", "KernelSpecification", "Search", "Budget", "BenchmarkConfig")
_KERNEL = (
    *("Language", "KernelName", "KernelFile", "CompilerOptions", "Device", "SharedMemory"),
    *("GlobalSizeType", "GlobalSize", "LocalSize", "ProblemSize", "GridDivX", "GridDivY"),
    *("GridDivZ", "Arguments", "ReferenceArguments"),
)
_GRID_SIZES = {"CUDA": "gridDim.{axis}", "OpenCL": "get_num_groups({index})"}
_STRATEGIES = {
    "brute_force": "grid",
    "deterministic": "grid",
    "random": "random",
    "random_sample": "random",
    "genetic_algorithm": "ga",
    "simulated_annealing": "sa",
}
_BUDGETS = {
    "ConfigurationCount": "trials",
    "ConfigurationFraction": "fraction",
    "TuningDuration": "seconds",
}
_ATTRIBUTES = {"max_fevals": "trials", "time_limit": "seconds"}
_MAX_COUNTED = 20_000  # The largest space whose valid configs are counted. A larger one is sampled.
_SAMPLE_SIZE = 2000


def read_t1(entry: LocatedValue) -> TaskFile:
    top = entry.table(_TOP, lenient=True)
    if not top.keys() & {"ConfigurationSpace", "KernelSpecification"}:
        raise entry.error(
            "it has no ConfigurationSpace, so it is no T1 file. Results, such as a cache or a T4 "
            "file, are read by `aiotune import`."
        )
    kernel = top["KernelSpecification"].table(_KERNEL, lenient=True)
    language = kernel["Language"].choice(["CUDA", "OpenCL"])
    constants, notes = _constants(top, kernel), list[str]()
    space, default = _space(top["ConfigurationSpace"], constants, notes)
    constants = {name: value for name, value in constants.items() if name not in space.knobs}
    keywords = _launch_keywords(kernel, language, space, constants)
    block = keywords["block" if language == "CUDA" else "local_size"]
    from aiotune.tasks.files.t1_arguments import read_arguments  # NumPy would delay a refusal.

    keywords |= read_arguments(kernel, language, space, constants)
    if "ProblemSize" in constants:
        keywords["workload"] = {"problem_size": constants["ProblemSize"]}
    if "Device" in kernel:
        keywords["device"] = _device(kernel["Device"], language.lower(), notes)
    source, unsupported_reason = _source(kernel["KernelFile"])
    words = [word for item in kernel.items_of("CompilerOptions") for word in item.text().split()]
    function = kernel["KernelName"].text()
    with kernel["KernelFile"].locate_errors():
        flags = entry.document.resolve_flag_paths(words) + _macros(source, language, space, block)
    with kernel.entry.locate_errors({"function": kernel["KernelName"]}):
        make = CudaKernel if language == "CUDA" else OpenCLKernel
        task = make(source, function, space, default=default, flags=flags, **keywords)
    return TaskFile([task], _read_search(top, space, notes), notes, unsupported_reason)


def _constants(top: LocatedTable, kernel: LocatedTable) -> dict[str, Any]:
    found = dict(top["BenchmarkConfig"].table()) if "BenchmarkConfig" in top else {}
    constants = {}
    for name, entry in found.items():
        with entry.locate_errors():
            constants[name] = to_json(entry.value, name)
    if "ProblemSize" in kernel:
        sizes = [_size(item, constants) for item in kernel["ProblemSize"].items()]
        several = isinstance(kernel["ProblemSize"].value, list)
        constants["ProblemSize"] = sizes if several else sizes[0]
    return constants


def _size(entry: LocatedValue, constants: Mapping[str, Any]) -> int | str:
    """A size as an int, even if it is in quotes; or else as an expression over the knobs."""
    if not isinstance(entry.value, str) or entry.value.strip().isdecimal():
        return entry.count({})
    return with_constants(entry, constants)


def _space(
    entry: LocatedValue, constants: Mapping[str, Any], notes: list[str]
) -> tuple[Space, Config | None]:
    parts = entry.table(["TuningParameters", "Conditions"], lenient=True)
    knobs: dict[str, Knob] = {}
    defaults: Config = {}
    for parameter in parts["TuningParameters"].items():
        keys = parameter.table(["Name", "Type", "Values", "Default"], lenient=True)
        if (name := keys["Name"].text().strip()) in knobs:
            raise keys["Name"].error(f"two parameters are named {name!r}.")
        knobs[name] = read_knob(name, keys["Values"], {"true": True, "false": False, **constants})
        if listed := keys.items_of("Default"):
            defaults[name] = listed[0].value
    rules = [
        condition.table(["Expression", "Parameters"], lenient=True)["Expression"]
        for condition in parts.items_of("Conditions")
    ]
    space = make_space(entry, knobs, rules, constants)
    try:
        return space, _default(space, defaults) if defaults else None
    except InputError as error:
        notes.append(f"{error} So the file's defaults are not measured.")
        return space, None


def _default(space: Space, given: Config) -> Config:
    """The default config, or an `InputError`. Other tuners never run it, so it may be invalid."""
    config = {}
    for name, knob in space.knobs.items():
        if knob.size == 1:
            config[name] = knob[0]
        elif name in given:
            value = to_json(given[name], f"The default of {name}")
            number = isinstance(value, int | float) and abs(value) < 2**53 and value % 1 == 0
            spellings = [value, int(value), float(value), bool(value)] if number else [value]
            if not (found := [form for form in spellings if form == value and form in knob]):
                raise InputError(f"The default of {name}, {value!r}, is not among its values.")
            config[name] = found[0]
    return require_config(space, config, "The default")


def _launch_keywords(
    kernel: LocatedTable, language: str, space: Space, constants: Mapping[str, Any]
) -> dict[str, Any]:
    def size(entry: LocatedValue) -> str:
        text = str(_size(entry, constants))
        with entry.locate_errors():
            entry.require_names(Expression(text), space.knobs)
        return text

    def sizes(key: str) -> list[str]:
        axes = kernel[key].table("XYZ")
        return [size(axes[axis]) if axis in axes or axis == "X" else "1" for axis in "XYZ"]

    def product(*factors: str) -> str:
        return " * ".join(f"({factor}\n)" for factor in factors)

    block = sizes("LocalSize")
    inner = {"block" if language == "CUDA" else "local_size": block}
    if "ProblemSize" in kernel:  # Kernel Tuner then ignores GlobalSize, and its files rely on that.
        divisors = [
            product(*map(size, kernel.items_of(f"GridDiv{axis}"))) or threads
            for axis, threads in zip("XYZ", block, strict=True)
        ]
        problem = [size(item) for item in kernel["ProblemSize"].items()]
        return inner | {"problem_size": problem, "grid_divisors": divisors}
    style = kernel.get("GlobalSizeType", kernel["Language"]).choice(["CUDA", "OpenCL", "Vulkan"])
    outer = sizes("GlobalSize")
    if language == "CUDA":
        return inner | {"problem_size" if style == "OpenCL" else "grid": outer}
    return inner | {"global_size": outer if style == "OpenCL" else [*map(product, outer, block)]}


def _source(entry: LocatedValue) -> tuple[Path | str, InputError | None]:
    """The kernel's path, or a stub and the error if it is missing. Like Kernel Tuner, this also
    looks in the current folder, and in the one above the file."""
    name = portable_path(entry.text())
    for path in (entry.file(), Path(name).absolute(), entry.document.folder.parent / name):
        if os.path.isfile(path):
            return path, None
    missing = entry.error(f"tuning needs the kernel, but {entry.file()} does not exist.")
    return "#error The kernel's file is missing\n", missing


def _macros(source: Path | str, language: str, space: Space, block: list[str]) -> list[str]:
    """The flags for the macros that Kernel Tuner adds to the knobs, if the kernel uses them."""
    text = CSource(source).read().decode(errors="replace")
    macros = {}
    for index, axis in enumerate("xyz"):
        macros[f"grid_size_{axis}"] = _GRID_SIZES[language].format(axis=axis, index=index)
        if block[index].isdigit() or block[index].isidentifier():
            macros[f"block_size_{axis}"] = block[index]
    return ["-Dkernel_tuner=1"] + [
        f"-D{name}={value}"
        for name, value in macros.items()
        if name not in space.knobs and name in text and not re.search(rf"\bint\s+{name}\b", text)
    ]


def _device(entry: LocatedValue, api: str, notes: list[str]) -> discovery.DeviceSelector:
    """The file's device, if this machine has it: a file names the one that its author used."""
    keys = entry.table(["Name", "DeviceId", "PlatformId"], lenient=True)
    selector: discovery.DeviceSelector = keys["Name"].text().strip() if "Name" in keys else None
    if not selector and "DeviceId" in keys:
        selector = keys["DeviceId"].count({})
    if selector in (None, ""):
        return None
    try:
        discovery.find(api, selector)
    except InputError:
        notes.append(
            f"The file's device, {selector!r}, is not here. So the first GPU is used, if any."
        )
        return None
    return selector


def _read_search(top: LocatedTable, space: Space, notes: list[str]) -> dict[str, Any]:
    """The options of `tune` that the file's `Search` and `Budget` stand for."""
    options: dict[str, Any] = {}
    budgets: list[tuple[str, LocatedValue]] = []
    if "Search" in top:
        search = top["Search"].table(["Name", "Attributes"], lenient=True)
        if (name := search["Name"].text()).lower() in _STRATEGIES:
            options["strategy"] = _STRATEGIES[name.lower()]
        else:
            notes.append(f"There is no strategy like {name!r}. So the default one is used.")
        for keys in (item.table() for item in search.items_of("Attributes")):
            if keys["Name"].text() in _ATTRIBUTES:
                budgets.append((_ATTRIBUTES[keys["Name"].text()], keys["Value"]))
    for budget in top.items_of("Budget"):
        keys = budget.table(["Type", "BudgetValue"], lenient=True)
        budgets.append((_BUDGETS[keys["Type"].choice(_BUDGETS)], keys["BudgetValue"]))
    valid = 0
    for kind, entry in budgets:
        amount = entry.count({}) if kind == "trials" else entry.number({})
        with entry.locate_errors():
            if kind == "fraction":
                if not 0 < amount <= 1:
                    raise entry.must_be("above 0 and at most 1")
                valid = valid or _count_valid_configs(space)
                kind, amount = "trials", max(1, math.ceil(round(amount * valid, 6)))
            options[kind] = min(amount, options.get(kind, amount))
            Options(**options)
    return options


def _count_valid_configs(space: Space) -> int:
    """In a large space, this is a Monte Carlo estimate."""
    if not space.constraints:
        return space.size
    if space.size <= _MAX_COUNTED:
        return sum(1 for _ in space)
    rng, knobs = Random(0), space.knobs.items()
    draws = (
        {name: knob[rng.randrange(knob.size)] for name, knob in knobs} for _ in range(_SAMPLE_SIZE)
    )
    return space.size * max(1, sum(draw in space for draw in draws)) // _SAMPLE_SIZE
