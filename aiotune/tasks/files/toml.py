"""Reads a TOML task file. Its keys are the keywords of the tasks."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiotune.core import machine
from aiotune.core.jsonvalue import to_json
from aiotune.core.timing import Timing
from aiotune.engine.options import Options, as_tasks
from aiotune.space.expression import Expression
from aiotune.space.space import Space
from aiotune.tasks.c.source import CSource, is_file_name, string_values
from aiotune.tasks.c.task import CKernel
from aiotune.tasks.command.task import Command
from aiotune.tasks.device.task import CudaKernel, OpenCLKernel
from aiotune.tasks.files.located_value import (
    LocatedTable,
    LocatedValue,
    portable_path,
)
from aiotune.tasks.files.task_file import TaskFile
from aiotune.tasks.files.toml_space import SpaceReader
from aiotune.tasks.knob_task import KnobTask
from aiotune.tasks.rivals import read_names
from aiotune.tasks.task import Task
from aiotune.tasks.workloads import Workload, read_workloads, require_alike

MAX_TASKS = 256
MAX_SHARED = 1 << 20
_CHARACTERS_PER_STEP = 64

_COMMON = (
    "kind name space where default workload workloads weight flops objective limits metrics "
    "maximize objectives around"
)
_KERNEL = f"{_COMMON} rtol atol source function flags args reference check_args"
_DEVICE = f"{_KERNEL} problem_size grid_divisors device flush_l2"
_COMMAND = f"{_COMMON} rtol atol run build metric env files"
_KINDS: dict[str, tuple[Callable[..., KnobTask], list[str]]] = {
    "c": (CKernel, f"{_KERNEL} compiler language".split()),
    "opencl": (OpenCLKernel, f"{_DEVICE} global_size local_size local_memory".split()),
    "cuda": (CudaKernel, f"{_DEVICE} grid block shared_memory constant_memory".split()),
    "command": (Command, f"{_COMMAND} templates output expect noisy device".split()),
}
_TASK_KEYS = list(dict.fromkeys(key for _, keys in _KINDS.values() for key in keys))
_SUFFIXES = {".cl": "opencl", ".cu": "cuda", ".cuh": "cuda"}
_RUN_KEYS = "trials seconds early_stopping strategy sharing seed build_timeout run_timeout confirm"
_SIZES = "problem_size grid_divisors global_size local_size local_memory grid block shared_memory"
_FOR_EACH = f"source function flags compiler language {_SIZES}".split()
"""The keys that may have a value for each implementation."""
_SWITCHES = ("maximize", "noisy", "flush_l2", "confirm", "flush_cache")


def read_toml(top: LocatedValue) -> TaskFile:
    shared = top.table([*_TASK_KEYS, "task", "tune"])
    options = _options(shared.pop("tune")) if "tune" in shared else {}
    if not shared:
        raise top.error("there is no task in it. `aiotune init` writes an example.")
    if "task" not in shared:
        return TaskFile([_task(shared)], options)
    listed = shared.pop("task")
    if len(listed.items()) > MAX_TASKS:
        raise listed.error(f"a file has at most {MAX_TASKS} tasks.")
    if len(listed.items()) * len(str([entry.value for entry in shared.values()])) > MAX_SHARED:
        raise listed.error(f"the keys that tasks share come to over {MAX_SHARED >> 20} MB in all.")
    tasks: list[Task] = []
    for entry in listed.items():
        tasks.append(_task(LocatedTable(entry, shared | entry.table(_TASK_KEYS))))
        if len(namesakes := [task for task in tasks if task.name == tasks[-1].name]) > 1:
            with entry.locate_errors():
                _charge(entry, sum(len(task.workloads or ()) for task in namesakes))
                as_tasks(namesakes)
    if not tasks:
        raise listed.error("there is nothing to tune: task is empty.")
    return TaskFile(tasks, options)


def _charge(entry: LocatedValue, steps: int) -> None:
    """Count work that is repeated for each workload against the file's limit."""
    try:
        entry.document.budget.spend(steps)
    except ValueError as error:
        raise entry.error(f"there are too many workloads: {error}.") from None


def _options(entry: LocatedValue) -> dict[str, Any]:
    keys = entry.table([*_RUN_KEYS.split(), *Timing.__annotations__])
    options: dict[str, Any] = {
        key: item.boolean() if key in _SWITCHES else item.value for key, item in keys.items()
    }
    for key, value in options.items():
        with keys[key].locate_errors():
            (Timing if key in Timing.__annotations__ else Options)(**{key: value})
    return options


