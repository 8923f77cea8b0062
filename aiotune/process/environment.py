"""What a worker inherits when it starts, so that the host can tell when one is outdated."""

import contextlib
import functools
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass

watched_files: set[str] = set()
"""Files that tasks' functions load. A worker may hold one that the host has never imported."""


@dataclass(frozen=True)
class WorkerEnvironment:
    """The host's environment variables, and the versions of the user's own modules."""

    variables: dict[str, str]
    modified_at: dict[str, int]  # For each such module's file, in nanoseconds.

    @classmethod
    def now(cls) -> "WorkerEnvironment":
        modified_at = {}
        for file in {file for _, file in user_modules()} | watched_files.copy():
            with contextlib.suppress(OSError):
                modified_at[file] = os.stat(file).st_mtime_ns
        return cls(dict(os.environ), modified_at)

    def outdates(self, earlier: "WorkerEnvironment") -> bool:
        return self.variables != earlier.variables or any(
            earlier.modified_at.get(file, time) != time for file, time in self.modified_at.items()
        )


def user_modules() -> Iterator[tuple[str, str]]:
    """The name and file of each imported module that is not an installed one."""
    for name, module in list(sys.modules.items()):
        with contextlib.suppress(OSError, AttributeError):
            # Through `__dict__`, since asking a lazy module for an attribute would load it.
            file = object.__getattribute__(module, "__dict__").get("__file__")
            if isinstance(file, str) and not is_installed(file):
                yield name, file


@functools.cache
def is_installed(file: str) -> bool:
    """Whether a file is Python's own or an installed package's, rather than the user's."""
    return file.startswith(_install_roots()) or os.path.realpath(file).startswith(_install_roots())


@functools.cache
def _install_roots() -> tuple[str, ...]:
    roots = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return tuple(form + os.sep for root in roots for form in {root, os.path.realpath(root)})
