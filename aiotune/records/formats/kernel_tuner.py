"""Kernel Tuner's cache, which lacks its closing braces while a run goes on or after a kill."""

import re
from collections.abc import Iterator
from typing import Any

from aiotune.core.errors import InputError
from aiotune.records.formats.source import (
    FAILURES,
    ImportedObjective,
    ImportSource,
    numbers_in,
    require,
    unix_time,
)
from aiotune.records.formats.tolerant_json import TolerantDocument
from aiotune.records.record import Record

NAME = "Kernel Tuner cache"

_OPENING = re.compile(r'"cache"\s*+:\s*+\{')
_ENTRY = re.compile(r'(?<!\\)"(?!tune_params")[^"\n]*+"\s*+:\s*+\{')
_SPENT = ("compile_time", "verification_time", "benchmark_time")
_OVERHEADS = (*_SPENT, "strategy_time", "framework_time")
_MILLISECOND = 1e-3


def matches(text: str) -> bool:
    return '"tune_params' in text and bool(_OPENING.search(text))


def read(source: ImportSource) -> Iterator[Record]:
    document = TolerantDocument(source, _OPENING, _ENTRY)
    knobs = document.field("tune_params_keys", list) or document.field("tune_params", dict)
    if not knobs or not all(isinstance(knob, str) for knob in knobs):
        raise InputError(f"{source.path} does not name its knobs, in 'tune_params_keys'.")
    objective = ImportedObjective.named(document.field("objective", str) or "time", source)
    size = document.field("problem_size", list | int | str)
    workload = {} if size is None else {"problem_size": size}
    identity = document.field("kernel_name", str), workload, document.field("device_name", str)
    key = source.task_key(NAME, *identity, maximize=objective.maximize, timed=objective.timed)
    not_metrics = {*knobs, *_OVERHEADS, objective.name}

    def record(entry: dict[str, Any]) -> Record:
        config = {knob: require(entry, knob) for knob in knobs}
        words = (
            item for name, item in entry.items() if isinstance(item, str) and name not in knobs
        )
        failed = next((word for word in words if word in FAILURES), None)
        numbers, times = numbers_in(entry), entry.get("times")
        trial = objective.trial(
            config,
            failed or require(entry, objective.name),
            _MILLISECOND,
            seconds=sum(numbers.get(part, 0) for part in _SPENT) * _MILLISECOND,
            samples=len(times) if isinstance(times, list) and times else 1,
            checked=numbers.get("verification_time", 0) > 0,
            metrics={name: value for name, value in numbers.items() if name not in not_metrics},
        )
        return source.record(key, trial, unix_time(entry.get("timestamp")))

    return source.convert(document.entries, record)
