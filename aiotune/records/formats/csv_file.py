"""CSV files: a measured space, or the table of trials that `aiotune export` writes.

A measured space has a column for each knob, then `status` and `time_ms`. Cells hold JSON values,
written in such a way that a spreadsheet runs none of them as a formula.
"""

import ast
import contextlib
import csv
import dataclasses
import json
import math
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.jsonvalue import canonical, to_json
from aiotune.core.trial import Status, Trial
from aiotune.records import trial_table
from aiotune.records.formats import csv_columns
from aiotune.records.formats.csv_columns import Row
from aiotune.records.formats.source import ImportSource, is_number, numbers_in
from aiotune.records.record import Record

NAME = "CSV file"
MAX_ROWS = 2_000_000

_OURS = _TIME, _STATUS, _SECONDS = "time_ms", "status", "seconds"
_AMOUNTS = {_TIME, _SECONDS, "cost"}
_STATUSES = {status.value: status for status in Status} | {
    "compile_error": Status.BUILD_ERROR,
    "runtime_error": Status.RUN_ERROR,
}
_HEADING = re.compile(rf'(^|[,;\t]) *+"?{_TIME}"? *+($|[,;\t])', re.IGNORECASE)
_LINE = re.compile(r"[^\n]*+\n?")
_DECIMAL = re.compile(r"[-+]?\d{0,300}+\.\d++")
_WORDS = {"true": True, "false": False, "none": None, "null": None, "": None}
_FORMULA = tuple("=+-@'\t\r\n\uff1d\uff0b\uff0d\uff20")
"""A spreadsheet may run a cell that starts with one of these, so `_GUARD` is put before it."""
_GUARD = "'"


def matches(first_lines: Iterable[str]) -> bool:
    return any(map(_HEADING.search, first_lines))


def why_not(first_line: str) -> str:
    """Why a file that looks like a table was not taken for one, as a sentence to append."""
    names = [name.strip(' "') for name in re.split("[,;\t]", first_line[:10_000])]
    if first_line[0] in "{[" or len(names) < 2 or not first_line.replace("\t", "").isprintable():
        return ""
    hint = did_you_mean(_TIME, names).replace("Did you mean", "Is that")
    return f" It has no column {_TIME!r} in its first line.{hint}"


def read(source: ImportSource) -> list[Record]:
    if source.text.count("\n") > MAX_ROWS:
        raise InputError(f"{source.path} has more than {MAX_ROWS:,} rows.")
    lines = enumerate((found[0] for found in _LINE.finditer(source.text)), 1)
    numbered = [(number, line) for number, line in lines if _has_data(line)]
    start = next((i for i, (_, line) in enumerate(numbered) if _HEADING.search(line)), 0)
    if len(numbered := numbered[start:]) < 2:
        raise InputError(f"{source.path} has no rows. It needs a line for each config.")
    delimiter = max(",;\t", key=numbered[0][1].count)
    (_, heading), *rows = [*_rows(source, numbered, delimiter)] or [(0, [])]
    csv_columns.drop_index(heading, rows, _OURS)
    parser = _RowParser(source, heading, rows, delimiter)
    parsed = list(source.convert(((row[0], row) for row in rows), parser.with_record))
    if parser.exported:
        return _separate_tasks([record for _, record in parsed])
    return parser.median_rows(parsed)


def _has_data(line: str) -> bool:
    return bool(line.strip(" \t\n,;")) and not line.lstrip().lower().startswith(("#", "sep="))


def _rows(source: ImportSource, numbered: list[tuple[int, str]], delimiter: str) -> Iterator[Row]:
    reader = csv.reader((line for _, line in numbered), delimiter=delimiter, skipinitialspace=True)
    while (start := reader.line_num) < len(numbered):
        try:
            for row in islice(reader, 1):
                yield numbered[start][0], [cell.strip() for cell in row]
        except csv.Error as error:
            source.skip(numbered[start][0], str(error))


