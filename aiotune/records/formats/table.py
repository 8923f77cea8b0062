"""A measured space as a CSV file: a column for each knob, then `status` and `time_ms`."""

import csv
import dataclasses
import math
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.jsonvalue import canonical
from aiotune.core.trial import Status, Trial
from aiotune.records import trial_table
from aiotune.records.formats import cells
from aiotune.records.formats.source import Source, is_number, numbers_in
from aiotune.records.record import Record

NAME = "CSV file"
MAX_ROWS = 2_000_000

_OURS = _TIME, _STATUS, _SECONDS = "time_ms", "status", "seconds"
_STATUSES = {status.value: status for status in Status} | {
    "compile_error": Status.BUILD_ERROR,
    "runtime_error": Status.RUN_ERROR,
}
_HEADING = re.compile(rf'(^|[,;\t]) *+"?{_TIME}"? *+($|[,;\t])', re.IGNORECASE)
_LINE = re.compile(r"[^\n]*+\n?")

_Row = tuple[int, list[str]]


def matches(first_lines: Iterable[str]) -> bool:
    return any(map(_HEADING.search, first_lines))


def why_not(first_line: str) -> str:
    """A sentence to append, if the file looks like a table."""
    names = [name.strip(' "') for name in re.split("[,;\t]", first_line[:10_000])]
    if first_line[0] in "{[" or len(names) < 2 or not first_line.replace("\t", "").isprintable():
        return ""
    hint = did_you_mean(_TIME, names).replace("Did you mean", "Is that")
    return f" It has no column {_TIME!r} in its first line.{hint}"


def read(source: Source) -> list[Record]:
    if source.text.count("\n") > MAX_ROWS:
        raise InputError(f"{source.path} has more than {MAX_ROWS:,} rows.")
    lines = enumerate((found[0] for found in _LINE.finditer(source.text)), 1)
    numbered = [(at, line) for at, line in lines if _counts(line)]
    titles = next((at for at, (_, line) in enumerate(numbered) if _HEADING.search(line)), 0)
    if len(numbered := numbered[titles:]) < 2:
        raise InputError(f"{source.path} has no rows. It needs a line for each config.")
    delimiter = max(",;\t", key=numbered[0][1].count)
    rows = _rows(source, numbered, delimiter)
    table = _Table(source, next(rows, (0, []))[1], decimal_comma=delimiter != ",")
    records = list(source.convert(rows, table.record))
    return _own_knobs(records) if table.exported else _merged(records)


def _counts(line: str) -> bool:
    return bool(line.strip(" \t\n,;")) and not line.lstrip().lower().startswith(("#", "sep="))


def _rows(source: Source, numbered: list[tuple[int, str]], delimiter: str) -> Iterator[_Row]:
    reader = csv.reader((line for _, line in numbered), delimiter=delimiter, skipinitialspace=True)
    while (start := reader.line_num) < len(numbered):
        try:
            for row in islice(reader, 1):
                yield numbered[start][0], [cell.strip() for cell in row]
        except csv.Error as error:
            source.skip(numbered[start][0], str(error))


