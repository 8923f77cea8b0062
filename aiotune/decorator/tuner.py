"""Finds the config for a decorated function's new key: in the records, or by tuning."""

import atexit
import collections
import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Collection, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiotune.core.errors import InputError, TuningError
from aiotune.core.jsonvalue import Config, canonical, show
from aiotune.core.trial import Status
from aiotune.decorator import recorded
from aiotune.decorator.triton_launch import Pruner
from aiotune.engine.blocking import LoopThread, run_blocking
from aiotune.engine.options import RunOptions
from aiotune.engine.serving.tuning_lock import TuningLock, may_tune
from aiotune.process import worker_main
from aiotune.process.offload import DAEMON, offload
from aiotune.process.scratch import ScratchFolder
from aiotune.tasks.python.call_task import CallTask
from aiotune.tasks.workloads import Workload, member_for

if TYPE_CHECKING:
    from aiotune.records.dispatch import Dispatch
    from aiotune.tasks.python.call_harness import UserCall

_MAX_KEYS = 100_000  # Held for one function. Past that, the records are read again.
_MAX_QUEUED = (
    16  # Calls that wait to be tuned in the background, each with a copy of its arguments.
)
_MAX_BASELINES = 4  # Tried in turn, if no default is given and the space's first config fails.
_MAX_INVALID_BASELINES = 200  # A list may begin with many that are too large for this GPU.
_FIT_SECONDS = 1.0  # How long a call in the background mode waits for the first dispatcher.
_logger = logging.getLogger("aiotune")


@dataclass(frozen=True)
class Settings:
    """The arguments of `autotune`, by what takes them."""

    records: Path | None
    background: bool
    task: dict[str, Any]
    engine: dict[str, Any]
    run: RunOptions
    reset_to_zero: Collection[str] = ()
    pruner: Pruner | None = None


