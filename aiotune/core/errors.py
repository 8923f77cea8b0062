"""The exception tree, and checks of options. A failing candidate is a `Trial`, not an exception."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathlib import Path


class AiotuneError(Exception):
    """The base of every exception that aiotune defines."""


class InputError(AiotuneError, ValueError):
    """A space, task, option or file cannot be used as given."""


class TuningError(AiotuneError):
    """No task has a working candidate, or the search could not go on."""


class EngineBusy(AiotuneError):
    """An `Engine` has as many runs under way and queued as it takes. Try again later."""


class InvalidConfig(AiotuneError):
    """Raise this from a `Function` or an `Objective` to give its config the status `invalid`."""


def first_leaf(error: BaseException) -> BaseException:
    """The first exception in a nested group. One report of a shared fault is enough."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no choice is close."""
    import difflib

    by_casefold = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(word.casefold(), by_casefold, n=1)
    return f" Did you mean {by_casefold[close[0]]!r}?" if close else ""


def missing_file(path: "Path") -> InputError:
    siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    return InputError(f"{path} does not exist.{did_you_mean(path.name, siblings)}")


def require_count(name: str, value: object, minimum: int) -> None:
    """Refuse an option that is not a whole number of at least `minimum`."""
    import numbers

    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def require_amount(name: str, value: object, *, zero: bool = False) -> None:
    """Refuse an option that is not a finite, positive number (or zero, where that is allowed)."""
    import numbers

    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        amount = float(value)
        if 0 < amount < float("inf") or (zero and amount == 0):
            return
    bound = "zero or more" if zero else "above zero"
    raise InputError(f"{name} must be a finite number, {bound}, not {value!r}.")
