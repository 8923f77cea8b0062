"""Which config a service gives for each workload of a task with `workloads`."""

import contextlib
import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, canonical, show
from aiotune.tasks.task import Task
from aiotune.tasks.workloads import member_for, members

if TYPE_CHECKING:
    from aiotune.records.dispatch import Dispatch
    from aiotune.records.dispatch_tables import Table

_MAX_CACHED_WORKLOADS = 4096


@dataclass(eq=False)
class Tuned:
    """What tuning has found for a task's workloads."""

    dispatch: "Dispatch | None" = None
    winners: dict[str, Config] = field(default_factory=dict)
    """By canonical workload."""


def fit(task: Task, tables: Sequence["Table"]) -> Tuned:
    """Fit a dispatcher, which blocks. Nothing is measured, so only runs load the machine."""
    from aiotune.records.dispatch_fit import fit_dispatch

    winners = {}
    for key, trials in tables:
        best = None
        for trial in trials:
            best = trial if key.prefers(trial, best) else best
        if best is not None:
            winners[key.task[1]] = best.config
    if not winners:
        return Tuned()
    choice = GroupChoice(task, Tuned())
    spelt = all(key.constraints is not None for key, _ in tables)
    return Tuned(fit_dispatch(tables, valid=None if spelt else choice.admits), winners)


class GroupChoice:
    """A `Dispatcher` that gives the default wherever there is no valid variant."""

    def __init__(self, task: Task, tuned: Tuned) -> None:
        # The copy keeps this from holding the task, by which a service weakly refers to it.
        self._task, self.tuned = copy.copy(task), tuned
        self._members: dict[str, Task] = {}
        self._best: dict[str, Config | None] = {}

    @functools.cached_property
    def configs(self) -> list[Config]:
        if self.tuned.dispatch is not None:
            return self.tuned.dispatch.configs
        defaults = filter(None, (member.default for member in members(self._task)))
        return [*{canonical(config): config for config in defaults}.values()]

    @property
    def keeps_state(self) -> bool:
        return self.tuned.dispatch is not None and self.tuned.dispatch.keeps_state

    def get(self, workload: Mapping[str, Any]) -> Config:
        if (config := self._variant(self._member(workload))) is None:
            raise InputError(
                f"{self._task.name} has neither a variant nor a default= that is valid for "
                f"({show(dict(workload))})."
            )
        return config

    def best(self, workload: Mapping[str, Any]) -> Config | None:
        """A tuned workload's own winner. Any other gets its variant, or else the default."""
        if (spelling := repr(workload)) not in self._best:
            member = self._member(workload)
            winner = self.tuned.winners.get(canonical(member.workload))
            is_valid = winner is not None and member.admits(winner)
            _make_room(self._best)
            self._best[spelling] = winner if is_valid else self._variant(member)
        return self._best[spelling]

    def admits(self, config: Config, workload: Mapping[str, Any]) -> bool:
        try:
            return self._member(workload).admits(config)
        except InputError:  # A constraint cannot be evaluated there.
            return False

    def _variant(self, member: Task) -> Config | None:
        if self.tuned.dispatch is not None:
            with contextlib.suppress(InputError):
                if member.admits(config := self.tuned.dispatch.get(member.workload)):
                    return config
        return member.default

    def _member(self, workload: Mapping[str, Any]) -> Task:
        if (member := self._members.get(spelling := repr(workload))) is None:
            _make_room(self._members)
            member = self._members[spelling] = member_for(self._task, workload)
        return member


def _make_room(cache: dict[str, Any]) -> None:
    if len(cache) >= _MAX_CACHED_WORKLOADS:
        cache.clear()
