"""Reads a T1 file: the description of a tuning problem that Kernel Tuner and KTT share."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, to_json
from aiotune.space.expression import Expression
from aiotune.space.knobs import Knob
from aiotune.space.space import Space, require_config
from aiotune.tasks.c.source import CSource
from aiotune.tasks.device import discovery
from aiotune.tasks.device.task import CudaKernel, OpenCLKernel
from aiotune.tasks.files.located_value import Entry, Table, portable
from aiotune.tasks.files.spaces import (
    anchor_flags,
    make_space,
    read_knob,
    require_names,
    with_constants,
)
from aiotune.tasks.files.t1_search import read_search
from aiotune.tasks.files.task_file import TaskFile

_TOP = ("ConfigurationSpace", "KernelSpecification", "Search", "Budget", "BenchmarkConfig")
_KERNEL = (
    *("Language", "KernelName", "KernelFile", "CompilerOptions", "Device", "SharedMemory"),
    *("GlobalSizeType", "GlobalSize", "LocalSize", "ProblemSize", "GridDivX", "GridDivY"),
    *("GridDivZ", "Arguments", "ReferenceArguments"),
)
_GRID_SIZES = {"CUDA": "gridDim.{axis}", "OpenCL": "get_num_groups({at})"}


def read_t1(entry: Entry) -> TaskFile:
    top = entry.table(_TOP, more=True)
    if not top.keys() & _TOP[:2]:
        raise entry.error(
            "it has no ConfigurationSpace, so it is no T1 file. Results, such as a cache or a T4 "
            "file, are read by `aiotune import`."
        )
    kernel = top["KernelSpecification"].table(_KERNEL, more=True)
    language = kernel["Language"].choice(["CUDA", "OpenCL"])
    constants, notes = _constants(top, kernel), list[str]()
    space, default = _space(top["ConfigurationSpace"], constants, notes)
    constants = {name: value for name, value in constants.items() if name not in space.knobs}
    keywords = _launch(kernel, language, space, constants)
    block = keywords["block" if language == "CUDA" else "local_size"]
    from aiotune.tasks.files.t1_arguments import read_arguments  # NumPy would delay a refusal.

    keywords |= read_arguments(kernel, language, space, constants)
    if "ProblemSize" in constants:
        keywords["workload"] = {"problem_size": constants["ProblemSize"]}
    if "Device" in kernel:
        keywords["device"] = _device(kernel["Device"], language.lower(), notes)
    source, obstacle = _source(kernel["KernelFile"])
    words = [word for one in kernel.items_of("CompilerOptions") for word in one.text().split()]
    function = kernel["KernelName"].text()
    with kernel["KernelFile"].blame():
        flags = [*anchor_flags(words, entry.document), *_macros(source, language, space, block)]
    with kernel.entry.blame({"function": kernel["KernelName"]}):
        make = CudaKernel if language == "CUDA" else OpenCLKernel
        task = make(source, function, space, default=default, flags=flags, **keywords)
    return TaskFile([task], read_search(top, space, notes), notes, obstacle)


def _constants(top: Table, kernel: Table) -> dict[str, Any]:
    found = dict(top["BenchmarkConfig"].table()) if "BenchmarkConfig" in top else {}
    constants = {}
    for name, entry in found.items():
        with entry.blame():
            constants[name] = to_json(entry.value, name)
    if "ProblemSize" in kernel:
        sizes = [_size(one, constants) for one in kernel["ProblemSize"].items()]
        several = isinstance(kernel["ProblemSize"].value, list)
        constants["ProblemSize"] = sizes if several else sizes[0]
    return constants


def _size(entry: Entry, constants: Mapping[str, Any]) -> int | str:
    """A number, however it is spelt; or an expression over the knobs."""
    if not isinstance(entry.value, str) or entry.value.strip().isdecimal():
        return entry.count({})
    return with_constants(entry, constants)


def _space(
    entry: Entry, constants: Mapping[str, Any], notes: list[str]
) -> tuple[Space, Config | None]:
    parts = entry.table(["TuningParameters", "Conditions"], more=True)
    knobs: dict[str, Knob] = {}
    defaults: Config = {}
    for one in parts["TuningParameters"].items():
        keys = one.table(["Name", "Type", "Values", "Default"], more=True)
        if (name := keys["Name"].text().strip()) in knobs:
            raise keys["Name"].error(f"two parameters are named {name!r}.")
        knobs[name] = read_knob(name, keys["Values"], {"true": True, "false": False, **constants})
        if listed := keys.items_of("Default"):
            defaults[name] = listed[0].value
    rules = [
        one.table(["Expression", "Parameters"], more=True)["Expression"]
        for one in parts.items_of("Conditions")
    ]
    space = make_space(entry, knobs, rules, constants)
    try:
        return space, _default(space, defaults) if defaults else None
    except InputError as error:
        notes.append(f"{error} So the file's defaults are not measured.")
        return space, None


def _default(space: Space, given: Config) -> Config:
    """Other tuners never run it, so files hold defaults that cannot be run."""
    config = {}
    for name, knob in space.knobs.items():
        if knob.size == 1:
            config[name] = knob[0]
        elif name in given:
            value = to_json(given[name], f"The default of {name}")
            number = isinstance(value, int | float) and abs(value) < 2**53 and value % 1 == 0
            spellings = [value, int(value), float(value), bool(value)] if number else [value]
            if not (found := [one for one in spellings if one == value and one in knob]):
                raise InputError(f"The default of {name}, {value!r}, is not among its values.")
            config[name] = found[0]
    return require_config(space, config, "The default")


def _launch(
    kernel: Table, language: str, space: Space, constants: Mapping[str, Any]
) -> dict[str, Any]:
    def size(entry: Entry) -> str:
        text = str(_size(entry, constants))
        with entry.blame():
            require_names(entry, Expression(text), space.knobs)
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
        problem = [size(one) for one in kernel["ProblemSize"].items()]
        return inner | {"problem_size": problem, "grid_divisors": divisors}
    style = kernel.get("GlobalSizeType", kernel["Language"]).choice(["CUDA", "OpenCL", "Vulkan"])
    outer = sizes("GlobalSize")
    if language == "CUDA":
        return inner | {"problem_size" if style == "OpenCL" else "grid": outer}
    return inner | {"global_size": outer if style == "OpenCL" else [*map(product, outer, block)]}


def _source(entry: Entry) -> tuple[Path | str, InputError | None]:
    """Kernel Tuner also looks in the current folder, and in the one above the file."""
    name = portable(entry.text())
    for path in (entry.file(), Path(name).absolute(), entry.document.folder.parent / name):
        if os.path.isfile(path):
            return path, None
    missing = entry.error(f"tuning needs the kernel, but {entry.file()} does not exist.")
    return "#error The kernel's file is missing\n", missing


def _macros(source: Path | str, language: str, space: Space, block: list[str]) -> list[str]:
    """Those that Kernel Tuner defines beside the knobs, if the kernel relies on them."""
    text = CSource(source).read().decode(errors="replace")
    macros = {}
    for at, axis in enumerate("xyz"):
        macros[f"grid_size_{axis}"] = _GRID_SIZES[language].format(axis=axis, at=at)
        if block[at].isdigit() or block[at].isidentifier():
            macros[f"block_size_{axis}"] = block[at]
    return ["-Dkernel_tuner=1"] + [
        f"-D{name}={value}"
        for name, value in macros.items()
        if name not in space.knobs and name in text and not re.search(rf"\bint\s+{name}\b", text)
    ]


def _device(entry: Entry, api: str, notes: list[str]) -> discovery.Wish:
    """A file names its author's device, which need not be here."""
    keys = entry.table(["Name", "DeviceId", "PlatformId"], more=True)
    wish: discovery.Wish = keys["Name"].text().strip() if "Name" in keys else None
    if not wish and "DeviceId" in keys:
        wish = keys["DeviceId"].count({})
    if wish in (None, ""):
        return None
    try:
        discovery.find(api, wish)
    except InputError:
        notes.append(f"The file's device, {wish!r}, is not here. So the first GPU is used, if any.")
        return None
    return wish
