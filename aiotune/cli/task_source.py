"""The tasks that a command's FILE and `--tasks` stand for."""

import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from aiotune.cli.flags import DEFAULT_FILE
from aiotune.cli.loop import run_async
from aiotune.cli.model_flags import board_options, is_model, model_options, refuse_model_flags
from aiotune.cli.output import print_warning, stdout_to_stderr
from aiotune.cli.python_file import load_tasks
from aiotune.core.errors import InputError
from aiotune.tasks.files.reader import is_task_file, read_task_file
from aiotune.tasks.files.task_file import TaskFile
from aiotune.tasks.task import Task


def read_tasks(flags: Namespace) -> list[Task]:
    return read_runnable(flags).tasks


def read_runnable(flags: Namespace) -> TaskFile:
    contents = read_contents(flags)
    if contents.unsupported_reason is not None:
        raise contents.unsupported_reason
    return contents


def read_contents(flags: Namespace) -> TaskFile:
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
        return TaskFile(run_async(found))
    with stdout_to_stderr():
        contents = read_task_file(path) if is_task_file(path) else TaskFile(load_tasks(flags.file))
    refuse_model_flags(flags, flags.file)
    for note in contents.notes:
        print_warning(f"{path}: {note}")
    return contents


def select(tasks: Sequence[Task], text: str) -> list[Task]:
    """`all`, or numbers and ranges as `aiotune tasks` lists them: `0,2`, `3-5`, `4-`."""
    if text == "all":
        return list(tasks)
    chosen: set[int] = set()
    for part in text.replace(" ", "").split(","):
        match = re.fullmatch(r"([0-9]{0,9})(-?)([0-9]{0,9})", part)
        if match is None or not (match[1] or match[3]):
            raise InputError(f"Cannot read --tasks {text!r}. Write all, list, 0,2 or 3-5.")
        first = int(match[1] or 0)
        last = int(match[3] or len(tasks) - 1) if match[2] else first
        if not first <= last < len(tasks):
            raise InputError(f"--tasks {part} is not within the tasks, 0 to {len(tasks) - 1}.")
        chosen.update(range(first, last + 1))
    return [tasks[at] for at in sorted(chosen)]
