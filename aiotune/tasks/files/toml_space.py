"""Reads a TOML task's `space` and `where`, with the knobs of each of its rival implementations."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from aiotune.core.errors import did_you_mean
from aiotune.core.kernel_source import IMPLEMENTATION
from aiotune.space.knobs import Knob, Listed, when
from aiotune.space.space import Space
from aiotune.tasks.files.located_value import LocatedError, LocatedTable, LocatedValue
from aiotune.tasks.files.task_file import make_space, read_knob, with_constants
from aiotune.tasks.rivals import SplitSpace, given_constraints

_NEVER_KNOBS = ("where", "default", "reference", "workload", "check_args")
"""Keys of a task that are easily written below `[space]` by mistake."""


class SpaceReader:
    """`names` are the task's implementations. A table under one's name holds its own knobs.

    `task_keys` may name knobs too, but one that is no valid knob is probably misplaced.
    """

    def __init__(
        self,
        keys: LocatedTable,
        names: Sequence[str],
        workload: Mapping[str, Any],
        entries: Collection[str],
        task_keys: Collection[str],
    ) -> None:
        self._keys, self._names = keys, names
        listed = {} if names and "space" not in keys else keys["space"].table()
        own = [name for name in names if name in listed]
        for name, entry in listed.items() if names else ():
            if name not in own and isinstance(entry.value, dict) and "values" not in entry.value:
                raise entry.error(
                    f"{name} is neither an implementation nor a knob with values."
                    f"{did_you_mean(name, names)}"
                )
        self._tables: dict[str | None, Mapping[str, LocatedValue]] = {
            None: {name: entry for name, entry in listed.items() if name not in own},
            **{name: listed[name].table() for name in own},
        }
        self._values = {
            owner: {
                name: _knob(name, entry, workload, entries, is_task_key=name in task_keys)
                for name, entry in table.items()
            }
            for owner, table in self._tables.items()
        }

    def read(
        self, constants: Mapping[str, Any], entries: Collection[str]
    ) -> tuple[Space | SplitSpace, Space]:
        """Returns the task's `space`, and a space with every knob that it has anywhere.

        `constants` are written into the conditions. `entries` stay there, as names.
        """
        every_name = {name for table in self._tables.values() for name in table}
        constants = {name: value for name, value in constants.items() if name not in every_name}
        parts = {owner: self._with_conditions(owner, constants) for owner in self._tables}
        knobs: dict[str, Knob] = {IMPLEMENTATION: Listed(self._names)} if self._names else {}
        knobs |= {name: knob for part in parts.values() for name, knob in part.items()}
        entry = self._keys.get("space", self._keys.entry)
        whole = make_space(entry, knobs, self._keys.items_of("where"), constants, entries)
        if not self._names:
            return whole, whole
        own = {owner: Space(part) for owner, part in parts.items() if owner is not None and part}
        return SplitSpace(parts[None], given_constraints(whole), own), whole

    def _with_conditions(self, owner: str | None, constants: Mapping[str, Any]) -> dict[str, Knob]:
        knobs = dict(self._values[owner])
        for name, entry in self._tables[owner].items():
            if isinstance(entry.value, dict) and "when" in (parts := entry.table()):
                with entry.locate_errors():
                    knobs[name] = when(with_constants(parts["when"], constants), knobs[name])
        return knobs


def _knob(
    name: str,
    entry: LocatedValue,
    workload: Mapping[str, Any],
    entries: Collection[str],
    *,
    is_task_key: bool,
) -> Knob:
    """A knob's values, without its condition."""
    if name in _NEVER_KNOBS or (name == "workloads" and "{" in str(entry.value)):
        raise entry.error(f"here {name} would be a knob. Move it above the heading of the space.")
    values = entry.table(["values", "when"])["values"] if isinstance(entry.value, dict) else entry
    try:
        return read_knob(name, values, workload)
    except LocatedError as error:
        if is_task_key and values is entry:
            advice = f"If it is the task's {name}, move it above the heading of the space instead."
            raise LocatedError(f"{error} {advice}") from None
        if not any(f"{key!r} stands for nothing" in str(error) for key in entries):
            raise
        raise values.error(
            f"the values of {name} cannot use an entry, since all workloads share them. List "
            f'every value, and limit them in `where`, as in "n % {name} == 0".'
        ) from None
