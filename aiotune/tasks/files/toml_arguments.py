"""Reads a TOML task's `args` and `reference`. It is apart from `toml` as it imports NumPy."""

from collections.abc import Mapping
from typing import Any

from aiotune.tasks.files import arguments
from aiotune.tasks.files.arguments import ArgumentSpec, ArraySpec, ReferenceSpec, Uniform
from aiotune.tasks.files.located_value import LocatedTable, LocatedValue

_KEYS = ("name", "type", "shape", "role", "fill", "range", "file", "value")
_NUMPY_TYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64"
_TYPES = {name: name for name in [*_NUMPY_TYPES.split(), "complex64", "complex128"]}
_TYPES |= {"half": "float16", "float": "float32", "double": "float64", "int": "int32"}
_TYPES |= {"uint": "uint32"}


def read_arguments(task: LocatedTable, constants: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords `args` and `reference`, and `constant_memory` if the task has it."""
    given, names = [], []
    for entry in task.items_of("args"):
        is_table = isinstance(entry.value, dict)
        keys = entry.table(_KEYS) if is_table else LocatedTable(entry, {"value": entry})
        name = keys["name"].text() if "name" in keys else None
        if name and name in names:
            raise entry.error(f"two arguments are named {name!r}.")
        names.append(name)
        with entry.locate_errors():
            given.append(_number(keys, constants) if "value" in keys else _array(keys, constants))
    keywords: dict[str, Any] = {"args": ArgumentSpec(given, constants)}
    if "reference" in task:
        keywords["reference"] = _reference(task["reference"], names, given, constants)
    if "constant_memory" in task:
        known = [*filter(None, names)]
        chosen = [item.choice(known) for item in task["constant_memory"].items()]
        keywords["constant_memory"] = {name: names.index(name) for name in chosen}
    return keywords


def _number(keys: LocatedTable, constants: Mapping[str, Any]) -> Any:
    if stray := [key for key in keys if key not in ("name", "type", "value")]:
        raise keys.entry.error(f"value makes a number, but {stray[0]} is for an array.")
    number = keys["value"].number(constants)
    return arguments.scalar(number, _type(keys)) if "type" in keys else number


def _type(keys: LocatedTable) -> str:
    return _TYPES[keys["type"].choice(_TYPES)]


def _array(keys: LocatedTable, constants: Mapping[str, Any]) -> ArraySpec:
    role = keys["role"].choice(arguments.ROLES) if "role" in keys else "in"
    sources = [key for key in ("fill", "range", "file") if key in keys]
    if len(sources) > 1:
        raise keys.entry.error(f"give {sources[0]} or {sources[1]}, not both.")
    if sources and role == "out":
        raise keys.entry.error(f'an "out" array has no {sources[0]}. Give it the role "inout".')
    shape = tuple(side.count(constants) for side in keys.items_of("shape"))
    if "file" in keys:
        path = keys["file"].file()
        untyped = "type" not in keys and path.suffix.lower() == ".npy"
        data = arguments.read_data(path, "uint8" if untyped else _type(keys))
        dtype = data.dtype.name if untyped else _type(keys)
        return ArraySpec(shape or data.shape, dtype, data, role)
    if not shape:
        raise keys.entry.error(f"{keys.entry.label} needs a shape, or for a number, a value.")
    dtype = _type(keys)
    return ArraySpec(shape, dtype, _fill(keys, dtype, constants), role)


def _fill(keys: LocatedTable, dtype: str, constants: Mapping[str, Any]) -> Any:
    if "range" in keys:
        if len(ends := keys["range"].items()) != 2:
            raise keys["range"].must_be("two numbers, [low, high]")
        return Uniform(ends[0].number(constants), ends[1].number(constants))
    if "fill" not in keys or keys["fill"].value == "random":
        return Uniform.default_for(dtype)
    if isinstance(keys["fill"].value, str):
        return arguments.read_expression(keys["fill"], [arguments.INDEX, *constants])
    return keys["fill"].number(constants)


def _reference(
    entry: LocatedValue, names: list[str | None], given: list[Any], constants: Mapping[str, Any]
) -> ReferenceSpec:
    roles = [getattr(arg, "role", "in") for arg in given]
    inputs = [name for name, role in zip(names, roles, strict=True) if role != "out"]
    outputs = [arg for arg, role in zip(given, roles, strict=True) if role in ("out", "inout")]
    if len(entry.items()) != len(outputs):
        raise entry.error(
            f"reference has {len(entry.items())} answer(s), but {len(outputs)} of args have the "
            'role "out" or "inout".'
        )
    answers: list[arguments.ArrayExpression | ArraySpec] = []
    for answer, output in zip(entry.items(), outputs, strict=True):
        if isinstance(answer.value, dict):
            with answer.locate_errors():
                data = arguments.read_data(answer.table(["file"])["file"].file(), output.dtype)
                answers.append(ArraySpec(output.shape, output.dtype, data))
        else:
            answers.append(arguments.read_expression(answer, [*filter(None, inputs), *constants]))
    return ReferenceSpec(inputs, answers, constants)
