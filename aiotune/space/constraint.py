"""Constraints: those that the user gives, and those that tie conditional knobs to conditions."""

import graphlib
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.jsonvalue import show
from aiotune.space.entries import Entries
from aiotune.space.expression import BoundExpression, Expression
from aiotune.space.knobs import Condition, Conditional, Knob

_NO_ENTRIES = Entries()


class Constraint:
    """An expression or a function that must hold. It can be tested once its `names` have values."""

    # Fingerprints hash an instance's attributes, so these two are set only where they hold some.
    entries: Mapping[str, Any] = {}
    """The entries of its workload that it reads."""
    unbound: Sequence[str] = ()
    """The names in it that are no knobs, and that no workload has given a value yet."""

    def __init__(
        self,
        given: Condition | Expression,
        knobs: Mapping[str, Knob],
        entries: Entries = _NO_ENTRIES,
    ) -> None:
        self.test: Callable[[Mapping[str, Any]], Any]
        if isinstance(given, str | Expression):
            expression = Expression(given) if isinstance(given, str) else given
            values = entries.values
            if read := {name: values[name] for name in expression.names if name in values}:
                expression, self.entries = BoundExpression(expression, read), read
            self.test = expression
            self.names, self.label = expression.names, repr(expression.text)
            named = self.names
        elif callable(given):
            self.test = call = Call(given, knobs, entries)
            self.names, self.label = call.names, call.label
            if call.entries:
                self.entries = call.entries
            named = call.named
        else:
            raise InputError(
                f"A constraint is a string, such as 'a <= b', or a function, not {given!r}."
            )
        if unbound := [name for name in self.names if name not in knobs]:
            self.unbound, self.names = unbound, [name for name in self.names if name in knobs]
        self.guards = [name for name in named if isinstance(knobs.get(name), Conditional)]
        """The conditional knobs that must be active for the constraint to apply."""

    @property
    def given(self) -> Condition:
        """The expression's text or the function, as the user wrote it."""
        assert isinstance(self.test, Expression | Call)
        return self.test.text if isinstance(self.test, Expression) else self.test.function

    def bind(self, knobs: Mapping[str, Knob], entries: Entries) -> "Constraint":
        """This constraint for one workload."""
        test = self.test.unbound if isinstance(self.test, BoundExpression) else self.test
        bound = Constraint(test.function if isinstance(test, Call) else test, knobs, entries)
        return bound if bound.entries or self.entries else self

    def require_known(self, knobs: Collection[str], keys: Collection[str] = ()) -> None:
        """Refuse a name that is neither one of `knobs` nor one of a workload's `keys`."""
        for name in (name for name in self.unbound if name not in keys):
            known = f"The knobs are {', '.join(knobs)}"
            known += f", and the workload's entries are {', '.join(keys)}" if keys else ""
            raise InputError(
                f"Constraint {self.label} uses {name!r}, which is not a knob."
                f"{did_you_mean(name, [*knobs, *keys])} {known}."
            )

    def applies(self, config: Mapping[str, Any]) -> bool:
        return all(config[name] is not None for name in self.guards)

    def holds(self, config: Mapping[str, Any]) -> bool:
        """Whether `config`, which need only have this constraint's knobs, passes."""
        if self.guards and not self.applies(config):
            return True
        try:
            verdict = self.test(config)
            if verdict is None and isinstance(self.test, Call):
                raise TypeError("it returned None, not True or False")
            return bool(verdict)
        except ZeroDivisionError:
            return False  # `n % tile == 0` is not true of a tile of 0.
        except Exception as error:
            values = show({**{name: config[name] for name in self.names}, **self.entries})
            where = f" at {values}" if values else ""
            raise InputError(
                f"Constraint {self.label} failed{where}: {type(error).__name__}: {error}"
            ) from error


class Call:
    """Calls a constraint's function with the knobs and the entries that its parameters name."""

    entries: Mapping[str, Any] = {}

    def __init__(
        self, function: Callable[..., Any], knobs: Collection[str], entries: Entries
    ) -> None:
        self.function = function
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            raise InputError(f"Constraint {function!r} does not name its parameters.") from None
        if read := {
            item.name: entries.values[item.name] for item in parameters if entries.fills(item)
        }:
            self.entries = read
        named = [
            parameter
            for parameter in parameters
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            and (
                parameter.name in knobs
                or parameter.name in read
                or parameter.default is parameter.empty
            )
        ]
        self.named = [item.name for item in named]
        self._positional = [item.name for item in named if item.kind is item.POSITIONAL_ONLY]
        self._keywords = [item.name for item in named if item.kind is not item.POSITIONAL_ONLY]
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            self._keywords += [name for name in knobs if name not in self._keywords]
            self._keywords = [name for name in self._keywords if name not in self._positional]
        passed = self._positional + self._keywords
        self.names = [name for name in passed if name not in read]
        title = getattr(function, "__name__", type(function).__name__).strip("<>")
        self.label = f"{title}({', '.join(passed)})"
        if code := getattr(function, "__code__", None):
            self.label += f" on line {code.co_firstlineno}"

    def __call__(self, config: Mapping[str, Any]) -> Any:
        return self.pass_to(self.function, config)

    def pass_to(self, function: Callable[..., Any], config: Mapping[str, Any]) -> Any:
        if self.entries:
            config = {**config, **self.entries}
        return function(
            *[config[name] for name in self._positional],
            **{name: config[name] for name in self._keywords},
        )


class Activation(Constraint):
    """The constraint that a conditional knob has a value exactly where all its conditions hold."""

    def __init__(self, name: str, conditions: list[Constraint]) -> None:
        self.knob, self.conditions = name, conditions
        self.test = _ActiveExactlyWhen(name, conditions)
        self.parents = list(dict.fromkeys(read for test in conditions for read in test.names))
        self.names = [*self.parents, name]
        self.guards = []
        self.condition_label = " and ".join(condition.label for condition in conditions)
        self.label = f"{name} existing only when {self.condition_label}"
        if read := {key: value for test in conditions for key, value in test.entries.items()}:
            self.entries = read
        if unbound := [name for test in conditions for name in test.unbound]:
            self.unbound = unbound

    def bind(self, knobs: Mapping[str, Knob], entries: Entries) -> "Activation":
        conditions = [condition.bind(knobs, entries) for condition in self.conditions]
        return self if conditions == self.conditions else Activation(self.knob, conditions)

    def require_known(self, knobs: Collection[str], keys: Collection[str] = ()) -> None:
        try:
            for condition in self.conditions:
                condition.require_known(knobs, keys)
        except InputError as error:
            raise InputError(f"The condition of knob {self.knob!r}: {error}") from None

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
    """Each conditional knob's `Activation`, after those of the knobs that its conditions read."""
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
