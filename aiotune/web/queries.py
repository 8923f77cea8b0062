"""The web app's slow queries, cached: the records' winners, knobs' importance and variants."""

import contextlib
import functools
import heapq
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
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
from aiotune.records.record import TaskId, loss_of
from aiotune.records.reducer import Reducer
from aiotune.search.importance import importance
from aiotune.ui.variant_map import variant_map
from aiotune.ui.view_model import Outdated
from aiotune.ui.workload_figures import pooled_losses
from aiotune.web.run_store import Summary
from aiotune.web.runs import TaskTrials

_BEST_SENT, _OTHERS_SENT = 30, 1000
_MAX_CACHED, _MAX_CACHED_MAPS = 1000, 16
_logger = logging.getLogger("aiotune")

InThread = Callable[..., Awaitable[Any]]
_Key = tuple[str | None, ...]  # It starts with a task's name.


class _WorkerAnswers:
    """Answers that the search worker computes, where NumPy and XGBoost cannot stall the loop."""

    def __init__(self, control: EngineControl, in_thread: InThread, what: str, most: int) -> None:
        self._control, self._in_thread, self._what, self._most = control, in_thread, what, most
        self._known: dict[_Key, tuple[int | None, dict[str, Any] | None]] = {}

    async def get(
        self, key: _Key, stamp: int | None, make_job: Callable[[], Callable[[], Any]]
    ) -> dict[str, Any] | None:
        """None if the job failed. An answer is kept for as long as its `stamp` is the same."""
        if (known := self._known.get(key)) and known[0] == stamp:
            return known[1]
        payload = await self._in_thread(lambda: Payload.of(make_job(), "The trials"))
        async with self._control.search_worker() as child:
            if (known := self._known.get(key)) and known[0] == stamp:  # Another request was first.
                return known[1]
            answer: dict[str, Any] | None = None
            try:
                answer = await child.call(payload, "__call__")
            except (ChildDied, RemoteError) as error:
                _logger.warning("%s: its %s cannot be judged: %s", key[0], self._what, error)
            self._known[key] = stamp, answer
        if len(self._known) > self._most:
            del self._known[next(iter(self._known))]
        return answer


class Queries:
    def __init__(self, control: EngineControl, in_thread: InThread) -> None:
        self._in_thread = in_thread
        assert control.record_index is not None
        self._index = control.record_index
        self._stamp: int | None = None  # That of the records, when the next three were read.
        self._reducer = Reducer()
        self._winners: list[dict[str, Any]] = []
        self._outdated: dict[str, dict[int, Outdated]] = {}  # By run.
        self._shares = _WorkerAnswers(control, in_thread, "knobs", _MAX_CACHED)
        self._maps = _WorkerAnswers(control, in_thread, "variants", _MAX_CACHED_MAPS)

    async def importance(self, run: str, members: Sequence[TaskTrials]) -> dict[str, float]:
        """Each knob's importance in the trials of a task, at one workload or at all of them."""
        first, counts = members[0][0], [len(trials) for _, trials in members]
        workload = canonical(first["workload"]) if len(members) == 1 else None

        def job() -> Callable[[], Any]:
            tables = [trials[:count] for (_, trials), count in zip(members, counts, strict=True)]
            return functools.partial(importance, *_sample(tables, first["maximize"]))

        key = first["name"], workload, first["device"], run
        return await self._shares.get(key, sum(counts), job) or {}

    async def variants(self, run: str, members: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """The map of variants of a task's workloads, from the records as they are now."""
        name, device = members[0]["name"], members[0]["device"] or ""

        def job() -> Callable[[], Any]:
            task_ids = {(name, canonical(task["workload"])) for task in yielding_gil(members)}
            records = self._index.read_tasks(task_ids, lambda _: None)
            reducer = Reducer(record for record in records if record.task_key.device == device)
            return functools.partial(variant_map, reducer, name, device)

        stamp = await self._in_thread(self._records_stamp)
        found = await self._maps.get((name, device, run), stamp, job)
        return found or {"problem": "The variants could not be chosen. See the service's log."}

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

    def _records_stamp(self) -> int | None:
        return self._index.stamp() if self._index.folder.exists() else None

    def _read_records(self) -> None:
        stamp = self._records_stamp()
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
                if is_later and (is_wrong or (on_its_device and trial.failed)):
                    latest[index] = trial
        for index, trial in latest.items():
            standing = "found wrong" if trial.status is Status.WRONG_ANSWER else "failed later"
            remarks = [f"This config has since failed: {summary_of(trial)}"]
            remarks += [outdated[index].remark] if index in outdated else []
            outdated[index] = Outdated(standing, "\n".join(remarks))
        return outdated


def _sample(
    tables: Sequence[Sequence[Trial]], maximize: bool
) -> tuple[list[Config], list[float | None]]:
    """The configs and losses of the best trials, and of an even sample of all of them."""
    trials = [trial for table in tables for trial in table]
    if len(tables) > 1:
        losses = pooled_losses(yielding_gil(tables), maximize)
    else:
        losses = [loss_of(trial, maximize=maximize) for trial in yielding_gil(trials)]
    working = (i for i, loss in yielding_gil(enumerate(losses)) if loss is not None)
    best = heapq.nsmallest(_BEST_SENT, working, key=lambda i: losses[i] or 0.0)
    chosen = sorted({*best, *range(0, len(trials), len(trials) // _OTHERS_SENT + 1)})
    return [trials[i].config for i in chosen], [losses[i] for i in chosen]
