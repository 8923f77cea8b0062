"""All of a service's runs: this process's, its siblings', and those from before it started."""

import asyncio
import collections
import contextlib
import numbers
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import anyio
from starlette.exceptions import HTTPException

from aiotune.core.trial import Trial
from aiotune.engine.engine import Engine
from aiotune.engine.run import Run
from aiotune.process.gil import yielding_gil
from aiotune.process.offload import offload
from aiotune.web.catalog import Catalog
from aiotune.web.metrics import Metrics
from aiotune.web.recorder import Recorder
from aiotune.web.run_store import RunStore, is_under_way
from aiotune.web.schemas import RunRequest
from aiotune.web.sse import PING, Frames, frame
from aiotune.web.summary import Summary

_CANCEL_SECONDS = 0.15
_POLL_SECONDS = 0.25
_POLLS_PER_PING = 60
_UNSAVED_KEPT = 16

T = TypeVar("T")


class Runs:
    """A run that has ended is on disk alone, so memory does not grow with their number."""

    def __init__(self, engine: Engine, catalog: Catalog, metrics: Metrics, kept: int) -> None:
        assert engine._records is not None
        self._catalog = catalog
        self._metrics = metrics
        self.live: dict[str, Recorder] = {}
        self._unsaved: collections.deque[str] = collections.deque()
        self._archive = RunStore(engine._records, kept, self.live)
        self._reader, self._writer = _one_thread(), _one_thread()
        self._chores: set[asyncio.Task[None]] = set()
        self._listener: asyncio.Task[None] | None = None
        self._loaded: dict[tuple[str, int, int], list[list[Trial]]] = {}
        self._latest = 0
        engine._run_queue.watchers.append(self._follow)
        engine._closers.append(self._aclose)

    def recorder_of(self, run: Run) -> Recorder:
        return next(one for one in reversed(self.live.values()) if one.run is run)

    async def describe(self, run_id: str) -> Summary:
        if run_id in self.live:
            return self.live[run_id].summary()
        if summary := await self.reading(self._archive.read, run_id):
            return summary
        raise HTTPException(404, f"There is no run {run_id[:100]!r}.")

    async def latest(self, limit: int, before: str | None) -> list[Summary]:
        def read(ids: list[str]) -> dict[str, Summary | None]:
            return {one: self._archive.read(one) for one in yielding_gil(ids)}

        ids = sorted({*self.live, *await self.reading(self._archive.ids)}, reverse=True)
        ids = [one for one in ids if before is None or one < before][:limit]
        live = {one: self.live[one] for one in ids if one in self.live}
        saved = await self.reading(read, [one for one in ids if one not in live])
        found = [live[one].summary() if one in live else saved[one] for one in ids]
        return [summary for summary in found if summary is not None]

    async def trials(self, run_id: str) -> list[tuple[dict[str, Any], list[Trial]]]:
        """Each of its tasks with its trials. The lists are shared, and not to be changed."""
        if recorder := self.live.get(run_id):
            summary, trials = recorder.summary(), recorder.trials()
        else:
            summary = await self.describe(run_id)
            trials = await self.reading(self._load_trials, summary)
        return list(zip(summary["tasks"], trials, strict=True))

    async def cancel(self, run_id: str) -> Summary:
        if recorder := self.live.get(run_id):
            recorder.run.cancel()
            with anyio.move_on_after(_CANCEL_SECONDS):
                await recorder.ended.wait()
            return recorder.summary()
        if is_under_way(summary := await self.describe(run_id)):
            await self._writing(self._archive.ask_to_cancel, run_id)
        return summary

    def stream(self, run_id: str, after: int) -> Frames:
        if run_id in self.live:
            return self.live[run_id].feed.stream(after)
        return self._saved_frames(run_id, after)

    async def _saved_frames(self, run_id: str, after: int) -> Frames:
        number = offset = polls = 0
        ended = False
        while True:
            lines, offset = await self.reading(self._archive.events, run_id, offset)
            numbered = enumerate(lines, number + 1)
            if frames := [frame(at, line) for at, line in numbered if at > after]:
                yield b"".join(frames)
            number += len(lines)
            if lines:
                continue
            if ended:
                return
            # It is another process's. Its last lines may come between the two reads.
            if not (ended := not is_under_way(await self.reading(self._archive.read, run_id))):
                await asyncio.sleep(_POLL_SECONDS)
                if (polls := polls + 1) % _POLLS_PER_PING == 0:
                    yield PING

    def _load_trials(self, summary: Summary) -> list[list[Trial]]:
        key = summary["id"], len(summary["tasks"]), self._archive.trials_size(summary["id"])
        if key not in self._loaded:
            self._loaded = dict([*self._loaded.items()][-1:]) | {key: self._archive.trials(summary)}
        return self._loaded[key]

    def _follow(self, run: Run) -> None:
        assert run._job is not None
        tasks, settings = run._job.tasks, run._job.options
        given = {name: getattr(settings, name, None) for name in RunRequest.model_fields}
        options: dict[str, Any] = {
            name: _as_json(value)
            for name, value in given.items()
            if isinstance(value, str | numbers.Real)
        }
        recorder = Recorder(self._new_id(), run, options)
        if all(map(self._catalog.holds, tasks)) and "strategy" in options:
            recorder.request = {"tasks": [{"name": task.name} for task in tasks], **options}
        self.live[recorder.id] = recorder
        self._chores.add(chore := asyncio.create_task(self._record(recorder)))
        chore.add_done_callback(self._chores.discard)
        if self._listener is None or self._listener.done():
            self._listener = asyncio.create_task(self._listen())

    def _new_id(self) -> str:
        """They sort by age, whatever the clock's resolution."""
        self._latest = max(time.time_ns() // 1000, self._latest + 1)
        seconds, micros = divmod(self._latest, 10**6)
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(seconds))
        return f"{stamp}-{micros:05x}{secrets.randbits(20):05x}"

    async def _record(self, recorder: Recorder) -> None:
        try:
            await recorder.record(self._archive, self._writing, self._metrics.count_events)
            self._metrics.count_run(recorder.summary())
        finally:
            recorder.feed.publish([], last=True)
            recorder.listed.set()
            recorder.ended.set()
            if recorder.is_saved:
                del self.live[recorder.id]
            else:
                self._unsaved.append(recorder.id)
                if len(self._unsaved) > _UNSAVED_KEPT:
                    del self.live[self._unsaved.popleft()]

    async def _listen(self) -> None:
        """A request to cancel may have reached another of the service's processes."""
        while self._chores:
            await asyncio.sleep(_POLL_SECONDS)
            for run_id in await self._writing(self._archive.asked_to_cancel):
                with contextlib.suppress(KeyError):
                    self.live[run_id].run.cancel()

    async def _aclose(self) -> None:
        if self._listener is not None:
            self._listener.cancel()
            await asyncio.wait([self._listener, *self._chores])
            self._listener = None
            await self._writing(self._archive.close)
        self._reader.shutdown(wait=False)
        self._writer.shutdown(wait=False)
        self._reader, self._writer = _one_thread(), _one_thread()  # The engine may open again.

    async def reading(self, function: Callable[..., T], *args: Any) -> T:
        return await offload(function, *args, executor=self._reader)

    async def _writing(self, function: Callable[..., T], *args: Any) -> T:
        return await offload(function, *args, executor=self._writer)


def _one_thread() -> ThreadPoolExecutor:
    """One call at a time, so that the loop has one rival for the GIL, not dozens."""
    return ThreadPoolExecutor(1, "aiotune-web")


def _as_json(option: Any) -> Any:
    """It may be one of NumPy's numbers, or a Fraction."""
    if isinstance(option, str | bool):
        return option
    return int(option) if isinstance(option, numbers.Integral) else float(option)