def _task(keys: LocatedTable) -> KnobTask:
    make, known = _KINDS[kind := _kind(keys)]
    for key in (key for key in keys if key not in known):
        others = " or ".join(name for name, (_, its) in _KINDS.items() if key in its)
        raise keys[key].error(f"{key} is for a task of kind {others}, and this one is {kind}.")
    workload = {}
    if "workload" in keys:
        with keys["workload"].locate_errors():
            workload = to_json(keys["workload"].table().entry.value, "workload")
    workloads = _workloads(keys) if "workloads" in keys else []
    entries = workloads[0].keys() if workloads else ()
    names = _implementations(keys)
    reader = SpaceReader(keys, names, workload, entries, _KINDS[kind][1])
    space, whole = reader.read(workload, entries)
    special = {"kind", "space", "where", "args", "reference", "check_args", "constant_memory"}
    by_entries = keys.keys() & ({"flops", "weight"} if workloads else set())
    required = ["run"] if kind == "command" else ["source", "function"]
    plain = [key for key in (*keys, *required) if key not in special and key not in by_entries]
    keywords = {key: _for_each(key, keys[key], workload, names) for key in dict.fromkeys(plain)}
    keywords |= {key: keys[key].value for key in by_entries}
    if "default" in keys:
        keywords["default"] = _default(keys["default"], whole, entries)
    if kind != "command":
        from aiotune.tasks.files import toml_arguments  # It imports NumPy.

        kernel = _reference_kernel(keys, kind, names) if "reference" in keys else None
        rest = {key: item for key, item in keys.items() if key != "reference" or kernel is None}
        keywords |= toml_arguments.read_checking(
            LocatedTable(keys.entry, rest), workload, workloads
        )
        keywords |= {} if kernel is None else {"reference": kernel}
    # A command finds its files from the folder that it is made in.
    with keys.entry.locate_errors(keys), contextlib.chdir(keys.entry.document.folder):
        task = make(space=space, **keywords)
        if workload:
            space, whole = reader.read({}, workload)
            if any(constraint.unbound for constraint in whole.constraints):
                task.unbound_space = make(space=space, **keywords).space if names else whole
    return task


def _implementations(keys: LocatedTable) -> list[str]:
    tables = (keys[key] for key in ("source", "function") if key in keys)
    if (table := next((entry for entry in tables if isinstance(entry.value, dict)), None)) is None:
        return []
    with table.locate_errors():
        return read_names("this task", table.table())


def _for_each(key: str, entry: LocatedValue, workload: Workload, names: Collection[str]) -> Any:
    """A keyword's value, which may be a table with one for each implementation."""
    if names and key in _FOR_EACH and isinstance(entry.value, dict):
        return {name: _keyword(key, item, workload) for name, item in entry.table(names).items()}
    return _keyword(key, entry, workload)


def _reference_kernel(keys: LocatedTable, kind: str, names: Collection[str]) -> Task | str | None:
    """An implementation's name, or the task of another source. None if it lists the answers.

    That source takes from this task the keys that it does not set, as far as they apply to it.
    """
    entry = keys["reference"]
    if isinstance(entry.value, str) and entry.value in names:
        return entry.value
    if isinstance(entry.value, str) and is_file_name(entry.value):
        own = LocatedTable(entry, {"source": entry})
    elif isinstance(entry.value, dict) and "source" in entry.value:
        own = entry.table([*_FOR_EACH, "kind", "space", "where", "default", "device"])
    else:
        return None
    shared = ["function", "workload", "workloads"]
    if _kind(own) == kind:
        shared += [*_FOR_EACH, "device", *(["args", "constant_memory"] * (kind == "cuda"))]
        shared += [] if names or "space" in own else ["space", "where", "default"]
    inherited = {
        key: item
        for key, item in keys.items()
        if key in shared and not (key in _FOR_EACH and isinstance(item.value, dict))
    }
    if "space" not in inherited | own:  # A kernel with no knobs is its own one implementation.
        own["source"] = dataclasses.replace(own["source"], value={"reference": own["source"].value})
    return _task(LocatedTable(entry, inherited | own))


