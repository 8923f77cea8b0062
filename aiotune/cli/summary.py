"""The summary that `aiotune tune` prints when a run ends."""

from collections.abc import Iterator, Mapping, Sequence

from aiotune.cli.console import Line
from aiotune.core.jsonvalue import show
from aiotune.engine.events import UNFINISHED
from aiotune.engine.failures import group_by_cause, summaries
from aiotune.engine.result import Result, TaskResult
from aiotune.tasks.task import KnobTask, Task
from aiotune.ui import text

_CAUSES_SHOWN = 10
_TRIALS_FOR_IMPORTANCE = 30
_REASONS = {
    "trials": "The budget of trials is spent.",
    "seconds": "The time is up.",
    "exhausted": "Nothing is left to try.",
    "early_stopping": "The best stopped improving.",
    "disk_full": "The disk is full.",
    "no_workers": "The workers have gone: that is the best so far.",
    "cancelled": "Interrupted: that is the best so far.",
}


def summarise(
    tasks: Sequence[Task], result: Result, measured: int, records: str | None
) -> Iterator[Line]:
    pairs = [(task, found) for task in tasks for found in result[task.name].by_device.values()]
    several_devices = len(pairs) > len(tasks)
    for task, found in pairs:
        label = text.on_device(task.name, found.device if several_devices else "")
        yield from _task_lines(task, found, label)
    for device in dict.fromkeys(found.device for _, found in pairs) if several_devices else [""]:
        here = {task: found for task, found in pairs if device in ("", found.device)}
        if len(here) == len(tasks) > 1 and all(task.timed and here[task].cost for task in here):
            yield _total_line(here, device)
    resumed = sum(len(found.trials) for _, found in pairs) - measured
    done = f"Measured {text.count(measured, 'config')} in {result.seconds:.1f} s"
    reused = f", and reused {resumed:,}" if resumed else ""
    yield [(f"{done}{reused}. {_REASONS[result.reason]}", "dim")]
    if records is not None:
        again = " The same command resumes." if result.reason in UNFINISHED else ""
        yield [(f"Records are in {records}.{again}", "dim")]


def _task_lines(task: Task, result: TaskResult, label: str) -> Iterator[Line]:
    if result.config is None or result.cost is None:
        yield [(result.error or f"{label}: no working candidate", "red")]
        return
    headline = [(f"{label}: ", "bold")]
    headline.append((text.score(result.cost, timed=task.timed, flops=task.flops), "bold green"))
    if result.config == task.default:
        headline.append((", the default is the best", ""))
    elif result.speedup is not None:
        headline.append((f", {result.speedup:.2f}x speed-up over the default", ""))
    elif result.default_cost is not None:
        headline.append((f", against the default's {result.default_cost:.6g}", ""))
    yield headline
    yield [(f"  {show(result.config)}", "cyan")]
    if result.interval is not None:
        yield [(f"  {_confidence(task, result, result.interval)}", "dim")]
    elif task.noisy:
        yield [("  not confirmed by a race, so it may be a lucky one", "dim")]
    if result.metrics:
        metrics = (f"{name} {value:.4g}" for name, value in result.metrics.items())
        yield [(f"  {', '.join(metrics)}", "")]
    if isinstance(task, KnobTask) and len(result.trials) >= _TRIALS_FOR_IMPORTANCE:
        shares = [f"{name} {part:.0%}" for name, part in result.importance.items() if part >= 0.05]
        if shares and len(task.space.knobs) > 1:
            yield [(f"  knobs that mattered: {', '.join(shares[:6])}", "dim")]
    if task.measures_time and result.check == "unchecked":
        yield [(f"  unchecked: {task.how_to_check()} to have outputs checked", "yellow")]
    yield from ([(f"  {warning}", "yellow")] for warning in result.warnings)
    groups = group_by_cause(result.trials)
    for group, summary in zip(groups, summaries(groups[:_CAUSES_SHOWN]), strict=False):
        cause = summary.replace("\n", "\n    ")
        yield [(f"  {len(group):,} of {len(result.trials):,} {group[0].status}: {cause}", "yellow")]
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
