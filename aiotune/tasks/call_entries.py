"""Finds a workload's entries among the arguments of a call."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from aiotune.core.entry_match import match_entries
from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import canonical, show
from aiotune.measure.arg_roles import InOut, is_out
from aiotune.tasks.checked_task import CheckedTask
from aiotune.tasks.workloads import Workload

_EXAMPLES_SECONDS = 0.5  # After this long, only the workloads that must be are looked at.

_Task = TypeVar("_Task", bound=CheckedTask)


class Place(NamedTuple):
    """One fact about one argument: its `value`, `size`, `length`, `dtype` or `shape`, or a side."""

    argument: int
    fact: str | int

    def read(self, value: Any) -> Any:
        match self.fact:
            case int(axis):
                return value.shape[axis]
            case "value":
                return tuple(value) if isinstance(value, list) else value
            case "shape":
                return tuple(value.shape)
            case "size":
                return int(np.prod(value.shape))
            case "length":
                return len(value)
        return str(value.dtype).removeprefix("torch.")


def example_arguments(members: Sequence[_Task]) -> Iterator[tuple[_Task, Sequence[Any]]]:
    """Members with their arguments: enough for each entry to vary, and more while that is quick.

    A member whose `args` fails is left out, since a run reports that for its workload alone.
    """
    ordered = sorted(members, key=lambda member: -len({*map(canonical, member.workload.values())}))
    first = ordered[0].workload
    others = (next((m for m in ordered if m.workload[key] != first[key]), None) for key in first)
    needed = dict.fromkeys([ordered[0], *filter(None, others)])
    deadline = time.monotonic() + _EXAMPLES_SECONDS
    for member in needed | dict.fromkeys(ordered):
        if member not in needed and time.monotonic() > deadline:
            return
        try:
            args = member._bound_args
            args = tuple(args(np.random.default_rng(0)) if callable(args) else args)
        except Exception:
            continue
        yield member, args


class CallEntries:
    """Reads a workload from a call, as the tuned workloads could be read from their arguments."""

    def __init__(self, members: Sequence[CheckedTask], names: Sequence[str]) -> None:
        """`names` are those of the parameters, if they are known."""
        self._name, self._example = members[0].name, members[0].workload
        examples = [
            (_scalars(member.workload), _facts(args), [*map(is_out, args)])
            for member, args in example_arguments(members)
        ]
        if not examples:
            raise InputError(f"{self._name}: args fails for its workloads, as tuning will show.")
        self.is_out = examples[0][2]
        flat = [_scalars(member.workload) for member in members]
        paths = [path for path in flat[0] if all(path in each for each in flat)]
        # Numbers come before shapes, and inputs before the outputs that a call may leave out.
        places = sorted(examples[0][1], key=lambda p: (self.is_out[p.argument], p.fact != "value"))
        found = match_entries(
            {path: [entries[path] for entries, _, _ in examples] for path in paths},
            {place: [facts.get(place, ...) for _, facts, _ in examples] for place in places},
            {Place(at, "value"): name for at, name in enumerate(names)},
        )
        self._places: dict[str, Place] = {}
        for key, value in self._example.items():
            parts = [key] if key in found else [*_scalars({key: value})][1:] or [key]
            self._places |= {path: found[path] for path in parts if path in found}
            fixed = [path for path in parts if path not in found]
            lengths = {len(_scalars({key: member.workload[key]})) for member in members}
            varies = any(each.get(path, ...) != flat[0][path] for path in fixed for each in flat)
            if varies or (key not in found and len(lengths) > 1):
                raise InputError(
                    f"{self._name}: the entry {key!r} cannot be known from a call, since no "
                    "argument, nor its shape, size or dtype, equals it in every workload. Pass it "
                    "as an argument, or call task.tuned(dispatch.get(workload)) on a task with "
                    "that one workload."
                )

    def values(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """What tells one call's workload from another's. An output that is left out is None."""
        try:
            values = tuple([place.read(args[place.argument]) for place in self._places.values()])
            hash(values)
        except (AttributeError, LookupError, TypeError):
            raise self._unreadable() from None
        return values

    def workload(self, values: Sequence[Any]) -> Workload:
        read = dict(zip(self._places, values, strict=True))

        def entry(path: str, example: Any) -> Any:
            if path not in read and isinstance(example, list):
                return [entry(f"{path}[{at}]", item) for at, item in enumerate(example)]
            value = read.get(path, example)
            value = value.item() if isinstance(value, np.generic) else value
            if isinstance(example, int | float) and not isinstance(value, int | float):
                raise self._unreadable()
            if isinstance(example, bool | float) and type(value) is int:
                return type(example)(value)
            return [*value] if isinstance(value, tuple) else value

        return {key: entry(key, example) for key, example in self._example.items()}

    def _unreadable(self) -> InputError:
        where = {path: _describe(place) for path, place in self._places.items()}
        listed = ", ".join(f"{path} from {text}" for path, text in where.items())
        return InputError(
            f"{self._name} cannot read its workload from these arguments. It takes {listed}, as "
            f"for ({show(self._example)})."
        )


def _describe(place: Place) -> str:
    argument = f"args[{place.argument}]"
    if isinstance(place.fact, int):
        return f"{argument}.shape[{place.fact}]"
    return argument if place.fact == "value" else f"the {place.fact} of {argument}"


def _scalars(workload: Mapping[str, Any]) -> dict[str, Any]:
    """Each entry, and after a list each of its items too, under a name such as `shape[0]`."""
    found = {}
    for key, value in workload.items():
        found[key] = tuple(value) if isinstance(value, list) else value
        if isinstance(value, list):
            found |= {f"{key}[{at}]": item for at, item in enumerate(value)}
    return found


def _facts(args: Sequence[Any]) -> dict[Place, Any]:
    found: dict[Place, Any] = {}
    for at, arg in enumerate(args):
        value = arg.array if isinstance(arg, InOut) else arg
        facts: list[str | int] = []
        if isinstance(value, int | float | str | np.number | np.bool_ | None):
            facts = ["value", *(["length"] if isinstance(value, str) else [])]
            value = value.item() if isinstance(value, np.generic) else value
        elif hasattr(value, "shape") and hasattr(value, "dtype"):
            facts = [*range(len(value.shape)), "size", "shape", "dtype"]
        elif isinstance(value, list | tuple) and all(type(item) is int for item in value):
            facts = ["value", "length"]
        elif hasattr(value, "__len__"):
            facts = ["length"]
        found |= {Place(at, fact): Place(at, fact).read(value) for fact in facts}
    return found
