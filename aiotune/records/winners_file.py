"""The winners alone, as a small JSON file to ship with a program."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from aiotune.core import textfile
from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.trial import RaceStats
from aiotune.records.record import (
    FORMAT_VERSION,
    TRIAL,
    UNKNOWN_DEVICE,
    WINNER,
    Record,
    newer_format,
    parse,
)

MARK = "aiotune_winners"

_START = re.compile(rf'"{MARK}"\s*+:')
# The fields of an entry, each with the value that it has when it is left out.
_TASK: dict[str, Any] = {
    "name": None,
    "workload": {},
    "device": UNKNOWN_DEVICE,
    "timed": True,
    "maximize": False,
    "flops": None,
    "fingerprint": {},
}
_TRIAL: dict[str, Any] = {"config": None, "cost": None, "checked": False, "metrics": {}}
_ENTRY = _TASK | _TRIAL | {"interval": None}


def matches(text: str) -> bool:
    return bool(_START.search(text))


def write(winners: Iterable[Record]) -> Iterator[str]:
    """One winner a line, for a readable diff. Of a task's devices, the last is the fallback."""
    yield f'{{"version": {FORMAT_VERSION}, "{MARK}": ['
    for number, record in enumerate(winners):
        fields = {key: getattr(record.task_key, key) for key in _TASK}
        fields |= {key: getattr(record.trial, key) for key in _TRIAL}
        fields["interval"] = record.race_stats and record.race_stats.interval
        shown = {key: fields[key] for key in ("name", "workload", "config", "cost")}
        shown |= {key: fields[key] for key, default in _ENTRY.items() if fields[key] != default}
        yield f"{',' if number else ''}\n  {json.dumps(shown)}"
    yield "\n]}\n"


def read(text: str, path: Path) -> Iterator[Record]:
    """A program must not quietly lose a winner, so here any damage is an error."""
    document = textfile.parse_json(text, path)
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is int and version > FORMAT_VERSION:
        raise newer_format(str(path), version)
    if type(version) is not int or not isinstance(document.get(MARK), list):
        raise InputError(f"{path} needs a 'version', and a list {MARK!r}.")
    for number, fields in enumerate(document[MARK], 1):
        try:
            yield from _records(fields)
        except ValueError as error:
            raise InputError(f"{path}, winner {number}: {error}") from None


def _records(fields: Any) -> Iterator[Record]:
    """An entry as a trial, followed by a race's record if it has an interval."""
    if not isinstance(fields, dict):
        raise ValueError("it is not an object.")
    for key in fields:
        if key not in _ENTRY:
            raise ValueError(f"there is no key {key!r}.{did_you_mean(key, _ENTRY)}")
    task = {key: fields.get(key, default) for key, default in _TASK.items()} | {"space": ""}
    line = {key: fields.get(key, default) for key, default in _TRIAL.items()}
    line |= {"version": FORMAT_VERSION, "kind": TRIAL, "task": task, "status": "ok"}
    try:
        record = parse(json.dumps(line | {"samples": 1, "seconds": 0.0, "time": 0.0}))
        low, high = map(float, fields.get("interval") or (0, 0))
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{error}.") from None
    yield record
    if fields.get("interval"):
        race = RaceStats((low, high), [], None, None, None, "", record.trial.config)
        yield replace(record, kind=WINNER, race_stats=race)
