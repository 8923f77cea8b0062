"""The winners in a records folder, for use in production."""

import logging
import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

from aiotune.core import machine
from aiotune.core.errors import InputError, did_you_mean, require_count
from aiotune.core.jsonvalue import Config, canonical, show, to_json
from aiotune.records import log
from aiotune.records.choice import Candidates, Condition, read_candidates, read_fronts
from aiotune.records.index import RecordIndex
from aiotune.records.record import REPLAY_OF, Record, TaskId, without_replays
from aiotune.records.reducer import Reducer
from aiotune.records.workload_distance import UNLIKE, workload_distance

if TYPE_CHECKING:
    from aiotune.records.dispatch import Dispatch

T = TypeVar("T")
Nearest = bool | Container[Config] | Mapping[str, Iterable[Any]] | Callable[[Config], object]
Where = str | Callable[..., object] | Sequence[str | Callable[..., object]]

_MAX_WARNINGS, _MAX_CACHED_KEYS = 1000, 10_000
_MAX_NAMED = 3
_NESTED = frozenset((list, dict))
_logger = logging.getLogger("aiotune")


@dataclass(frozen=True)
class Winner:
    """The best recorded config of one task and workload."""

    name: str
    workload: dict[str, Any]
    config: Config
    cost: float
    device: str
    timed: bool
    """Whether `cost` is seconds per call."""
    flops: float | None
    checked: bool
    interval: tuple[float, float] | None = None
    """A 95% confidence interval of `cost`, if it won a race."""
    metrics: dict[str, float] = field(default_factory=dict)


