"""A result as a notebook shows it. Notebooks strip scripts and style sheets, so it has neither."""

import html
from collections.abc import Iterable, Sequence

from aiotune.core.jsonvalue import show
from aiotune.engine.failures import group_by_cause
from aiotune.engine.result import TaskResult
from aiotune.records.record import TaskKey
from aiotune.ui import svg, text
from aiotune.ui.winner_summary import Fact, Latency, WinnerSummary, trials_fact

Tuned = tuple[TaskResult, TaskKey | None]

_ROWS_SHOWN, _CAUSES_SHOWN, _KNOBS_SHOWN = 100, 5, 8
_LONGEST_CELL, _LONGEST_MESSAGE = 120, 3000
_MUTED = "opacity:.7"
_CODE = "font-family:monospace;overflow-wrap:anywhere"


def as_html(tasks: Sequence[Tuned]) -> str:
    """Each device has a part of its own, since their costs cannot be compared."""
    devices: dict[str, list[Tuned]] = {}
    for result, task_key in tasks:
        devices.setdefault(task_key.device if task_key else "", []).append((result, task_key))
    parts = (
        _div(_task(*own[0]) if len(own) == 1 else _tasks(own, device), "margin-bottom:1em")
        for device, own in devices.items()
    )
    # Without these classes, a front end would typeset what stands between two dollar signs.
    look = 'class="tex2jax_ignore mathjax_ignore" style="line-height:1.4;overflow-wrap:break-word"'
    return f"<div {look}>{''.join(parts)}</div>"


def _task(result: TaskResult, task_key: TaskKey | None) -> str:
    outcome = _outcome(result, task_key)
    about = [show(result.workload), task_key.device if task_key else ""]
    parts = [
        _div(_escape(result.name), "font-size:1.2em;font-weight:600"),
        _div(_escape(" · ".join(filter(None, about))), _MUTED),
        _facts([*(outcome.facts() if outcome else ()), _trials([result])]),
    ]
    if outcome is None:
        parts.append(_message(result.error or "No candidate worked."))
    else:
        parts.append(_div(_escape(show(outcome.config)), f"{_CODE};margin-bottom:.4em"))
        parts += [_div(_escape(remark), _MUTED) for remark in outcome.remarks()]
        costs = [trial.cost for trial in result.trials]
        if costs:
            parts.append(svg.chart(costs, timed=outcome.task_key.timed, maximize=result.maximize))
        parts += [_importance(result), _failures(result)]
    return "".join(parts)


def _tasks(tasks: Sequence[Tuned], device: str) -> str:
    outcomes = [_outcome(*task) for task in tasks]
    latency = Latency.of(outcomes)
    shares: Sequence[float | None] = latency.shares() if latency else [None] * len(tasks)
    results = [result for result, _ in tasks]
    rows = sorted(zip(results, outcomes, shares, strict=True), key=lambda row: -(row[2] or 0))
    note = "Show one of them, as result[name], for its trials, knobs and failures."
    if len(rows) > _ROWS_SHOWN:
        note = f"{len(rows) - _ROWS_SHOWN:,} more tasks are left out. {note}"
    facts = [*(latency.facts() if latency else ()), Fact("Tasks", f"{len(rows):,}")]
    table = _table([_row(*row) for row in rows[:_ROWS_SHOWN]])
    heading = _div(_escape(device), _MUTED) + _facts([*facts, _trials(results)])
    return heading + table + _div(note, _MUTED)


def _outcome(result: TaskResult, task_key: TaskKey | None) -> WinnerSummary | None:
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
    )


def _trials(results: Iterable[TaskResult]) -> Fact:
    costs = [trial.cost for result in results for trial in result.trials]
    return trials_fact(len(costs), costs.count(None))