class _RowParser:
    """Turns rows into records, by the file's heading."""

    def __init__(
        self, source: ImportSource, heading: list[str], rows: list[Row], delimiter: str
    ) -> None:
        self._source = source
        while heading and not heading[-1]:
            heading.pop()
        has_task = tuple(heading[: len(trial_table.TASK)]) == trial_table.TASK
        self.exported = has_task and "cost" in heading
        ours = (*trial_table.TASK, *trial_table.RESULT) if self.exported else _OURS
        names = [name.lower() if name.lower() in ours else _unguarded(name) for name in heading]
        self._names, self._ours = names, ours
        amounts = [position for position, name in enumerate(names) if name in _AMOUNTS & {*ours}]
        csv_columns.normalise_numbers(source, rows, len(names), amounts, delimiter)
        # What follows the time is usually a result too, unless the time comes first.
        results_first = not self.exported and names[:1] and names[0] in ours
        end = names.index(_TIME) if _TIME in names and not results_first else len(names)
        self._others = [position for position, name in enumerate(names) if name not in ours]
        knobs = [position for position in self._others if position < end]
        if knobs and not self.exported:
            knobs += csv_columns.later_knobs(source, names, rows, knobs, self._others[len(knobs) :])
        self._knobs = [names[position] for position in knobs]
        if len(set(names)) < len(names) or not all(names) or not (self._knobs or self.exported):
            raise InputError(
                f"{source.path} needs a column for each knob, each with a name of its own."
            )
        self._min_cells = names.index("cost" if self.exported else self._knobs[-1]) + 1
        self._parsed_cells: dict[str, Any] = {}

    def with_record(self, row: Row) -> tuple[Row, Record]:
        return row, self._record(row[1])

    def median_rows(self, parsed: list[tuple[Row, Record]]) -> list[Record]:
        """Keep the median row of a config that has several. A failure counts as the slowest."""
        by_config: dict[str, list[tuple[Row, Record]]] = {}
        for row, record in parsed:
            by_config.setdefault(canonical(record.trial.config), []).append((row, record))
        groups = ([row for row, _ in repeats] for repeats in by_config.values())
        csv_columns.warn_of_unlike_rows(self._source, self._names, groups, self._others)
        for repeats in by_config.values():
            repeats.sort(key=lambda pair: pair[1].trial.cost or math.inf)
        return [repeats[(len(repeats) - 1) // 2][1] for repeats in by_config.values()]

    def _record(self, row: list[str]) -> Record:
        if len(row) < self._min_cells or any(row[len(self._names) :]):
            raise ValueError(f"it has {len(row)} cells, but the heading has {len(self._names)}")
        for cell in row:
            if cell not in self._parsed_cells:
                self._parsed_cells[cell] = parse_cell(cell)
        values = dict(zip(self._names, map(self._parsed_cells.get, row), strict=False))
        ours = {name: values.pop(name, None) for name in self._ours}
        config = {knob.removeprefix(trial_table.KNOB): values.pop(knob) for knob in self._knobs}
        metrics = {name.removeprefix(trial_table.METRIC): item for name, item in values.items()}
        timed = ours[_TIME] is not None or ours.get("cost") is None
        identity = ours.get("task"), _workload(ours.get("workload")), ours.get("device")
        maximize = ours.get("maximize") is True
        key = self._source.task_key(NAME, *identity, maximize=maximize, timed=timed)
        return self._source.record(key, _trial(config, ours, numbers_in(metrics), timed))


def _trial(config: Any, row: dict[str, Any], metrics: dict[str, float], timed: bool) -> Trial:
    word, seconds = row[_STATUS], row[_SECONDS]
    implied = "run_error" if timed and row[_TIME] is None else "ok"
    if (status := _STATUSES.get(str(word or implied).lower())) is None:
        raise ValueError(f"its status, {word!r}, is none of {', '.join(_STATUSES)}")
    spent = 0.0 if seconds in (None, 0) else _amount(_SECONDS, seconds)
    if status is Status.STOPPED:
        return Trial(config, status, seconds=spent)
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


def _workload(cell: Any) -> Any:
    """pandas writes a dict as Python does."""
    with contextlib.suppress(SyntaxError, ValueError, MemoryError):
        return ast.literal_eval(cell) if isinstance(cell, str) else cell or {}
    return cell


def _separate_tasks(records: list[Record]) -> list[Record]:
    """Repair the records of an exported table, whose tasks share its columns.

    A column that a task leaves empty is another task's knob. A row that failed cannot say whether
    its task is timed, so a working row decides.
    """
    used: dict[object, set[str]] = {}
    working = {r.task_key.task: r.task_key for r in records if r.trial.cost is not None}
    for record in records:
        knobs = (name for name, value in record.trial.config.items() if value is not None)
        used.setdefault(record.task_key.task, set()).update(knobs)
    repaired = []
    for record in records:
        key, config = record.task_key, record.trial.config
        for name in config.keys() - used[key.task] if len(used) > 1 else ():
            del config[name]
        if key.timed != (timed := working.get(key.task, key).timed):
            key = dataclasses.replace(key, timed=timed)
        repaired.append(dataclasses.replace(record, task_key=key))
    return repaired


def write(table: trial_table.TrialTable) -> Iterator[str]:
    yield format_row(table.heading, heading=True)
    yield from map(format_row, table.rows())


def format_row(values: Iterable[Any], *, heading: bool = False) -> str:
    cells = (_quoted(_guarded(value)) if heading else _cell(value) for value in values)
    return ",".join(cells) + "\r\n"


def _cell(given: Any) -> str:
    if given is None:
        return ""
    if isinstance(given, int | float):
        return json.dumps(given)
    plain = isinstance(given, str) and given.isprintable() and given == given.strip()
    # Text that would be read back as a number, or with other spaces, goes as JSON.
    if (
        plain
        and not csv_columns.looks_numeric(given)
        and parse_cell(text := _guarded(given)) == given
    ):
        return _quoted(text)
    return _quoted(json.dumps(given))


def _guarded(text: str) -> str:
    return _GUARD + text if text.lstrip(" ").startswith(_FORMULA) else text


def _quoted(text: str) -> str:
    """Text is always quoted, since a spreadsheet may also split at a semicolon."""
    return '"' + text.replace('"', '""') + '"'


def parse_cell(cell: str) -> Any:
    if cell.lower() in _WORDS:
        return _WORDS[cell.lower()]
    try:
        return to_json(json.loads(cell), "a cell")
    except (ValueError, RecursionError):
        return float(cell) if _DECIMAL.fullmatch(cell) else _unguarded(cell)


def _unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith(_GUARD) and cell.startswith(_FORMULA, 1) else cell