class _Table:
    def __init__(self, source: Source, heading: list[str], *, decimal_comma: bool) -> None:
        self._source, self._decimal_comma = source, decimal_comma
        while heading and not heading[-1]:
            heading.pop()
        self.exported = (
            tuple(heading[: len(trial_table.TASK)]) == trial_table.TASK and "cost" in heading
        )
        ours = (*trial_table.TASK, *trial_table.RESULT) if self.exported else _OURS
        names = [one.lower() if one.lower() in ours else cells.as_text(one) for one in heading]
        self._names, self._ours = names, ours
        # What follows the time is a result too, unless the time comes first.
        first = not self.exported and names[:1] and names[0] in ours
        end = names.index(_TIME) if _TIME in names and not first else len(names)
        self._knobs = [name for name in names[:end] if name not in ours]
        if len(set(names)) < len(names) or not all(names) or not (self._knobs or self.exported):
            raise InputError(
                f"{source.path} needs a column for each knob, each with a name of its own."
            )
        self._least = names.index("cost" if self.exported else self._knobs[-1]) + 1
        self._values: dict[str, Any] = {}

    def record(self, row: list[str]) -> Record:
        if len(row) < self._least or any(row[len(self._names) :]):
            raise ValueError(f"it has {len(row)} cells, but the heading has {len(self._names)}")
        for cell in row:
            if cell not in self._values:
                self._values[cell] = cells.value(cell, decimal_comma=self._decimal_comma)
        values = dict(zip(self._names, map(self._values.get, row), strict=False))
        ours = {name: values.pop(name, None) for name in self._ours}
        config = {knob.removeprefix(trial_table.KNOB): values.pop(knob) for knob in self._knobs}
        metrics = {name.removeprefix(trial_table.METRIC): one for name, one in values.items()}
        timed = ours[_TIME] is not None or ours.get("cost") is None
        subject = self._source.subject(
            NAME,
            ours.get("task"),
            ours.get("workload") or {},
            ours.get("device"),
            maximize=ours.get("maximize") is True,
            timed=timed,
        )
        return self._source.record(subject, _trial(config, ours, numbers_in(metrics), timed))


def _trial(config: Any, row: dict[str, Any], metrics: dict[str, float], timed: bool) -> Trial:
    word, seconds = row[_STATUS], row[_SECONDS]
    unsaid = "run_error" if timed and row[_TIME] is None else "ok"
    if (status := _STATUSES.get(str(word or unsaid).lower())) is None:
        raise ValueError(f"its status, {word!r}, is none of {', '.join(_STATUSES)}")
    spent = 0.0 if seconds in (None, 0) else _amount(_SECONDS, seconds)
    if status is not Status.OK:
        error = str(row.get("error") or f"recorded as {word or 'a failure'}")
        return Trial(config, status, None, error, seconds=spent, metrics=metrics)
    cost: Any = row.get("cost")
    if timed:  # The seconds, where there are some that agree, have suffered no rounding.
        given = _amount(_TIME, row[_TIME]) / 1e3
        cost = cost if is_number(cost) and math.isclose(cost, given) else given
    elif not is_number(cost):
        raise ValueError(f"its cost is {cost!r}, not a number")
    samples = row["samples"] if type(row.get("samples")) is int else 1
    return Trial(config, status, cost, None, samples, row.get("checked") is True, spent, metrics)


def _amount(column: str, value: Any) -> float:
    if not is_number(value) or not value > 1e-300:
        raise ValueError(f"its {column} is {value!r}, not a number above zero")
    return float(value)


def _merged(records: list[Record]) -> list[Record]:
    """Of a config that was measured several times, the median row. A failure is the slowest."""
    rows: dict[str, list[Record]] = {}
    for record in records:
        rows.setdefault(canonical(record.trial.config), []).append(record)
    ordered = (sorted(some, key=lambda one: one.trial.cost or math.inf) for some in rows.values())
    return [some[(len(some) - 1) // 2] for some in ordered]


def _own_knobs(records: list[Record]) -> list[Record]:
    """In a table of several tasks, a column that a task leaves empty is another task's knob.

    And a row that failed cannot say whether its task is timed.
    """
    used: dict[object, set[str]] = {}
    subjects = {one.subject.task: one.subject for one in records if one.trial.cost is not None}
    for record in records:
        knobs = (name for name, one in record.trial.config.items() if one is not None)
        used.setdefault(record.subject.task, set()).update(knobs)
    mended = []
    for record in records:
        subject, config = record.subject, record.trial.config
        for name in config.keys() - used[subject.task] if len(used) > 1 else ():
            del config[name]
        if subject.timed != (timed := subjects.get(subject.task, subject).timed):
            subject = dataclasses.replace(subject, timed=timed)
        mended.append(dataclasses.replace(record, subject=subject))
    return mended


def write(table: trial_table.TrialTable) -> Iterator[str]:
    yield cells.line(table.heading, heading=True)
    yield from map(cells.line, table.rows())