def _row(result: TaskResult, outcome: WinnerSummary | None, share: float | None) -> dict[str, str]:
    row = {"Task": _escape(result.name, _LONGEST_CELL), "Best": "none worked"}
    row |= dict.fromkeys(("Speed-up", "GFLOP/s", "Weight", "Share", "Trials", "Race", "Config"), "")
    row["Trials"] = f"{len(result.trials):,}"
    if outcome is not None:
        row["Best"], row["Race"] = outcome.show(outcome.cost), outcome.standing
        row["Speed-up"] = f"{outcome.speedup:.2f}x" if outcome.speedup else ""
        row["GFLOP/s"] = text.figure(outcome.gflops) if outcome.gflops else ""
        row["Config"] = _div(_escape(show(outcome.config), _LONGEST_CELL), _CODE)
        if share is not None:
            row["Weight"], row["Share"] = f"{outcome.task_key.weight:g}", _bar(share, 60)
    return row


def _table(rows: Sequence[dict[str, str]]) -> str:
    """A column that is empty in every row is left out."""
    filled = [name for name in rows[0] if any(row[name] for row in rows)]

    def line(tag: str, cells: Iterable[str]) -> str:
        look = "text-align:left;padding:.25em .6em;white-space:nowrap"
        marked = (f'<{tag} style="{look}">{cell}</{tag}>' for cell in cells)
        return f"<tr>{''.join(marked)}</tr>"

    body = "".join(line("td", (row[name] for name in filled)) for row in rows)
    table = f'<table style="table-layout:auto;color:inherit"><thead>{line("th", filled)}</thead>'
    return _div(f"{table}<tbody>{body}</tbody></table>", "overflow-x:auto;margin-bottom:.5em")


def _facts(facts: Iterable[Fact]) -> str:
    tiles = (
        _div(
            _div(_escape(label), _MUTED)
            + _div(_escape(value), "font-size:1.5em;font-weight:600")
            + _div(_escape(note), f"{_MUTED};font-size:.9em"),
            "display:inline-block;vertical-align:top;margin:.6em 2.2em .6em 0",
        )
        for label, value, note in facts
    )
    return _div("".join(tiles))


def _importance(result: TaskResult) -> str:
    if len(result.importance) < 2:
        return ""
    shares = list(result.importance.items())[:_KNOBS_SHOWN]
    name_look = f"{_CODE};display:inline-block;width:12em"
    lines = (
        _div(f'<span style="{name_look}">{_escape(name, _LONGEST_CELL)}</span> {_bar(share, 240)}')
        for name, share in shares
    )
    return _heading("Knobs that mattered") + "".join(lines)


def _failures(result: TaskResult) -> str:
    groups = group_by_cause(result.trials)
    parts = [_heading("Failures")] if groups else []
    for group in groups[:_CAUSES_SHOWN]:
        first, error = group[0], group[0].error or ""
        count = f'<b style="color:{svg.FAILURE}">{len(group):,} {first.status}</b>'
        cause = _escape(error.partition("\n")[0], _LONGEST_CELL)
        summary = f'<summary style="cursor:pointer;display:list-item">{count} {cause}</summary>'
        message = _message(f"At {show(first.config)}:\n{error}")
        parts.append(f"<details>{summary}{message}</details>")
    if rest := groups[_CAUSES_SHOWN:]:
        parts.append(_div(f"{sum(map(len, rest)):,} more failed for other reasons.", _MUTED))
    return "".join(parts)


def _bar(share: float, width: int) -> str:
    look = f"display:inline-block;height:.7em;border-radius:2px;background:{svg.ACCENT}"
    return f'<span style="{look};width:{share * width:.0f}px"></span> {share:.0%}'


def _heading(words: str) -> str:
    return _div(words, "font-weight:600;margin:.8em 0 .2em")


def _message(message: str) -> str:
    look = "white-space:pre-wrap;margin:.3em 0;padding:.5em;background:rgba(128,128,128,.12)"
    return f'<pre style="{look}">{_escape(message, _LONGEST_MESSAGE)}</pre>'


def _div(markup: str, style: str = "") -> str:
    return f'<div style="{style}">{markup}</div>'


def _escape(words: str, longest: int = _LONGEST_MESSAGE) -> str:
    # A lone surrogate, as in an undecodable file name, could not be sent to the front end.
    shown = text.printable(words[:longest]).encode(errors="backslashreplace").decode()
    return html.escape(shown) + "…" * (len(words) > longest)
