"""`aiotune tasks`."""

import math
from argparse import Namespace
from collections.abc import Iterator, Sequence

from aiotune.cli.output import Line, print_json, print_lines, print_warning
from aiotune.cli.task_source import read_contents
from aiotune.tasks.task import KnobTask, Task
from aiotune.ui import text


def run(flags: Namespace) -> int:
    contents = read_contents(flags)
    if contents.unsupported_reason is not None:
        print_warning(str(contents.unsupported_reason))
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
