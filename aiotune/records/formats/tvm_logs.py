"""The logs of AutoTVM and of auto_scheduler, a JSON object a line. `tvmc` may mix them."""

import re
from collections.abc import Iterator
from typing import Any

from aiotune.core.trial import Status
from aiotune.records.formats import tolerant_json
from aiotune.records.formats.source import (
    ImportSource,
    failure,
    is_number,
    require,
    tensor_text,
    timing,
)
from aiotune.records.record import Record, TaskKey

AUTOTVM, AUTO_SCHEDULER = "AutoTVM log", "auto_scheduler log"

_ERRORS = {  # By TVM's `MeasureErrorNo`.
    1: (Status.INVALID, "an instantiation error"),
    2: (Status.BUILD_ERROR, "an error in compiling for the host"),
    3: (Status.BUILD_ERROR, "an error in compiling for the device"),
    4: (Status.RUN_ERROR, "a runtime error"),
    5: (Status.WRONG_ANSWER, "a wrong answer"),
    6: (Status.TIMEOUT, "a build timeout"),
    7: (Status.TIMEOUT, "a run timeout"),
}
_UNKNOWN = Status.RUN_ERROR, "an unknown error"
_PICKLE = re.compile(r"\tgA[A-Za-z0-9+/=]{10,}+\t")


def matches(line: Any) -> bool:
    return isinstance(line, dict) and ({*line} >= {"input", "config"} or {*line} >= {"i", "r"})


def is_pickled(line: str) -> bool:
    return bool(_PICKLE.search(line))


def read(source: ImportSource) -> Iterator[Record]:
    def record(line: str) -> Record:
        entry = tolerant_json.decode(line)
        if "i" not in entry:
            task, config = require(entry, "input"), require(entry, "config")
            key, config = _autotvm(source, task, require(config, "entity"))
        elif isinstance(entry["i"][0], str):  # AutoTVM's version 0.1.
            key, config = _autotvm(source, entry["i"], entry["i"][5]["e"])
        else:
            key, config = _auto_scheduler(source, *entry["i"])
        times, error, spent, time = require(entry, "r" if "i" in entry else "result")[:4]
        seconds = spent if is_number(spent) else 0.0
        if error == 0:
            return source.record(key, timing(config, times, seconds), time)
        return source.record(key, failure(config, *_ERRORS.get(error, _UNKNOWN), seconds), time)

    return source.convert(tolerant_json.lines(source.text), record)


def _autotvm(source: ImportSource, task: list[Any], knobs: list[Any]) -> tuple[TaskKey, Any]:
    target, name, arguments, keywords = task[:4]
    workload = {"args": [*map(tensor_text, arguments)]} | ({"kwargs": keywords} if keywords else {})
    config = {knob: value for knob, _kind, value in knobs}
    return source.task_key(AUTOTVM, name, workload, target), config


def _auto_scheduler(source: ImportSource, task: list[Any], state: list[Any]) -> tuple[TaskKey, Any]:
    try:
        workload_key = tolerant_json.decode(task[0])
    except ValueError:
        workload_key = None
    name, *arguments = workload_key if isinstance(workload_key, list) else [task[0]]
    workload = {"args": [*map(tensor_text, arguments)]}
    return source.task_key(AUTO_SCHEDULER, name, workload, task[1]), {"steps": state[1]}
