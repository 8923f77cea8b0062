"""Asks the search worker (search/worker.py) for configs, and tells it the trials' results."""

import functools
import weakref
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import anyio

from aiotune.core.errors import InputError, TuningError
from aiotune.core.jsonvalue import Config
from aiotune.engine.task_state import TaskState
from aiotune.engine.workload_group import WorkloadGroup
from aiotune.process.child import Child, ChildDied, RemoteError
from aiotune.process.payload import Payload
from aiotune.process.pool import Pool
from aiotune.records.record import TaskKey

_ATTEMPTS = 2
_ASK_SECONDS = 120.0
# Late in a run a few more results change little, so one config is asked for ahead of need for
# every 25 trials so far, up to a limit. That saves round trips.
_TRIALS_PER_PREFETCH, _MAX_PREFETCH, _MAX_JOINT_PREFETCH = 25, 256, 16
_TELL_BATCH = 2000


@dataclass
class _Told:
    """What one worker knows of a search: how many of its trials, and of its closed members."""

    trials: int = 0
    closed: int = 0


@dataclass
class _Search:
    """What was proposed for a task or a group and not yet taken, and what each worker knows."""

    proposed: deque[Any] = field(default_factory=deque)
    told: "weakref.WeakKeyDictionary[Child, _Told]" = field(
        default_factory=weakref.WeakKeyDictionary
    )


@dataclass(frozen=True)
class Budget:
    """What a joint search is told of the run's budget."""

    spent: float | None  # From 0 to 1, or None if there is no limit.
    trials_left: float
    counts_seconds: bool


def search_id(state: TaskState) -> str:
    """Names a state's space in the search worker, and takes part in seeding its search."""
    return state.plan.key if state.group else state.task.name


class SearchClient:
    """Runs a built-in strategy. Its worker is only a cache: a new one is told everything again."""

    waits_for_results = False

    def __init__(
        self, pool: Pool, searcher: Payload, strategy: str, notify: Callable[[str], None]
    ) -> None:
        self._pool = pool
        self._searcher = searcher
        self._strategy = strategy
        self._notify = notify
        self._searches: defaultdict[TaskState | WorkloadGroup, _Search] = defaultdict(_Search)

    async def warm(self) -> None:
        await self._pool.warm(1)

    async def finish(self) -> None:
        pass

    def has_proposals(self, state: TaskState) -> bool:
        return bool(self._searches[state.joint_group or state].proposed)

    async def ask(self, state: TaskState, room: int) -> Config | None:
        proposed = self._searches[state].proposed
        if not proposed:
            wanted = max(room, min(state.started // _TRIALS_PER_PREFETCH, _MAX_PREFETCH))
            exchange = functools.partial(self._exchange, state, wanted)
            while (configs := await self._call_worker(state.label, exchange)) is None:
                pass  # The strategy has changed.
            proposed += configs
        return proposed.popleft() if proposed else None

    async def ask_jointly(
        self, group: WorkloadGroup, members: Sequence[TaskState], room: int, budget: Budget
    ) -> tuple[TaskState, Config] | None:
        """The next pair. None if there are no more, or if the group is no longer `is_joint`."""
        proposed = self._searches[group].proposed
        if not proposed and self._strategy == "xgb":
            prefetch = min(len(group.trials) // _TRIALS_PER_PREFETCH, _MAX_JOINT_PREFETCH)
            wanted = int(min(max(room, prefetch), budget.trials_left))
            exchange = functools.partial(self._exchange_jointly, group, members, wanted, budget)
            try:
                proposed += await self._call_worker(group.name, exchange) or ()
            except InputError as error:  # Apart, a fault of one workload stops that one alone.
                group.is_joint = False
                self._notify(f"{error}\nIts workloads are searched apart from now on.")
        if not proposed:
            group.is_joint &= self._strategy == "xgb"
            return None
        position, config = proposed.popleft()
        return members[position], config

    async def _call_worker(
        self, label: str, exchange: Callable[[Child], Awaitable[list[Any]]]
    ) -> list[Any] | None:
        """Retry in a fresh worker. If the cost model still fails, give None, and turn to `ga`."""
        for attempt in range(_ATTEMPTS):
            async with self._pool.lease(fresh=attempt > 0) as child:
                try:
                    with anyio.fail_after(_ASK_SECONDS):
                        return await exchange(child)
                except RemoteError as error:
                    reason = error.explain()
                    if error.is_a(InputError):
                        raise InputError(f"{label}: {reason}") from None
                    child.kill()
                except (ChildDied, TimeoutError) as error:
                    reason = str(error) or f"no answer in {_ASK_SECONDS:g} s"
        if self._strategy != "xgb":
            raise TuningError(f"{label}: the search keeps failing: {reason}")
        self._strategy = "ga"
        self._notify(
            f"The cost model keeps failing, so the search goes on without it. {_advice(reason)}"
        )
        return None

    async def _exchange(self, state: TaskState, wanted: int, child: Child) -> list[Any]:
        name, known = search_id(state), self._searches[state].told
        if child not in known:
            pending = list(state.pending.values())
            start = name, self._strategy, pending, state.hints, state.has_trade_offs
            await child.call(self._searcher, "start", *start)
            known[child] = _Told()
        told = known[child]
        while True:
            trials = state.trials[told.trials : told.trials + _TELL_BATCH]
            told.trials += len(trials)
            last = len(trials) < _TELL_BATCH
            results = [(trial.config, *state.feedback(trial)) for trial in trials]
            count = wanted if last else 0
            configs = await child.call(self._searcher, "exchange", name, results, count)
            if last:
                return list(configs)

    async def _exchange_jointly(
        self,
        group: WorkloadGroup,
        members: Sequence[TaskState],
        wanted: int,
        budget: Budget,
        child: Child,
    ) -> list[Any]:
        known = self._searches[group].told
        if child not in known:
            described = [
                _describe(search_id(state), state.task_key, [*state.pending.values()], state.hints)
                for state in members
            ]
            described += [_describe(None, key, [], [losses]) for key, losses in group.recorded]
            await child.call(self._searcher, "start_group", group.name, described)
            known[child] = _Told()
        told = known[child]
        while True:
            trials = group.trials[told.trials : told.trials + _TELL_BATCH]
            closed = group.closed[told.closed :]
            told.trials, told.closed = told.trials + len(trials), len(group.closed)
            last = len(trials) < _TELL_BATCH
            # Without a budget of seconds it is trials that are scarce, and a seed can repeat.
            timed = budget.counts_seconds
            results = [
                (at, trial.config, members[at].loss(trial), trial.seconds if timed else None)
                for at, trial in trials
            ]
            arguments = group.name, results, closed, wanted if last else 0, budget.spent
            pairs = await child.call(self._searcher, "exchange_group", *arguments)
            if last:
                return list(pairs)


def _describe(
    space: str | None, key: TaskKey, pending: list[Config], hints: object
) -> dict[str, Any]:
    traits = {"workload": key.workload, "weight": key.weight}
    return {"id": space, **traits, "pending": pending, "hints": hints}


def _advice(reason: str) -> str:
    if "libomp.dylib" in reason:
        return "XGBoost needs the OpenMP library, which macOS lacks: run `brew install libomp`."
    return f"Run `aiotune doctor`. The failure: {reason}"
