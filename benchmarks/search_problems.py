"""Standard test problems for black-box optimisation. Every objective is minimised.

A knob is a list of choices, or a `Range`. Nothing here uses aiotune.
"""

import csv
import functools
import gzip
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Range(NamedTuple):
    lo: float
    hi: float
    integer: bool = False


@dataclass(frozen=True)
class Problem:
    knobs: dict
    function: Callable
    """From the knobs' values, in order, to a loss or a list of losses."""
    optimum: float | None = None
    reference: tuple[float, ...] = ()
    """With several objectives, the point from which hypervolume is measured."""


def ranges(count, lo, hi):
    return {f"x{axis}": Range(lo, hi) for axis in range(count)}


def branin(x, y):
    valley = y - 5.1 / (4 * math.pi**2) * x**2 + 5 / math.pi * x - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x) + 10


def hartmann6(*x):
    widths = [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
    centres = [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
    distances = (widths * (x - np.array(centres) / 1e4) ** 2).sum(axis=1)
    return -float(np.exp(-distances) @ [1, 1.2, 3, 3.2])


def ackley(*x):
    x = np.array(x)
    funnel, ripples = -0.2 * np.sqrt(np.mean(x**2)), np.mean(np.cos(math.tau * x))
    return 20 + math.e - 20 * math.exp(funnel) - math.exp(ripples)


def rosenbrock(*x):
    x = np.array(x, float)
    return float(np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2))


def six_hump_camel(x, y):
    return (4 - 2.1 * x**2 + x**4 / 3) * x**2 + x * y + (4 * y**2 - 4) * y**2


def beale(x, y):
    return sum((c - x + x * y**power) ** 2 for power, c in enumerate((1.5, 2.25, 2.625), 1))


def func2c(first, second, x, y):
    """Of Ru and others, "Bayesian Optimisation over Multiple Continuous and Categorical Inputs"."""
    parts = {"a": rosenbrock(x, y) / 300, "b": six_hump_camel(x, y) / 10}
    return sum(parts.get(choice, beale(x, y) / 50) for choice in (first, second))


def zdt1(*x):
    distance = 1 + 9 * sum(x[1:]) / (len(x) - 1)
    return [x[0], distance * (1 - math.sqrt(x[0] / distance))]


def dtlz2(*x):
    radius = 1 + sum((value - 0.5) ** 2 for value in x[2:])
    up, around = x[0] * math.pi / 2, x[1] * math.pi / 2
    level = radius * math.cos(up)
    return [level * math.cos(around), level * math.sin(around), radius * math.sin(up)]


def compressor():
    """lz4's recorded speed and ratio, each scaled from 0 at its best to 1 at its worst."""
    with gzip.open(Path(__file__).parent / "tables" / "lz4.csv.gz", "rt") as file:
        rows = list(csv.DictReader(file))
    names = [*rows[0]][: [*rows[0]].index("time_ms")]
    gains = np.array([[row["metric:speed"], row["metric:ratio"]] for row in rows], float)
    losses = (gains.max(axis=0) - gains) / np.ptp(gains, axis=0)
    configs = [tuple(int(row[name]) for name in names) for row in rows]
    knobs = {name: sorted({int(row[name]) for row in rows}) for name in names}
    table = dict(zip(configs, losses.tolist(), strict=True))
    return Problem(knobs, functools.partial(look_up, table), reference=(1, 1))


def look_up(table, *values):
    return table[values]


PROBLEMS = {
    "Branin": Problem({"x": Range(-5, 10), "y": Range(0, 15)}, branin, 5 / (4 * math.pi)),
    "Hartmann 6": Problem(ranges(6, 0, 1), hartmann6, -3.32236801141551),
    # The bounds are uneven, so that the optimum is not at the centre.
    "Ackley 5": Problem(ranges(5, -15, 30), ackley, 0),
    "Rosenbrock 5, mixed": Problem(
        ranges(3, -5, 10) | dict.fromkeys("mn", Range(-5, 10, integer=True)), rosenbrock, 0
    ),
    "Func-2C, mixed": Problem(
        {"first": [*"abc"], "second": [*"abcde"], **ranges(2, -2, 2)}, func2c, -0.206325690697975
    ),
    "ZDT1": Problem(ranges(6, 0, 1), zdt1, reference=(1.1, 1.1)),
    "DTLZ2, 3 objectives": Problem(ranges(6, 0, 1), dtlz2, reference=(1.1, 1.1, 1.1)),
    "lz4": compressor(),
}
