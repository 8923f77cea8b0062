"""`aiotune tune`: tunes the tasks of a file or a model. It also takes the flags of `tvmc tune`."""

from __future__ import annotations

import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import aiotune as at
from aiotune.cli.console import on_interrupt, print_json, print_lines, run_async, stdout_to_stderr
from aiotune.cli.flags import DEFAULT_RECORDS, add_model_flags, add_task_file
from aiotune.cli.measuring import add_measuring_flags, engine_of, run_options
from aiotune.cli.tasks import run as list_tasks
from aiotune.core.errors import InputError, TuningError

if TYPE_CHECKING:
    from aiotune.engine.options import RunOptions
    from aiotune.ui.progress import ProgressState

_REFUSED_TVMC_FLAGS = {
    "--target-host": "Name the CPU in --target; a GPU's host is this machine.",
    "--model-format": "Convert the model to ONNX, or save a torch.export program as .pt2.",
    "--include-simple-tasks": "Every kernel is tuned; choose among them with --tasks.",
    "--log-estimated-latency": "Progress always shows the estimated latency.",
    "--num-cores": "Use --threads.",
}


def add_flags(command: ArgumentParser) -> None:
    """Options default to None, so that a task file's apply where no flag is given."""
    add_task_file(command)
    which = "tasks to tune, by number, as in 0,2 or 3-5 (default: all); `list` shows the numbers"
    command.add_argument("--tasks", default="all", metavar="WHICH", help=which)
    add = command.add_mutually_exclusive_group().add_argument
    keep = f"keep trials in this folder, and resume from it (default: {DEFAULT_RECORDS})"
    aliases = ("--tuning-records", "--output", "-o")
    add("--records", *aliases, action="append", metavar="DIR", help=keep)
    add("--no-records", action="store_true", help="neither read nor write records")

    add = command.add_argument_group("budget (whichever ends first)").add_argument
    add("--trials", type=int, metavar="N", help="trials to make in all, recorded ones included")
    add("--seconds", type=float, metavar="S", help="wall time of the whole run")
    add("--early-stopping", type=int, metavar="N", help="end a task after N trials with no gain")

    add = command.add_argument_group("search").add_argument
    add("--strategy", metavar="NAME", help="xgb (default), ga, sa, descent, random or grid")
    add("--sharing", metavar="NAME", help="gain (default) or round-robin: how tasks share trials")
    add("--seed", type=int, metavar="N", help="the strategy's random seed")
    add = command.add_mutually_exclusive_group().add_argument
    add("--warm-start", metavar="DIR", help="also guide the search with the records in this folder")
    off: Any = {"action": "store_false", "default": None}
    add("--no-warm-start", dest="warm_start", help="ignore the records of related tasks", **off)
    add = command.add_argument_group("the final race").add_argument
    add("--no-confirm", dest="confirm", help="do not re-time the best configs at the end", **off)

    add_measuring_flags(command)
    add_model_flags(command)

    add = command.add_argument_group("measuring a model on a board, through TVM's RPC").add_argument
    add("--rpc-tracker", metavar="HOST:PORT", help="where `tvm.exec.rpc_tracker` listens")
    add("--rpc-key", metavar="KEY", help="the key that the board's `tvm.exec.rpc_server` was given")
    add("--cross-compiler", metavar="CC", help="the C compiler that links for the board")

    add = command.add_argument_group("for scripts written for tvmc").add_argument
    tuner = "like --strategy: xgb, ga, random or gridsearch"
    add("--tuner", dest="strategy", type=_tvmc_strategy, metavar="NAME", help=tuner)
    for flag, instead in _REFUSED_TVMC_FLAGS.items():
        add(flag, nargs="?", const="", type=partial(_refuse, instead), help=SUPPRESS)


def _tvmc_strategy(tuner: str) -> str:
    return "xgb" if tuner.startswith("xgb") else tuner.removesuffix("search")


def _refuse(instead: str, _value: str) -> NoReturn:
    raise ArgumentTypeError(f"aiotune has no such option. {instead}")


def run(flags: Namespace) -> int:
    if flags.tasks == "list":
        return list_tasks(flags)
    import logging

    from aiotune.cli.inputs import load_tasks
    from aiotune.cli.summary import summarise
    from aiotune.engine.options import Options, as_tasks
    from aiotune.engine.result import without_trials
    from aiotune.ui.progress import ProgressState

    logging.getLogger("aiotune").addHandler(logging.NullHandler())  # Progress shows the notices.
    Options.of(run_options(flags, {}))  # A bad flag is refused before a model is read.
    records = _records_folder(flags)
    engine = engine_of(flags, records)
    task_file = load_tasks(flags)
    tasks = select_tasks(as_tasks(task_file.tasks), flags.tasks)
    keywords = run_options(flags, task_file.options)
    state = ProgressState(tasks, Options.of(keywords))
    with stdout_to_stderr():
        outcome, signals = run_async(_tune(engine, tasks, keywords, state))
    if isinstance(outcome, TuningError):
        if flags.json:
            print_json([_as_json(without_trials(task, str(outcome))) for task in tasks])
        raise outcome
    if flags.json:
        print_json([_as_json(result) for result in outcome.values()])
    else:
        print_lines(summarise(tasks, outcome, state.measured, records))
    return 128 + signals[0] if signals else int(outcome.reason == "teardown_failed")


async def _tune(
    engine: at.Engine, tasks: list[at.Task], keywords: RunOptions, state: ProgressState
) -> tuple[at.Result | TuningError, list[int]]:
    """Tune, showing progress. Return the outcome, and the signals that interrupted the run."""
    from aiotune.ui.progress import create_display

    signals: list[int] = []
    async with engine:
        job = engine.start(tasks, **keywords)

        def stop(number: int) -> None:
            signals.append(number)
            job.cancel()

        on_interrupt(stop)
        with create_display(state) as progress:
            async for event in job.events():
                progress.handle_event(event)
        try:
            return await job.result(), signals
        except TuningError as error:
            return error, signals


def select_tasks(tasks: Sequence[at.Task], text: str) -> list[at.Task]:
    """Parse `--tasks`: `all`, or numbers and ranges such as `0,2`, `3-5`, `4-`."""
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
    return [tasks[index] for index in sorted(chosen)]


def _records_folder(flags: Namespace) -> str | None:
    """`tvmc` has one flag for earlier records and one for new ones. Here one folder is both."""
    folders = set(flags.records or [DEFAULT_RECORDS])
    if len(folders) > 1:
        raise InputError(
            f"Records are read from and added to one folder, not {' and '.join(sorted(folders))}. "
            "Copy the earlier files into it, and give only --records."
        )
    return None if flags.no_records else folders.pop()


def _as_json(result: at.TaskResult) -> dict[str, Any]:
    import dataclasses

    names = [field.name for field in dataclasses.fields(result) if not field.name.startswith("_")]
    fields = {name: getattr(result, name) for name in names}
    fields |= {"trials": len(result.trials), "importance": result.importance}
    del fields["front"]
    if result._subject and result._subject.objectives:
        fields["front"] = [
            {"config": each.config, "metrics": each.metrics} for each in result.front
        ]
    _, *others = result.by_device.values()
    return fields | ({"other_devices": [*map(_as_json, others)]} if others else {})
