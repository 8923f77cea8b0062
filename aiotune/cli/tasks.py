"""`aiotune tasks`."""

from argparse import Namespace
from collections.abc import Iterator, Sequence

from aiotune.cli.loop import run_async
from aiotune.cli.model_flags import board_options, is_model, model_options, refuse_model_flags
from aiotune.cli.output import Line, print_json, print_lines, stdout_to_stderr
from aiotune.cli.taskfile import load_tasks
from aiotune.display import text
from aiotune.tasks.task import Task


def run(flags: Namespace) -> int:
    tasks = read_tasks(flags)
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
    if is_model(flags.file):
        from aiotune.models import extract_tasks

        return run_async(extract_tasks(flags.file, **board_options(flags), **model_options(flags)))
    with stdout_to_stderr():
        tasks = load_tasks(flags.file)
    refuse_model_flags(flags)
    return tasks


def _lines(tasks: Sequence[Task]) -> Iterator[Line]:
    yield [(f"{'':>3}  {'weight':>6}  {'MFLOP':>8}  task", "dim")]
    for number, task in enumerate(tasks):
        flops = text.figure(task.flops / 1e6) if task.flops else "-"
        yield [(f"{number:>3}  {task.weight:>6g}  {flops:>8}  ", ""), (task.name, "bold")]
    total = sum(task.weight * (task.flops or 0) for task in tasks)
    yield [(f"{text.count(len(tasks), 'task')}, {text.figure(total / 1e6)} MFLOP in all", "dim")]
