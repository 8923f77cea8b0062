"""`aiotune check`: a gate for CI, which fails if a pinned config is wrong or has regressed."""

from __future__ import annotations

import functools
import math
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import aiotune as at
from aiotune.cli import console
from aiotune.cli.flags import add_model_flags, add_task_file
from aiotune.cli.measuring import add_measuring_flags, engine_of, run_options
from aiotune.cli.tune import select_tasks
from aiotune.core.errors import InputError, did_you_mean, missing_file
from aiotune.core.jsonvalue import canonical, show
from aiotune.ui import text

if TYPE_CHECKING:
    from aiotune.engine.gate import Pin, Verdict
    from aiotune.engine.race.regression import Comparison

    Pins = dict[at.Task, Callable[[str], Pin]]


def add_flags(command: ArgumentParser) -> None:
    add_task_file(command)
    add = command.add_argument
    pinned = "what `aiotune export` wrote as JSON, or a records folder"
    add("--against", required=True, metavar="FILE", help=pinned)
    most = "how much worse a pinned config may get, beyond noise (default: 5%%)"
    add("--max-regression", type=_share, default=0.05, metavar="P%", help=most)
    add("--tasks", default="all", metavar="WHICH", help="tasks to check, by number (default: all)")
    add("--seconds", type=float, metavar="S", help="how long to sample if in doubt (default: 10)")
    add_measuring_flags(command)
    add_model_flags(command)


