"""`aiotune tune`."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any, cast

from aiotune.cli.output import print_json, print_lines
from aiotune.cli.plain_progress import PlainProgress
from aiotune.cli.summary import summarise
from aiotune.cli.tally import Tally
from aiotune.cli.taskfile import load_tasks
from aiotune.engine.engine import Engine
from aiotune.engine.options import Options, RunOptions
from aiotune.engine.result import Result, TaskResult, without_trials
from aiotune.errors import TuningError
from aiotune.tasks.task import Task
from aiotune.timing import Timing

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run(flags: Namespace) -> int:
    logging.getLogger("aiotune").addHandler(logging.NullHandler())  # Progress shows the notices.
    given = {name: value for name, value in vars(flags).items() if value is not None}
    timing = Timing(**{name: given[name] for name in given.keys() & Timing.__annotations__})
    chosen = {name: given[name] for name in given.keys() & RunOptions.__annotations__}
    keywords = cast(RunOptions, chosen | {"timing": timing})
    options = Options.of(keywords)
    records = None if flags.no_records else flags.records
    engine = Engine(records, workers=flags.workers)
    signals: list[int] = []
    with _stdout_to_stderr():
        tasks = load_tasks(flags.file)
        tally = Tally(tasks, options)
        with asyncio.Runner(loop_factory=_new_loop) as runner:
            outcome = runner.run(_tune(engine, tasks, keywords, tally, signals))
    if isinstance(outcome, TuningError):
        if flags.json:
            print_json([_as_json(without_trials(task, str(outcome))) for task in tasks])
        raise outcome
    if flags.json:
        print_json([_as_json(result) for result in outcome.values()])
    else:
        print_lines(summarise(tasks, outcome, tally.measured, records))
    return 128 + signals[0] if signals else 0


async def _tune(
    engine: Engine, tasks: Sequence[Task], keywords: RunOptions, tally: Tally, signals: list[int]
) -> Result | TuningError:
    async with engine:
        job = engine.start(tasks, **keywords)

        def stop(number: int) -> None:
            signals.append(number)
            job.cancel()

        for number in _STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        with _progress(tally) as progress:
            async for event in job.events():
                progress.take(event)
        try:
            return await job.result()
        except TuningError as error:
            return error


def _progress(tally: Tally) -> Any:
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        return PlainProgress(tally)
    from aiotune.cli.live_progress import LiveProgress

    return LiveProgress(tally)


def _new_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Whatever the user's file prints, from Python or from C, must not mix with the result."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _as_json(result: TaskResult) -> dict[str, Any]:
    names = ("name", "workload", "config", "cost", "default_cost", "speedup", "check", "error")
    return {name: getattr(result, name) for name in names} | {"trials": len(result.trials)}
