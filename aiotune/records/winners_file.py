"""The winners alone, as a small JSON file to ship with a program.

Version 0.1 refuses an unknown key in a winner's entry, but not one beside their list. So what has
been added since is in a second list, of details, which name their winners.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from aiotune.core import textfile
from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.jsonvalue import canonical
from aiotune.core.trial import Lead, RaceStats, Trial
from aiotune.records.record import (
    FORMAT_VERSION,
    FRONT,
    TRIAL,
    UNKNOWN_DEVICE,
    WINNER,
    Record,
    VersionId,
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
_DETAILS = "details"
_WHICH = "name", "workload", "device", "config"  # Details are void once a winner has been edited.


def matches(text: str) -> bool:
    return bool(_START.search(text))


def write(
    winners: Iterable[Record], fronts: Mapping[VersionId, Sequence[Trial]] = {}
) -> Iterator[str]:
    """One winner a line, for a readable diff. Of a task's devices, the last is the fallback."""
    yield f'{{"version": {FORMAT_VERSION}, "{MARK}": ['
    details = []
    for number, record in enumerate(winners):
        fields = {key: getattr(record.task_key, key) for key in _TASK}
        fields |= {key: getattr(record.trial, key) for key in _TRIAL}
        fields["interval"] = record.race_stats and record.race_stats.interval
        shown = {key: fields[key] for key in ("name", "workload", "config", "cost")}
        shown |= {key: fields[key] for key, default in _ENTRY.items() if fields[key] != default}
        yield f"{',' if number else ''}\n  {json.dumps(shown)}"
        if more := _details(record, fronts.get(record.task_key.version, ())):
            details.append(json.dumps({key: fields[key] for key in _WHICH} | more))
    if details:
        yield f'\n], "{_DETAILS}": [\n  ' + ",\n  ".join(details)
    yield "\n]}\n"


def _details(record: Record, front: Sequence[Trial]) -> dict[str, Any]:
    key, race = record.task_key, record.race_stats
    fields = {
        "default": key.default,
        "default_cost": race and race.default_cost,
        "speedup_interval": race and race.speedup_interval,
        "lead": race and race.lead,
        "objectives": dict(key.objectives) or None,
        "front": [{name: getattr(point, name) for name in _TRIAL} for point in front] or None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def read(text: str, path: Path) -> Iterator[Record]:
    """A program must not quietly lose a winner, so here any damage is an error."""
    document = textfile.parse_json(text, path)
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is int and version > FORMAT_VERSION:
        raise newer_format(str(path), version)
    if type(version) is not int or not isinstance(document.get(MARK), list):
        raise InputError(f"{path} needs a 'version', and a list {MARK!r}.")
    listed = document.get(_DETAILS, [])
    if not isinstance(listed, list) or not all(isinstance(more, dict) for more in listed):
        raise InputError(f"{path}: {_DETAILS!r} must be a list of objects.")
    details = {_which(more): more for more in listed}
    for number, fields in enumerate(document[MARK], 1):
        try:
            yield from _records(fields, details)
        except ValueError as error:
            raise InputError(f"{path}, winner {number}: {error}") from None


def _which(fields: Mapping[str, Any]) -> str:
    return canonical([fields.get(key, _ENTRY[key]) for key in _WHICH])


def _records(fields: Any, details: Mapping[str, Mapping[str, Any]]) -> Iterator[Record]:
    """An entry as a trial, followed by a race's record if it has an interval, and by its front."""
    if not isinstance(fields, dict):
        raise ValueError("it is not an object.")
    for key in fields:
        if key not in _ENTRY:
            raise ValueError(f"there is no key {key!r}.{did_you_mean(key, _ENTRY)}")
    task = {key: fields.get(key, default) for key, default in _TASK.items()} | {"space": ""}
    more = details.get(_which(fields), {})
    task |= {key: more.get(key) for key in ("default", "objectives")}
    try:
        record = _trial_record(task, fields)
        points = tuple(_trial_record(task, point).trial for point in more.get("front") or ())
        interval, speedups = _pair(fields.get("interval")), _pair(more.get("speedup_interval"))
        default_cost = None if more.get("default_cost") is None else float(more["default_cost"])
        lead = Lead.of(more["lead"]) if more.get("lead") else None
    except (ValueError, TypeError, OverflowError, AttributeError) as error:
        raise ValueError(f"{error}.") from None
    yield record
    if interval:
        race = RaceStats(interval, [], default_cost, speedups, None, "", record.trial.config, lead)
        yield replace(record, kind=WINNER, race_stats=race)
    if points:
        yield replace(record, kind=FRONT, points=points)


def _trial_record(task: Mapping[str, Any], fields: Mapping[str, Any]) -> Record:
    line = {key: fields.get(key, default) for key, default in _TRIAL.items()}
    line |= {"version": FORMAT_VERSION, "kind": TRIAL, "task": task, "status": "ok"}
    return parse(json.dumps(line | {"samples": 1, "seconds": 0.0, "time": 0.0}))


def _pair(numbers: Any) -> tuple[float, float] | None:
    if not numbers:
        return None
    low, high = map(float, numbers)
    return low, high
