"""Rival implementations of one kernel: their joint space, and which of their records still hold.

The knob `implementation` chooses one. A knob that only some of them have is None for the others,
so that it does not multiply their configs.
"""

import copy
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.kernel_source import IMPLEMENTATION
from aiotune.space.constraint import Activation, Constraint
from aiotune.space.knobs import Condition, Conditional, Knob, Listed, as_knob
from aiotune.space.solver.components import TooSparse
from aiotune.space.space import Space
from aiotune.tasks.fingerprint import digest

MAX_IMPLEMENTATIONS = 100
# Of a knob whose values differ by implementation. A constraint lists them.
_MAX_MERGED_VALUES = 256
_READ_KNOBS = "objective", "objectives", "limits", "metrics", "around"
_PART = f"{IMPLEMENTATION} "  # Starts the name of each one's part of a fingerprint.

_Value = TypeVar("_Value")
ForEach: TypeAlias = _Value | Mapping[str, _Value]
"""One value for all implementations, or a value for each."""
RivalSpace = Space | Mapping[str, Any] | None
Reads = Callable[[str, Mapping[str, Knob]], Collection[str]]
"""Takes an implementation's name and some knobs, and gives those that its code names."""


class SplitSpace(NamedTuple):
    common: dict[str, Knob]
    where: list[Condition]
    own: dict[str, Space]
    """The implementations' own spaces."""


