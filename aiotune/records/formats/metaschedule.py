"""MetaSchedule's JSON database: a file of workloads, and one of records that point into it."""

import contextlib
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from aiotune.core import textfile
from aiotune.core.errors import InputError
from aiotune.records.formats import tolerant_json
from aiotune.records.formats.source import ImportSource, tensor_text, timing
from aiotune.records.record import Record

NAME = "MetaSchedule database"
WORKLOADS, RECORDS = "database_workload.json", "database_tuning_record.json"
TRACE = "trace"  # The one key of a config that is a MetaSchedule trace, as its JSON.

WORKLOAD_LINE = re.compile(r'^\ufeff?[ \t]*+\[ *+"(-?\d{1,20})" *+, *+"([^"\n]*+)', re.MULTILINE)
RECORD_LINE = re.compile(r"^\ufeff?[ \t]*+\[ *+\d++ *+, *+\[ *+\[ *+\[", re.MULTILINE)

_MAX_FILES_TRIED = 200
_SNIFFED_CHARACTERS = 1 << 16


def find(folder: Path, line: re.Pattern[str], partner: str = "") -> Path | None:
    """The file that has such lines: the one named after its `partner`, or else the only one."""
    wanted, other = "workload", "tuning_record"
    if line is RECORD_LINE:
        wanted, other = other, wanted
    name = (partner if other in partner else f"database_{other}.json").replace(other, wanted)
    for usual in (name, f"{name}.gz", name.removesuffix(".gz")):
        if (folder / usual).is_file():
            return folder / usual
    files = islice(filter(Path.is_file, folder.iterdir()), _MAX_FILES_TRIED)
    found = [file for file in files if line.search(_head(file))]
    return found[0] if len(found) == 1 else None


def _head(path: Path) -> str:
    with contextlib.suppress(InputError), textfile.open_text(path, textfile.MAX_BYTES) as text:
        return text.read(_SNIFFED_CHARACTERS)
    return ""


def workloads_beside(records: Path) -> list[tuple[str, str] | None]:
    """Each workload's hash and its module in base64, or None if its line is damaged."""
    if (path := find(records.parent, WORKLOAD_LINE, records.name)) is None:
        raise InputError(f"{records} is half of a {NAME}. Put its {WORKLOADS} beside it.")
    lines = tolerant_json.lines(textfile.read_text(path))
    matches = (WORKLOAD_LINE.match(line) for _, line in lines)
    return [(match[1], match[2]) if match else None for match in matches]


def read(source: ImportSource) -> Iterator[Record]:
    workloads = workloads_beside(source.path)
    names: dict[int, str] = {}

    def record(line: str) -> Record:
        index, (trace, times, target, arguments) = tolerant_json.decode(line)
        if index not in range(len(workloads)) or (known := workloads[index]) is None:
            raise ValueError(f"its workload, number {index!r}, is damaged or missing")
        steps, _decisions = trace
        target = target or {}
        workload = {"tensors": [*map(tensor_text, arguments or ())], "module": known[0]}
        workload["target"] = device_of(target)
        workload |= {"threads": target["num-cores"]} if "num-cores" in target else {}
        # Traces of one workload may start from different blocks.
        name = names.setdefault(index, _main_block(steps))
        key = source.task_key(NAME, name, workload, device_of(target))
        return source.record(key, timing({TRACE: trace}, times))

    return source.convert(tolerant_json.lines(source.text), record)


def device_of(target: dict[str, Any]) -> str:
    """A database does not name the device, so its target stands for it: `llvm znver3`."""
    return " ".join(target[key] for key in ("kind", "mcpu", "arch") if target.get(key))


def _main_block(steps: list[Any]) -> str:
    """A database has no task names. The block that is tiled is what a person would call it."""
    blocks: dict[str, str] = {}
    for kind, inputs, attributes, outputs in steps:
        if kind in ("GetSBlock", "GetBlock") and attributes[0] != "root":
            blocks[outputs[0]] = str(attributes[0])
        elif attributes == ["meta_schedule.tiling_structure"] and inputs[0] in blocks:
            return blocks[inputs[0]]
    return next(iter(blocks.values()), "") or "main"
