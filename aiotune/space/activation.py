"""The constraints that tie conditional knobs to their conditions."""

import graphlib
from collections.abc import Mapping
from typing import Any

from aiotune.errors import InputError
from aiotune.space.conditional import Conditional
from aiotune.space.constraint import Constraint
from aiotune.space.knobs import Knob


class Activation(Constraint):
    """A knob has a value exactly where all its conditions hold."""

    def __init__(self, name: str, conditions: list[Constraint]) -> None:
        self.knob, self.conditions = name, conditions
        self.test = _ActiveExactlyWhen(name, conditions)
        self.parents = list(dict.fromkeys(read for one in conditions for read in one.names))
        self.names = [*self.parents, name]
        self.guards = []
        self.condition_label = " and ".join(condition.label for condition in conditions)
        self.label = f"{name} existing only when {self.condition_label}"

    def holds(self, config: Mapping[str, Any]) -> bool:
        return bool(self.test(config))


class _ActiveExactlyWhen:
    def __init__(self, name: str, conditions: list[Constraint]) -> None:
        self._name, self._conditions = name, conditions

    def __call__(self, config: Mapping[str, Any]) -> bool:
        for condition in self._conditions:
            if not (condition.applies(config) and condition.holds(config)):
                return config[self._name] is None
        return config[self._name] is not None


def activations(knobs: Mapping[str, Knob]) -> list[Activation]:
    """One for each conditional knob, each after those that its conditions read."""
    found: dict[str, Activation] = {}
    for name, knob in knobs.items():
        if isinstance(knob, Conditional):
            try:
                conditions = [Constraint(condition, knobs) for condition in knob.conditions]
            except InputError as error:
                raise InputError(f"The condition of knob {name!r}: {error}") from None
            found[name] = activation = Activation(name, conditions)
            if name in activation.parents:
                raise InputError(
                    f"The condition of knob {name!r}, {activation.condition_label}, reads {name!r} "
                    "itself. To limit a knob's values, give a constraint in `where`."
                )
    parents = {name: activation.parents for name, activation in found.items()}
    try:
        order = list(graphlib.TopologicalSorter(parents).static_order())
    except graphlib.CycleError as error:
        cycle = ", which depends on ".join(map(repr, error.args[1][-2::-1]))
        raise InputError(
            f"The conditions of knobs form a cycle: {error.args[1][-1]!r} depends on {cycle}."
        ) from None
    return [found[name] for name in order if name in found]
