"""Keeps the source of each C kernel that has workloads, so that its dispatcher can be written."""

from collections.abc import Callable, Iterable
from pathlib import Path

from aiotune.core.errors import InputError
from aiotune.core.kernel_source import KernelSource
from aiotune.engine.task_state import TaskState
from aiotune.records.c_file import kept_sources
from aiotune.records.record import TaskKey
from aiotune.tasks.c.task import CKernel


def keep_sources(
    states: Iterable[TaskState], records: Path | None, warn: Callable[[str], None]
) -> dict[str, KernelSource]:
    """Returns the sources by the tasks' names, and saves them beside any records. It blocks."""
    builds: dict[str, tuple[TaskKey, list[CKernel]]] = {}
    for state in states:
        if isinstance(task := state.task, CKernel) and task.workload:
            key = state.task_key
            builds.setdefault(kept_sources.build_of(key), (key, []))[1].append(task)
    sources = {}
    for key, members in builds.values():
        from aiotune.tasks.c.snapshot import snapshot  # It loads NumPy.

        try:
            sources[key.name] = source = snapshot(members)
            if records is not None:
                sources[key.name] = kept_sources.save(records, key, source)
        except (InputError, OSError) as error:
            warn(f"{key.name}: its source is not kept for a dispatcher in C: {error}")
    return sources
