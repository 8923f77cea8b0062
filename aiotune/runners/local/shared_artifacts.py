"""`SharedArtifacts`: keeps workloads that run one build from spoiling each other's results."""

import asyncio
import weakref

from aiotune.process.child import Child


class SharedArtifacts:
    """The sessions of all plans that share builds have one of these."""

    def __init__(self) -> None:
        self.keep_state = False
        """Whether a library has carried state between workloads, so that each must load a copy."""
        self._first_users: weakref.WeakKeyDictionary[Child, dict[str, str]]
        self._first_users = weakref.WeakKeyDictionary()
        self._locks = weakref.WeakValueDictionary[str, asyncio.Lock]()

    def lock(self, artifact: str) -> asyncio.Lock:
        """Steps that run side by side take turns in a build's folder, where they may write."""
        return self._locks.setdefault(artifact, asyncio.Lock())

    def use(self, child: Child, artifact: str, plan_key: str) -> bool:
        """Note that a plan runs an artifact. Returns whether another has run it in this worker."""
        return self._first_users.setdefault(child, {}).setdefault(artifact, plan_key) != plan_key
