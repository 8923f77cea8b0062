"""The folders that candidates are built in, and which of them are worth keeping."""

import itertools
import os
import shutil
import time
from pathlib import Path

from aiotune.process.offload import offload
from aiotune.race.race import MAX_FINALISTS

_RETRY_SECONDS = 10.0


class Workspace:
    """Names folders, and removes spent ones off the event loop."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._names = itertools.count()
        self._spent: list[str] = []
        self._stuck: list[str] = []
        self._retry_at = 0.0

    def new_folder(self, parent: str | None = None) -> str:
        return os.path.join(parent or self._root, str(next(self._names)))

    def discard(self, folder: str) -> None:
        self._spent.append(folder)

    async def tidy(self) -> None:
        """Windows cannot delete a library until its worker ends, so those are tried again later."""
        folders, self._spent = self._spent, []
        if self._stuck and time.monotonic() > self._retry_at:
            folders, self._stuck = folders + self._stuck, []
            self._retry_at = time.monotonic() + _RETRY_SECONDS
        if folders:
            left = await offload(_remove, folders)
            self._stuck += left


class Shelf:
    """One task's libraries that may be timed again: its best, and those that were asked for."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._artifacts: dict[str, str] = {}
        self._costs: dict[str, float] = {}

    def get(self, key: str) -> str | None:
        return self._artifacts.get(key)

    def pin(self, key: str, artifact: str) -> None:
        self._artifacts[key] = artifact
        self._costs.pop(key, None)

    def offer(self, key: str, artifact: str, cost: float) -> None:
        self._artifacts[key], self._costs[key] = artifact, cost
        if len(self._costs) > MAX_FINALISTS:
            del self._costs[worst := max(self._costs, key=self._costs.__getitem__)]
            self._workspace.discard(os.path.dirname(self._artifacts.pop(worst)))


def _remove(folders: list[str]) -> list[str]:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    return list(filter(os.path.exists, folders))
