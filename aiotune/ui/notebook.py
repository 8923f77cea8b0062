"""Results and progress as HTML for a notebook, which would strip any script or style sheet."""

import asyncio
import html
import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Self

from aiotune.core.excerpt import shorten
from aiotune.core.jsonvalue import canonical, show
from aiotune.core.trial import Status, Trial
from aiotune.engine.events import Event, RunFinished
from aiotune.engine.failures import group_by_cause, summaries
from aiotune.engine.result import TaskResult
from aiotune.records.record import TaskKey
from aiotune.ui import svg, text
from aiotune.ui.progress import ProgressDisplay, ProgressRow
from aiotune.ui.view_model import (
    Fact,
    WinnerSummary,
    count_outcomes,
    objective_text,
    overview,
    trials_fact,
)

KeyedResult = tuple[TaskResult, TaskKey | None]

_REDRAW_SECONDS = 0.5
_ROWS_SHOWN, _CAUSES_SHOWN, _KNOBS_SHOWN = 100, 30, 8
_LONGEST_CELL, _LONGEST_MESSAGE = 120, 3000
_MUTED, _LEFT = "opacity:.7", "text-align: left"
_HEADING = "font-weight:600;margin:.8em 0 .2em"
_CODE = "font-family:monospace;overflow-wrap:anywhere"
# Without these classes, a front end would typeset what stands between two dollar signs.
_NO_MATHS = 'class="tex2jax_ignore mathjax_ignore"'


class NotebookProgress(ProgressDisplay):
    """Draws a table that is updated in place, and stays when the run ends."""

    _ending = "interrupted"  # Until the run says that it has finished.

    def __enter__(self) -> Self:
        from IPython.display import display

        self._handle = display(self._mime_bundle(), raw=True, display_id=True)
        self._schedule()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        self._handle.update(self._mime_bundle(self._ending), raw=True)

    def handle_event(self, event: Event) -> None:
        super().handle_event(event)
        if isinstance(event, RunFinished):
            self._ending = "failed" if event.reason == "failed" else "done"

    def _schedule(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_REDRAW_SECONDS, self._redraw)

    def _redraw(self) -> None:
        self._handle.update(self._mime_bundle(), raw=True)
        self._schedule()

    def _mime_bundle(self, ending: str | None = None) -> dict[str, str]:
        state, elapsed = self._state, time.monotonic() - self._start
        status = ", ".join(filter(None, [state.status(elapsed, ending), state.latency()]))
        left = state.seconds_left(elapsed)
        amount = "" if left is None else f' max="{elapsed + left:.2f}" value="{elapsed:.2f}"'
        bar = "" if ending else f"<progress{amount}></progress> "
        rows = [_progress_cells(row) for row in islice(state.rows.values(), _ROWS_SHOWN)]
        if more := len(state.rows) - len(rows):
            rows.append((f"{more:,} more",))
        table = _table_row("th", ("task", "trials", "failed", "best", "config", ""), _LEFT)
        table += "".join(_table_row("td", map(html.escape, cells), _LEFT) for cells in rows)
        return {
            "text/html": f"<div {_NO_MATHS}><table>{table}</table>{bar}{html.escape(status)}</div>",
            "text/plain": "\n".join([*("  ".join(cells).rstrip() for cells in rows), status]),
        }


def _progress_cells(row: ProgressRow) -> tuple[str, ...]:
    config = show(row.config) if row.config else ""
    counts = f"{row.trials:,}", f"{row.failures:,}"
    return row.label, *counts, row.format_best(), config, row.race_status


def as_html(tasks: Sequence[KeyedResult]) -> str:
    """Render results with a section for each device, since devices' costs cannot be compared."""
    devices: dict[str, list[KeyedResult]] = {}
    for result, task_key in tasks:
        devices.setdefault(task_key.device if task_key else "", []).append((result, task_key))
    parts = []
    for device, group in devices.items():
        section = _task_details(*group[0]) if len(group) == 1 else _task_table(group, device)
        parts.append(_div(section, "margin-bottom:1em"))
    style = "line-height:1.4;overflow-wrap:break-word"
    return f'<div {_NO_MATHS} style="{style}">{"".join(parts)}</div>'


