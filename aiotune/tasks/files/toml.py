"""Reads a TOML task file. Its keys are the keywords of the tasks."""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from aiotune.core import machine
from aiotune.core.jsonvalue import to_json
from aiotune.core.timing import Timing
from aiotune.engine.options import Options, as_tasks
from aiotune.space.knobs import Knob, when
from aiotune.space.space import Space
from aiotune.tasks.c.source import CSource
from aiotune.tasks.c.task import CKernel
from aiotune.tasks.command.task import Command
from aiotune.tasks.device.task import CudaKernel, OpenCLKernel
from aiotune.tasks.files.located_value import LocatedTable, LocatedValue, portable_path
from aiotune.tasks.files.task_file import TaskFile, make_space, read_knob, with_constants
from aiotune.tasks.task import Task

MAX_TASKS = 256
MAX_SHARED = 1 << 20

_COMMON = "kind name space where default workload weight flops objective limits metrics maximize"
_KERNEL = f"{_COMMON} rtol atol source function flags args reference"
_DEVICE = f"{_KERNEL} problem_size grid_divisors device flush_l2"
_COMMAND = f"{_COMMON} rtol atol run build metric env files"
_KINDS: dict[str, tuple[Callable[..., Task], list[str]]] = {
    "c": (CKernel, f"{_KERNEL} compiler language".split()),
    "opencl": (OpenCLKernel, f"{_DEVICE} global_size local_size local_memory".split()),
    "cuda": (CudaKernel, f"{_DEVICE} grid block shared_memory constant_memory".split()),
    "command": (Command, f"{_COMMAND} templates output expect noisy device".split()),
}
_TASK_KEYS = list(dict.fromkeys(key for _, keys in _KINDS.values() for key in keys))
_SUFFIXES = {".cl": "opencl", ".cu": "cuda", ".cuh": "cuda"}
_RUN_KEYS = "trials seconds early_stopping strategy sharing seed build_timeout run_timeout confirm"
_NEVER_KNOBS = ("where", "default", "reference", "workload")
"""Keys of a task that are easily written below `[space]` by mistake."""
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
        with entry.locate_errors():
            as_tasks(tasks)
    with listed.locate_errors():
        return TaskFile(as_tasks(tasks), options)


def _options(entry: LocatedValue) -> dict[str, Any]:
    keys = entry.table([*_RUN_KEYS.split(), *Timing.__annotations__])
    options: dict[str, Any] = {
        key: item.boolean() if key in _SWITCHES else item.value for key, item in keys.items()
    }
    for key, value in options.items():
        with keys[key].locate_errors():
            (Timing if key in Timing.__annotations__ else Options)(**{key: value})
    return options


def _task(keys: LocatedTable) -> Task:
    make, known = _KINDS[kind := _kind(keys)]
    for key in (key for key in keys if key not in known):
        others = " or ".join(name for name, (_, its) in _KINDS.items() if key in its)
        raise keys[key].error(f"{key} is for a task of kind {others}, and this one is {kind}.")
    workload = {}
    if "workload" in keys:
        with keys["workload"].locate_errors():
            workload = to_json(keys["workload"].table().entry.value, "workload")
    space = _space(keys, workload)
    special = ("kind", "space", "where", "args", "reference", "constant_memory")
    keywords = {key: _keyword(key, keys[key], workload) for key in keys if key not in special}
    if "default" in keys:  # TOML has no way to write None.
        unset = {name: None for name, knob in space.knobs.items() if None in knob}
        keywords["default"] = unset | keys["default"].table(space.knobs).entry.value
    if kind == "command":
        keywords["run"] = _keyword("run", keys["run"], workload)
    else:
        from aiotune.tasks.files.toml_arguments import read_arguments  # It imports NumPy.

        keywords |= read_arguments(keys, workload)
        keywords |= {"source": _source(keys["source"]), "function": keys["function"].text()}
    # A command finds its files from the folder that it is made in.
    with keys.entry.locate_errors(keys), contextlib.chdir(keys.entry.document.folder):
        return make(space=space, **keywords)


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
    source = keys["source"].text()
    if kind := _SUFFIXES.get(os.path.splitext(source)[1].lower()):
        return kind
    if "__global__" in source:
        return "cuda"
    return "opencl" if "__kernel" in source else "c"


def _space(keys: LocatedTable, workload: Mapping[str, Any]) -> Space:
    knobs: dict[str, Knob] = {}
    listed = keys["space"].table()
    constants = {name: value for name, value in workload.items() if name not in listed}
    for name, entry in listed.items():
        if name in _NEVER_KNOBS:
            raise entry.error(
                f"here {name} would be a knob. Move it above the heading of the space."
            )
        if not isinstance(entry.value, dict):
            knobs[name] = read_knob(name, entry, workload)
            continue
        parts = entry.table(["values", "when"])
        knobs[name] = read_knob(name, parts["values"], workload)
        if "when" in parts:
            with entry.locate_errors():
                knobs[name] = when(with_constants(parts["when"], constants), knobs[name])
    return make_space(keys["space"], knobs, keys.items_of("where"), workload)


def _keyword(key: str, entry: LocatedValue, workload: Mapping[str, Any]) -> Any:
    """The value of one of a task's keywords. Any not named here is left for the task to check."""
    match key:
        case _ if key in _SWITCHES:
            return entry.boolean()
        case "name" | "objective" | "metric" | "language":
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
