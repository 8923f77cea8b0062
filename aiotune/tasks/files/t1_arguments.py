"""Reads a T1 file's `Arguments` and `ReferenceArguments`. Unlike `t1`, it imports NumPy."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from aiotune.space.space import Space
from aiotune.tasks.files import arguments
from aiotune.tasks.files.arguments import ArgumentSpec, ArraySpec, ReferenceSpec, Uniform
from aiotune.tasks.files.located_value import LocatedTable
from aiotune.tasks.files.task_file import with_constants

_FILL = ("Name", "FillType", "FillValue", "DataSource", "RandomSeed")
_KEYS = (*_FILL, "Type", "TypeSize", "Size", "MemoryType", "MemType", "AccessType", "Output")
_ANSWER_KEYS = (*_FILL, "TargetName", "ValidationMethod", "ValidationThreshold")
_TOLERANCES = {
    "AbsoluteDifference": "atol",
    "SideBySideComparison": "atol",
    "SideBySideRelativeComparison": "rtol",
}
_TYPES = {
    f"{sign}int{bits}": (f"{sign}int{bits}", 1) for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_TYPES |= {"bool": ("bool", 1), "int": ("int32", 1), "uint": ("uint32", 1), "custom": ("uint8", 1)}
_TYPES |= {
    f"{name}{lanes if lanes > 1 else ''}": (dtype, lanes)
    for name, dtype in (("half", "float16"), ("float", "float32"), ("double", "float64"))
    for lanes in (1, 2, 4, 8, 16)
}


def read_arguments(
    kernel: LocatedTable, language: str, space: Space, constants: Mapping[str, Any]
) -> dict[str, Any]:
    """A task's keywords for its arguments, their memory and their check."""
    names = {**constants, **space.knobs}  # In a size, a knob stands for the list of its values.
    listed = [item.table(_KEYS, lenient=True) for item in kernel.items_of("Arguments")]
    answers = _answers(kernel, listed)
    outputs = (i for i, keys in enumerate(listed) if "Output" in keys and keys["Output"].number({}))
    checked = {*answers} or {*outputs}
    given: list[Any] = []
    expected, local, symbols = [], [], {}
    for index, keys in enumerate(listed):
        memory = keys["MemoryType"].choice(["Scalar", "Vector", "Local", "Symbol"])
        if memory == "Local":
            local.append(_local_bytes(keys, space, constants))
            continue
        constant = memory == "Symbol" or ("MemType" in keys and keys["MemType"].value == "Constant")
        if constant:
            symbols[keys["Name"].text()] = len(given)
        with keys.entry.locate_errors():
            if memory == "Scalar":
                given.append(_scalar(keys, names))
                continue
            dtype, lanes = _type(keys)
            size = keys["Size"].count(names) if "Size" in keys else 1
            if memory == "Vector" and "Size" not in keys:
                raise keys.entry.error(f"{keys.entry.label} is a Vector, so it needs a Size.")
            role = "inout" if index in checked else "in"
            if role == "in" and not constant and _is_written(keys):
                role = "scratch" if checked else "inout"
            given.append(array := ArraySpec((size * lanes,), dtype, _fill(keys, dtype), role))
        if index in answers:
            with answers[index].entry.locate_errors():
                expected.append(dataclasses.replace(array, fill=_fill(answers[index], dtype)))
    keywords: dict[str, Any] = {"args": ArgumentSpec(given, {})}
    if answers:
        keywords["reference"] = ReferenceSpec([None] * len(given), expected, {})
        keywords |= _tolerances([*answers.values()])
    if language == "OpenCL":
        return keywords | {"local_memory": local}
    shared = [kernel["SharedMemory"].count(constants)] if "SharedMemory" in kernel else []
    return keywords | {"shared_memory": [*shared, *local], "constant_memory": symbols}


def _type(keys: LocatedTable) -> tuple[str, int]:
    """An element's NumPy type, and how many of those it holds, as 4 for `float4`."""
    name = keys["Type"].choice(_TYPES)
    return ("uint8", keys["TypeSize"].count({})) if name == "custom" else _TYPES[name]


def _is_written(keys: LocatedTable) -> bool:
    access = ("ReadOnly", "WriteOnly", "ReadWrite")
    return "AccessType" not in keys or keys["AccessType"].choice(access) != "ReadOnly"


def _local_bytes(keys: LocatedTable, space: Space, constants: Mapping[str, Any]) -> int | str:
    """Local memory is given at each launch, so its size may also follow the config."""
    dtype, lanes = _type(keys)
    size, each = keys["Size"], np.dtype(dtype).itemsize * lanes
    if isinstance(size.value, str) and not re.search(r"\b(max|min)\(\s*\w+\s*\)", size.value):
        return f"({with_constants(size, constants)}\n) * {each}"
    return size.count({**constants, **space.knobs}) * each


def _scalar(keys: LocatedTable, names: Mapping[str, Any]) -> Any:
    dtype, lanes = _type(keys)
    value = arguments.scalar(keys["FillValue"].number(names), dtype)
    if not 1 <= lanes <= 4096:
        raise keys["TypeSize"].must_be("from 1 to 4096")
    return value if lanes == 1 else np.void(value.tobytes() * lanes)


def _fill(keys: LocatedTable, dtype: str) -> Any:
    kinds = ("Constant", "Random", "Generator", "BinaryRaw")
    kind = keys["FillType"].choice(kinds) if "FillType" in keys else "Constant"
    if kind == "Generator":
        return arguments.read_expression(keys["DataSource"], [arguments.INDEX])
    if kind == "BinaryRaw":
        return arguments.read_data(keys["DataSource"].file(), dtype)
    value = keys["FillValue"].number({}) if "FillValue" in keys else 0
    if kind == "Constant":
        return value
    seed = keys["RandomSeed"].count({}) if "RandomSeed" in keys else None
    if not value:
        return dataclasses.replace(Uniform.default_for(dtype), seed=seed)
    return Uniform(min(value, 0), max(value, 0), seed)


def _answers(kernel: LocatedTable, listed: list[LocatedTable]) -> dict[int, LocatedTable]:
    """The `ReferenceArguments`, by the index of the argument that each is for."""
    indices = {
        keys["Name"].text(): index
        for index, keys in enumerate(listed)
        if "Name" in keys and str(keys["MemoryType"].value).casefold() == "vector"
    }
    entries = kernel.items_of("ReferenceArguments")
    answers = [entry.table(_ANSWER_KEYS, lenient=True) for entry in entries]
    return {indices[keys["TargetName"].choice(indices)]: keys for keys in answers}


def _tolerances(answers: list[LocatedTable]) -> dict[str, float]:
    """A task has a single `rtol` and `atol`, so each is the loosest that any answer gives."""
    found: dict[str, float] = {}
    for keys in (keys for keys in answers if "ValidationThreshold" in keys):
        method = keys.get("ValidationMethod")
        word = _TOLERANCES[method.choice(_TOLERANCES)] if method else "atol"
        found[word] = max(found.get(word, 0), keys["ValidationThreshold"].number({}))
    return {"rtol": 0, "atol": 0} | found if found else {}
