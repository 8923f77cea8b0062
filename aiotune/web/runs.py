"""All of a service's runs: `Runs` finds any of them, and a `Recorder` follows one under way."""

import asyncio
import collections
import contextlib
import logging
import numbers
import operator
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import anyio
from starlette.exceptions import HTTPException

from aiotune.core.jsonvalue import canonical
from aiotune.core.trial import Trial
from aiotune.engine.control import EngineControl, RunControl
from aiotune.engine.events import (
    Event,
    Notice,
    RunFinished,
    RunStarted,
    TrialFinished,
    to_plain_json,
)
from aiotune.engine.options import Options
from aiotune.process import filelock
from aiotune.process.gil import yielding_gil
from aiotune.process.offload import offload, uninterrupted
from aiotune.tasks.task import Task
from aiotune.ui.view_model import count_outcomes
from aiotune.web.metrics import Metrics
from aiotune.web.responses import encode
from aiotune.web.run_store import (
    RunStore,
    Summary,
    conclude,
    front_fields,
    is_under_way,
    leader_fields,
)
from aiotune.web.schemas import RunRequest
from aiotune.web.sse import PING, Feed, Frames, frame

TRAITS = ("weight", "flops", "maximize", "timed", "default")  # Those of a task in its summary.
_CANCEL_SECONDS = 0.15  # How long a request to cancel waits, in order to answer "cancelled".
_POLL_SECONDS, _POLLS_PER_PING = 0.25, 60  # For what the service's other processes write.
_GATHER_SECONDS = 0.02  # The pause after a write, so that quick events share the next one.
_SAVE_SECONDS = 1.0  # How far a stored summary may lag,
_SAVE_SECONDS_PER_TASK = 0.005  # unless it is so long that saving it would be much of the work.
_ADMISSION_SECONDS = 5.0  # A process that holds the admission lock for longer is taken for frozen.
_UNSAVED_KEPT, _NOTICES_SHOWN, _EVENTS_PER_WRITE = 16, 20, 2000
_logger = logging.getLogger("aiotune")

T = TypeVar("T")
TaskTrials = tuple[dict[str, Any], list[Trial]]  # A task's summary, and its trials.
_NewTrials = tuple[int, int, Sequence[Trial]]  # A task's index, a position, the trials from there.