class Tuner:
    """Fills `configs`, the table that the calls of one decorated function read."""

    def __init__(self, settings: Settings) -> None:
        self.configs: dict[Hashable, Config] = {}
        """By the hashable form of a call's key."""
        self._settings = settings
        self._template: CallTask | None = None
        self._settled: dict[str, Config] = {}
        """The configs that this process keeps to, by workload and types of arguments."""
        self._dispatchers: dict[str, Dispatch | None] = {}
        """By types of arguments."""
        self._reset()
        _tuners.add(self)

    def _reset(self) -> None:
        """A forked child has none of the threads that hold the lock or tune the queued keys."""
        self._lock = threading.RLock()
        self._queued: set[str] = set()
        self._fits: dict[str, threading.Thread] = {}
        """The threads that have fitted `_dispatchers`, or are doing so, since the last tuning."""
        self._guessed: set[Hashable] = set()
        """The keys in `configs` that are to be looked at again."""
        self.configs.clear()

    def task_for(self, code: object, workload: Workload, argument_types: str = "") -> CallTask:
        with self._lock:
            if self._template is None:
                workloads = [workload] if workload else None
                self._template = CallTask(code, workloads=workloads, **self._settings.task)
        task = member_for(self._template, workload)
        task.argument_types = argument_types
        return task

    def resolve(self, key: Hashable, task: CallTask, call: "UserCall") -> Config:
        """The config for a call, which is also put into `configs`."""
        can_tune = may_tune() and not worker_main.is_worker
        if (config := self._winner(task, any_device=not can_tune)) is None:
            if not can_tune:
                config = self._guess(task)
            elif self._settings.background:
                return self._guess_and_queue(key, task, call)
            else:
                config = self._tune_and_wait(task, call)
        with self._lock:
            self._serve(key, config)
        return config

    def _serve(self, key: Hashable, config: Config) -> None:
        if len(self.configs) >= _MAX_KEYS:
            for table in (self.configs, self._settled, self._guessed):
                table.clear()
        self.configs[key] = config

    def _winner(self, task: CallTask, *, any_device: bool = False) -> Config | None:
        if (config := self._settled.get(_name_of(task))) is not None:
            return config
        folder = self._folder(create=False)
        return recorded.winner(folder, task, any_device=any_device) if folder else None

    def _folder(self, *, create: bool) -> Path | None:
        """Without `records`, keys learn from each other through a folder that ends with us."""
        return self._settings.records or _process.temporary_records(create=create)

    def _guess(self, task: CallTask, patience: float | None = None) -> Config:
        """The dispatcher's choice among the winners of other keys, or else the default."""
        if worker_main.is_worker:  # XGBoost's threads would disturb its timings.
            return default_of(task)
        with self._lock:
            if is_new := task.argument_types not in self._fits:
                # It is no daemon, since Python may abort if one is inside XGBoost as it exits.
                fit = threading.Thread(target=self._fit_dispatcher, args=[task], daemon=False)
                self._fits[task.argument_types] = fit
                fit.start()
            fit = self._fits[task.argument_types]
        if patience is None or (is_new and not self._dispatchers.get(task.argument_types)):
            fit.join(patience)
        if dispatch := self._dispatchers.get(task.argument_types):
            with contextlib.suppress(InputError):  # None of its variants is valid here.
                if task.admits(config := dispatch.get(task.workload)):
                    return config
        return default_of(task)

    def _fit_dispatcher(self, task: CallTask) -> None:
        try:
            if folder := self._folder(create=False):
                self._dispatchers[task.argument_types] = recorded.dispatcher(folder, task)
        except Exception as error:
            _logger.warning("%s: keys that are not tuned get its default: %s", task.name, error)
        self._forget_guesses()

    def _settle(self, task: CallTask, config: Config) -> None:
        """Keep to a config from now on. The next guess will have the dispatcher fitted again."""
        with self._lock:
            self._settled[_name_of(task)] = config
            self._queued.discard(_name_of(task))
            self._fits.pop(task.argument_types, None)
            self._forget_guesses()

    def _tune_and_wait(self, task: CallTask, call: "UserCall") -> Config:
        with _process.blocking:  # One at a time, as each has workers on every core.
            if (config := self._settled.get(_name_of(task))) is None:
                with_arguments = task.for_call(call)
                config = run_blocking(lambda: self._tune(with_arguments))
                self._settle(task, config)
        return config

    def _guess_and_queue(self, key: Hashable, task: CallTask, call: "UserCall") -> Config:
        config, name = self._guess(task, _FIT_SECONDS), _name_of(task)
        with self._lock:
            is_new = name not in self._queued and name not in self._settled
            if is_new and _process.has_room(or_later=self._forget_guesses):
                self._queue(task, call, config)
            self._serve(key, config := self._settled.get(name, config))
            self._guessed.add(key)
        return config

    def _queue(self, task: CallTask, call: "UserCall", guess: Config) -> None:
        try:
            with_arguments = task.for_call(call)
        except InputError as error:
            _warn_not_tuned(task, error)
            self._settled[_name_of(task)] = guess
        else:
            self._queued.add(_name_of(task))
            _process.queue(lambda: self._tune_in_background(with_arguments))

    async def _tune_in_background(self, task: CallTask) -> None:
        try:
            config = await self._tune(task)
        except Exception as error:
            _warn_not_tuned(task, error)
            config = default_of(task)  # It is what a guess would have been checked against.
        await offload(self._settle, task, config, executor=DAEMON)

    def _forget_guesses(self) -> None:
        """The next call with each such key then gets its winner, or a place in the queue."""
        with self._lock:
            for key in self._guessed:
                self.configs.pop(key, None)
            self._guessed.clear()

    async def _tune(self, task: CallTask) -> Config:
        """Tune it, unless another process has done so by the time that it has let go of it."""
        folder = await offload(lambda: self._folder(create=True))
        assert folder is not None
        lock = TuningLock(folder, recorded.task_id(task))
        async with lock.held():
            if (config := await offload(recorded.winner, folder, task)) is not None:
                return config
            _logger.info("%s: tuning it for (%s).", task.name, show(task.workload))
            await lock.mark(unfinished=True)
            if (config := await self._search(folder, task)) is None:
                _warn_not_tuned(task, "its budget ended before the first trial did.")
                return default_of(task)
            await lock.mark(unfinished=False)
            return config

    async def _search(self, folder: Path, task: CallTask) -> Config | None:
        """Without a default, outputs are checked against the first config that works."""
        from aiotune.engine.engine import Engine  # A program whose keys are tuned never needs it.

        nice: dict[str, Any] = {} if self._settings.background else {"nice": 0}
        errors: list[TuningError] = []
        failed: dict[str, Status] = {}
        faults = 0
        async with Engine(folder, **nice | self._settings.engine) as engine:
            while faults < _MAX_BASELINES and len(errors) < _MAX_INVALID_BASELINES:
                working = (config for config in task.space if canonical(config) not in failed)
                if (default := task.default or next(working, None)) is None:
                    break
                try:
                    result = await engine.start(
                        task.with_default(default), **self._settings.run
                    ).result()
                    return next(iter(result.values())).config
                except TuningError as error:
                    errors.append(error)
                if not (failed := await offload(recorded.failures, folder, task)):
                    return None
                if task.default is not None or canonical(default) not in failed:
                    break
                if failed[canonical(default)] is not Status.INVALID:
                    errors.insert(faults, errors.pop())  # A fault says more than a refusal.
                    faults += 1
        raise errors[0]


