"""`aiotune tasks`: lists the tasks of a file or a model, numbered for `tune --tasks`."""

import math
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator, Sequence

import aiotune as at
from aiotune.cli.console import Line, print_result, print_warning
from aiotune.cli.flags import add_model_flags, add_task_file
from aiotune.ui import text


def add_flags(command: ArgumentParser) -> None:
    add_task_file(command)
    add_model_flags(command)


def run(flags: Namespace) -> int:
    from aiotune.cli.inputs import load_tasks
    from aiotune.engine.options import as_tasks

    task_file = load_tasks(flags, runnable=False)
    if task_file.unsupported_reason is not None:
        print_warning(str(task_file.unsupported_reason))
    tasks = as_tasks(task_file.tasks)
    fields = ("name", "weight", "workload")
    document = [
        {key: getattr(task, key) for key in fields} | {"flops": task.flops or 0} for task in tasks
    ]
    print_result(flags, document, _lines(tasks))
    return 0


def _lines(tasks: Sequence["at.Task"]) -> Iterator[Line]:
    yield [(f"{'':>3}  {'weight':>6}  {'MFLOP':>8}  task", "dim")]
    workloads = Counter(task.name for task in tasks)
    sizes_shown: dict[str, str] = {}
    for number, task in enumerate(tasks):
        flops = text.figure(task.flops / 1e6) if task.flops else "-"
        figures = f"{number:>3}  {task.weight:>6g}  {flops:>8}  "
        workload = text.with_workload("", task.workload if workloads[task.name] > 1 else {})
        size = _space_size(task)
        shown = "" if sizes_shown.get(task.name) == size else size
        sizes_shown[task.name] = size
        yield [(figures, ""), (task.name, "bold"), (workload, ""), (shown, "dim")]
    total = sum(task.weight * (task.flops or 0) for task in tasks)
    work = f", {text.figure(total / 1e6)} MFLOP in all" if total else ""
    members = f", {len(tasks):,} workloads" if len(tasks) > len(workloads) else ""
    yield [(f"{text.count(len(workloads), 'task')}{members}{work}", "dim")]
    if sizes := getattr(tasks[0], "model_sizes", None):
        yield [(f"Open sizes: {sizes}. A weight is the calls in an average inference.", "dim")]


def _space_size(task: "at.Task") -> str:
    from aiotune.tasks.knob_task import KnobTask

    if not isinstance(task, KnobTask):
        return ""
    space = task.space
    if ranges := sum(knob.continuous for knob in space.knobs.values()):
        return f"  {text.count(len(space.knobs), 'knob')}, {ranges} continuous"
    size = f"{space.size:,}" if space.size < 10**12 else f"over 1e{int(math.log10(space.size))}"
    before = " before constraints" if space.constraints else ""
    configs = "configs" if space.size > 1 else "config"
    return f"  {text.count(len(space.knobs), 'knob')}, {size} {configs}{before}"