class Runs:
    """The runs of this process, of the service's others, and from before a restart.

    A run that has ended is on disk alone, so memory does not grow with their number.
    """

    def __init__(
        self,
        control: EngineControl,
        in_catalog: Callable[[Sequence[Task]], bool],
        metrics: Metrics,
        history: int,
    ) -> None:
        assert control.records is not None
        self.live: dict[str, Recorder] = {}
        self._in_catalog = in_catalog
        self._metrics = metrics
        self._unsaved: collections.deque[str] = collections.deque()  # These stay in `live`.
        self._store = RunStore(control.records, history, self.live)
        self._reader, self._writer = _one_thread(), _one_thread()
        self._recordings: dict[str, asyncio.Task[None]] = {}  # Of the runs under way.
        self._cancel_poller: asyncio.Task[None] | None = None
        self._latest_micros = 0
        self._admitting = anyio.Lock()
        control.watch(self._follow, self._aclose)

    async def describe(self, run_id: str) -> Summary:
        if run_id in self.live:
            return self.live[run_id].summary()
        if summary := await self.in_reader(self._store.read, run_id):
            return summary
        raise HTTPException(404, f"There is no run {run_id[:100]!r}.")

    async def latest(self, limit: int, before: str | None) -> list[Summary]:
        ids = sorted({*self.live, *await self.in_reader(self._store.ids)}, reverse=True)
        ids = [run for run in ids if before is None or run < before][:limit]
        live = {run: self.live[run] for run in ids if run in self.live}
        stored = (run for run in yielding_gil(ids) if run not in live)
        saved = await self.in_reader(lambda: {run: self._store.read(run) for run in stored})
        found = [live[run].summary() if run in live else saved[run] for run in ids]
        return [summary for summary in found if summary is not None]

    @contextlib.asynccontextmanager
    async def admitting(self) -> AsyncIterator[None]:
        """Let one request at a time, of all the service's processes, look for a run or start it."""
        async with self._admitting:
            with contextlib.ExitStack() as stack:

                async def open_lock() -> int:
                    lock = await self._in_writer(self._store.open_admission_lock)
                    stack.callback(filelock.release, lock)
                    return lock

                # Without the lock, a second run of a job at worst waits for the first.
                with contextlib.suppress(OSError), anyio.move_on_after(_ADMISSION_SECONDS):
                    lock = await uninterrupted(open_lock())
                    while not filelock.try_lock(lock, exclusive=True):  # noqa: ASYNC110 (another process)
                        await asyncio.sleep(_GATHER_SECONDS)
                yield

    async def joinable(self, options: list[dict[str, Any]]) -> list[Summary]:
        """The runs with one of these sets of options that go on, here or in another process."""
        others = await self._in_writer(self._store.of_other_processes)
        own = [
            recorder.summary()
            for recorder in self.live.values()
            if recorder.options in options
            and not (recorder.control.scope.cancel_called or recorder.control.events.finished)
        ]
        return own + [summary for summary in others if summary["options"] in options]

    async def trials(self, run_id: str) -> list[TaskTrials]:
        """Each of a run's tasks with its trials. The lists are shared, and not to be changed."""
        if recorder := self.live.get(run_id):
            tasks = enumerate(recorder.summary()["tasks"])
            return [(task, recorder.trials[index]) for index, task in tasks]
        summary = await self.describe(run_id)
        trials = await self.in_reader(self._store.trials, summary)
        return list(zip(summary["tasks"], trials, strict=True))

    async def cancel(self, run_id: str) -> Summary:
        if recorder := self.live.get(run_id):
            recorder.control.scope.cancel()
            if recording := self._recordings.get(run_id):
                await asyncio.wait([recording], timeout=_CANCEL_SECONDS)
            return recorder.summary()
        if is_under_way(summary := await self.describe(run_id)):
            await self._in_writer(self._store.ask_to_cancel, run_id)
        return summary

    def interrupt_clients_runs(self) -> None:
        for recorder in self.live.values():
            if recorder.over_http:
                recorder.control.interrupt()

    def stream(self, run_id: str, after: int) -> Frames:
        recorder = self.live.get(run_id)
        return recorder.feed.stream(after) if recorder else self._saved_frames(run_id, after)

    async def _saved_frames(self, run_id: str, after: int) -> Frames:
        number = offset = polls = 0
        ended = False
        while True:
            lines, offset = await self.in_reader(self._store.events, run_id, offset)
            numbered = enumerate(lines, number + 1)
            if frames := [frame(index, line) for index, line in numbered if index > after]:
                yield b"".join(frames)
            number += len(lines)
            if lines:
                continue
            if ended:
                return
            # If the run is another process's, its last lines may come between the two reads.
            ended = not is_under_way(await self.in_reader(self._store.read, run_id))
            if not ended:
                await asyncio.sleep(_POLL_SECONDS)
                if (polls := polls + 1) % _POLLS_PER_PING == 0:
                    yield PING

    def _follow(self, control: RunControl) -> None:
        recorder = Recorder(self._new_id(), control, self._store)
        if self._in_catalog(control.tasks) and "strategy" in recorder.options:
            tasks = [{"name": name} for name in dict.fromkeys(task.name for task in control.tasks)]
            recorder.request = {"tasks": tasks, **recorder.options}
        self.live[recorder.id] = recorder
        self._recordings[recorder.id] = asyncio.create_task(self._record(recorder))
        if self._cancel_poller is None or self._cancel_poller.done():
            self._cancel_poller = asyncio.create_task(self._poll_for_cancels())

    def _new_id(self) -> str:
        """Make an id. Ids sort by age, whatever the clock's resolution."""
        self._latest_micros = max(time.time_ns() // 1000, self._latest_micros + 1)
        seconds, micros = divmod(self._latest_micros, 10**6)
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(seconds))
        return f"{stamp}-{micros:05x}{secrets.randbits(20):05x}"

    async def _record(self, recorder: "Recorder") -> None:
        try:
            await recorder.record(self._in_writer, self._metrics)
            self._metrics.count_run(recorder.summary())
        finally:
            recorder.feed.publish([], last=True)
            recorder.listed.set()
            del self._recordings[recorder.id]
            if recorder.is_saved:
                del self.live[recorder.id]
            else:
                self._unsaved.append(recorder.id)
                if len(self._unsaved) > _UNSAVED_KEPT:
                    del self.live[self._unsaved.popleft()]

    async def _poll_for_cancels(self) -> None:
        """A request to cancel may have reached another of the service's processes."""
        while self._recordings:
            await asyncio.sleep(_POLL_SECONDS)
            for run_id in await self._in_writer(self._store.asked_to_cancel):
                if recorder := self.live.get(run_id):
                    recorder.control.scope.cancel()

    async def _aclose(self) -> None:
        if self._cancel_poller is not None:
            self._cancel_poller.cancel()
            await asyncio.wait([self._cancel_poller, *self._recordings.values()])
            self._cancel_poller = None
            await self._in_writer(self._store.close)
        self._reader.shutdown(wait=False)
        self._writer.shutdown(wait=False)
        self._reader, self._writer = _one_thread(), _one_thread()  # The engine may open again.

    async def in_reader(self, function: Callable[..., T], *args: Any) -> T:
        return await offload(function, *args, executor=self._reader)

    async def _in_writer(self, function: Callable[..., T], *args: Any) -> T:
        return await offload(function, *args, executor=self._writer)


