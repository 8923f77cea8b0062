"""The web app's slow queries, cached: the winners in the records, and each knob's importance."""

import contextlib
import heapq
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from aiotune.core import machine
from aiotune.core.errors import AiotuneError
from aiotune.core.jsonvalue import Config, canonical, show
from aiotune.core.messages import summary_of
from aiotune.core.trial import Status, Trial
from aiotune.engine.control import EngineControl
from aiotune.engine.events import to_plain_json
from aiotune.process.child import ChildDied, RemoteError
from aiotune.process.gil import yielding_gil
from aiotune.process.payload import Payload
from aiotune.records.best import winner_of
from aiotune.records.record import TaskId
from aiotune.records.reducer import Reducer
from aiotune.search.importance import importance
from aiotune.ui.view_model import Outdated
from aiotune.web.run_store import Summary

_BEST_SENT, _OTHERS_SENT = 30, 1000
_MAX_CACHED = 1000
_logger = logging.getLogger("aiotune")


class Queries:
    def __init__(self, control: EngineControl, in_thread: Callable[..., Awaitable[Any]]) -> None:
        self._control = control
        self._in_thread = in_thread
        assert control.record_index is not None
        self._index = control.record_index
        self._stamp: int | None = None  # That of the records, when the next three were read.
        self._reducer = Reducer()
        self._winners: list[dict[str, Any]] = []
        self._outdated: dict[str, dict[int, Outdated]] = {}  # By run.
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
        self._read_records()
        return self._winners

    def outdated_winners(self, run: Summary) -> dict[int, Outdated]:
        """By a task's index: what became of the run's winner, if it is not in use. This blocks."""
        with contextlib.suppress(AiotuneError, OSError):  # The run can be shown all the same.
            self._read_records()
            if run["id"] not in self._outdated:
                self._outdated[run["id"]] = self._find_outdated(run)
        return self._outdated.get(run["id"], {})

    def _read_records(self) -> None:
        stamp = self._index.stamp() if self._index.folder.exists() else None
        if stamp != self._stamp:
            self._reducer = Reducer() if stamp is None else self._index.reduce_all(_logger.warning)
            found = self._reducer.winners(machine.cpu_name())
            self._winners = [to_plain_json(winner_of(record)) for record in found]
            self._stamp, self._outdated = stamp, {}

    def _find_outdated(self, run: Summary) -> dict[int, Outdated]:
        outdated: dict[int, Outdated] = {}
        unseated: dict[tuple[TaskId, str], list[int]] = {}
        for index, task in enumerate(yielding_gil(run["tasks"])):
            if task["cost"] is None:
                continue
            task_id, config = (task["name"], canonical(task["workload"])), canonical(task["config"])
            winner = self._reducer.winner(task_id, task["device"])
            if winner is not None and winner.task_key.device == task["device"]:
                if canonical(winner.trial.config) == config:
                    continue
                remark = f"Since this run, {show(winner.trial.config)} has become the winner."
                outdated[index] = Outdated("replaced", remark)
            unseated.setdefault((task_id, config), []).append(index)
        task_ids = {task_id for task_id, _ in unseated}
        latest: dict[int, Trial] = {}
        for record in self._index.read_tasks(task_ids, lambda _: None) if task_ids else ():
            key, trial = record.task_key, record.trial
            for index in unseated.get((key.task, canonical(trial.config)), ()):
                is_wrong = trial.status is Status.WRONG_ANSWER
                on_its_device = key.device == run["tasks"][index]["device"]
                is_later = record.time >= int(run["created"])
                if is_later and (is_wrong or (on_its_device and trial.cost is None)):
                    latest[index] = trial
        for index, trial in latest.items():
            standing = "found wrong" if trial.status is Status.WRONG_ANSWER else "failed later"
            remarks = [f"This config has since failed: {summary_of(trial)}"]
            remarks += [outdated[index].remark] if index in outdated else []
            outdated[index] = Outdated(standing, "\n".join(remarks))
        return outdated


def _sample(trials: Sequence[Trial], maximize: bool) -> tuple[list[Config], list[float | None]]:
    """The configs and losses of the best trials, and of an even sample of all of them."""
    sign = -1 if maximize else 1
    losses = [None if trial.cost is None else sign * trial.cost for trial in yielding_gil(trials)]
    working = (i for i, loss in yielding_gil(enumerate(losses)) if loss is not None)
    best = heapq.nsmallest(_BEST_SENT, working, key=lambda i: losses[i] or 0.0)
    chosen = sorted({*best, *range(0, len(trials), len(trials) // _OTHERS_SENT + 1)})
    return [trials[i].config for i in chosen], [losses[i] for i in chosen]