def _task_details(result: TaskResult, task_key: TaskKey | None) -> str:
    winner = _summarize(result, task_key)
    about = [show(result.workload), task_key.device if task_key else ""]
    parts = [
        _div(_escape(result.name), "font-size:1.2em;font-weight:600"),
        _div(_escape(" · ".join(filter(None, about))), _MUTED),
        _facts([*(winner.facts() if winner else ()), _trials_fact([result])]),
    ]
    if winner is None:
        parts.append(_message(result.error or "No candidate worked."))
    else:
        parts.append(_div(_escape(show(winner.config)), f"{_CODE};margin-bottom:.4em"))
        parts += [_div(_escape(remark), _MUTED) for remark in winner.remarks()]
        if winner.task_key.objectives:
            parts.append(_front(winner.task_key, result.front))
        if costs := [trial.cost for trial in result.trials]:
            stopped = {
                at for at, trial in enumerate(result.trials) if trial.status is Status.STOPPED
            }
            timed = winner.task_key.timed
            parts.append(svg.chart(costs, timed=timed, maximize=result.maximize, stopped=stopped))
        parts += [_importance(result), _failures(result)]
    return "".join(parts)


def _task_table(tasks: Sequence[KeyedResult], device: str) -> str:
    winners = [_summarize(*task) for task in tasks]
    results = [result for result, _ in tasks]
    facts, shares = overview(
        [(result.name, canonical(result.workload)) for result in results], winners
    )
    order = sorted(range(len(tasks)), key=lambda index: -(shares[index] or 0))
    # Rows are given to the names in turns, so that one with many workloads hides no other.
    counts: Counter[str] = Counter()
    turns = {}
    for index in order:
        counts[results[index].name] += 1
        turns[index] = counts[results[index].name]
    shown = set(sorted(order, key=turns.__getitem__)[:_ROWS_SHOWN])
    rows = [
        _task_cells(results[index], winners[index], shares[index], counts[results[index].name] > 1)
        for index in order
        if index in shown
    ]
    key, noun = ("name, workload", "workload") if len(counts) < len(tasks) else ("name", "task")
    note = f"Show one of them, as result[{key}], for its trials, knobs and failures."
    if len(tasks) > _ROWS_SHOWN:
        note = f"{len(tasks) - _ROWS_SHOWN:,} more {noun}s are left out. {note}"
    if len(counts) < len(tasks):
        note += " result.dispatch(name, variants=6) picks a few configs to serve every workload."
    heading = _div(_escape(device), _MUTED) + _facts([*facts, _trials_fact(results)])
    return heading + _table(rows) + _div(note, _MUTED)


def _summarize(result: TaskResult, task_key: TaskKey | None) -> WinnerSummary | None:
    if result.config is None or result.cost is None:
        return None
    return WinnerSummary(
        task_key or TaskKey(result.name, result.workload, "", {}, result.maximize, timed=False),
        result.config,
        result.cost,
        result.check != "unchecked",
        result.default_cost,
        result.interval,
        result.speedup_interval,
        result.tied,
        result.metrics,
        result.warnings,
    )


def _trials_fact(results: Iterable[TaskResult]) -> Fact:
    trials = [trial for result in results for trial in result.trials]
    return trials_fact(len(trials), *count_outcomes(trials))


def _front(task_key: TaskKey, front: Sequence[Trial]) -> str:
    names, shown = task_key.objectives, front[:: math.ceil(len(front) / _ROWS_SHOWN)]
    rows = [
        {
            f"{_escape(name)} ({aim})": objective_text(task_key, name, point)
            for name, aim in names.items()
        }
        | {"Config": _div(_escape(show(point.config), _LONGEST_CELL), _CODE)}
        for point in shown
    ]
    some = f", of which {len(shown):,} are shown" if len(shown) < len(front) else ""
    return _div(f"A front of {text.count(len(front), 'config')}{some}", _HEADING) + _table(rows)