class Recorder:
    """Follows one of this process's runs: it stores each event, then publishes it to readers."""

    def __init__(self, run_id: str, control: RunControl, store: RunStore) -> None:
        self.id, self.control, self._store = run_id, control, store
        self.options = options_as_json(control.options)
        self.request: dict[str, Any] | None = None  # What would start the run again.
        self.resumes: str | None = None
        self.over_http = False
        self.feed = Feed()
        self.listed = asyncio.Event()  # Set once a restart would find the run.
        self.is_saved = True
        self.trials: dict[int, list[Trial]] = collections.defaultdict(list)  # By task index.
        self._failures: collections.Counter[int] = collections.Counter()
        self._stopped: collections.Counter[int] = collections.Counter()
        self._measured: dict[tuple[str, str, str | None], tuple[int, Sequence[Trial]]] = {}
        """By name, workload and device: a task's index, and the engine's own list of its trials."""
        self._created = time.time()
        self._notices: collections.deque[str] = collections.deque(maxlen=_NOTICES_SHOWN)
        self._last_event: dict[str, Any] | None = None

    def summary(self) -> Summary:
        summary = {
            "id": self.id,
            "state": "queued" if self.control.queued else "running",
            "reason": None,
            "error": None,
            "created": self._created,
            "elapsed": self.control.events.elapsed,
            "events": len(self.feed.frames),
            "resumes": self.resumes,
            "resumable": False,
            "request": self.request,
            "options": self.options,
            "notices": [*self._notices],
            "tasks": [
                {name: getattr(progress.task, name) for name in ("name", "workload", *TRAITS)}
                | {"device": progress.device, "default_cost": to_plain_json(progress.default_cost)}
                | {"trials": len(self.trials[index]), "failures": self._failures[index]}
                | {"stopped": self._stopped[index]}
                | leader_fields(progress.leader, progress.race_stats)
                | front_fields(progress.task.objectives, progress.front)
                for index, progress in enumerate(self.control.progress())
            ],
        }
        if self._last_event is not None and self.feed.closed:
            conclude(summary, self._last_event, interrupted=self.control.interrupted)
        return summary

    async def record(self, in_thread: Callable[..., Awaitable[Any]], metrics: Metrics) -> None:
        """An event is written before it is sent, so that its number holds after a kill."""
        log, saved_at, tasks_saved, stale = self.control.events, 0.0, 0, True
        lag = max(_SAVE_SECONDS, _SAVE_SECONDS_PER_TASK * len(self.control.tasks))
        await in_thread(self._try_write, self._store.create, self.id)
        while not self.feed.closed:
            sent = len(self.feed.frames)
            events = log.between(sent, sent + _EVENTS_PER_WRITE)
            last = bool(events) and isinstance(events[-1], RunFinished)
            self._notices.extend(event.message for event in events if isinstance(event, Notice))
            stale |= bool(events)
            due = last or (stale and time.monotonic() > saved_at + lag)
            trials, summary = self._take_trials(events, every_task=due, last=last), None
            grown, tasks_saved = len(self.trials) > tasks_saved, len(self.trials)
            if due or grown:
                summary, saved_at, stale = self.summary(), time.monotonic(), False
                summary["events"] += len(events)
                if last:
                    self._last_event = events[-1].to_json()
                    conclude(summary, self._last_event, interrupted=self.control.interrupted)
            self.feed.publish(await in_thread(self._write, events, trials, summary), last=last)
            self.listed.set()
            metrics.count_events(events)
            if not log.finished:
                await asyncio.sleep(_GATHER_SECONDS)
                with anyio.move_on_after(lag if stale else None):
                    await log.after(len(self.feed.frames))

    def _take_trials(
        self, events: Sequence[Event], *, every_task: bool, last: bool
    ) -> list[_NewTrials]:
        """Bring `trials` up to date. Retracted trials are looked for only at the run's end."""
        finished = (event for event in events if isinstance(event, TrialFinished))
        changed = dict.fromkeys((e.task, canonical(e.workload), e.device) for e in finished)
        every_task |= not self._measured or any(isinstance(e, RunStarted) for e in events)
        if every_task or any(key not in self._measured for key in changed):
            self._measured = {
                (task.name, canonical(task.workload), device): (index, trials)
                for index, (task, device, trials, *_) in enumerate(self.control.progress())
            }
            every_task = True
        batches = []
        for key in self._measured if every_task else changed:
            index, measured = self._measured[key]
            taken = self.trials[index]
            if last and not all(same := [*map(operator.is_, taken, measured)]):
                start = same.index(False)
                self._failures[index] -= sum(trial.failed for trial in taken[start:])
                self._stopped[index] -= count_outcomes(taken[start:])[1]
                del taken[start:]
            if new := measured[len(taken) :]:
                batches.append((index, len(taken), new))
                taken += new
                self._failures[index] += sum(trial.failed for trial in new)
                self._stopped[index] += count_outcomes(new)[1]
        return batches

    def _write(
        self, events: list[Event], batches: list[_NewTrials], summary: Summary | None
    ) -> list[bytes]:
        """Store a batch, and return its events' frames. This blocks."""
        lines = {event.number: encode(event.to_json()) for event in yielding_gil(events)}
        trials = [
            encode([index, position, to_plain_json(trial)])
            for index, start, new in batches
            for position, trial in enumerate(yielding_gil(new), start)
        ]
        self._try_write(self._store.append, self.id, "trials", trials)
        self._try_write(self._store.append, self.id, "events", [*lines.values()])
        if summary is not None:
            self._try_write(self._store.save, summary)
        return [frame(number, line) for number, line in lines.items()]

    def _try_write(self, write: Callable[..., None], *arguments: Any) -> None:
        """After one failure nothing more is written, as that would leave a gap."""
        try:
            if self.is_saved:
                write(*arguments)
        except OSError as error:
            self.is_saved = False
            _logger.warning("Run %s goes on, but a restart will not list it: %s", self.id, error)


def options_as_json(options: Options) -> dict[str, Any]:
    """Those of a run's options that a request can set."""
    given = {name: getattr(options, name, None) for name in RunRequest.model_fields}
    return {
        name: _as_json(value)
        for name, value in given.items()
        if isinstance(value, str | numbers.Real)
    }


def _one_thread() -> ThreadPoolExecutor:
    """Calls run one at a time, so that the loop has one rival for the GIL, not dozens."""
    return ThreadPoolExecutor(1, "aiotune-web")


def _as_json(option: Any) -> Any:
    """An option may be one of NumPy's numbers, or a Fraction."""
    if isinstance(option, str | bool):
        return option
    return int(option) if isinstance(option, numbers.Integral) else float(option)
