"""The sources of C kernels, kept beside their records so that a dispatcher needs nothing else.

The files are in a folder of their own, which no reader of records looks into.
"""

import contextlib
import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import canonical
from aiotune.core.kernel_source import KernelSource
from aiotune.core.textfile import write_text
from aiotune.records.record import TaskKey

_FOLDER = "sources"


def build_of(key: TaskKey) -> str:
    """Equal for the workloads of a kernel that are built from the same code and flags."""
    built_from = [key.name, key.fingerprint.get("source"), key.fingerprint.get("flags")]
    return hashlib.sha256(canonical(built_from).encode()).hexdigest()[:24]


def save(records: Path, key: TaskKey, source: KernelSource) -> KernelSource:
    """Keep `source`, with the arguments of workloads from earlier runs. Returns what was kept."""
    earlier = None
    with contextlib.suppress(InputError):
        earlier = load_source(records, key)
    listed = [*(earlier.arguments if earlier else ()), *source.arguments]
    keys = key.workload.keys()
    merged = {canonical(pair[0]): pair for pair in listed if pair[0].keys() == keys}
    source = dataclasses.replace(source, arguments=[*merged.values()])
    if source != earlier:
        write_text(_path(records, key), [json.dumps(_as_json(source))])
    return source


def load_source(records: Path, key: TaskKey) -> KernelSource | None:
    path = _path(records, key)
    try:
        return _from_json(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{path} is damaged. Tuning {key.name} again writes it anew.") from None


def _as_json(source: KernelSource) -> dict[str, Any]:
    fields = dataclasses.asdict(source)
    return {name: value for name, value in fields.items() if value or name != "rivals"}


def _from_json(fields: Any) -> KernelSource:
    source = KernelSource(**fields)
    texts = [source.function, source.text, source.path, source.compiler, *source.flags]
    texts += [*source.folders, *source.settings, *source.headers.values(), *source.digests.values()]
    "".join(texts)  # It raises if one is no text.
    arguments = [({**workload}, [*numbers]) for workload, numbers in source.arguments]
    rivals = {name: _from_json(own) for name, own in source.rivals.items()}
    return dataclasses.replace(source, arguments=arguments, rivals=rivals)


def _path(records: Path, key: TaskKey) -> Path:
    return records / _FOLDER / f"{build_of(key)}.json"
