"""Formats numbers, times and users' text for display."""

import re
from collections.abc import Mapping
from typing import Any

from aiotune.core.jsonvalue import show

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape control characters, so that a name or a compiler's output cannot drive a terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def figure(value: float) -> str:
    """Format at least three significant digits, with no exponent for ordinary sizes."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e3), ("us", 1e6)):
        if seconds * scale >= 0.9995:
            return f"{figure(seconds * scale)} {unit}"
    return f"{figure(seconds * 1e9)} ns"


def clock(seconds: float) -> str:
    minutes, second = divmod(round(max(seconds, 0)), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"


def score(cost: float, *, timed: bool, flops: float | None) -> str:
    """Format a cost: as a duration if it is a time, with its GFLOP/s where that is known."""
    if not timed:
        return f"{cost:.6g}"
    if not flops or cost <= 0:
        return duration(cost)
    return f"{duration(cost)} ({figure(flops / cost / 1e9)} GFLOP/s)"


def metric(value: float) -> str:
    """Format a metric, with no exponent for a count such as of bytes."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def metrics(values: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {metric(value)}" for name, value in values.items())


def with_workload(name: str, workload: Mapping[str, Any]) -> str:
    return f"{name} ({show(workload)})" if workload else name


def sort_key(value: Any) -> tuple[int, Any]:
    """Orders JSON values of any type, with numbers by size, as a reader would list them."""
    if isinstance(value, dict):
        return 3, [sort_key(value[key]) for key in sorted(value)]
    if isinstance(value, list):
        return 2, [sort_key(item) for item in value]
    return (0, value) if isinstance(value, int | float) else (1, str(value))


def on_device(name: str, device: str) -> str:
    return f"{name} on {device}" if device else name


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
