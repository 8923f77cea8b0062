"""The web app's slow queries, cached: the winners in the records, and each knob's importance."""

import heapq
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from aiotune.core import machine
from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Trial
from aiotune.engine.control import EngineControl
from aiotune.engine.events import to_plain_json
from aiotune.process.child import ChildDied, RemoteError
from aiotune.process.gil import yielding_gil
from aiotune.process.payload import Payload
from aiotune.records.best import winner_of
from aiotune.records.index import RecordIndex
from aiotune.search.importance import importance

_BEST_SENT, _OTHERS_SENT = 30, 1000
_MAX_CACHED = 1000
_logger = logging.getLogger("aiotune")


class Queries:
    def __init__(self, control: EngineControl, in_thread: Callable[..., Awaitable[Any]]) -> None:
        self._control = control
        self._in_thread = in_thread
        self._winners: tuple[object, list[dict[str, Any]]] = (None, [])  # As of a folder's stamp.
        self._shares: dict[tuple[str, str, str], tuple[int, dict[str, float]]] = {}
        """By run, task and device: a number of trials, and each knob's importance in them."""

    async def importance(
        self, run: str, task: dict[str, Any], trials: Sequence[Trial]
    ) -> dict[str, float]:
        """Each knob's importance in a task's trials, computed in the search worker."""
        key, count = (run, task["name"], task["device"]), len(trials)
        if self._shares.get(key, (None,))[0] != count:
            sample = await self._in_thread(_sample, trials[:count], task["maximize"])
            payload = await self._in_thread(Payload.of, importance, "importance")
            async with self._control.search_worker() as child:
                if self._shares.get(key, (None,))[0] != count:  # Or another request was first.
                    try:
                        self._shares[key] = count, await child.call(payload, "__call__", *sample)
                    except (ChildDied, RemoteError) as error:
                        _logger.warning("%s: its knobs cannot be judged: %s", task["name"], error)
                        self._shares[key] = count, {}
        shares = self._shares[key][1]
        if len(self._shares) > _MAX_CACHED:
            del self._shares[next(iter(self._shares))]
        return shares

    def winners(self) -> list[dict[str, Any]]:
        """The winner of each task and workload in the records. This blocks."""
        if not (folder := self._control.records) or not folder.exists():
            return []
        index = RecordIndex(folder)
        if (stamp := index.stamp()) != self._winners[0]:
            found = index.reduce_all(_logger.warning).winners(machine.cpu_name())
            self._winners = stamp, [to_plain_json(winner_of(record)) for record in found]
        return self._winners[1]


def _sample(trials: Sequence[Trial], maximize: bool) -> tuple[list[Config], list[float | None]]:
    """The configs and losses of the best trials, and of an even sample of all of them."""
    sign = -1 if maximize else 1
    losses = [None if trial.cost is None else sign * trial.cost for trial in yielding_gil(trials)]
    working = (i for i, loss in yielding_gil(enumerate(losses)) if loss is not None)
    best = heapq.nsmallest(_BEST_SENT, working, key=lambda i: losses[i] or 0.0)
    chosen = sorted({*best, *range(0, len(trials), len(trials) // _OTHERS_SENT + 1)})
    return [trials[i].config for i in chosen], [losses[i] for i in chosen]
