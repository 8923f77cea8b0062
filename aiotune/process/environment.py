"""What a worker takes from its host when it starts, and would not notice changing."""

import contextlib
import functools
import os
import site
import sys
import sysconfig
from dataclasses import dataclass


@dataclass(frozen=True)
class WorkerEnvironment:
    environment: dict[str, str]
    edited: dict[str, int]
    """When each of the user's own modules was last saved."""

    @classmethod
    def now(cls) -> "WorkerEnvironment":
        edited = {}
        for module in list(sys.modules.values()):
            # Through `__dict__`, since asking a lazy module for an attribute would load it.
            with contextlib.suppress(OSError, AttributeError):
                file = object.__getattribute__(module, "__dict__").get("__file__")
                if isinstance(file, str) and not is_installed(file):
                    edited[file] = os.stat(file).st_mtime_ns
        return cls(dict(os.environ), edited)

    def outdates(self, earlier: "WorkerEnvironment") -> bool:
        return self.environment != earlier.environment or any(
            earlier.edited.get(file, time) != time for file, time in self.edited.items()
        )


@functools.cache
def is_installed(file: str) -> bool:
    """Whether a file is Python's own or an installed package's, rather than the user's."""
    return file.startswith(_roots()) or os.path.realpath(file).startswith(_roots())


@functools.cache
def _roots() -> tuple[str, ...]:
    roots = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return tuple(form + os.sep for root in roots for form in {root, os.path.realpath(root)})
