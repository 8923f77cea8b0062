"""`Space`, the configs that a task may take, and the checks of a space and of a config."""

import contextlib
import copy
import math
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from random import Random
from typing import Any

from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.jsonvalue import Config, to_json
from aiotune.space.constraint import Activation, Constraint, activations
from aiotune.space.entries import Entries
from aiotune.space.knobs import Condition, Conditional, Knob, Listed, as_knob
from aiotune.space.solver.components import Positions, TooSparse, components, walk

MAX_KNOBS = 1000
MAX_CONSTRAINTS = 1000
PATIENCE = 10.0
"""Seconds spent looking for one more valid config before giving up."""
_MAX_HALVINGS = 16  # After so many ever finer grids, a walk takes the remaining values in order.


class Space:
    """Named knobs, and constraints on them. The product is never listed.

    A constraint may also name the entries of a task's workloads.

    >>> space = Space({"a": [1, 2], "b": range(3)}, where=["a <= b"])
    >>> space.size
    6
    >>> list(space)
    [{'a': 1, 'b': 1}, {'a': 1, 'b': 2}, {'a': 2, 'b': 2}]
    """

    def __init__(
        self, knobs: Mapping[str, Iterable[Any]], where: Condition | Iterable[Condition] = ()
    ) -> None:
        if not isinstance(knobs, Mapping) or not all(isinstance(name, str) for name in knobs):
            raise InputError(f"A space is a dict from knob names to their values, not {knobs!r}.")
        if not knobs:
            raise InputError("The space is empty: it has no knobs.")
        conditions = [where] if isinstance(where, str) or not isinstance(where, Iterable) else where
        conditions = list(conditions)
        if len(knobs) > MAX_KNOBS or len(conditions) > MAX_CONSTRAINTS:
            raise InputError(
                f"A space has at most {MAX_KNOBS} knobs and {MAX_CONSTRAINTS} constraints."
            )
        self.knobs: Mapping[str, Knob] = {name: as_knob(name, knobs[name]) for name in knobs}
        self.constraints: list[Constraint] = [
            *activations(self.knobs),
            *(Constraint(condition, self.knobs) for condition in conditions),
        ]
        _require_constants(self)

    @property
    def size(self) -> int:
        """The size of the product of the knobs, before constraints. Inactive counts as a value."""
        return math.prod(knob.size for knob in self.knobs.values())

    @property
    def continuous(self) -> bool:
        """Whether any knob is a `uniform` or a `log_uniform`."""
        return any(knob.continuous for knob in self.knobs.values())

    def __contains__(self, config: object) -> bool:
        require_known(self)
        return (
            isinstance(config, Mapping)
            and config.keys() == self.knobs.keys()
            and all(config[name] in knob for name, knob in self.knobs.items())
            and all(constraint.holds(config) for constraint in self.constraints)
        )

    def __iter__(self) -> Iterator[Config]:
        """Each valid config once, made as it is asked for. Ranges go from coarse to fine."""
        require_known(self)
        if _false_constant(self) is not None:
            return
        for positions in walk_space(self):
            yield {name: knob.value(positions[name]) for name, knob in self.knobs.items()}

    def __repr__(self) -> str:
        where = ", ".join(constraint.label for constraint in self.constraints)
        return f"Space({self.knobs!r}, where=[{where}])"


def walk_space(space: Space) -> Iterator[Positions]:
    """Every valid point once. Continuous knobs take 3 evenly spaced values, then 5, 9 and more."""
    given: set[tuple[int, ...]] = set()
    finest = max((knob.size for knob in space.knobs.values() if knob.continuous), default=0)
    with contextlib.suppress(TooSparse):  # The valid points may lie between a grid's.
        for halvings in range(1, min(finest.bit_length(), _MAX_HALVINGS + 1)):
            for positions in _walk_grid(space, 2**halvings + 1):
                if (point := tuple(map(positions.__getitem__, space.knobs))) not in given:
                    given.add(point)
                    yield positions
    for positions in walk(components(space.knobs, space.constraints), PATIENCE):
        if not given or tuple(map(positions.__getitem__, space.knobs)) not in given:
            yield positions


