"""Tasks with several workloads, and their *members*: an ordinary task for each workload."""

import copy
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from aiotune.core.errors import InputError, did_you_mean, require_amount
from aiotune.core.jsonvalue import canonical, show, to_json
from aiotune.space.entries import Entries
from aiotune.space.expression import Expression, FormulaLike

if TYPE_CHECKING:
    from aiotune.tasks.task import Task

MAX_WORKLOADS = 10_000

Workload = dict[str, Any]
AmountLike = float | Sequence[float] | FormulaLike

_Task = TypeVar("_Task", bound="Task")
_Value = TypeVar("_Value")


def members(task: _Task) -> list[_Task]:
    """A task for each of `task.workloads`, or `task` itself if it has none.

    They read sources and digest code once between them, so each run needs members of its own.
    """
    if task.workloads is None:
        return [task]
    cache = PlanCache()
    return [_member(task, workload, cache) for workload in task.workloads]


def member_for(task: _Task, workload: Mapping[str, Any]) -> _Task:
    """The task as it would be for any workload with its keys, listed or not."""
    parent = parent_of(task)
    given = _as_workload(workload, f"{parent.name}: a workload")
    known = parent.workloads[0] if parent.workloads else parent.workload
    _require_keys(parent.name, known, given)
    return _member(parent, {key: given[key] for key in known}, None)


def parent_of(task: _Task) -> _Task:
    """The task that a member came from. Any other task is its own parent."""
    return cast(_Task, task._parent or task)


def _member(parent: _Task, workload: Workload, cache: "PlanCache | None") -> _Task:
    member = copy.copy(parent)
    member._parent, member._cache = parent, cache
    member.workloads, member.workload = None, workload
    member._bind()
    return member


class PlanCache:
    """What the members of one task have worked out so far, for one run on one machine."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}

    def get(self, key: Hashable, compute: Callable[[], _Value]) -> _Value:
        if key not in self._values:
            self._values[key] = compute()
        return cast(_Value, self._values[key])

    def __reduce__(self) -> tuple[type["PlanCache"], tuple[()]]:
        return PlanCache, ()  # Another machine has other compilers and devices.


class ByWorkload:
    """An `args` or a `reference` that is made anew for each workload, as a task file's is."""

    def __init__(self, make: Callable[[Workload], Any]) -> None:
        self._make = make

    def __call__(self, workload: Workload) -> Any:
        return self._make(workload)


def key_of(name: str, workload: Mapping[str, Any]) -> str:
    """Text that tells the tasks of a run apart."""
    return f"{name} {canonical(dict(workload))}" if workload else name


def read_workloads(name: str, given: Any) -> list[Workload]:
    """Check `workloads=`, and copy it with every workload's keys in the same order."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InputError(
            f"{name}: workloads must be a list with a dict for each workload, such as "
            f"[{{'n': 64}}, {{'n': 256}}], not {given!r}."
        )
    listed = enumerate(itertools.islice(given, MAX_WORKLOADS + 1))
    workloads = [_as_workload(item, f"{name}: workloads[{index}]") for index, item in listed]
    if not workloads:
        raise InputError(f"{name}: workloads is empty. Give at least one, or leave it out.")
    require_alike(name, workloads)
    if not workloads[0]:
        raise InputError(f"{name}: workloads[0] has no entries.")
    return [{key: workload[key] for key in workloads[0]} for workload in workloads]


def require_alike(name: str, workloads: Sequence[Workload], knobs: Collection[str] = ()) -> None:
    """Refuse workloads of one name that are too many, repeat, differ in keys or name a knob."""
    if len(workloads) > MAX_WORKLOADS:
        raise InputError(f"{name}: a task has at most {MAX_WORKLOADS:,} workloads.")
    seen: set[str] = set()
    for workload in workloads:
        _require_keys(name, workloads[0], workload)
        if (text := canonical(workload)) in seen:
            raise InputError(
                f"{name}: duplicate workload ({show(workload)}). List each once; one that matters "
                "more can have a greater weight."
            )
        seen.add(text)
    if clashes := [key for key in workloads[0] if key in knobs]:
        raise InputError(
            f"{name}: {clashes[0]!r} is both a knob and a key of the workloads. Rename one: a "
            "knob is chosen by the tuner, and a workload is given."
        )


def _as_workload(given: Any, what: str) -> Workload:
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise InputError(f"{what} must be a dict from names to values, not {given!r}.")
    return cast(Workload, to_json(given, what))


def _require_keys(name: str, first: Workload, workload: Workload) -> None:
    if workload.keys() == first.keys():
        return
    problems = [f"lacks {key!r}" for key in first if key not in workload]
    problems += [f"adds {key!r}" for key in workload if key not in first]
    raise InputError(
        f"{name}: every workload must have the same keys ({', '.join(first) or 'none'}), but "
        f"({show(workload)}) {' and '.join(problems)}."
    )


class Amount:
    """A `weight` or `flops` that varies: a list by workload, an expression or a function."""

    def __init__(self, what: str, given: Any, workloads: Sequence[Workload], *, zero: bool) -> None:
        self._what, self._zero = what, zero
        self._source: Callable[..., Any] | dict[str, Any]
        if isinstance(given, str):
            self._source = expression = Expression(given)
            for name in expression.names:
                if name not in workloads[0]:
                    raise InputError(
                        f"{what} uses {name!r}, which is no entry of a workload."
                        f"{did_you_mean(name, workloads[0])}"
                    )
        elif callable(given):
            self._source = given
        elif len(listed := [*itertools.islice(given, MAX_WORKLOADS + 1)]) == len(workloads):
            self._source = dict(zip(map(canonical, workloads), listed, strict=True))
        else:
            raise InputError(f"{what} has {len(listed)} numbers, for {len(workloads)} workloads.")

    @staticmethod
    def varies(given: Any) -> bool:
        is_list = isinstance(given, Iterable) and not isinstance(given, Mapping | bytes)
        return callable(given) or (is_list and getattr(given, "ndim", 1) != 0)

    def at(self, entries: Entries) -> float | None:
        """None for a workload that a list says nothing of."""
        source, workload = self._source, entries.values
        if isinstance(source, dict):
            if (key := canonical(workload)) not in source:
                return None
            value = source[key]
        else:
            value = evaluate(source, entries, self._what)
        require_amount(f"{self._what} for ({show(workload)})", value, zero=self._zero)
        return float(value)


def evaluate(source: Callable[..., Any], entries: Entries, what: str) -> Any:
    """The value of an expression or a function of entries."""
    try:
        if isinstance(source, Expression):
            return source(entries.values)
        return entries.bind(source, "all")()
    except Exception as error:
        raise InputError(
            f"{what} failed for the workload ({show(entries.values)}): "
            f"{type(error).__name__}: {error}"
        ) from error
