"""Hands the entries of a workload to the user's functions, by the names of their parameters."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Rest = Literal["nothing", "all", "all if none is named"]
"""Which entries a function's `**` parameter gets."""

_Parameter = inspect.Parameter


@dataclass(frozen=True)
class Entries:
    values: Mapping[str, Any] = field(default_factory=dict)
    overrides: bool = False
    """Whether a parameter that has a default gets its entry too.

    That holds for `workloads=`. With `workload=`, version 0.1 left such a parameter alone.
    """

    def fills(self, parameter: inspect.Parameter) -> bool:
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        wanted = self.overrides or parameter.default is parameter.empty
        return wanted and not variadic and parameter.name in self.values

    def without(self, names: Collection[str]) -> "Entries":
        kept = {name: value for name, value in self.values.items() if name not in names}
        return Entries(kept, self.overrides)

    def overridden(self, function: Callable[..., Any], rest: Rest) -> list[str]:
        """The entries that `function` gets only because these override."""
        ours, plain = (
            bound.entries if isinstance(bound, WithEntries) else {}
            for bound in (self.bind(function, rest), Entries(self.values).bind(function, rest))
        )
        return sorted(ours.keys() - plain.keys())

    def bind(self, function: Callable[..., Any], rest: Rest = "nothing") -> Callable[..., Any]:
        """`function` with the entries that it names. It is returned itself if it names none.

        >>> Entries({"m": 2, "n": 3}).bind(lambda x, n: x * n)(10)
        30
        """
        if not self.values:
            return function
        parameters = _parameters(function, follow_wrapped=self.overrides)
        named = {item.name: self.values[item.name] for item in parameters if self.fills(item)}
        takes_rest = self.overrides and any(item.kind is item.VAR_KEYWORD for item in parameters)
        if takes_rest and rest != "nothing" and (rest == "all" or not named):
            named = dict(self.values)
        if not named:
            return function
        kinds = _Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD
        positional = [item.name for item in parameters if item.kind in kinds]
        return WithEntries(function, named, positional)


@dataclass(frozen=True)
class WithEntries:
    """A function with entries for those of its parameters that a call leaves open."""

    function: Callable[..., Any]
    entries: Mapping[str, Any]
    positional: list[str]
    """The names of the parameters that a call's arguments fill, in order."""

    def open_after(self, count: int) -> dict[str, Any]:
        """The entries that a call with `count` arguments is given."""
        filled = self.positional[:count]
        return {name: value for name, value in self.entries.items() if name not in filled}

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self.function(*args, **self.open_after(len(args)) | keywords)


def _parameters(function: Callable[..., Any], *, follow_wrapped: bool) -> list[inspect.Parameter]:
    try:
        return [*inspect.signature(function, follow_wrapped=follow_wrapped).parameters.values()]
    except (TypeError, ValueError):  # A built-in may have no signature.
        return []
