"""`aiotune tune`."""

import dataclasses
import logging
from argparse import Namespace
from collections.abc import Sequence
from typing import Any, cast

from aiotune.cli.flags import DEFAULT_RECORDS
from aiotune.cli.loop import on_stop_signals, run_async
from aiotune.cli.output import print_json, print_lines, stdout_to_stderr
from aiotune.cli.summary import summarise
from aiotune.cli.task_source import read_runnable, select
from aiotune.cli.tasks import run as list_tasks
from aiotune.core.errors import InputError, TuningError
from aiotune.core.timing import Timing
from aiotune.engine.engine import Engine
from aiotune.engine.options import Options, RunOptions
from aiotune.engine.result import Result, TaskResult, without_trials
from aiotune.engine.task_scheduler import SHARINGS
from aiotune.runners.dask.runner import DaskRunner
from aiotune.tasks.task import Task
from aiotune.ui.progress import for_here
from aiotune.ui.progress_state import ProgressState

_BUDGET = {"trials", "seconds", "early_stopping"}


def run(flags: Namespace) -> int:
    if flags.tasks == "list":
        return list_tasks(flags)
    logging.getLogger("aiotune").addHandler(logging.NullHandler())  # Progress shows the notices.
    Options.of(_keywords(flags, {}))  # A bad flag is refused before a model is read.
    records = _records(flags)
    limits = {"workers": flags.workers, "memory_limit": flags.memory_limit}
    engine = Engine(records, runner=_runner(flags), nice=0, **limits)
    signals: list[int] = []
    contents = read_runnable(flags)
    tasks, keywords = select(contents.tasks, flags.tasks), _keywords(flags, contents.options)
    tally = ProgressState(tasks, Options.of(keywords))
    with stdout_to_stderr():
        outcome = run_async(_tune(engine, tasks, keywords, tally, signals))
    if isinstance(outcome, TuningError):
        if flags.json:
            print_json([_as_json(without_trials(task, str(outcome))) for task in tasks])
        raise outcome
    if flags.json:
        print_json([_as_json(result) for result in outcome.values()])
    else:
        print_lines(summarise(tasks, outcome, tally.measured, records))
    return 128 + signals[0] if signals else 0


def _keywords(flags: Namespace, from_file: dict[str, Any]) -> RunOptions:
    """A budget in the flags replaces the file's whole, or the file's could cut it short."""
    given = {name: value for name, value in vars(flags).items() if value is not None}
    replaced = _BUDGET if given.keys() & _BUDGET else set()
    given = {name: value for name, value in from_file.items() if name not in replaced} | given
    timing = Timing(**{name: given[name] for name in given.keys() & Timing.__annotations__})
    chosen = {name: given[name] for name in given.keys() & RunOptions.__annotations__}
    return cast(RunOptions, chosen | {"timing": timing})


async def _tune(
    engine: Engine,
    tasks: Sequence[Task],
    keywords: RunOptions,
    tally: ProgressState,
    signals: list[int],
) -> Result | TuningError:
    async with engine:
        job = engine.start(tasks, **keywords)

        def stop(number: int) -> None:
            signals.append(number)
            job.cancel()

        on_stop_signals(stop)
        with for_here(tally) as progress:
            async for event in job.events():
                progress.take(event)
        try:
            return await job.result()
        except TuningError as error:
            return error


def _runner(flags: Namespace) -> DaskRunner | None:
    if flags.scheduler is None:
        if flags.wait is not None:
            raise InputError("--wait is for a cluster's workers, so it needs --scheduler.")
        return None
    if flags.scheduler in SHARINGS:
        raise InputError(f"--scheduler is a Dask address. Write --sharing {flags.scheduler}.")
    return DaskRunner(flags.scheduler, **({} if flags.wait is None else {"wait": flags.wait}))


def _records(flags: Namespace) -> str | None:
    """`tvmc` has one flag for earlier records and one for new ones. Here one folder is both."""
    folders = set(flags.records or [DEFAULT_RECORDS])
    if len(folders) > 1:
        raise InputError(
            f"Records are read from and added to one folder, not {' and '.join(sorted(folders))}. "
            "Copy the earlier files into it, and give only --records."
        )
    return None if flags.no_records else folders.pop()


def _as_json(result: TaskResult) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(result) if not field.name.startswith("_")]
    fields = {name: getattr(result, name) for name in names}
    fields |= {"trials": len(result.trials), "importance": result.importance}
    _, *others = result.by_device.values()
    return fields | ({"other_devices": [_as_json(one) for one in others]} if others else {})
