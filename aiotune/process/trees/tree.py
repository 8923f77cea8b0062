"""What a supervisor, and the worker under it, need of their system."""

from abc import ABC, abstractmethod


class Tree(ABC):
    """An instance lives in the supervisor. The static methods are the worker's."""

    @abstractmethod
    def __init__(self, host: int, command: list[str]) -> None:
        """Start the worker."""

    @abstractmethod
    def wait(self, seconds: float) -> int | None:
        """The worker's exit code, if it ends or we are told to end it within this time."""

    @abstractmethod
    def has_host(self) -> bool: ...

    @abstractmethod
    def memory(self, limit: int) -> int:
        """The bytes that the tree holds. Below `limit`, a quick overestimate will do."""

    @abstractmethod
    def sweep(self) -> None:
        """Kill every process of the tree."""

    @abstractmethod
    def exit_like(self, code: int) -> None:
        """End this process as the worker ended."""

    @staticmethod
    @abstractmethod
    def settle_in() -> None:
        """Called once, before any user code."""

    @staticmethod
    @abstractmethod
    def offspring() -> set[int]:
        """Processes that this worker has left running. Called often, so quick if there are none."""

    @staticmethod
    @abstractmethod
    def peak_memory() -> int:
        """The most bytes that this worker has held."""
