"""Drives a user's own ask/tell object, in the host, where its user can look at it afterwards."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Protocol

from aiotune.core.errors import InputError, TuningError
from aiotune.core.jsonvalue import Config, canonical, to_json
from aiotune.core.trial import Status, Trial
from aiotune.engine.task_state import TaskState
from aiotune.process.offload import DAEMON, offload
from aiotune.space.knobs import Conditional
from aiotune.space.space import require_config
from aiotune.tasks.knob_task import KnobTask
from aiotune.tasks.task import Task

_MAX_REJECTED = 1000  # So many repeated or invalid proposals in a row end a task's search.


class Strategy(Protocol):
    """A search of your own, for `strategy=`. Either method may be `async`."""

    def ask(self, n: int) -> Any:
        """Up to `n` configs. With none, it is asked again after each result still to come."""

    def tell(self, trials: list[Trial]) -> Any:
        """Results in any order, also for configs that it did not propose."""


UserStrategy = Strategy | Callable[[Any], Strategy]
"""An object, or a function or class that makes one from a task's `Space`."""


def is_strategy_object(given: object) -> bool:
    """Whether it has `ask` and `tell`, as opposed to being something that makes a strategy."""
    methods = (getattr(given, name, None) for name in ("ask", "tell"))
    return not isinstance(given, type) and all(map(callable, methods))


def require_usable(given: UserStrategy, tasks: Sequence[Task]) -> None:
    if is_strategy_object(given) and len(tasks) > 1:
        raise InputError(
            "One strategy object cannot search several tasks or workloads. Give a function, or a "
            "class, that makes one from a space."
        )
    for task in tasks:
        if not isinstance(task, KnobTask):
            raise InputError(f"{task.name}: a generated space cannot use a strategy of your own.")


@dataclass
class _UserSearch:
    strategy: Any
    told: int = 0  # How many of the task's trials it has been told.
    proposed: list[Config] = field(default_factory=list)
    unanswered: list[str] = field(default_factory=list)
    """Proposals that were repeats, or outside the space. Each gets an answer all the same."""
    results: dict[str, Trial] = field(default_factory=dict)


class UserStrategyClient:
    """A `Search`. Whatever is proposed, no config is measured twice, nor an invalid one."""

    waits_for_results = True

    def __init__(self, given: UserStrategy, notify: Callable[..., None]) -> None:
        self._given = given
        self._notify = notify
        self._searches: dict[TaskState, _UserSearch] = {}

    async def warm(self) -> None:
        pass

    def has_proposals(self, state: TaskState) -> bool:
        return state in self._searches and bool(self._searches[state].proposed)

    async def ask(self, state: TaskState, room: int) -> Config | None:
        search = await self._search_of(state)
        for _ in range(_MAX_REJECTED):
            if not search.proposed:
                await self._tell(state, search)
                asked = await _call(state, search.strategy.ask, room)
                search.proposed = _as_configs(state, asked)[::-1]
                if not search.proposed:
                    return None
            if (config := self._validate(state, search, search.proposed.pop())) is not None:
                return config
        if not state.pending:
            self._notify(
                f"{state.label}: the strategy proposed {_MAX_REJECTED:,} configs in a row that "
                "were repeats or outside the space, so its search has ended.",
                topic=(state.task.name, "rejected"),
            )
        return None

    async def finish(self) -> None:
        """Tell the last results, which no further `ask` would bring."""
        for state, search in self._searches.items():
            await self._tell(state, search)

    async def _search_of(self, state: TaskState) -> _UserSearch:
        if state not in self._searches:
            assert isinstance(state.task, KnobTask)
            strategy: Any = self._given
            if not is_strategy_object(strategy):
                strategy = await _call(state, strategy, state.task.space)
            if not is_strategy_object(strategy):
                raise InputError(
                    f"A strategy needs ask(n) and tell(trials); {strategy!r} lacks one."
                )
            self._searches[state] = _UserSearch(strategy)
        return self._searches[state]

    async def _tell(self, state: TaskState, search: _UserSearch) -> None:
        untold = state.trials[search.told :]
        search.told += len(untold)
        search.results |= {canonical(trial.config): trial for trial in untold}
        answers = [search.results[key] for key in search.unanswered if key in search.results]
        search.unanswered = [key for key in search.unanswered if key not in search.results]
        if trials := untold + answers:
            await _call(state, search.strategy.tell, copy.deepcopy(trials))

    def _validate(self, state: TaskState, search: _UserSearch, given: Config) -> Config | None:
        """The config, if it is new and in the space. If not, its answer is queued for `tell`."""
        assert isinstance(state.task, KnobTask)
        try:
            config = require_config(state.task.space, given, "the config")
        except InputError as error:
            knobs = state.task.space.knobs
            needed = {name for name, knob in knobs.items() if not isinstance(knob, Conditional)}
            if not needed <= given.keys() <= knobs.keys():
                raise InputError(f"{state.task.name}: from the strategy, {error}") from None
            config = given
        if (key := canonical(config)) not in state.known_keys:
            if state.task.admits(config):
                return config
            search.results[key] = Trial(config, Status.INVALID, error="it is not in the space")
        search.unanswered.append(key)
        return None


def _as_configs(state: TaskState, asked: Any) -> list[Config]:
    configs = [asked] if isinstance(asked, Mapping) else asked
    try:
        configs = [] if configs is None else list(islice(configs, 100_000))
    except TypeError:
        configs = [asked]
    for config in configs:
        if not isinstance(config, Mapping):
            raise InputError(f"{state.task.name}: ask must return configs, not {config!r}.")
    return [to_json(config, f"{state.task.name}: the strategy's config") for config in configs]


async def _call(state: TaskState, method: Callable[[Any], Any], argument: Any) -> Any:
    try:
        answer = await offload(method, argument, executor=DAEMON)
        return await answer if inspect.isawaitable(answer) else answer
    except Exception as error:
        name = state.label
        raise TuningError(f"{name}: the strategy raised {type(error).__name__}: {error}") from error
