"""Configs and workloads are JSON values, so that they outlive the process that made them."""

import json
import math
from collections.abc import Mapping
from typing import Any

from aiotune.core.errors import InputError

Config = dict[str, Any]

MAX_NESTING = 32

_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def canonical(value: Any) -> str:
    """Text that identifies a JSON value. Unlike `==`, it tells `1` from `1.0` and `True`."""
    return _encode(value)


def to_json(value: Any, what: str, _depth: int = 0) -> Any:
    """A copy of `value` as JSON would return it: tuples become lists, NumPy numbers plain ones."""
    if value is None or type(value) in (bool, int, str):
        return value
    if _depth > MAX_NESTING:
        raise InputError(f"{what} is nested more than {MAX_NESTING} deep.")
    if isinstance(value, float):
        if not math.isfinite(value):
            raise InputError(f"{what} holds {value}, which JSON cannot store.")
        return float(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, str):
        return str.__str__(value)  # An enum member's value, not its name.
    if isinstance(value, list | tuple):
        return [to_json(item, what, _depth + 1) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: to_json(item, what, _depth + 1) for key, item in value.items()}
    if hasattr(value, "tolist") and not isinstance(value, type):
        return to_json(value.tolist(), what, _depth + 1)
    raise InputError(
        f"{what} holds {value!r}, which is not a JSON value. Use numbers, strings, booleans, None, "
        "lists, or dicts with string keys; stand in for anything else with its name."
    )


def show(config: Mapping[str, Any]) -> str:
    """A config as people write it: `MR=4, order='ijk'`."""
    return ", ".join(f"{name}={value!r}" for name, value in config.items())
