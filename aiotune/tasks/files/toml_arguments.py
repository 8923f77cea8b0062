"""Reads a TOML task's `args`, `reference` and `check_args`. Only this part imports NumPy."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.jsonvalue import canonical, show, to_json
from aiotune.core.trial import Failure
from aiotune.space.value_expression import StepBudget
from aiotune.tasks.command.builder import Placeholders
from aiotune.tasks.files import arguments
from aiotune.tasks.files.arguments import ArgumentSpec, ArraySpec, ReferenceSpec, Uniform
from aiotune.tasks.files.located_value import LocatedError, LocatedTable, LocatedValue
from aiotune.tasks.workloads import ByWorkload, Workload

_KEYS = ("name", "type", "shape", "role", "fill", "range", "file", "value")
_NUMPY_TYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64"
_TYPES = {name: name for name in [*_NUMPY_TYPES.split(), "complex64", "complex128"]}
_TYPES |= {"half": "float16", "float": "float32", "double": "float64", "int": "int32"}
_TYPES |= {"uint": "uint32"}
_logger = logging.getLogger("aiotune")

ReadData = Callable[[Path, str], NDArray[Any]]


def read_checking(
    task: LocatedTable, workload: Workload, workloads: Sequence[Workload]
) -> dict[str, Any]:
    """As `read_arguments`, with `check_args`. Each of those is a table of entries, or is `args`."""
    cases, first = task.items_of("check_args"), workloads[0] if workloads else workload
    _warn_of_narrow_ranges(task)
    others = []
    for case in cases:
        if isinstance(case.value, dict) and not first:
            raise case.error(f"{case.label} sets entries, so the task needs a workload.")
        if isinstance(case.value, dict):
            with case.locate_errors():
                others.append(first | to_json(case.table(first).entry.value, case.label))
        elif not isinstance(case.value, list):
            raise case.must_be("a table of entries, such as { n = 1001 }, or a list like args")

    def read(keys: LocatedTable, more: Sequence[Workload] = ()) -> dict[str, Any]:
        if workloads or more:
            return read_by_workload(keys, [*(workloads or [workload]), *more])
        return read_arguments(keys, workload)

    given = [
        case.value
        if isinstance(case.value, dict)
        else read(LocatedTable(case, {"args": case}))["args"]
        for case in cases
    ]
    return read(task, others) | ({"check_args": given} if given else {})


def _warn_of_narrow_ranges(task: LocatedTable) -> None:
    """`range = [0, 1]` is often meant as zeros and ones, but checks a kernel on zeros alone."""
    for entry in task.items_of("args"):
        match entry.value:
            case {"type": str(kind), "range": [int(low), int(high)]} if high == low + 1:
                if kind in _TYPES and np.dtype(_TYPES[kind]).kind in "iub":
                    message = (
                        f"a range leaves out its top, so every element of this array is {low}. "
                        f"For {low} and {high}, write range = [{low}, {high + 1}]."
                    )
                    _logger.warning("%s", entry.error(message))


def read_by_workload(task: LocatedTable, workloads: Sequence[Workload]) -> dict[str, Any]:
    """As `read_arguments`, for a task with these workloads."""
    reader = _WorkloadReader(task, workloads)
    keywords = dict(reader.keywords(workloads[0]))
    for key in keywords.keys() & {"args", "reference"}:
        keywords[key] = ByWorkload(functools.partial(reader.keyword, key))
    return keywords


class _WorkloadReader:
    """Reads the listed workloads' arguments at once, to find errors, and any other's on demand."""

    def __init__(self, task: LocatedTable, workloads: Sequence[Workload]) -> None:
        self._entry, self._keys = task.entry, dict(task)
        self._data: dict[tuple[Path, str], NDArray[Any]] = {}
        self._listed = {canonical(workload): self._read(task, workload) for workload in workloads}

    def keyword(self, key: str, workload: Workload) -> Any:
        return self.keywords(workload)[key]

    def keywords(self, workload: Workload) -> dict[str, Any]:
        if (listed := self._listed.get(canonical(workload))) is not None:
            return listed
        # Any number of workloads may be asked for later, so each has a budget of its own.
        document = dataclasses.replace(self._entry.document, budget=StepBudget())
        keys = {
            key: dataclasses.replace(item, document=document) for key, item in self._keys.items()
        }
        return self._read(LocatedTable(self._entry, keys), workload)

    def _read(self, task: LocatedTable, workload: Workload) -> dict[str, Any]:
        try:
            return read_arguments(task, workload, self._read_data)
        except LocatedError as error:
            raise LocatedError(f"{error} The workload is ({show(workload)}).") from None

    def _read_data(self, path: Path, dtype: str) -> NDArray[Any]:
        if (path, dtype) not in self._data:
            self._data[path, dtype] = arguments.read_data(path, dtype)
        return self._data[path, dtype]


def read_arguments(
    task: LocatedTable, constants: Mapping[str, Any], read_data: ReadData = arguments.read_data
) -> dict[str, Any]:
    """The keywords `args` and `reference`, and `constant_memory` if the task has it."""
    given, names = [], []
    for entry in task.items_of("args"):
        is_table = isinstance(entry.value, dict)
        keys = entry.table(_KEYS) if is_table else LocatedTable(entry, {"value": entry})
        name = keys["name"].text() if "name" in keys else None
        if name and name in names:
            raise entry.error(f"two arguments are named {name!r}.")
        names.append(name)
        keys |= {key: _with_entries(keys[key], constants) for key in keys.keys() & {"type", "file"}}
        with entry.locate_errors():
            is_number = "value" in keys
            given.append(
                _number(keys, constants) if is_number else _array(keys, constants, read_data)
            )
    keywords: dict[str, Any] = {"args": ArgumentSpec(given, constants)}
    if "reference" in task:
        keywords["reference"] = _reference(task["reference"], names, given, constants, read_data)
    if "constant_memory" in task:
        known = [*filter(None, names)]
        chosen = [item.choice(known) for item in task["constant_memory"].items()]
        keywords["constant_memory"] = {name: names.index(name) for name in chosen}
    return keywords


def _with_entries(entry: LocatedValue, constants: Mapping[str, Any]) -> LocatedValue:
    """A type or a path, with its placeholders filled."""
    if not constants or "{" not in entry.text():
        return entry
    try:
        return dataclasses.replace(
            entry, value=Placeholders(constants).fill(entry.text(), constants)
        )
    except Failure as failure:
        raise entry.error(f"{failure}.") from None


def _number(keys: LocatedTable, constants: Mapping[str, Any]) -> Any:
    if stray := [key for key in keys if key not in ("name", "type", "value")]:
        raise keys.entry.error(f"value makes a number, but {stray[0]} is for an array.")
    number = keys["value"].number(constants)
    return arguments.scalar(number, _type(keys)) if "type" in keys else number


def _type(keys: LocatedTable) -> str:
    return _TYPES[keys["type"].choice(_TYPES)]


def _array(keys: LocatedTable, constants: Mapping[str, Any], read_data: ReadData) -> ArraySpec:
    role = keys["role"].choice(arguments.ROLES) if "role" in keys else "in"
    sources = [key for key in ("fill", "range", "file") if key in keys]
    if len(sources) > 1:
        raise keys.entry.error(f"give {sources[0]} or {sources[1]}, not both.")
    if sources and role == "out":
        raise keys.entry.error(f'an "out" array has no {sources[0]}. Give it the role "inout".')
    shape = _shape(keys, constants)
    if "file" in keys:
        path = keys["file"].file()
        untyped = "type" not in keys and path.suffix.lower() == ".npy"
        data = read_data(path, "uint8" if untyped else _type(keys))
        dtype = data.dtype.name if untyped else _type(keys)
        return ArraySpec(shape or data.shape, dtype, data, role)
    if not shape:
        raise keys.entry.error(f"{keys.entry.label} needs a shape, or for a number, a value.")
    dtype = _type(keys)
    return ArraySpec(shape, dtype, _fill(keys, dtype, constants), role)


def _shape(keys: LocatedTable, constants: Mapping[str, Any]) -> tuple[int, ...]:
    sides = keys.items_of("shape")
    if sides and isinstance(keys["shape"].value, str):  # It may give a list, as an entry may.
        sides = dataclasses.replace(sides[0], value=sides[0].evaluate(constants)).items()
    return tuple(side.count(constants) for side in sides)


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
    entry: LocatedValue,
    names: list[str | None],
    given: list[Any],
    constants: Mapping[str, Any],
    read_data: ReadData,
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
                path = _with_entries(answer.table(["file"])["file"], constants).file()
                data = read_data(path, output.dtype)
                answers.append(ArraySpec(output.shape, output.dtype, data))
        else:
            answers.append(arguments.read_expression(answer, [*filter(None, inputs), *constants]))
    return ReferenceSpec(inputs, answers, constants)
