"""The summary that `aiotune tune` prints when a run ends."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from aiotune.cli.console import Line
from aiotune.cli.front_table import example_condition, front_lines
from aiotune.cli.workload_table import WorkloadRow, table_lines
from aiotune.core.jsonvalue import show
from aiotune.core.machine import shell_line
from aiotune.core.trial import Status, Trial
from aiotune.engine.events import UNFINISHED
from aiotune.engine.failures import NOTHING_MEASURED, group_by_cause, summaries
from aiotune.engine.group_messages import Message, label_of, merge
from aiotune.engine.result import Result, TaskResult
from aiotune.search.importance import importance
from aiotune.tasks.c.task import CKernel, source_suffix
from aiotune.tasks.knob_task import KnobTask
from aiotune.tasks.task import Task
from aiotune.ui import text
from aiotune.ui.variant_map import USUAL_VARIANTS, export_command
from aiotune.ui.workload_figures import MeanCost, WorkloadBest, pooled_losses

_CAUSES_SHOWN = 10
_MOST_UNREACHED = 3  # Tasks with no trial that each get a line.
_TRIALS_FOR_IMPORTANCE = 30
_MOST_ROWS, _ROWS_OF_MANY = 40, 10  # Of workloads. More would push the headline off the screen.
_REASONS = {
    "trials": "The budget of trials is spent.",
    "seconds": "The time is up.",
    "exhausted": "Nothing is left to try.",
    "early_stopping": "The best stopped improving.",
    "disk_full": "The disk is full.",
    "teardown_failed": "A teardown failed.",
    "no_workers": "The workers have gone: that is the best so far.",
    "cancelled": "Interrupted: that is the best so far.",
}


def summarise(
    tasks: Sequence[Task], result: Result, measured: int, records: str | None
) -> Iterator[Line]:
    pairs = [
        (task, found)
        for task in tasks
        for found in result[task.name, task.workload].by_device.values()
    ]
    several_devices = len(pairs) > len(tasks)
    groups: dict[tuple[str, str], dict[Task, TaskResult]] = {}
    for task, found in pairs:
        groups.setdefault((task.name, found.device if several_devices else ""), {})[task] = found
    workloads = Counter(task.name for task in tasks)
    unreached = {key for key, members in groups.items() if all(map(_unreached, members.values()))}
    unreached = unreached if len(unreached) > _MOST_UNREACHED else set()
    for (name, device), members in groups.items():
        if (name, device) in unreached:
            continue
        if workloads[name] > 1:
            yield from _group_lines(members, text.on_device(name, device), records)
        else:
            yield from _task_lines(*next(iter(members.items())), text.on_device(name, device))
    if unreached:
        yield [(f"{len(unreached):,} more tasks were not reached. Raise the budget.", "yellow")]
    for device in dict.fromkeys(device for _, device in groups) if len(workloads) > 1 else ():
        here = {task: found for task, found in pairs if device in ("", found.device)}
        if len(here) == len(tasks) and all(task.timed and here[task].cost for task in here):
            yield _total_line(here, device)
    resumed = sum(len(found.trials) for _, found in pairs) - measured
    count = text.count(measured, "config")
    if len(tasks) > len(workloads):
        count = f"{text.count(measured, 'pair')} of config and workload"
    done = f"Measured {count} in {result.seconds:.1f} s"
    reused = f", and reused {resumed:,}" if resumed else ""
    yield [(f"{done}{reused}. {_REASONS[result.reason]}", "dim")]
    if records is not None:
        again = " The same command resumes." if result.reason in UNFINISHED else ""
        yield [(f"Records are in {records}.{again}", "dim")]
    working = Counter(
        task.name for task in {task for task, found in pairs if found.config is not None}
    )
    if grouped := [task for task in tasks if working[task.name] > 1 and isinstance(task, KnobTask)]:
        yield from _next_step(grouped[0], records)
    for found in [found for _, found in pairs if found.front[1:] and records is not None][:1]:
        assert found._subject is not None
        where = example_condition(found._subject, found.front)
        yield [("To choose from a front:", "")]
        yield [(f"  {shell_line(['aiotune', 'best', str(records), '--where', where])}", "bold")]


def _unreached(result: TaskResult) -> bool:
    return not result.trials and NOTHING_MEASURED in (result.error or "")


def _next_step(task: Task, records: str | None) -> Iterator[Line]:
    purpose = "To ship a few variants, with a rule that picks one for any workload"
    if records is None:
        yield [(f"{purpose}, tune with records and run `aiotune export --variants`.", "dim")]
        return
    suffix = source_suffix(task) if isinstance(task, CKernel) else ".json"
    yield [(f"{purpose}:", "")]
    yield [(f"  {export_command(records, task.name, USUAL_VARIANTS, suffix)}", "bold")]


def _group_lines(
    members: Mapping[Task, TaskResult], label: str, records: str | None
) -> Iterator[Line]:
    """One task at several workloads: their mean, a table, and each doubt or failure once."""
    first, results = next(iter(members)), list(members.values())
    won = {task: result for task, result in members.items() if result.cost is not None}
    if won:
        yield _mean_line(won, label, len(members))
        rows = [_workload_row(task, result) for task, result in members.items()]
        shown = rows if len(rows) <= _MOST_ROWS else rows[:_ROWS_OF_MANY]
        yield from table_lines(shown, timed=first.timed)
        if more := len(rows) - len(shown):
            lister = "--json" if records is None else shell_line(["aiotune", "best", records])
            yield [(f"  and {more:,} more. To see all: {lister}", "dim")]
    else:
        yield [(f"{label}: no working candidate on {len(members):,} workloads", "red")]
    untried = [
        Message(first.name, member, str(result.error).removeprefix(f"{member}: "))
        for task, result in members.items()
        if not result.trials and (member := label_of(task, in_group=True))
    ]
    for error in merge(untried)[:_CAUSES_SHOWN]:
        yield [(textwrap.indent(error, "  "), "red")]
    failed = [result for result in results if result.cost is None and result.trials]
    if won and failed:
        yield [(f"  nothing worked on {_which(failed)}", "red")]
    if won and first.objectives:
        sizes = [len(result.front) for result in won.values()]
        ends = f"the best in {next(iter(first.objectives))}"
        yield [(f"  each is {ends} of a front; those have {sum(sizes):,} configs in all", "dim")]
    if first.noisy and (unraced := sum(result.interval is None for result in won.values())):
        yield [(f"  {unraced:,} of {len(won):,} winners were not confirmed by a race", "dim")]
    trials = [trial for result in results for trial in result.trials]
    if isinstance(first, KnobTask) and won and len(trials) >= _TRIALS_FOR_IMPORTANCE:
        losses = pooled_losses((result.trials for result in results), first.maximize)
        yield from _importance_lines(first, importance([trial.config for trial in trials], losses))
    if first.measures_time and any(result.check == "unchecked" for result in won.values()):
        yield _unchecked_line(first)
    doubts: dict[str, list[TaskResult]] = {}
    for result in results:
        for warning in result.warnings:
            doubts.setdefault(warning, []).append(result)
    for warning, concerned in islice(doubts.items(), _CAUSES_SHOWN):
        yield [(f"  on {_which(concerned)}: {warning}", "yellow")]
    if len(doubts) > _CAUSES_SHOWN:
        yield [(f"  {len(doubts) - _CAUSES_SHOWN:,} more warnings, which --json lists", "yellow")]
    yield from _failure_lines(trials)


def _which(results: Sequence[TaskResult]) -> str:
    others = f" and {text.count(len(results) - 1, 'other workload')}" if results[1:] else ""
    return f"({show(results[0].workload)}){others}"


def _mean_line(won: Mapping[Task, TaskResult], label: str, workloads: int) -> Line:
    timed = next(iter(won)).timed
    mean = MeanCost.of(
        [
            WorkloadBest(task.weight, result.cost or 0, task.flops, result.default_cost)
            for task, result in won.items()
        ]
    )
    some = f"{len(won):,} of " if len(won) < workloads else ""
    line = [(f"{label}: ", "bold"), (mean.show(timed=timed), "bold green")]
    line.append((f", the {mean.kind} of {some}{text.count(workloads, 'workload')}", ""))
    if timed and mean.speedup:
        where = f" on {mean.with_default:,} of them" if mean.with_default < len(won) else ""
        line.append((f", {mean.speedup:.2f}x speed-up over the default{where}", ""))
    return line


def _workload_row(task: Task, result: TaskResult) -> WorkloadRow:
    note = "" if result.cost is not None else "none worked" if result.trials else "not run"
    return WorkloadRow(task.workload, result.config, result.cost, task.flops, result.speedup, note)


def _task_lines(task: Task, result: TaskResult, label: str) -> Iterator[Line]:
    if result.config is None or result.cost is None:
        yield [(result.error or f"{label}: no working candidate", "red")]
        return
    if task.objectives and result._subject is not None:
        yield from front_lines(result._subject, result.front, label)
        if task.noisy:
            doubt = f"{result._doubtful:,} of these were not confirmed by a race, and may be lucky"
            yield [(f"  {doubt if result._doubtful else 'each was confirmed by a race'}", "dim")]
    else:
        yield from _winner_lines(task, result, result.cost, label)
        if isinstance(task, KnobTask) and len(result.trials) >= _TRIALS_FOR_IMPORTANCE:
            yield from _importance_lines(task, result.importance)
    if task.measures_time and result.check == "unchecked":
        yield _unchecked_line(task)
    yield from ([(f"  {warning}", "yellow")] for warning in result.warnings)
    yield from _failure_lines(result.trials)


def _winner_lines(task: Task, result: TaskResult, cost: float, label: str) -> Iterator[Line]:
    headline = [(f"{label}: ", "bold")]
    headline.append((text.score(cost, timed=task.timed, flops=task.flops), "bold green"))
    if result.config == task.default and len(result.trials) == 1:
        headline.append((", the default, which alone was measured", ""))
    elif result.config == task.default:
        headline.append((", the default is the best", ""))
    elif result.speedup is not None:
        headline.append((f", {result.speedup:.2f}x speed-up over the default", ""))
    elif result.default_cost is not None:
        headline.append((f", against the default's {result.default_cost:.6g}", ""))
    yield headline
    yield [(f"  {show(result.config or {})}", "cyan")]
    if result.interval is not None:
        yield [(f"  {_confidence(task, result, result.interval)}", "dim")]
    elif task.noisy and sum(trial.cost is not None for trial in result.trials) > 1:
        yield [("  not confirmed by a race, so it may be a lucky one", "dim")]
    if result.metrics:
        yield [(f"  {text.metrics(result.metrics)}", "")]


def _importance_lines(task: KnobTask, parts: Mapping[str, float]) -> Iterator[Line]:
    shares = [f"{name} {part:.0%}" for name, part in parts.items() if part >= 0.05]
    if shares and len(task.space.knobs) > 1:
        yield [(f"  knobs that mattered: {', '.join(shares[:6])}", "dim")]


def _unchecked_line(task: Task) -> Line:
    return [(f"  unchecked: {task.how_to_check()} to have outputs checked", "yellow")]


def _failure_lines(trials: Sequence[Trial]) -> Iterator[Line]:
    if stopped := sum(trial.status is Status.STOPPED for trial in trials):
        yield [
            (f"  {stopped:,} of {len(trials):,} were stopped early, as they could not win", "dim")
        ]
    groups = group_by_cause(trials)
    for group, summary in zip(groups, summaries(groups[:_CAUSES_SHOWN]), strict=False):
        cause = summary.replace("\n", "\n    ")
        yield [(f"  {len(group):,} of {len(trials):,} {group[0].status}: {cause}", "yellow")]
    if rest := groups[_CAUSES_SHOWN:]:
        yield [(f"  {sum(map(len, rest)):,} more failed for other reasons", "yellow")]


def _confidence(task: Task, result: TaskResult, interval: tuple[float, float]) -> str:
    low, high = (text.score(end, timed=task.timed, flops=None) for end in interval)
    line = f"95% interval {low} to {high}"
    if result.speedup_interval is not None and result.config != task.default:
        line += " (speed-up {:.2f}x to {:.2f}x)".format(*result.speedup_interval)
    if not result.tie:
        rivals = sum(trial.cost is not None for trial in result.trials) > 1
        return f"{line}; a clear lead" if rivals else line
    if task.default in result.tied:
        return f"{line}; a tie with the default"
    return f"{line}; a tie with {text.count(len(result.tied), 'other config')}"


def _total_line(results: Mapping[Task, TaskResult], device: str) -> Line:
    tasks = list(results)

    def weighted(values: Sequence[float | None]) -> float | None:
        terms = [task.weight * value for task, value in zip(tasks, values, strict=True) if value]
        return sum(terms) if len(terms) == len(tasks) else None

    cost = weighted([result.cost for result in results.values()]) or 0.0
    flops = weighted([task.flops for task in tasks])
    line = [
        (f"{text.on_device('estimated latency', device)} (the weighted sum): ", "bold"),
        (text.score(cost, timed=True, flops=flops), "bold green"),
    ]
    if default := weighted([result.default_cost for result in results.values()]):
        line.append((f", {default / cost:.2f}x speed-up over the defaults", ""))
    return line