def default_of(task: CallTask) -> Config:
    """The default, or if the workload allows none, the first config that it does allow."""
    if (config := task.default or next(iter(task.space), None)) is None:
        task.require_valid_config()
        raise InputError(f"{task.name}: no config is valid for ({show(task.workload)}).")
    return config


def _name_of(task: CallTask) -> str:
    return canonical([task.workload, task.argument_types])


def _warn_not_tuned(task: CallTask, cause: object) -> None:
    _logger.warning("%s was not tuned for (%s): %s", task.name, show(task.workload), cause)


class _Process:
    """What all the decorated functions of one process share."""

    def __init__(self) -> None:
        self.blocking = threading.Lock()
        """The call that is being tuned holds this lock while it waits."""
        self._lock = threading.Lock()
        self._jobs: collections.deque[Callable[[], Awaitable[None]]] = collections.deque()
        self._waiting_for_room: set[Callable[[], None]] = set()
        self._is_working = False
        self._scratch: ScratchFolder | None = None

    def temporary_records(self, *, create: bool) -> Path | None:
        with self._lock:
            if self._scratch is None and create:
                self._scratch = ScratchFolder()
                atexit.register(_remove, self._scratch, os.getpid())
            return self._scratch.path / "records" if self._scratch else None

    def has_room(self, *, or_later: Callable[[], None]) -> bool:
        """Whether the queue takes another job. If not, `or_later` is called once it does."""
        with self._lock:
            if len(self._jobs) >= _MAX_QUEUED:
                self._waiting_for_room.add(or_later)
            return len(self._jobs) < _MAX_QUEUED

    def queue(self, job: Callable[[], Awaitable[None]]) -> None:
        with self._lock:
            self._jobs.append(job)
            if not self._is_working:
                self._is_working = True
                LoopThread(self._work).start()

    async def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._is_working = False
                    return
                job = self._jobs.popleft()
                waiting, self._waiting_for_room = self._waiting_for_room, set()
            for callback in waiting:
                await offload(callback, executor=DAEMON)
            await job()


def _remove(scratch: ScratchFolder, owner: int) -> None:
    if os.getpid() == owner:
        scratch.remove()


def _after_fork() -> None:
    global _process
    _process = _Process()
    for tuner in _tuners:
        tuner._reset()


_process = _Process()
_tuners: weakref.WeakSet[Tuner] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
