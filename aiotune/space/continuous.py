"""Continuous knobs: a range of numbers, on a linear or a logarithmic scale.

Their values have positions, as any knob's do, so that the solver and the strategies serve them too.
A range of floats has a million steps, each rounded to the few digits that tell it from the next.
"""

import math
from abc import abstractmethod
from numbers import Integral, Real
from random import Random
from typing import Any

from aiotune.core.errors import InputError
from aiotune.space.knobs import Knob, Stepped

MAX_BOUND = 1e300
_STEPS = 10**6
_ULPS_PER_STEP = 16  # A narrower range has fewer steps, so that rounding cannot merge two.
_STRIDES = [3.0**-power for power in range(7, 0, -1)]  # To near values, as shares of the range.


class Continuous(Knob):
    """A range whose values each lie at a *fraction* of its scale, from 0 at `lo` to 1 at `hi`."""

    lo: float
    hi: float
    log: bool

    @property
    def continuous(self) -> bool:
        return True

    @abstractmethod
    def fraction(self, position: int) -> float: ...

    @abstractmethod
    def position_at(self, fraction: float) -> int:
        """The position nearest to a fraction, which may lie outside 0 to 1."""

    def near(self, position: int) -> list[int]:
        here = self.fraction(position)
        found = (self.position_at(here + sign * stride) for stride in _STRIDES for sign in (1, -1))
        return [other for other in dict.fromkeys(found) if other != position]

    def evenly_spaced(self, max_count: int) -> list[int]:
        if max_count >= self.size:
            return list(range(self.size))
        fractions = (step / max(max_count - 1, 1) for step in range(max_count))
        return list(dict.fromkeys(map(self.position_at, fractions)))

    def _scaled(self, value: float) -> float:
        return math.log(value) if self.log else value

    def _fraction_of(self, value: float) -> float:
        start = self._scaled(self.lo)
        return (self._scaled(value) - start) / (self._scaled(self.hi) - start or 1)

    def _between(self, lo: float, hi: float, fraction: float) -> float:
        scaled = self._scaled(lo) + fraction * (self._scaled(hi) - self._scaled(lo))
        return math.exp(scaled) if self.log else scaled


class FloatRange(Continuous):
    def __init__(self, lo: float, hi: float, log: bool) -> None:
        self.lo, self.hi, self.log = lo, hi, log
        start, stop = self._scaled(lo), self._scaled(hi)
        precision = math.ulp(max(abs(start), abs(stop), 1.0 if log else 1 / MAX_BOUND))
        steps = max(1, int(min(_STEPS, (stop - start) / precision / _ULPS_PER_STEP)))
        self.size = steps + 1
        self._decimals = math.ceil(-math.log10(max((stop - start) / steps / 2, precision)))

    def value(self, position: int) -> float:
        if position in (0, self.size - 1):
            return self.hi if position else self.lo
        exact = self._between(self.lo, self.hi, self.fraction(position))
        if self.log:
            return float(f"{exact:.{self._decimals}e}")
        return round(exact, self._decimals) + 0.0  # The sum turns -0.0 into 0.0.

    def position(self, value: Any) -> int | None:
        """Any number in the range belongs to the knob, and has the position of the nearest step."""
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if not (is_number and self.lo <= value <= self.hi):
            return None
        return self.size - 1 if value == self.hi else self.position_at(self._fraction_of(value))

    def fraction(self, position: int) -> float:
        return position / (self.size - 1)

    def position_at(self, fraction: float) -> int:
        return round(min(max(fraction, 0), 1) * (self.size - 1))

    def __repr__(self) -> str:
        return f"{'log_' * self.log}uniform({self.lo!r}, {self.hi!r})"


class IntegerRange(Continuous, Stepped):
    lo: int
    hi: int

    def __init__(self, lo: int, hi: int, log: bool) -> None:
        super().__init__(range(lo, hi + 1))
        self.lo, self.hi, self.log = lo, hi, log

    def draw(self, rng: Random) -> int:
        if not self.log:
            return super().draw(rng)
        # Each number gets the share of the scale that rounds to it.
        return self._rounded(self._between(self.lo - 0.5, self.hi + 0.5, rng.random()))

    def fraction(self, position: int) -> float:
        return self._fraction_of(self.lo + position)

    def position_at(self, fraction: float) -> int:
        if not 0 < fraction < 1:
            return 0 if fraction <= 0 else self.size - 1
        return self._rounded(self._between(self.lo, self.hi, fraction))

    def near(self, position: int) -> list[int]:
        adjacent = [other for other in (position + 1, position - 1) if 0 <= other < self.size]
        return list(dict.fromkeys(adjacent + super().near(position)))

    def _rounded(self, number: float) -> int:
        return min(max(round(number) - self.lo, 0), self.size - 1)

    def __repr__(self) -> str:
        return f"{'log_' * self.log}uniform({self.lo}, {self.hi}, integer=True)"


def uniform(lo: float, hi: float, *, integer: bool = False) -> Knob:
    """Any float from `lo` to `hi`, both included; or with `integer`, any whole number.

    >>> 0.3 in uniform(0, 1), 0.3 in uniform(0, 1, integer=True)
    (True, False)
    """
    return _range(lo, hi, integer, log=False)


def log_uniform(lo: float, hi: float, *, integer: bool = False) -> Knob:
    """As `uniform`, but on a logarithmic scale: 1 to 10 is searched as closely as 10 to 100.

    >>> window = log_uniform(1, 10_000)
    >>> window[len(window) // 2]
    100.0
    """
    return _range(lo, hi, integer, log=True)


def _range(lo: Any, hi: Any, integer: Any, *, log: bool) -> Knob:
    name = "log_uniform" if log else "uniform"
    if not isinstance(integer, bool):
        raise InputError(f"{name}'s integer is True or False, not {integer!r}.")
    lo, hi = (_bound(name, bound, integer) for bound in (lo, hi))
    call = f"{name}({lo:.15g}, {hi:.15g}{', integer=True' * integer})"
    if lo > hi:
        raise InputError(f"{call} is reversed. Give the lower bound first.")
    if lo == hi:
        raise InputError(f"{call} is an empty range. To fix the knob, write [{lo!r}].")
    if log and lo < 1 / MAX_BOUND:
        raise InputError(
            f"{call} reaches zero, which has no logarithm. Start above zero, or use uniform."
        )
    if not integer:
        return FloatRange(lo, hi, log)
    if math.ceil(lo) > hi:
        raise InputError(f"{call} is empty: no whole number lies between its bounds.")
    return IntegerRange(math.ceil(lo), math.floor(hi), log)


def _bound(name: str, given: Any, integer: bool) -> float:
    if isinstance(given, Real) and not isinstance(given, bool):
        bound = int(given) if isinstance(given, Integral) else float(given)
        if abs(bound) <= MAX_BOUND:
            return bound if integer else float(bound)
    raise InputError(
        f"{name}'s bounds are finite numbers, within ±{MAX_BOUND:g}, not {given!r:.80}."
    )
