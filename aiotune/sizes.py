"""Amounts of memory, as people write them."""

import numbers
import re

from aiotune.errors import InputError

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_SIZE = re.compile(r"\s*([0-9]{1,18}(?:\.[0-9]{0,18})?)\s*(?:([kmgt])i?)?b?\s*", re.IGNORECASE)
_MOST = 1 << 62


def parse_bytes(name: str, given: object, least: int) -> int:
    """A number of bytes, or text such as `512MB` or `1.5 GiB`. Units are powers of 1,024."""
    amount = float("nan")
    if isinstance(given, numbers.Real) and not isinstance(given, bool):
        amount = float(min(given, _MOST))  # type: ignore[arg-type]
    elif isinstance(given, str) and (match := _SIZE.fullmatch(given)):
        amount = float(match[1]) * _UNITS[(match[2] or "").lower()]
    if not amount >= least:
        raise InputError(
            f"{name} must be at least {show_bytes(least)}, in bytes or with a unit as in '4GB', "
            f"not {given!r}."
        )
    return int(min(amount, _MOST))


def show_bytes(count: int) -> str:
    return f"{count / (1 << 30):.3g} GB" if count >= 1 << 30 else f"{count / (1 << 20):.0f} MB"
