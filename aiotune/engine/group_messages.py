"""Says once, for a task with many workloads, what holds for several of them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from aiotune.core.jsonvalue import show
from aiotune.tasks.task import Task

_MAX_KINDS = 5  # Of messages about one task, in one call of `merge`.
_VALUE = re.compile(r"(?<==)'[^']*'|-?\d+(\.\d+)?(e[-+]?\d+)?")


class Message(NamedTuple):
    task: str
    label: str  # The name, with the workload if the task has several.
    text: str


def label_of(task: Task, *, in_group: bool) -> str:
    return f"{task.name} ({show(task.workload)})" if in_group else task.name


def merge(messages: Iterable[Message]) -> list[str]:
    """One text for the messages about a task's workloads that start alike but for their values."""
    by_task: dict[str, dict[str, list[Message]]] = {}
    for message in messages:
        kind = message.text
        if message.label != message.task:
            kind = _VALUE.sub("#", "".join(kind.splitlines()[:2]))
        by_task.setdefault(message.task, {}).setdefault(kind, []).append(message)
    texts = []
    for task, by_kind in by_task.items():
        kinds = list(by_kind.values())
        shown = len(kinds) if kinds[0][0].label == task else _MAX_KINDS
        for alike in kinds[:shown]:
            others = len({message.label for message in alike}) - 1
            more = f" and {others:,} more workload{'s' * (others > 1)}" if others else ""
            texts.append(f"{alike[0].label}{more}: {alike[0].text}")
        if rest := sum(map(len, kinds[shown:])):
            texts.append(f"{task}: {rest:,} more messages about its workloads are left out.")
    return texts