def _workloads(keys: LocatedTable) -> list[Workload]:
    listed = keys["workloads"]
    if "workload" in keys:
        raise listed.error("give workload or workloads, not both.")
    if not isinstance(listed.value, list):
        raise listed.must_be("a list of tables, such as [{ n = 64 }, { n = 256 }]")
    # This text is read again for each workload.
    repeated = [
        keys[key].value for key in ("args", "reference", "check_args", "where") if key in keys
    ]
    amounts = [keys[key].value for key in ("flops", "weight") if key in keys]
    text = str([*repeated, *(amount for amount in amounts if isinstance(amount, str))])
    _charge(listed, len(listed.value) * (1 + len(text) // _CHARACTERS_PER_STEP))
    tables = [item.table().entry.value for item in listed.items()]
    with listed.locate_errors():
        workloads = read_workloads("this task", tables)
        require_alike("this task", workloads[:1], keys["space"].table() if "space" in keys else ())
    return workloads


def _default(entry: LocatedValue, space: Space, entries: Collection[str]) -> Any:
    """With workloads, text for a knob that has no text among its values is an expression."""
    given = entry.table(space.knobs)
    # TOML has no way to write None.
    values = {name: None for name, knob in space.knobs.items() if None in knob} | entry.value
    expressions = {}
    for name, item in given.items() if entries else ():
        if isinstance(item.value, str) and not string_values(space.knobs[name]):
            with item.locate_errors():
                expressions[name] = Expression(item.text())
            item.require_names(expressions[name], entries)
    return _DefaultByWorkload(values, expressions) if expressions else values


@dataclass(frozen=True)
class _DefaultByWorkload:
    values: Mapping[str, Any]
    expressions: Mapping[str, Expression]

    def __call__(self, /, **entries: Any) -> dict[str, Any]:
        return {**self.values, **{name: get(entries) for name, get in self.expressions.items()}}


def _kind(keys: LocatedTable) -> str:
    if "kind" in keys:
        return keys["kind"].choice(_KINDS)
    if "run" in keys or "build" in keys:
        return "command"
    if "source" not in keys:
        raise keys.entry.error(
            "a task needs `source`, for a kernel, or `run`, for a command. A key belongs to the "
            "latest [heading] above it."
        )
    first = keys["source"]
    if isinstance(first.value, dict) and first.value:
        first = next(iter(first.table().values()))
    source = first.text()
    if kind := _SUFFIXES.get(os.path.splitext(source)[1].lower()):
        return kind
    if "__global__" in source:
        return "cuda"
    return "opencl" if "__kernel" in source else "c"


def _keyword(key: str, entry: LocatedValue, workload: Mapping[str, Any]) -> Any:
    """The value of one of a task's keywords. Any not named here is left for the task to check."""
    match key:
        case _ if key in _SWITCHES:
            return entry.boolean()
        case "source":
            return _source(entry)
        case "name" | "function" | "objective" | "metric" | "language":
            return entry.text()
        case "flops" | "weight":
            return entry.number(workload)
        case "limits":
            return entry.texts()
        case "flags" | "compiler":
            return entry.document.resolve_flag_paths(_words(entry))
        case "run" | "build":
            return _command(entry)
        case "output":
            return portable_path(entry.text())
        case "templates" if isinstance(entry.value, dict):
            return {name: _text_or_file(item) for name, item in entry.table().items()}
        case "files" | "templates":
            return [portable_path(path) for path in entry.texts()]
        case "expect":
            return _text_or_file(entry)
    return entry.value


def _words(entry: LocatedValue) -> list[str]:
    if isinstance(entry.value, list):
        return entry.texts()
    try:
        return machine.shell_words(entry.text())
    except ValueError:
        raise entry.must_be("a list of words") from None


def _command(entry: LocatedValue) -> Any:
    """An argument is changed only if it is the Windows spelling of a file that is there."""
    if isinstance(entry.value, list):
        return [_command(item) for item in entry.items()]
    if isinstance(entry.value, str):
        word, folder = entry.text(), entry.document.folder
        if not os.path.exists(folder / word) and os.path.isfile(folder / portable_path(word)):
            return portable_path(word)
    return entry.value


def _source(entry: LocatedValue) -> str | Path:
    if "{" in entry.text():
        return entry.text()
    with entry.locate_errors():
        CSource(entry.file())
    return entry.file()


def _text_or_file(entry: LocatedValue) -> str | Path:
    return entry.table(["file"])["file"].file() if isinstance(entry.value, dict) else entry.text()
