"""The distance between two workloads: the L1 distance of the logarithms of their sizes."""

import math
import re
from typing import Any

UNLIKE = 1e6  # The distance between values that differ in kind, such as two dtypes.

# Digits after a small letter belong to a name, as in `float32`, but not in `64x56`.
# So do those of a type in capitals, such as `F32`, `FP16`, `BF16`, `INT8` or `FLOAT32`.
_NUMBER = re.compile(r"(?<![a-z0-9])(?<!\b[FI])(?<!FP|BF|NT|AT)[0-9]{1,18}|(?<=[0-9]x)[0-9]{1,18}")


def workload_distance(first: Any, second: Any) -> float:
    """Numbers differ by their ratio, in doublings. So do those in a text such as `64x56x56`."""
    if isinstance(first, dict) and isinstance(second, dict):
        shared = first.keys() & second.keys()
        unshared = len(first.keys() ^ second.keys())
        distances = (workload_distance(first[key], second[key]) for key in sorted(shared))
        return UNLIKE * unshared + sum(distances)
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        return sum(map(workload_distance, first, second))
    if type(first) in (int, float) and type(second) in (int, float):
        if min(first, second) > 0:
            return abs(math.log2(first) - math.log2(second))
        return math.log2(1 + abs(first - second))
    both_text = isinstance(first, str) and isinstance(second, str)
    if both_text and _NUMBER.split(first) == _NUMBER.split(second):
        return workload_distance(_numbers_in(first), _numbers_in(second))
    return 0.0 if first == second else UNLIKE


def shape_and_sizes(workload: Any) -> tuple[str, list[float]]:
    """A workload's numbers, and all the rest of it. Workloads of two shapes are `UNLIKE`."""
    sizes: list[float] = []

    def shape(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: shape(value[key]) for key in sorted(value)}
        if isinstance(value, list):
            return [*map(shape, value)]
        if isinstance(value, str):
            sizes.extend(_numbers_in(value))
            return _NUMBER.sub("#", value)
        if type(value) in (int, float):
            sizes.append(value)
            return 0
        return value

    return repr(shape(workload)), sizes


def _numbers_in(text: str) -> list[int]:
    return [int(number) for number in _NUMBER.findall(text)]