def _walk_grid(space: Space, count: int) -> Iterator[Positions]:
    """The valid points at which each continuous knob has one of `count` evenly spaced values."""
    knobs = dict(space.knobs)
    grids = {name: knob.evenly_spaced(count) for name, knob in knobs.items() if knob.continuous}
    for name, grid in grids.items():
        knob = knobs[name]
        listed = Listed(value for value in map(knob.value, grid) if value is not None)
        knobs[name] = (
            Conditional(knob.conditions, listed) if isinstance(knob, Conditional) else listed
        )
    for positions in walk(components(knobs, space.constraints), PATIENCE):
        yield positions | {name: grid[positions[name]] for name, grid in grids.items()}


def as_space(given: Space | Mapping[str, Iterable[Any]]) -> Space:
    return given if isinstance(given, Space) else Space(given)


def bind_space(space: Space, entries: Entries) -> Space:
    """The space of one workload, which may be empty. It is `space` if that names no entry."""
    knobs, entries = space.knobs, entries.without(space.knobs)
    if entries.values:
        constraints = [rule.bind(knobs, entries) for rule in space.constraints]
        if any(rule.entries for rule in constraints):
            space = copy.copy(space)
            space.constraints = constraints
    require_known(space, entries.values)
    return space


def named_entries(space: Space) -> dict[str, Any]:
    """The entries that the constraints of a bound space read."""
    return {name: value for rule in space.constraints for name, value in rule.entries.items()}


def require_known(space: Space, keys: Collection[str] = ()) -> None:
    """Refuse a space that names what is neither a knob nor one of a workload's `keys`."""
    for constraint in space.constraints:
        if constraint.unbound:
            constraint.require_known(space.knobs, keys)


def _false_constant(space: Space) -> Constraint | None:
    """A constraint that names no knob, and does not hold."""
    constants = (rule for rule in space.constraints if not rule.names and not rule.unbound)
    return next((rule for rule in constants if not rule.holds({})), None)


def _require_constants(space: Space) -> None:
    if (constraint := _false_constant(space)) is not None:
        raise InputError(f"The space is unsatisfiable: {constraint.label} is never true.")


def require_satisfiable(space: Space, seconds: float) -> None:
    """Raise if a search of about `seconds` proves the space empty, or finds no sign of a point.

    Naming the constraints takes up to half a second more. A space that is only slow to test, or
    small enough to try in full, is left to the search worker.
    """
    require_known(space)
    _require_constants(space)
    deadline = time.monotonic() + seconds
    rng = Random(0)
    waiting = components(space.knobs, space.constraints)
    # Round robin, so that one hard component does not hide the quick proof in another.
    time_slice = seconds / 16
    while waiting:
        share = time_slice / len(waiting)
        waiting = [part for part in waiting if part.try_draw(rng, share) is None]
        if (time_slice := min(2 * time_slice, deadline - time.monotonic())) <= 0:
            break
    for part in waiting:
        if part.looks_unsatisfiable:
            raise part.too_sparse(seconds)


def require_config(space: Space, given: Any, what: str, *, any_workload: bool = False) -> Config:
    """`given` with its knobs in order. A value may lie outside its knob; a constraint must hold.

    An inactive knob may be left out. With `any_workload`, constraints on entries need not hold.
    """
    if not isinstance(given, Mapping):
        raise InputError(f"{what} is a dict from knob names to values, not {given!r}.")
    config = to_json(given, what)
    for name in config:
        if name not in space.knobs:
            raise InputError(
                f"{what} sets {name!r}, which is not a knob.{did_you_mean(name, space.knobs)}"
            )
    for name, knob in space.knobs.items():
        if isinstance(knob, Conditional):
            config.setdefault(name, None)
    if missing := [name for name in space.knobs if name not in config]:
        raise InputError(f"{what} gives no value for {', '.join(missing)}.")
    for constraint in space.constraints:
        if constraint.unbound or (any_workload and constraint.entries):
            continue
        if not constraint.holds(config):
            raise InputError(f"{what} {_describe_violation(constraint, config)}.")
    return {name: config[name] for name in space.knobs}


def _describe_violation(constraint: Constraint, config: Config) -> str:
    if not isinstance(constraint, Activation):
        return f"breaks the constraint {constraint.label}"
    name, condition = constraint.knob, constraint.condition_label
    if config[name] is None:
        return f"gives no value for {name}, which needs one when {condition}"
    return f"sets {name}, which exists only when {condition}. Leave it out"