class Best:
    """Looks up winners by task name and workload. Iterating gives each `Winner`."""

    def __init__(self, winners: Iterable[Winner] = ()) -> None:
        self._winners: dict[str, dict[str, Winner]] = {}
        self._warned: set[tuple[str, str]] = set()
        self._keys: dict[str, str] = {}  # The canonical text of workloads, by their `repr`.
        self._dispatchers: dict[str, Dispatch] = {}  # Those of a dispatcher's file.
        self._source: tuple[Path, str] | None = None  # The records, and the device asked for.
        self._records: dict[TaskId, Record] = {}  # That of each loaded winner.
        self._candidates: Candidates = {}
        for winner in winners:
            self._winners.setdefault(winner.name, {})[canonical(winner.workload)] = winner

    @classmethod
    def load(
        cls,
        records: str | os.PathLike[str],
        *,
        device: str | None = None,
        missing_ok: bool = False,
    ) -> "Best":
        """Read a records folder, one file of it, or the JSON of winners or of a dispatcher.

        Each task's winner is that of its latest source, flags and arguments. Records from `device`
        (by default this machine's CPU) come first; another device's are used with a warning.
        """
        path, wanted = Path(records).expanduser(), device or machine.cpu_name()
        if not path.exists():
            if missing_ok:
                return cls()
            raise InputError(f"There are no records at {path}: it does not exist.")
        if log.holds_dispatchers(path):
            return cls._of_dispatchers(path, device)
        replay_device = wanted if wanted.startswith(REPLAY_OF) else None
        reducer = RecordIndex(path).reduce_all(_logger.warning, replay_device)
        found = reducer.winners(wanted)
        foreign = [record for record in found if record.task_key.device != wanted]
        # Which GPU a program will use is not known here, so only a choice among several warns.
        gpus = [r for r in foreign if device is None and "driver" in r.task_key.fingerprint]
        if names := _tasks_and_devices(record for record in foreign if record not in gpus):
            _logger.warning("Using winners that were not tuned on %s: %s.", wanted, names)
        if names := _tasks_and_devices(filter(reducer.on_other_devices, gpus)):
            _logger.warning("Of several devices, using %s. Pass device= to choose.", names)
        best = cls(map(winner_of, found))
        best._records = {record.task_key.task: record for record in found}
        best._candidates = read_fronts(path, found)
        best._source = path.absolute(), wanted
        return best

    @classmethod
    def _of_dispatchers(cls, path: Path, device: str | None) -> "Best":
        from aiotune.records import dispatch_file

        best = cls()
        best._dispatchers = {dispatch.name: dispatch for dispatch in dispatch_file.read(path)}
        for name, dispatch in best._dispatchers.items():
            if device is not None and dispatch.device != device:
                _logger.warning("%s was tuned on %s, not on %s.", name, dispatch.device, device)
        return best

    def dispatch(self, name: str, variants: int | None = None) -> "Dispatch":
        """At most `variants` configs, by default 6, and a rule that picks one for any workload.

        From records, this reads them again and fits the rule, which takes a second or two. From a
        dispatcher's file, it gives the dispatcher as it was written.
        """
        if self._dispatchers:
            return self._stored_dispatch(name, variants)
        if self._source is None:
            raise InputError(f"There are no records of {name!r} to fit a dispatcher to.")
        from aiotune.records.dispatch_fit import DEFAULT_VARIANTS, fit_dispatch
        from aiotune.records.dispatch_tables import tables_of

        path, device = self._source
        records = without_replays(log.read(path, lambda _: None), keep=device)  # `load` has warned.
        reducer = Reducer(record for record in records if record.task_key.name == name)
        if not reducer.versions:
            raise InputError(f"{path} has no task {name!r}.{did_you_mean(name, self._winners)}")
        tables = tables_of(reducer, name, device)
        dispatch = fit_dispatch(tables, DEFAULT_VARIANTS if variants is None else variants)
        dispatch.records = path if path.is_dir() else path.parent
        return dispatch

    def _stored_dispatch(self, name: str, variants: int | None) -> "Dispatch":
        if (dispatch := self._dispatchers.get(name)) is None:
            hint = did_you_mean(name, self._dispatchers)
            raise InputError(f"The file has no dispatcher for {name!r}.{hint}")
        if variants is not None:
            require_count("variants", variants, 1)
            if variants < (count := len(dispatch.rule.configs)):
                raise InputError(
                    f"The file's dispatcher for {name} has {count} variants. To have {variants}, "
                    "load the records that it was fitted to."
                )
        return dispatch

    @overload
    def get(
        self,
        name: str,
        workload: Mapping[str, Any] | None = None,
        *,
        nearest: Nearest = False,
        where: Where | None = None,
    ) -> Config | None: ...

    @overload
    def get(
        self,
        name: str,
        workload: Mapping[str, Any] | None = None,
        default: T = ...,
        *,
        nearest: Nearest = False,
        where: Where | None = None,
    ) -> Config | T: ...

    def get(
        self,
        name: str,
        workload: Mapping[str, Any] | None = None,
        default: Any = None,
        *,
        nearest: Nearest = False,
        where: Where | None = None,
    ) -> Any:
        """A copy of the winning config, or `default`. The arguments are those of `winner`.

        From a dispatcher's file, it is the variant that the rule picks, for any workload.
        """
        if self._dispatchers and name in self._dispatchers:
            if where is not None:
                raise InputError(f"A dispatcher has no metrics of {name} for where to choose by.")
            dispatch = self._dispatchers[name]
            return dispatch.get({} if workload is None else workload)
        winner = self.winner(name, workload, nearest=nearest, where=where)
        if winner is None and workload and (name, "") not in self._warned:
            self._warn_of_missing_keys(name, workload)
        return default if winner is None else copy_json(winner.config)

    def _warn_of_missing_keys(self, name: str, workload: Mapping[str, Any]) -> None:
        """A missing key is no error: programs rely on `default` for any untuned workload."""
        winners = self._winners.get(name, {}).values()
        keys = next(iter(winners)).workload.keys() if len(winners) > 1 else ()
        if {*workload} < {*keys} and all(winner.workload.keys() == keys for winner in winners):
            self._warned.add((name, ""))
            lacking = ", ".join(repr(key) for key in keys if key not in workload)
            message = "The workload for %s lacks %s. Its workloads have %s."
            _logger.warning(message, name, lacking, ", ".join(keys))

    def winner(
        self,
        name: str,
        workload: Mapping[str, Any] | None = None,
        *,
        nearest: Nearest = False,
        where: Where | None = None,
    ) -> Winner | None:
        """A task with one workload needs none given.

        With `nearest`, an untuned workload gets the most similar one's winner, and a warning. It
        is a `Space` that the config must be in, a function that passes it, or True to take any.

        `where` is a condition on metrics and knobs, such as "ratio >= 3". Of the points of a front
        that meet it, the best in the objectives that it does not name is chosen; or with one
        objective, the best such trial. If there is none, `InputError` is raised.
        """
        winners = self._winners.get(name)
        if winners is None:
            return None
        if workload is not None:
            winner = winners.get(self._key(workload))
            if winner is None and nearest is not False:
                return self._nearest(name, to_json(workload, "workload"), nearest, where)
        elif len(winners) == 1:
            (winner,) = winners.values()
        elif (winner := winners.get("{}")) is None:
            raise InputError(f"{name} was tuned for several workloads. Give one of {[*winners]}.")
        return winner if winner is None or where is None else self._choose(winner, where)

    def _choose(self, winner: Winner, where: Where) -> Winner:
        condition = Condition(where)
        record = self._records.get((winner.name, canonical(winner.workload)))
        if record is None or self._source is None:
            raise InputError(f"There are no records of {winner.name!r} for where to choose from.")
        if record.task_key.version not in self._candidates:  # Its other workloads are read too.
            named = [self._records[winner.name, key] for key in self._winners[winner.name]]
            self._candidates |= read_candidates(self._source[0], named)
        return winner_of(condition.choose(record, self._candidates))

    def _key(self, workload: Mapping[str, Any]) -> str:
        """A workload's canonical text. `repr` also tells 1 from 1.0, in a fifth of the time."""
        if (key := self._keys.get(spelling := repr(workload))) is not None:
            return key
        try:
            key = canonical(workload)
        except TypeError:  # NumPy's values are rare enough for a slower path.
            return canonical(to_json(workload, "workload"))
        if type(workload) is dict and len(self._keys) < _MAX_CACHED_KEYS:
            self._keys[spelling] = key
        return key

    def _nearest(
        self, name: str, workload: dict[str, Any], valid: Any, where: Where | None
    ) -> Winner | None:
        if isinstance(valid, Mapping):
            from aiotune.space.space import Space

            valid = Space(valid)
        if not (valid is True or callable(valid) or hasattr(valid, "knobs")):
            raise InputError(f"nearest is True, a space or a function of a config, not {valid!r}.")
        winners = self._winners[name].values()
        ranked = [(workload_distance(workload, winner.workload), winner) for winner in winners]
        for distance, plain in sorted(ranked, key=lambda pair: pair[0]):
            if distance >= UNLIKE:
                break
            winner = plain if where is None else self._choose(plain, where)
            config = copy_json(winner.config)
            if valid is True or (valid(config) if callable(valid) else config in valid):
                self._warn_of_fallback(workload, winner)
                return winner
        return None

    def _warn_of_fallback(self, workload: dict[str, Any], winner: Winner) -> None:
        task = winner.name, canonical(workload)
        if task not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(task)
            details = winner.name, show(workload), show(winner.workload)
            _logger.warning("%s is not tuned for %s: using the winner of %s.", *details)

    def __iter__(self) -> Iterator[Winner]:
        return (winner for winners in self._winners.values() for winner in winners.values())

    def __bool__(self) -> bool:
        return bool(self._winners or self._dispatchers)

    def __len__(self) -> int:
        return sum(map(len, self._winners.values()))


def copy_json(value: Any) -> Any:
    """A deep copy of a JSON list or dict, in a tenth of the time of `copy.deepcopy`."""
    if type(value) is list:
        return [copy_json(item) if type(item) in _NESTED else item for item in value]
    return {key: copy_json(item) if type(item) in _NESTED else item for key, item in value.items()}


def _tasks_and_devices(records: Iterable[Record]) -> str:
    keys = (record.task_key for record in records)
    names = list(dict.fromkeys(f"{key.name} on {key.device}" for key in keys))
    more = f", and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more


def winner_of(record: Record) -> Winner:
    key, trial = record.task_key, record.trial
    assert trial.cost is not None
    return Winner(
        key.name,
        key.workload,
        trial.config,
        trial.cost,
        key.device,
        key.timed,
        key.flops,
        trial.checked,
        record.race_stats.interval if record.race_stats else None,
        trial.metrics,
    )