def _share(given: str) -> float:
    number = given.strip().removesuffix("%")
    try:
        value = float(number.replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ArgumentTypeError(f"write a percentage such as 5%, not {given!r}")
    if "%" not in given and value >= 1:
        raise ArgumentTypeError(f"write {number}% if you mean so many per cent")
    return value / 100 if "%" in given else value


def run(flags: Namespace) -> int:
    from aiotune.cli.inputs import load_tasks
    from aiotune.engine.options import Options, as_tasks

    engine = engine_of(flags, None)
    task_file = load_tasks(flags)
    tasks = select_tasks(as_tasks(task_file.tasks), flags.tasks)
    # A file's seconds are for tuning.
    options = Options.of(run_options(flags, task_file.options) | {"seconds": flags.seconds})
    pins = _read_pins(Path(flags.against).expanduser(), tasks)
    with console.stdout_to_stderr():
        verdicts = console.run_async(_check(engine, pins, options, flags.max_regression))
    if isinstance(verdicts, int):
        console.print_warning("Interrupted, so there is no verdict.")
        return 128 + verdicts
    lines = [line for verdict in verdicts for line in _describe(verdict)]
    failed = sum(not verdict.passed for verdict in verdicts)
    if len(verdicts) > 1:
        lines.append([(f"{len(verdicts) - failed:,} passed, {failed:,} failed.", "bold")])
    console.print_result(flags, [*map(_as_json, verdicts)], lines)
    return console.FAILED if failed else 0


async def _check(engine: at.Engine, pins: Pins, options: Any, most: float) -> list[Verdict] | int:
    """Returns the verdicts, or the number of the signal that interrupted the check."""
    import anyio

    from aiotune.engine.gate import check_pinned

    signals: list[int] = []
    async with engine:
        with anyio.CancelScope() as scope:

            def stop(number: int) -> None:
                signals.append(number)
                scope.cancel()

            console.on_interrupt(stop)
            return await check_pinned(engine, pins, options, most, functools.cache(_notify))
    return signals[0]


def _notify(message: str, *, warn: bool = True, **_: object) -> None:
    if warn:
        console.print_warning(message)
    else:
        print(text.printable(message), file=sys.stderr)


def _read_pins(path: Path, tasks: Sequence[at.Task]) -> Pins:
    """A gate must not pass over a task, so one that has no pinned config is an error."""
    from aiotune.engine.gate import Pin
    from aiotune.records import log
    from aiotune.records.record import without_replays
    from aiotune.records.reducer import Reducer

    if not path.exists():
        raise missing_file(path)
    if log.holds_dispatchers(path):
        best = at.Best.load(path)
        configs = {task: best.dispatch(task.name).get(task.workload) for task in tasks}
        return {task: functools.partial(lambda c, _: Pin(c), configs[task]) for task in tasks}
    reducer = Reducer(without_replays(log.read(path, console.print_warning)), keep_trials=False)
    if not reducer.winners(""):
        raise InputError(f"{path} holds no winners. Write them with `aiotune export -o best.json`.")

    def pin(task: at.Task, device: str) -> Pin:
        if (winner := reducer.winner((task.name, canonical(task.workload)), device)) is None:
            labels = [record.task_key.label for record in reducer.winners("")]
            label = text.with_workload(task.name, task.workload)
            raise InputError(
                f"{path} has no winner for {label}.{did_you_mean(label, labels)} Tune it and "
                "export again, or leave it out with --tasks."
            )
        return Pin(winner.trial.config, [winner])

    for task in tasks:
        pin(task, "")
    return {task: functools.partial(pin, task) for task in tasks}


def _describe(verdict: Verdict) -> Iterator[console.Line]:
    from aiotune.core.messages import summary_of

    task, comparisons = verdict.task, verdict.comparisons
    outcome = ("passed", "bold green") if verdict.passed else ("FAILED", "bold red")
    label = text.with_workload(task.name, task.workload)
    yield [outcome, (f" {label}", "bold"), (f": {show(verdict.config)}", "")]
    if verdict.failure is not None:
        for line in f"{verdict.failure.status}: {summary_of(verdict.failure)}".splitlines():
            yield [(f"  {line}", "")]
    elif regression := verdict.regression:
        yield [(f"  regression: {_compared(regression, task)}", "")]
    else:
        assert verdict.cost is not None
        cost = text.score(verdict.cost, timed=task.timed, flops=task.flops)
        yield [(f"  {cost}; outputs {'are right' if verdict.checked else 'not checked'}", "")]
        for found in comparisons:
            if found.basis != "default":
                shown = f"A regression shows from {found.resolution:.0%}."
                yield [(f"  {_compared(found, task)}. {shown}", "")]
                break
            yield [(f"  {_compared(found, task)}.", "")]
    for note in verdict.notes:
        yield [(f"  {note}", "dim")]


def _compared(found: Comparison, task: at.Task) -> str:
    change = f"{abs(found.worse_by):.0%} {'worse' if found.change > 0 else 'better'}"
    change = "no change" if change.startswith("0%") and not found.has_regressed else change
    if found.basis == "lead":
        leads = f"{text.figure(found.now)}x, and was {text.figure(found.expected)}x"
        return f"its lead over the default is {leads}: {change}"
    if found.basis == "default":
        if found.change < 0 or change == "no change":
            return f"its lead over the default is {text.figure(found.now)}x"
        return f"it is {change} than the default"
    timed = task.timed and found.metric == "cost"
    now, then = (text.score(x, timed=timed, flops=None) for x in (found.now, found.expected))
    at_best = " at best" if found.basis == "drifting cost" else ""
    return f"its {found.metric} is {now}{at_best}, and was {then}: {change}"


def _as_json(verdict: Verdict) -> dict[str, Any]:
    failure, regression = verdict.failure, verdict.regression
    against_record = (found for found in verdict.comparisons if found.basis != "default")
    shown = regression or next(against_record, None)
    reason = regression and _compared(regression, verdict.task)
    return {
        "name": verdict.task.name,
        "workload": verdict.task.workload,
        "config": verdict.config,
        "status": failure.status if failure else "regression" if regression else "ok",
        "error": failure.error if failure else reason,
        "checked": verdict.checked,
        "cost": verdict.cost,
        "default_cost": verdict.default_cost,
        "regression": shown and shown.worse_by,
        "notes": verdict.notes,
    }
