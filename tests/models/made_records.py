"""Writes records for a model's tasks, without measuring anything."""

from pathlib import Path

import aiotune as at
from aiotune.core import machine
from aiotune.records.record import Record, TaskKey


def record(task, *results, folder="r"):
    """Each result is a config and its seconds."""
    fingerprint = task.identity | task.conditions
    key = TaskKey(task.name, task.workload, machine.cpu_name(), fingerprint, flops=task.flops)
    Path(folder).mkdir(exist_ok=True)
    with Path(folder, "made.jsonl").open("a") as file:
        for config, cost in results:
            file.write(Record(key, at.Trial(config, at.Status.OK, cost)).to_line())


def configs_of(task, **knobs):
    space = task.search_space()()
    return [c for c in map(space.to_config, space.walk()) if knobs.items() <= c.items()]
