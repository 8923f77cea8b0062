"""A task's `around=`: what may be given for it, and what of it goes into a plan."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from aiotune.core.advice import advice
from aiotune.core.errors import InputError, did_you_mean
from aiotune.process.payload import Payload
from aiotune.space.entries import Entries
from aiotune.tasks.around_holder import AroundHolder
from aiotune.tasks.command.around import AroundCommands


def read_around(given: Any, knobs: Collection[str], entries: Entries) -> Callable[..., Any]:
    """Refuse what could give no context manager for a config."""
    if isinstance(given, Mapping):
        return AroundCommands.read(given, [*knobs, *entries.values])
    is_manager = hasattr(type(given), "__enter__") or hasattr(type(given), "__aenter__")
    if is_manager or not callable(given):
        commands = "a table of the commands setup and teardown"
        function = "a function that takes knobs and returns a context manager, or a dict of the "
        kinds = advice(f"{function}commands setup and teardown", commands)
        raise InputError(f"around must be {kinds}, not {given!r}.")
    if inspect.isgeneratorfunction(given) or inspect.isasyncgenfunction(given):
        kind = "async" if inspect.isasyncgenfunction(given) else ""
        raise InputError(
            f"around is a generator. Decorate it with contextlib.{kind}contextmanager."
        )
    for item in _parameters(given):
        is_variadic = item.kind in (item.VAR_POSITIONAL, item.VAR_KEYWORD)
        is_needed = item.default is item.empty and not is_variadic
        if is_needed and item.name not in knobs and not entries.fills(item):
            hint = did_you_mean(item.name, knobs)
            raise InputError(f"around takes {item.name!r}, which is no knob.{hint}")
    function_of_knobs: Callable[..., Any] = given
    return function_of_knobs


def bind_around(around: Callable[..., Any], entries: Entries) -> Callable[..., Any]:
    if isinstance(around, AroundCommands):
        return dataclasses.replace(around, entries=entries.values)
    return entries.bind(around, "all if none is named")


def around_payload(around: Callable[..., Any], knobs: Collection[str], entries: Entries) -> Payload:
    """The function gets the knobs that it names, or all of them if it takes `**`."""
    parameters = _parameters(around)
    takes_all = any(item.kind is item.VAR_KEYWORD for item in parameters)
    named = [item.name for item in parameters if item.name in knobs]
    bound = bind_around(around, entries)
    return Payload.of(AroundHolder(bound, None if takes_all else named), "around")


def around_identity(around: Callable[..., Any], entries: Entries) -> object:
    """The value whose digest goes into the fingerprint."""
    return around.identity() if isinstance(around, AroundCommands) else bind_around(around, entries)


def around_texts(around: object) -> list[str]:
    """The words of its commands, which may hold placeholders."""
    return around.texts if isinstance(around, AroundCommands) else []


def around_scripts(task: object) -> list[Path]:
    """The files that a cluster's workers need for the commands of a task's `around`."""
    around = getattr(task, "_around", None)
    return around.scripts() if isinstance(around, AroundCommands) else []


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return [*inspect.signature(function).parameters.values()]
    except (TypeError, ValueError):  # A built-in may have no signature.
        return [inspect.Parameter("config", inspect.Parameter.VAR_KEYWORD)]
