"""Tracking, measuring and killing a worker's process tree, with one implementation per system.

Supervisors import these modules, so they keep to what loads in a few milliseconds.
"""

import os
import sys
from abc import ABC, abstractmethod

PORTABLE_VARIABLE = "AIOTUNE_PORTABLE_TREE"
"""If this is set, Linux uses the portable implementation (that of macOS), to test it."""

GRACE_SECONDS = 2
"""The longest that a worker may take over its `finally` blocks, once the host has ended it."""
TEARDOWN_SECONDS = 10
"""How long a teardown may go on once its run has been stopped, or its host has died."""


class ProcessTree(ABC):
    """A process tree. The static methods run in the worker, the rest in its supervisor."""

    @abstractmethod
    def __init__(self, host: int, command: list[str]) -> None:
        """Start the worker."""

    @abstractmethod
    def wait(self, seconds: float) -> int | None:
        """Wait up to `seconds`. Returns an exit code if the worker ends or must be ended."""

    @abstractmethod
    def host_is_alive(self) -> bool: ...

    @abstractmethod
    def memory(self, limit: int) -> int:
        """The bytes that the tree holds. Below `limit`, a quick overestimate will do."""

    @abstractmethod
    def interrupt(self) -> int:
        """Ask the worker to end. Returns the seconds that it wants for that; 0 if it has ended."""

    @abstractmethod
    def has_ended(self, seconds: float) -> bool:
        """Wait up to `seconds` for the worker alone."""

    @abstractmethod
    def kill_all(self) -> None: ...

    @abstractmethod
    def exit_like(self, code: int) -> None:
        """End this process as the worker ended."""

    @staticmethod
    @abstractmethod
    def init_worker() -> None:
        """Set up the worker process, before it runs any user code."""

    @staticmethod
    @abstractmethod
    def ask_for_grace(seconds: int) -> None:
        """Set what `interrupt` returns from now on. It is below 256."""

    @staticmethod
    @abstractmethod
    def interrupt_main_thread() -> None:
        """Have the worker's handler of `interrupt` called again."""

    @staticmethod
    @abstractmethod
    def descendants() -> set[int]:
        """The processes that this worker has left running. It must be quick if there are none."""

    @staticmethod
    @abstractmethod
    def peak_memory() -> int:
        """The most bytes that this worker has held."""


def is_portable() -> bool:
    if sys.platform == "linux":
        return bool(os.environ.get(PORTABLE_VARIABLE))
    return sys.platform != "win32"


def tree_class() -> type[ProcessTree]:
    if sys.platform == "win32":
        from aiotune.process.trees.windows import WindowsTree

        return WindowsTree
    if is_portable():
        from aiotune.process.trees.portable import PortableTree

        return PortableTree
    from aiotune.process.trees.posix import LinuxTree

    return LinuxTree
