"""The winners in a records folder, for use in production."""

import logging
import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, overload

from aiotune.core import machine
from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, canonical, show, to_json
from aiotune.records.leaderboard import Leaderboard
from aiotune.records.leaderboard_cache import load_leaderboard
from aiotune.records.record import REPLAY_OF, Record, TaskKey
from aiotune.records.workload_distance import UNLIKE, workload_distance

T = TypeVar("T")
Nearest = bool | Container[Config] | Mapping[str, Iterable[Any]] | Callable[[Config], object]

_MAX_SAID, _MAX_KEYS = 1000, 10_000
_MOST_NAMED = 3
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
        self._said: set[tuple[str, str]] = set()
        self._keys: dict[str, str] = {}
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
        """Read a records folder, one file of it, or the winners that `aiotune export` wrote.

        Each task's winner is that of its latest source, flags and arguments. Records from `device`
        (by default this machine's CPU) come first; another device's are used with a warning.
        """
        path, wanted = Path(records).expanduser(), device or machine.cpu_name()
        if not path.exists():
            if missing_ok:
                return cls()
            raise InputError(f"There are no records at {path}: it does not exist.")
        standings = _standings(path, wanted)
        found = list(standings.leaders(wanted))
        foreign = [record for record in found if record.subject.device != wanted]
        # Which GPU a program will use is not known here, so only a choice among several is news.
        gpus = [one for one in foreign if device is None and "driver" in one.subject.fingerprint]
        if where := _where(one.subject for one in foreign if one not in gpus):
            _logger.warning("Using winners that were not tuned on %s: %s.", wanted, where)
        if where := _where(one.subject for one in gpus if standings.on_other_devices(one)):
            _logger.warning("Of several devices, using %s. Pass device= to choose.", where)
        return cls(map(winner_of, found))

    @overload
    def get(
        self, name: str, workload: Mapping[str, Any] | None = None, *, nearest: Nearest = False
    ) -> Config | None: ...

    @overload
    def get(
        self,
        name: str,
        workload: Mapping[str, Any] | None = None,
        default: T = ...,
        *,
        nearest: Nearest = False,
    ) -> Config | T: ...

    def get(
        self,
        name: str,
        workload: Mapping[str, Any] | None = None,
        default: Any = None,
        *,
        nearest: Nearest = False,
    ) -> Any:
        """A copy of the winning config, or `default`. The arguments are those of `winner`."""
        winner = self.winner(name, workload, nearest=nearest)
        return default if winner is None else copy_of(winner.config)

    def winner(
        self, name: str, workload: Mapping[str, Any] | None = None, *, nearest: Nearest = False
    ) -> Winner | None:
        """A task with one workload needs none given.

        With `nearest`, an untuned workload gets the winner of the most like one, and a warning. It
        is a `Space` that the config must be in, a function that passes it, or True to take any.
        """
        winners = self._winners.get(name)
        if winners is None:
            return None
        if workload is not None:
            winner = winners.get(self._key(workload))
            if winner is None and nearest is not False:
                return self._nearest(name, to_json(workload, "workload"), nearest)
        elif len(winners) == 1:
            (winner,) = winners.values()
        elif (winner := winners.get("{}")) is None:
            raise InputError(f"{name} was tuned for several workloads. Give one of {[*winners]}.")
        return winner

    def _key(self, workload: Mapping[str, Any]) -> str:
        """`repr` tells 1 from 1.0 as JSON does, in a fifth of the time."""
        if (key := self._keys.get(spelling := repr(workload))) is not None:
            return key
        try:
            key = canonical(workload)
        except TypeError:  # NumPy's values are rare enough for a slower path.
            return canonical(to_json(workload, "workload"))
        if type(workload) is dict and len(self._keys) < _MAX_KEYS:
            self._keys[spelling] = key
        return key

    def _nearest(self, name: str, workload: dict[str, Any], valid: Any) -> Winner | None:
        if isinstance(valid, Mapping):
            from aiotune.space.space import Space

            valid = Space(valid)
        if not (valid is True or callable(valid) or hasattr(valid, "knobs")):
            raise InputError(f"nearest is True, a space or a function of a config, not {valid!r}.")
        gaps = [
            (workload_distance(workload, one.workload), one) for one in self._winners[name].values()
        ]
        for gap, winner in sorted(gaps, key=lambda pair: pair[0]):
            config = copy_of(winner.config)
            if gap < UNLIKE and (
                valid is True or (valid(config) if callable(valid) else config in valid)
            ):
                if (said := (name, canonical(workload))) not in self._said and len(
                    self._said
                ) < _MAX_SAID:
                    self._said.add(said)
                    mine, theirs = show(workload), show(winner.workload)
                    _logger.warning(
                        "%s is not tuned for %s: using the winner of %s.", name, mine, theirs
                    )
                return winner
        return None

    def __iter__(self) -> Iterator[Winner]:
        return (winner for winners in self._winners.values() for winner in winners.values())

    def __len__(self) -> int:
        return sum(map(len, self._winners.values()))


def leaders(path: Path, device: str) -> list[Record]:
    """Each task's leading record, from `device` if it has any. This blocks."""
    return list(_standings(path, device).leaders(device))


def _standings(path: Path, device: str) -> Leaderboard:
    return load_leaderboard(path, _logger.warning, device if device.startswith(REPLAY_OF) else None)


def copy_of(value: Any) -> Any:
    """A deep copy of a JSON list or dict, in a tenth of the time of `copy.deepcopy`."""
    if type(value) is list:
        return [copy_of(one) if type(one) in _NESTED else one for one in value]
    return {key: copy_of(one) if type(one) in _NESTED else one for key, one in value.items()}


def _where(subjects: Iterable[TaskKey]) -> str:
    names = list(dict.fromkeys(f"{one.name} on {one.device}" for one in subjects))
    more = f", and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def winner_of(record: Record) -> Winner:
    subject, trial = record.subject, record.trial
    assert trial.cost is not None
    return Winner(
        subject.name,
        subject.workload,
        trial.config,
        trial.cost,
        subject.device,
        subject.timed,
        subject.flops,
        trial.checked,
        record.verdict.interval if record.verdict else None,
        trial.metrics,
    )
