"""The rival implementations of a `Function`, each with the knobs that it takes."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from aiotune.core.jsonvalue import Config
from aiotune.core.kernel_source import IMPLEMENTATION


@dataclass(frozen=True)
class RivalFunction:
    function: Callable[..., Any]
    knobs: Collection[str]
    optional: Collection[str]
    """The knobs that are left out while they are inactive, as they may be another function's."""


@dataclass(frozen=True)
class RivalFunctions:
    """Called with any config of the task, it calls the function that the config chooses."""

    by_name: Mapping[str, RivalFunction]

    def __call__(self, /, *args: Any, **config: Any) -> Any:
        function, knobs = chosen_function(self, config)
        return function(*args, **knobs)


def chosen_function(
    function: Callable[..., Any], config: Config
) -> tuple[Callable[..., Any], Config]:
    """The user's own function for a config, and its keywords. No timing includes the choice."""
    if not isinstance(function, RivalFunctions):
        return function, config
    rival = function.by_name[config[IMPLEMENTATION]]
    is_passed = (
        name for name in rival.knobs if config[name] is not None or name not in rival.optional
    )
    return rival.function, {name: config[name] for name in is_passed}


def knobs_taken(function: Callable[..., Any], knobs: Collection[str]) -> dict[str, bool]:
    """The knobs that a function takes, each with whether it must be given."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # A built-in may have no signature, and no knobs.
        return {}
    takes_all = any(item.kind is item.VAR_KEYWORD for item in parameters.values())
    return {
        name: name in parameters and parameters[name].default is inspect.Parameter.empty
        for name in knobs
        if name in parameters or (takes_all and name != IMPLEMENTATION)
    }


def own_functions(function: Callable[..., Any]) -> object:
    """The user's function, or a list of them if there are rivals."""
    if isinstance(function, RivalFunctions):
        return [rival.function for rival in function.by_name.values()]
    return function
