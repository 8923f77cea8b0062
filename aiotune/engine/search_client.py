"""Asks the search worker (search/worker.py) for configs, and tells it the trials' results."""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import anyio

from aiotune.core.errors import InputError, TuningError
from aiotune.core.jsonvalue import Config
from aiotune.engine.task_state import TaskState
from aiotune.process.child import Child, ChildDied, RemoteError
from aiotune.process.payload import Payload
from aiotune.process.pool import Pool

_ATTEMPTS = 2
_ASK_SECONDS = 120.0
# Late in a run a few more results change little, so one config is asked for ahead of need for
# every 25 trials so far, up to a limit. That saves round trips.
_TRIALS_PER_PREFETCH, _MAX_PREFETCH = 25, 256
_TELL_BATCH = 2000


@dataclass
class _TaskSearch:
    """The configs proposed for a task and not yet taken, and how many trials each worker knows."""

    proposed: deque[Config] = field(default_factory=deque)
    told: "weakref.WeakKeyDictionary[Child, int]" = field(default_factory=weakref.WeakKeyDictionary)


class SearchClient:
    """Runs a built-in strategy. Its worker is only a cache: a new one is told everything again."""

    waits_for_results = False  # Whether a search with no more configs may get some from a result.

    def __init__(
        self, pool: Pool, searcher: Payload, strategy: str, notify: Callable[[str], None]
    ) -> None:
        self._pool = pool
        self._searcher = searcher
        self._strategy = strategy
        self._notify = notify
        self._searches: defaultdict[TaskState, _TaskSearch] = defaultdict(_TaskSearch)

    async def warm(self) -> None:
        await self._pool.warm(1)

    async def finish(self) -> None:
        pass

    def has_proposals(self, state: TaskState) -> bool:
        return bool(self._searches[state].proposed)

    async def ask(self, state: TaskState, room: int) -> Config | None:
        """The next config, or None if there are no more. `room` of them could start now."""
        proposed = self._searches[state].proposed
        if not proposed:
            prefetch = min(state.started // _TRIALS_PER_PREFETCH, _MAX_PREFETCH)
            proposed += await self._ask_worker(state, max(room, prefetch))
        return proposed.popleft() if proposed else None

    async def _ask_worker(self, state: TaskState, wanted: int) -> list[Config]:
        """Retry in a fresh worker. If the cost model still fails, go on with a genetic search."""
        for attempt in range(_ATTEMPTS):
            async with self._pool.lease(fresh=attempt > 0) as child:
                try:
                    with anyio.fail_after(_ASK_SECONDS):
                        return await self._exchange(child, state, wanted)
                except RemoteError as error:
                    reason = error.explain()
                    if error.is_a(InputError):
                        raise InputError(f"{state.task.name}: {reason}") from None
                    child.kill()
                except (ChildDied, TimeoutError) as error:
                    reason = str(error) or f"no answer in {_ASK_SECONDS:g} s"
        if self._strategy != "xgb":
            raise TuningError(f"{state.task.name}: the search keeps failing: {reason}")
        self._strategy = "ga"
        self._notify(
            f"The cost model keeps failing, so the search goes on without it. {_advice(reason)}"
        )
        return await self._ask_worker(state, wanted)

    async def _exchange(self, child: Child, state: TaskState, wanted: int) -> list[Config]:
        name, told = state.task.name, self._searches[state].told
        if child not in told:
            pending = list(state.pending.values())
            await child.call(self._searcher, "start", name, self._strategy, pending, state.hints)
            told[child] = 0
        while True:
            trials = state.trials[told[child] : told[child] + _TELL_BATCH]
            told[child] += len(trials)
            last = len(trials) < _TELL_BATCH
            results = [(trial.config, state.loss(trial)) for trial in trials]
            count = wanted if last else 0
            configs = await child.call(self._searcher, "exchange", name, results, count)
            if last:
                return list(configs)


def _advice(reason: str) -> str:
    if "libomp.dylib" in reason:
        return "XGBoost needs the OpenMP library, which macOS lacks: run `brew install libomp`."
    return f"Run `aiotune doctor`. The failure: {reason}"