class Rivals:
    """`space` maps a knob to its values, or an implementation to a space of its own.

    A knob that is in no implementation's own space belongs to those whose code names it; or to all,
    if none does, or if the task's `options` read it.
    """

    def __init__(
        self,
        task: str,
        given: Mapping[Any, Any],
        space: RivalSpace | SplitSpace,
        reads: Reads,
        options: Mapping[str, Any],
    ) -> None:
        self._task, self.names = task, read_names(task, given)
        self.attributes: dict[str, dict[str, Any]] = {}
        """By implementation, the attributes that a task with it alone would have."""
        split = space if isinstance(space, SplitSpace) else self._split(space)
        common, where, own = dict(split.common), [*split.where], split.own
        chooser = common.pop(IMPLEMENTATION, Listed(self.names))
        for name in chooser:
            self.require_known(name, "The space")
        self.owners = self._owners(common, reads, options)
        """By knob, the implementations that have it."""
        knobs = dict(common)
        for name in dict.fromkeys(name for part in own.values() for name in part.knobs):
            if name in (*common, IMPLEMENTATION):
                raise InputError(
                    f"{task}: {name!r} is both an implementation's own knob and a common one."
                )
            versions = {
                owner: part.knobs[name] for owner, part in own.items() if name in part.knobs
            }
            self.owners[name], knobs[name] = [*versions], self._merged(name, versions, where)
        for owner, part in own.items():
            where += (_only_for(owner, rule) for rule in given_constraints(part))
        for name, knob in knobs.items():
            knobs[name] = self._confined(name, knob, where)
        self.space = Space({IMPLEMENTATION: chooser, **knobs}, where)

    def require_known(self, name: Any, what: str) -> str:
        if name not in self.names:
            raise InputError(
                f"{self._task}: {what} names the implementation {name!r}, but there are only "
                f"{', '.join(self.names)}.{did_you_mean(str(name), self.names)}"
            )
        return str(name)

    def complete(self, given: Any, what: str) -> Any:
        """A config with None for each knob that its implementation lacks, given or not."""
        if not isinstance(given, Mapping) or (IMPLEMENTATION not in given and self.names[1:]):
            return given  # `require_config` refuses it.
        chosen = self.require_known(given.get(IMPLEMENTATION, self.names[0]), what)
        lacked = {name: None for name, owners in self.owners.items() if chosen not in owners}
        return {**given, IMPLEMENTATION: chosen, **lacked}

    def _split(self, space: RivalSpace) -> SplitSpace:
        if isinstance(space, Space):
            return SplitSpace(dict(space.knobs), given_constraints(space), {})
        if not isinstance(space, Mapping | None):
            raise InputError(f"A space is a dict from knob names to their values, not {space!r}.")
        common, own = {}, {}
        for name, values in (space or {}).items():
            if not isinstance(values, Mapping | Space):
                common[name] = as_knob(name, values)
            elif self.require_known(name, "The space") and values:
                own[name] = values if isinstance(values, Space) else Space(values)
        return SplitSpace(common, [], own)

    def _owners(
        self, knobs: Mapping[str, Knob], reads: Reads, options: Mapping[str, Any]
    ) -> dict[str, list[str]]:
        read = {name: {*reads(name, knobs)} for name in self.names}
        parents = {name: _condition_names(knob, knobs) for name, knob in knobs.items()}
        self.chosen_by_user = {name for name in knobs if IMPLEMENTATION in parents[name]}
        """The knobs whose own conditions name the implementation."""
        in_options = names_in([options.get(keyword) for keyword in _READ_KNOBS]) & knobs.keys()
        self.read_elsewhere = in_options.union(*parents.values())
        """The knobs that have an effect even if no implementation's code names them."""
        unread = knobs.keys() - self.read_elsewhere.union(*read.values())
        for_all = self.chosen_by_user | in_options | unread
        for names in read.values():
            pending = [*names, *for_all]
            while pending:  # A knob is of no use without those that its conditions read.
                names.add(name := pending.pop())
                pending += (parents.get(name, set()) & knobs.keys()) - names
        return {knob: [name for name in self.names if knob in read[name]] for knob in knobs}

    def _merged(self, name: str, versions: Mapping[str, Knob], where: list[Condition]) -> Knob:
        """One knob with the values that any implementation gives it, and limits for each."""
        if len({*map(repr, knobs := [*versions.values()])}) == 1:
            return knobs[0]
        if any(isinstance(k, Conditional) or k.size > _MAX_MERGED_VALUES for k in knobs):
            raise InputError(
                f"{self._task}: {' and '.join(versions)} give the knob {name!r} different values, "
                f"which must then be plain lists of at most {_MAX_MERGED_VALUES}. Rename one."
            )
        where += (_only_for(owner, f"{name} in {[*knob]!r}") for owner, knob in versions.items())
        values = [value for knob in knobs for value in knob]
        are_numbers = all(isinstance(value, int | float) for value in values)
        return Listed(sorted(values) if are_numbers else values)

    def _confined(self, name: str, knob: Knob, where: list[Condition]) -> Knob:
        """The knob, as None for the implementations that lack it."""
        if len(owners := self.owners[name]) == len(self.names):
            return knob
        has_it = f"{IMPLEMENTATION} " + (f"in {owners!r}" if owners[1:] else f"== {owners[0]!r}")
        if isinstance(knob, Conditional):
            return Conditional((has_it, *knob.conditions), knob.inner)
        if None not in knob:
            return Conditional((has_it,), knob)
        where.append(f"{has_it} or {name} == None")  # A conditional knob cannot list None.
        return knob


def read_names(task: str, given: Mapping[Any, Any]) -> list[str]:
    if not 1 <= len(given) <= MAX_IMPLEMENTATIONS:
        raise InputError(
            f"{task}: give from 1 to {MAX_IMPLEMENTATIONS} implementations, not {len(given)}."
        )
    for name in given:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise InputError(f"{task}: an implementation's name must be text, not {name!r}.")
    return [*given]


def kernel_keywords(
    source: Any,
    function: Any,
    space: RivalSpace,
    others: Mapping[str, Any],
    options: Mapping[str, Any],
) -> dict[Any, dict[str, Any]]:
    """Each implementation's keywords by its name; or by None, for a kernel that has no rivals.

    A keyword that is a dict has a value for each. An implementation that it leaves out gets None.
    """
    keywords = {"source": source, "function": function, **others}
    named = next((part for part in (source, function) if isinstance(part, Mapping)), None)
    if named is None:
        # Every space needs a knob, so a kernel without any is its own implementation.
        return {function if space is None and isinstance(function, str) else None: keywords}
    task = options.get("name") or (function if isinstance(function, str) else "The task")
    names = read_names(task, named)
    for keyword, value in keywords.items():
        for name in value.keys() - names if isinstance(value, Mapping) else ():
            raise InputError(
                f"{task}: {keyword} has a value for {name!r}, which is no implementation."
                f"{did_you_mean(str(name), names)}"
            )
    return {
        name: {
            keyword: value.get(name) if isinstance(value, Mapping) else value
            for keyword, value in keywords.items()
        }
        for name in names
    }


