"""What a C dispatcher is written from. A task makes it, and the records keep it."""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from aiotune.core.jsonvalue import Config

IMPLEMENTATION = "implementation"
"""The knob that chooses among a task's rival implementations."""


@dataclass(frozen=True)
class KernelSource:
    """A `CKernel`'s code as it was tuned, so that a later edit cannot get into its variants."""

    function: str
    cplusplus: bool
    text: str
    """The source, with an `#include` line for each file that its flags add."""
    path: str
    """Where `text` is, for its quoted includes."""
    headers: dict[str, str]
    """The text of each of the user's other files, by its real path."""
    folders: list[str]
    """The user's include folders."""
    settings: list[str]
    """The `#define` and `#undef` lines that its flags stand for."""
    compiler: str
    flags: list[str]
    """The flags that the fields above do not stand for."""
    arguments: list[tuple[dict[str, Any], list[int | float | None]]]
    """Workloads, each with the numbers among its arguments. Any other argument is None."""
    rivals: "dict[str, KernelSource]" = field(default_factory=dict)
    """If the task has rival implementations, each one's code. The fields above are the first's."""
    digests: dict[str, str] = field(default_factory=dict)
    """The `file_digests` of its files, when it was copied."""

    def edited_files(self) -> list[str]:
        """Those of its files, and of its rivals', that are here and have changed since."""
        then = self.digests.copy()
        for rival in self.rivals.values():
            then |= rival.digests
        return [path for path, now in file_digests(then).items() if now != then[path]]


def file_digests(paths: Iterable[str]) -> dict[str, str]:
    """The SHA-256 of each file that can be read."""
    digests = {}
    for path in filter(os.path.isfile, paths):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            digests[path] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def own_knobs(config: Config) -> Config:
    """The config of a task with rival implementations, as the one that it chooses gets it."""
    return {name: value for name, value in config.items() if name != IMPLEMENTATION}


def macros(config: Config) -> Iterator[tuple[str, str]]:
    """A list defines `NAME` as `a,b` and `NAME_0`, `NAME_1`. None leaves the name undefined."""
    for name, value in config.items():
        if value is not None:
            yield name, _literal(value)
        if isinstance(value, list | dict):
            parts = value.items() if isinstance(value, dict) else enumerate(value)
            yield from macros({f"{name}_{key}": item for key, item in parts})


def _literal(value: Any) -> str:
    if isinstance(value, list | dict):
        return ",".join(map(_literal, value.values() if isinstance(value, dict) else value))
    return str(int(value) if isinstance(value, bool) else value)
