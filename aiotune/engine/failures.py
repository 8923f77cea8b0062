"""Writes the error of a task that has no working candidate, with its failures by cause."""

import textwrap
from collections.abc import Iterable, Sequence

from aiotune.core.jsonvalue import show
from aiotune.core.kernel_source import IMPLEMENTATION
from aiotune.core.messages import MessageKey, message_key, summary_of
from aiotune.core.trial import Status, Trial
from aiotune.engine.task_state import TaskState

NOTHING_MEASURED = "no candidate was measured"
_CAUSES_IN_FULL, _CAUSES_SHOWN = 5, 20
_LINES_SHOWN = 12
_VERBS = {
    Status.INVALID: "had an invalid config",
    Status.BUILD_ERROR: "failed to build",
    Status.RUN_ERROR: "failed to run",
    Status.CRASHED: "crashed",
    Status.TIMEOUT: "timed out",
    Status.WRONG_ANSWER: "gave a wrong answer",
}


def group_by_cause(trials: Iterable[Trial]) -> list[list[Trial]]:
    """The failures among `trials`, a group for each distinct message, the commonest first."""
    groups: dict[MessageKey, list[Trial]] = {}
    for trial in trials:
        if trial.failed:
            groups.setdefault(message_key(trial), []).append(trial)
    return sorted(groups.values(), key=len, reverse=True)


def summaries(groups: Sequence[Sequence[Trial]]) -> list[str]:
    """For each group, a few lines of its message that tell it from the groups before it."""
    firsts = [group[0] for group in groups]
    return [summary_of(first, firsts[:index]) for index, first in enumerate(firsts)]


def explain(state: TaskState, reason: str, *, gave_up: bool, command: str | None) -> str:
    if state.error is not None:
        return str(state.error)
    name, groups, total = state.label, group_by_cause(state.trials), len(state.trials)
    if not groups and not state.baseline_failure:
        endings = {
            "seconds": "within the time budget",
            "trials": "within the budget of trials",
            "no_workers": "before the cluster's workers had gone",
            "teardown_failed": "before a teardown failed",
            "disk_full": "before the disk of the temporary folder was full",
        }
        return f"{name}: {NOTHING_MEASURED} {endings.get(reason, 'before the run ended')}."
    first = state.baseline_failure or groups[0][0]
    if baseline := state.baseline_failure:
        what = "default" if baseline.config == state.task.default else "unscheduled kernel"
        what = "reference" if what != "default" and IMPLEMENTATION in baseline.config else what
        lines = [
            f"{name}: the {what}, which the other candidates are checked against, "
            f"{_VERBS[baseline.status]}:",
            _detail(baseline),
        ]
    elif len(groups) == 1:
        who = f"all of the {'first ' if gave_up else ''}{total} candidates"
        verb = _VERBS[first.status]
        heading = f"{who} {verb}, for the same reason" if total > 1 else f"its one candidate {verb}"
        lines = [f"{name}: {heading}:", _detail(first)]
    else:
        lines = [f"{name}: none of the {total} candidates worked."]
        for index, summary in enumerate(summaries(groups[:_CAUSES_SHOWN])):
            trial = groups[index][0]
            in_full = index < _CAUSES_IN_FULL and not _is_long(trial)
            heading = f"{len(groups[index])} {_VERBS[trial.status]}:"
            lines += [heading, _detail(trial, None if in_full else summary)]
        if rest := groups[_CAUSES_SHOWN:]:
            lines.append(f"{sum(map(len, rest))} more failed, for {len(rest)} other reasons.")
    if first.status is Status.BUILD_ERROR:
        lines.append(f"The space defines {', '.join(first.config)}.")
    if total and not state.measured:
        lines.append("These come from the records. To measure afresh, use another records folder.")
    if command is not None:
        lines.append(f"To see it again: {command}")
    return "\n".join(lines)


def _is_long(trial: Trial) -> bool:
    return (trial.error or "").count("\n") >= _LINES_SHOWN


def _detail(trial: Trial, summary: str | None = None) -> str:
    error = summary or (summary_of(trial, lines=_LINES_SHOWN) if _is_long(trial) else trial.error)
    return textwrap.indent(f"{error}\n({trial.status} at {show(trial.config)})", "  ")
