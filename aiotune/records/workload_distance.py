"""How alike two workloads are."""

import math
import re
from typing import Any

UNLIKE = 1e6
"""The distance between values that differ in kind, such as two dtypes."""

# Digits after a small letter belong to a name, as in `float32`; but not in `64x56`.
_NUMBER = re.compile(r"(?<![a-z0-9])(?<!\b[FI])(?<!FP|BF|NT|AT)[0-9]{1,18}|(?<=[0-9]x)[0-9]{1,18}")


def workload_distance(one: Any, other: Any) -> float:
    """Numbers differ by their ratio, in doublings. So do those in a text such as `64x56x56`."""
    if isinstance(one, dict) and isinstance(other, dict):
        shared = one.keys() & other.keys()
        lone = len(one.keys() ^ other.keys())
        return UNLIKE * lone + sum(
            workload_distance(one[key], other[key]) for key in sorted(shared)
        )
    if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        return sum(map(workload_distance, one, other))
    if type(one) in (int, float) and type(other) in (int, float):
        if min(one, other) > 0:
            return abs(math.log2(one) - math.log2(other))
        return math.log2(1 + abs(one - other))
    if isinstance(one, str) and isinstance(other, str) and _frame(one) == _frame(other):
        return workload_distance(
            *([int(n) for n in _NUMBER.findall(text)] for text in (one, other))
        )
    return 0.0 if one == other else UNLIKE


def _frame(text: str) -> list[str]:
    return _NUMBER.split(text)
