"""Tells a file's format by its content, and reads it as records."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from aiotune.core import textfile
from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import to_json
from aiotune.records import log, winners_file
from aiotune.records.formats import (
    csv_file,
    kernel_tuner,
    metaschedule,
    t4,
    tolerant_json,
    tvm_logs,
)
from aiotune.records.formats.source import MALFORMED, ImportSource
from aiotune.records.record import HeadCache, NewerFormat, Record, newer_format, parse

Reader = Callable[[ImportSource], Iterable[Record]]

_LINES_TRIED = 20
_LONGEST_TRIED = 1 << 20
_KNOWN = (
    "T4 results, a Kernel Tuner cache, an AutoTVM or auto_scheduler log, a MetaSchedule database, "
    "a CSV file with a column 'time_ms', or aiotune's own records"
)


def files_of(path: Path) -> list[Path]:
    """A folder stands for the records, or the MetaSchedule database, that it holds."""
    if not path.is_dir():
        return [path]
    if own := log.files(path):
        return own
    if (database := metaschedule.find(path, metaschedule.RECORD_LINE)) is None:
        raise InputError(f"{path} holds neither records nor a MetaSchedule database. Name a file.")
    return [database]


def read_any(path: Path, warn: log.Warn) -> Iterable[Record]:
    """The records of a records folder, or of a file in any format."""
    if path.is_dir() or path.suffix == ".jsonl" or not path.exists():
        return log.read(path, warn)
    source, records = read(path)
    for warning in source.warnings:
        warn(warning)
    return records


def read(path: Path, maximize: bool | None = None) -> tuple[ImportSource, list[Record]]:
    """The source says what was damaged. A file with nothing whole in it is an `InputError`."""
    source = ImportSource(path, textfile.read_text(path), maximize, path.stat().st_mtime)
    try:
        records = list(_reader(source)(source))
    except InputError as error:
        named = str(source.path.parent) in str(error) or source.path.name in str(error)
        raise (error if named else InputError(f"{source.path}: {error}")) from None
    except MALFORMED:
        raise InputError(f"{source.path} has a damaged heading.") from None
    source.text = ""
    source.conclude(len(records))
    return source, records


def _reader(source: ImportSource) -> Reader:
    path, text = source.path, source.text
    lines = [line for _, line in islice(tolerant_json.lines(text), _LINES_TRIED)]
    if not lines:
        raise InputError(f"{path} is empty: it has no rows.")
    if lines[0][0] not in "{[" and csv_file.matches(lines):
        return csv_file.read
    for line in lines:
        value = _as_json(line)
        if tvm_logs.matches(value):
            return tvm_logs.read
        if _is_ours(value):
            return _read_ours
        if metaschedule.RECORD_LINE.match(line):
            return metaschedule.read
        if metaschedule.WORKLOAD_LINE.match(line):
            return _read_database
        if tvm_logs.is_pickled(line):
            raise InputError(
                f"{path} is an AutoTVM log of pickles, which can run code when read. Have the TVM "
                "that wrote it write it again, with protocol='json'."
            )
    if winners_file.matches(text):
        return _read_winners
    if kernel_tuner.matches(text):
        return kernel_tuner.read
    if t4.matches(text):
        return t4.read
    if '"ConfigurationSpace"' in text:
        raise InputError(f"{path} is a T1 problem, and holds no results. See `aiotune tune`.")
    raise InputError(f"{path} is not {_KNOWN}.{csv_file.why_not(lines[0])}")


def _as_json(line: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return tolerant_json.decode(line) if len(line) < _LONGEST_TRIED else None
    return None


def _is_ours(line: Any) -> bool:
    """Whether it is a record. A later format may share nothing with ours but `version`."""
    if not isinstance(line, dict) or line.keys() & {winners_file.MARK, "results", "cache"}:
        return False
    return type(line.get("version")) is int


def _read_ours(source: ImportSource) -> Iterator[Record]:
    heads: HeadCache = {}
    for number, line in tolerant_json.lines(source.text):
        try:
            yield from source.convert([(number, line)], lambda text: _storable(parse(text, heads)))
        except NewerFormat as newer:
            raise newer_format(f"{source.path}, line {number}", newer) from None


def _read_winners(source: ImportSource) -> Iterator[Record]:
    return map(_storable, winners_file.read(source.text, source.path))


def _storable(record: Record) -> Record:
    """Raise unless the record can be written: Python reads NaN as JSON, but must not write it."""
    to_json([record.trial.config, record.task_key.workload], "its config or workload")
    record.to_line()
    return record


def _read_database(source: ImportSource) -> Iterable[Record]:
    """Given a MetaSchedule database's file of workloads, read its file of records."""
    path = metaschedule.find(source.path.parent, metaschedule.RECORD_LINE, source.path.name)
    if path is None:
        raise InputError(
            f"{source.path} is half of a {metaschedule.NAME}. Put its {metaschedule.RECORDS} "
            "beside it."
        )
    source.path, source.text = path, textfile.read_text(path)
    return metaschedule.read(source)
