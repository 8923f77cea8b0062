"""A measured space as a CSV file: a column for each knob, then `status` and `time_ms`."""

import codecs
import csv
import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from aiotune.errors import InputError, did_you_mean
from aiotune.jsonvalue import canonical, to_json
from aiotune.trial import Status, Trial

MAX_BYTES = 256 << 20
MAX_ROWS = 2_000_000

_OURS = _TIME, _STATUS, _SECONDS = "time_ms", "status", "seconds"
_BUILD_SECONDS = 1.0
_STATUSES = {status.value: status for status in Status} | {
    "compile_error": Status.BUILD_ERROR,
    "runtime_error": Status.RUN_ERROR,
}
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_WORDS = {"true": True, "false": False, "none": None, "null": None, "": None}


def read(path: Path) -> list[Trial]:
    """A trial costs the `seconds` of its row, or else a second's build and its own time."""
    lines = enumerate(io.StringIO(_text(path), newline=None), 1)
    numbered = list(islice(((at, line) for at, line in lines if _counts(line)), MAX_ROWS + 1))
    if len(numbered) > MAX_ROWS:
        raise InputError(f"{path} has more than {MAX_ROWS:,} rows.")
    if len(numbered) < 2:
        raise InputError(f"{path} has no rows. It needs a heading, then a line for each config.")
    delimiter = max(",;\t", key=numbered[0][1].count)
    rows = _rows(path, numbered, delimiter)
    columns = _columns(path, next(rows)[1])
    # What follows the time is a result too, unless the time comes first.
    end = len(columns) if columns[0] in _OURS else columns.index(_TIME)
    knobs = [name for name in columns[:end] if name not in _OURS]
    least = columns.index(knobs[-1]) + 1
    values: dict[str, Any] = {}
    trials = []
    for number, cells in rows:
        try:
            if len(cells) < least or any(cells[len(columns) :]):
                raise ValueError(f"it has {len(cells)} cells, but the heading has {len(columns)}")
            for cell in cells:
                if cell not in values:
                    values[cell] = _value(cell, decimal_comma=delimiter != ",")
            trials.append(_trial(dict(zip(columns, map(values.get, cells), strict=False)), knobs))
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {str(error).rstrip('.')}.") from None
    return _merged(trials)


def _text(path: Path) -> str:
    try:
        with path.open("rb") as raw:
            file: IO[bytes] | gzip.GzipFile = raw
            if raw.peek(2)[:2] == b"\x1f\x8b":
                file = gzip.GzipFile(fileobj=raw)
                size = sum(len(chunk) for chunk in _chunks(file))  # A bomb must not fill memory.
                file.seek(0)
            else:
                size = path.stat().st_size
            if size > MAX_BYTES:
                raise InputError(f"{path} holds more than {MAX_BYTES >> 20} MB.")
            data = file.read(MAX_BYTES)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"Cannot read {path}: {getattr(error, 'strerror', '') or error}."
        ) from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _chunks(file: io.BufferedIOBase) -> Iterator[bytes]:
    while file.tell() <= MAX_BYTES and (chunk := file.read(1 << 20)):
        yield chunk


def _counts(line: str) -> bool:
    return bool(line.strip(" \t\n,;")) and not line.lstrip().lower().startswith(("#", "sep="))


def _rows(
    path: Path, numbered: list[tuple[int, str]], delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader((line for _, line in numbered), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield numbered[reader.line_num - 1][0], [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(f"{path}, line {numbered[reader.line_num - 1][0]}: {error}.") from None


def _columns(path: Path, heading: list[str]) -> list[str]:
    while heading and not heading[-1]:
        heading.pop()
    columns = [name.lower() if name.lower() in _OURS else name for name in heading]
    if _TIME not in columns:
        hint = did_you_mean(_TIME, columns).replace("Did you mean", "Is that")
        raise InputError(f"{path} has no column {_TIME!r} in its first line.{hint}")
    if len(set(columns)) < len(columns) or not all(columns) or not set(columns) - set(_OURS):
        raise InputError(f"{path} needs a column for each knob, each with a name of its own.")
    return columns


def _value(cell: str, *, decimal_comma: bool) -> Any:
    if cell.lower() in _WORDS:
        return _WORDS[cell.lower()]
    text = cell.replace(",", ".") if decimal_comma and _DECIMAL_COMMA.fullmatch(cell) else cell
    try:
        return to_json(json.loads(text), "a cell")
    except (ValueError, RecursionError):
        return float(text) if re.fullmatch(r"[-+]?\d*\.\d+", text) else cell


def _trial(row: dict[str, Any], knobs: list[str]) -> Trial:
    word, time_ms, seconds = (row.pop(name, None) for name in (_STATUS, _TIME, _SECONDS))
    status = _STATUSES.get(str(word or ("run_error" if time_ms is None else "ok")).lower())
    if status is None:
        raise ValueError(f"its status, {word!r}, is none of {', '.join(_STATUSES)}")
    cost = _amount(_TIME, time_ms) / 1e3 if status is Status.OK else None
    spent = _BUILD_SECONDS + (cost or 0) if seconds is None else _amount(_SECONDS, seconds)
    error = None if status is Status.OK else f"recorded as {word or 'a failure'}"
    config = {knob: row.pop(knob) for knob in knobs}
    metrics = {
        name: float(one)
        for name, one in row.items()
        if type(one) is float or (type(one) is int and abs(one) < 1e300)
    }
    return Trial(config, status, cost, error, int(cost is not None), seconds=spent, metrics=metrics)


def _merged(trials: list[Trial]) -> list[Trial]:
    """Of a config that was measured several times, the median row. A failure is the slowest."""
    rows: dict[str, list[Trial]] = {}
    for trial in trials:
        rows.setdefault(canonical(trial.config), []).append(trial)
    ordered = (sorted(some, key=lambda one: one.cost or math.inf) for some in rows.values())
    return [some[(len(some) - 1) // 2] for some in ordered]


def _amount(column: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < 1e300 or not math.isfinite(value):
        raise ValueError(f"its {column} is {value!r}, not a number above zero")
    return float(value)