def _task_cells(
    result: TaskResult, winner: WinnerSummary | None, share: float | None, in_group: bool
) -> dict[str, str]:
    row = {"Task": _escape(result.name, _LONGEST_CELL)}
    row["Workload"] = _escape(show(result.workload), _LONGEST_CELL) if in_group else ""
    row["Best"] = "none worked" if result.trials else "not run"
    row |= dict.fromkeys(("Speed-up", "GFLOP/s", "Weight", "Share", "Trials", "Race", "Config"), "")
    row["Trials"] = f"{len(result.trials):,}"
    if winner is not None:
        row["Best"], row["Race"] = winner.format_cost(winner.cost), winner.race_status
        row["Speed-up"] = f"{winner.speedup:.2f}x" if winner.speedup else ""
        row["GFLOP/s"] = text.figure(winner.gflops) if winner.gflops else ""
        row["Config"] = _div(_escape(show(winner.config), _LONGEST_CELL), _CODE)
        if share is not None:
            row["Weight"], row["Share"] = f"{winner.task_key.weight:g}", _bar(share, 60)
    return row


def _table(rows: Sequence[dict[str, str]]) -> str:
    """Render a table, leaving out any column that is empty in every row."""
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    style = "text-align:left;padding:.25em .6em;white-space:nowrap"
    head = _table_row("th", columns, style)
    body = "".join(_table_row("td", (row[name] for name in columns), style) for row in rows)
    table = f'<table style="table-layout:auto;color:inherit"><thead>{head}</thead>'
    return _div(f"{table}<tbody>{body}</tbody></table>", "overflow-x:auto;margin-bottom:.5em")


def _table_row(tag: str, cells: Iterable[str], style: str) -> str:
    return "<tr>" + "".join(f'<{tag} style="{style}">{cell}</{tag}>' for cell in cells) + "</tr>"


def _facts(facts: Iterable[Fact]) -> str:
    tiles = []
    for label, value, note in facts:
        tile = _div(_escape(label), _MUTED) + _div(
            _escape(value), "font-size:1.5em;font-weight:600"
        )
        tile += _div(_escape(note), f"{_MUTED};font-size:.9em")
        tiles.append(_div(tile, "display:inline-block;vertical-align:top;margin:.6em 2.2em .6em 0"))
    return _div("".join(tiles))


def _importance(result: TaskResult) -> str:
    if len(result.importance) < 2:
        return ""
    parts = [_div("Knobs that mattered", _HEADING)]
    for name, share in list(result.importance.items())[:_KNOBS_SHOWN]:
        style, label = f"{_CODE};display:inline-block;width:12em", _escape(name, _LONGEST_CELL)
        parts.append(_div(f'<span style="{style}">{label}</span> {_bar(share, 240)}'))
    return "".join(parts)


def _failures(result: TaskResult) -> str:
    groups = group_by_cause(result.trials)
    parts = [_div("Failures", _HEADING)] if groups else []
    for group, lines in zip(groups, summaries(groups[:_CAUSES_SHOWN]), strict=False):
        first, error = group[0], group[0].error or ""
        count = f'<b style="color:{svg.FAILURE}">{len(group):,} {first.status}</b>'
        cause = f'<span style="{_CODE};white-space:pre-wrap">{_escape(lines)}</span>'
        summary = f'<summary style="cursor:pointer;display:list-item">{count} {cause}</summary>'
        message = _message(f"At {show(first.config)}:\n{error}")
        parts.append(f"<details>{summary}{message}</details>")
    if rest := groups[_CAUSES_SHOWN:]:
        parts.append(_div(f"{sum(map(len, rest)):,} more failed for other reasons.", _MUTED))
    return "".join(parts)


def _bar(share: float, width: int) -> str:
    style = f"display:inline-block;height:.7em;border-radius:2px;background:{svg.ACCENT}"
    return f'<span style="{style};width:{share * width:.0f}px"></span> {share:.0%}'


def _message(message: str) -> str:
    style = "white-space:pre-wrap;margin:.3em 0;padding:.5em;background:rgba(128,128,128,.12)"
    return f'<pre style="{style}">{_escape(message, _LONGEST_MESSAGE)}</pre>'


def _div(markup: str, style: str = "") -> str:
    return f'<div style="{style}">{markup}</div>'


def _escape(content: str, longest: int = _LONGEST_MESSAGE) -> str:
    # A lone surrogate, as in an undecodable file name, could not be sent to the front end.
    shown = text.printable(shorten(content, longest)).encode(errors="backslashreplace").decode()
    return html.escape(shown)
