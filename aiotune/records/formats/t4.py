"""T4, the results format that Kernel Tuner and KTT share."""

import json
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from aiotune.core.errors import InputError
from aiotune.core.trial import Status
from aiotune.records.formats.source import (
    ImportedObjective,
    ImportSource,
    failure,
    is_number,
    numbers_in,
    require,
    unix_time,
)
from aiotune.records.formats.tolerant_json import TolerantDocument
from aiotune.records.record import Record

NAME = "T4 results"

_OPENING = re.compile(r'"results"\s*+:\s*+\[')
_ENTRY = re.compile(
    r'\{\s*+"(timestamp|configuration|times|invalidity|correctness|measurements|objectives)"\s*+:'
)
_STATUSES = {
    "correct": Status.OK,
    "constraints": Status.INVALID,
    "compile": Status.BUILD_ERROR,
    "runtime": Status.RUN_ERROR,
    "timeout": Status.TIMEOUT,
    "correctness": Status.WRONG_ANSWER,
}
_WORDS = {status: word for word, status in _STATUSES.items()} | {Status.CRASHED: "runtime"}
_FAILURE_VALUES = {Status.INVALID: "InvalidConfig", Status.BUILD_ERROR: "CompilationFailedConfig"}
_UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_UNITS |= {"seconds": 1.0, "milliseconds": 1e-3, "microseconds": 1e-6, "nanoseconds": 1e-9}
_UNITS["miliseconds"] = 1e-3  # So some files spell it.
_SPENT = ("compilation", "compilation_time", "validation", "benchmark")


def matches(text: str) -> bool:
    return bool(_OPENING.search(text)) and ('"configuration"' in text or '"schema_version"' in text)


def read(source: ImportSource) -> Iterator[Record]:
    document = TolerantDocument(source, _OPENING, _ENTRY)
    version = document.field("schema_version", str) or "1"
    if version.partition(".")[0] not in ("0", "1"):
        raise InputError(f"{source.path} is in T4 version {version[:20]}; aiotune reads version 1.")
    unit_name = document.field("timeunit", str) or "ms"
    if (unit := _UNITS.get(unit_name.lower())) is None:
        raise InputError(f"{source.path} has a timeunit, {unit_name[:40]!r}, that is not known.")
    task = document.field("aiotune_task", dict) or {}
    named = (entry.get("objectives") for _, entry in document.entries)
    name = next((str(names[0]) for names in named if isinstance(names, list) and names), "time")
    objective = ImportedObjective.named(name, source, task.get("maximize"))
    identity = task.get("name"), task.get("workload", {}), task.get("device")
    key = source.task_key(NAME, *identity, maximize=objective.maximize, timed=objective.timed)

    def record(entry: dict[str, Any]) -> Record:
        config, word = require(entry, "configuration"), require(entry, "invalidity")
        if (status := _STATUSES.get(word)) is None:
            raise ValueError(f"its invalidity, {word!r}, is none of {', '.join(_STATUSES)}")
        times = entry.get("times") or {}
        spent, runtimes = numbers_in(times), [*filter(is_number, times.get("runtimes") or ())]
        seconds = unit * sum(spent.get(part, 0) for part in _SPENT)
        seconds += 0 if "benchmark" in spent else unit * sum(runtimes)
        measured = {item["name"]: item for item in entry.get("measurements") or ()}
        values = {name: item.get("value") for name, item in measured.items()}
        value = values.pop(objective.name, runtimes if objective.timed else None)
        if isinstance(value, list):
            value = statistics.fmean(value) if value else None
        if status is Status.OK and entry.get("correctness") == 0 and is_number(value):
            status, word = Status.WRONG_ANSWER, "correctness"
        if status is not Status.OK:
            trial = failure(config, status, f"a failure of {word}", seconds)
        else:
            trial = objective.trial(
                config,
                value,
                _UNITS.get(measured.get(objective.name, {}).get("unit"), unit),
                seconds=seconds,
                samples=len(runtimes) or 1,
                checked=spent.get("validation", 0) > 0,
                metrics=numbers_in(values),
            )
        return source.record(key, trial, unix_time(entry.get("timestamp")))

    return source.convert(document.entries, record)


def write(records: Sequence[Record]) -> Iterator[str]:
    """The trials of one task. T4 has no place for what was tuned, so the metadata say it."""
    key = records[-1].task_key
    task = {name: getattr(key, name) for name in ("name", "workload", "device", "maximize")}
    metadata = json.dumps({"timeunit": "milliseconds", "aiotune_task": task})
    yield f'{{"schema_version": "1.0.0", "metadata": {metadata}, "results": ['
    # The format has no word for a trial that was stopped early.
    ended = (record for record in records if record.trial.status is not Status.STOPPED)
    for number, record in enumerate(ended):
        yield f"{',' if number else ''}\n{json.dumps(_result(record))}"
    yield "\n]}\n"


def _result(record: Record) -> dict[str, Any]:
    trial, timed = record.trial, record.task_key.timed
    name, scale, unit = ("time", 1e3, "ms") if timed else ("cost", 1, "")
    failed = _FAILURE_VALUES.get(trial.status, "RuntimeFailedConfig")
    value = failed if trial.cost is None else trial.cost * scale
    metrics = [{"name": key, "value": number, "unit": ""} for key, number in trial.metrics.items()]
    metrics = [metric for metric in metrics if metric["name"] != name]
    return {
        "timestamp": str(record.moment),
        "configuration": trial.config,
        "times": {
            "benchmark": trial.seconds * 1e3,
            "runtimes": [value] if timed and trial.cost is not None else [],
        },
        "invalidity": _WORDS[trial.status],
        "correctness": int(trial.status is Status.OK),
        "measurements": [{"name": name, "value": value, "unit": unit}, *metrics],
        "objectives": [name],
    }