def first_config(space: Space, implementation: str | None = None) -> Config | None:
    """The first valid config; or the first of one implementation, even one that is not searched."""
    if implementation is not None:
        space = copy.copy(space)
        space.knobs = {**space.knobs, IMPLEMENTATION: Listed([implementation])}
    try:
        return next(iter(space), None)
    except TooSparse:
        return None


def joint_fingerprint(parts: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """`parts` has, by implementation, the digests of all that is its own."""
    digests = {_PART + name: digest(canonical(dict(own))) for name, own in parts.items()}
    return {"source": digest(sorted(digests.items())), **digests}


def part_of(fingerprint: Mapping[str, str], config: Config) -> str | None:
    """The digest of a config's implementation, if the fingerprint has one."""
    return fingerprint.get(f"{_PART}{config.get(IMPLEMENTATION)}")


def carried_config(
    config: Config, then: Mapping[str, str], now: Mapping[str, str], knobs: Collection[str]
) -> Config | None:
    """A config recorded under `then`, as it is written now. None if its implementation has changed.

    Other implementations may have come or gone with their knobs, which are None for this one.
    """
    if (part := part_of(then, config)) != part_of(now, config):
        return None
    if part is None:
        return config
    active = {name: value for name, value in config.items() if value is not None}
    return dict.fromkeys(knobs) | active


def common_parts(fingerprint: Mapping[str, str]) -> dict[str, str]:
    """A fingerprint without the parts that are the implementations' own, if it has any."""
    common = {part: value for part, value in fingerprint.items() if not part.startswith(_PART)}
    if len(common) < len(fingerprint):
        common["source"] = _PART
    return common


def given_constraints(space: Space) -> list[Condition]:
    return [rule.given for rule in space.constraints if not isinstance(rule, Activation)]


def _condition_names(knob: Knob, knobs: Mapping[str, Knob]) -> set[str]:
    conditions = knob.conditions if isinstance(knob, Conditional) else ()
    rules = [Constraint(condition, knobs) for condition in conditions]
    return {name for rule in rules for name in (*rule.names, *rule.unbound)}


def names_in(given: Any) -> set[str]:
    """The words in the texts, and the parameters of the functions, that a keyword's value holds."""
    if isinstance(given, Mapping):
        return names_in([*given, *given.values()])
    if isinstance(given, list | tuple):
        return {name for item in given for name in names_in(item)}
    if isinstance(given, str):
        return {*re.findall(r"\w+", given)}
    try:
        return {*inspect.signature(given).parameters}
    except (TypeError, ValueError):
        return set()


def _only_for(implementation: str, rule: Condition) -> Condition:
    if isinstance(rule, str):
        return f"{IMPLEMENTATION} != {implementation!r} or ({rule}{chr(10) * ('#' in rule)})"
    return _OnlyFor(implementation, rule)


class _OnlyFor:
    """A constraint's function, which every other implementation passes."""

    def __init__(self, implementation: str, function: Callable[..., Any]) -> None:
        self._implementation, self._function = implementation, function
        self.__name__ = getattr(function, "__name__", type(function).__name__)

    @property
    def __signature__(self) -> inspect.Signature:
        own = inspect.signature(self._function).parameters
        chooser = inspect.Parameter(IMPLEMENTATION, inspect.Parameter.POSITIONAL_ONLY)
        return inspect.Signature([chooser, *(own[name] for name in own if name != IMPLEMENTATION)])

    def __call__(self, implementation: str, /, *args: Any, **knobs: Any) -> Any:
        if implementation != self._implementation:
            return True
        if IMPLEMENTATION in inspect.signature(self._function).parameters:
            knobs[IMPLEMENTATION] = implementation
        return self._function(*args, **knobs)
