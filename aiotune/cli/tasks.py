"""`aiotune tasks`."""

import math
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from aiotune.cli.flags import DEFAULT_FILE
from aiotune.cli.loop import run_async
from aiotune.cli.model_flags import board_options, is_model, model_options, refuse_model_flags
from aiotune.cli.output import Line, print_json, print_lines, stdout_to_stderr
from aiotune.cli.taskfile import load_tasks
from aiotune.display import text
from aiotune.errors import InputError
from aiotune.taskfiles.contents import Contents
from aiotune.taskfiles.reader import is_task_file, read_task_file
from aiotune.tasks.task import KnobTask, Task


def run(flags: Namespace) -> int:
    contents = _read(flags)
    if contents.obstacle is not None:
        _warn(str(contents.obstacle))
    tasks = contents.tasks
    if flags.json:
        fields = ("name", "weight", "workload")
        print_json(
            [
                {key: getattr(one, key) for key in fields} | {"flops": one.flops or 0}
                for one in tasks
            ]
        )
    else:
        print_lines(_lines(tasks))
    return 0


def read_tasks(flags: Namespace) -> list[Task]:
    return read_runnable(flags).tasks


def read_runnable(flags: Namespace) -> Contents:
    contents = _read(flags)
    if contents.obstacle is not None:
        raise contents.obstacle
    return contents


def _read(flags: Namespace) -> Contents:
    path = Path(flags.file)
    if flags.file == DEFAULT_FILE and not path.exists():
        raise InputError(
            f"There is no {DEFAULT_FILE} here. Name a FILE, or write a starter with `aiotune init`."
        )
    if path.is_dir() and (path / DEFAULT_FILE).is_file():
        path /= DEFAULT_FILE
    if is_model(flags.file):
        from aiotune.models import extract_tasks

        found = extract_tasks(flags.file, **board_options(flags), **model_options(flags))
        return Contents(run_async(found))
    with stdout_to_stderr():
        contents = read_task_file(path) if is_task_file(path) else Contents(load_tasks(flags.file))
    refuse_model_flags(flags)
    for note in contents.notes:
        _warn(f"{path}: {note}")
    return contents


def _warn(message: str) -> None:
    print(f"warning: {text.printable(message)}", file=sys.stderr)


def _lines(tasks: Sequence[Task]) -> Iterator[Line]:
    yield [(f"{'':>3}  {'weight':>6}  {'MFLOP':>8}  task", "dim")]
    for number, task in enumerate(tasks):
        flops = text.figure(task.flops / 1e6) if task.flops else "-"
        figures = f"{number:>3}  {task.weight:>6g}  {flops:>8}  "
        yield [(figures, ""), (task.name, "bold"), (_extent(task), "dim")]
    total = sum(task.weight * (task.flops or 0) for task in tasks)
    work = f", {text.figure(total / 1e6)} MFLOP in all" if total else ""
    yield [(f"{text.count(len(tasks), 'task')}{work}", "dim")]


def _extent(task: Task) -> str:
    if not isinstance(task, KnobTask):
        return ""
    space = task.space
    size = f"{space.size:,}" if space.size < 10**12 else f"over 1e{int(math.log10(space.size))}"
    before = " before constraints" if space.constraints else ""
    return (
        f"  {text.count(len(space.knobs), 'knob')}, {size} config{'s' * (space.size > 1)}{before}"
    )
