"""Variables and their domains. A domain holds codes: integers that stand for values."""

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from aiotune.space.factors import divisors_up_to, prime_powers
from aiotune.space.solver.interval import Conflict, Interval, hull, intersect, magnitude

MAX_LISTED = 512
"""A longer range is not turned into a list just to drop a few of its codes."""
_MAX_DIVISORS = 20_000


class Domain:
    """An immutable, sorted set of codes. Making an empty one raises `Conflict`."""

    __slots__ = ("codes", "count", "interval")

    def __init__(self, codes: Sequence[int]) -> None:
        if not codes:
            raise Conflict
        lo, hi = codes[0], codes[-1]
        if isinstance(codes, range):
            step, count = codes.step if lo != hi else 0, (hi - lo) // codes.step + 1
        else:
            step, count = 0, len(codes)
            for code in codes:
                if (step := math.gcd(step, code - lo)) == 1:
                    break
            if step and (hi - lo) // step + 1 == count:
                codes = range(lo, hi + 1, step)
        self.codes: Sequence[int] = codes
        self.count: int = count
        self.interval: Interval = lo, hi, step

    def rank(self, code: int) -> int:
        """How many codes are below this one."""
        if isinstance(self.codes, range):
            return min(max(0, -((self.codes.start - code) // self.codes.step)), self.count)
        return bisect.bisect_left(self.codes, code)

    def __contains__(self, code: int) -> bool:
        if isinstance(self.codes, range):
            return code in self.codes
        at = bisect.bisect_left(self.codes, code)
        return at < self.count and self.codes[at] == code

    def within(self, target: Interval) -> "Domain":
        lo, hi, step = interval = intersect(self.interval, target)
        if interval == self.interval:
            return self
        if isinstance(self.codes, range):
            return Domain(range(lo, hi + 1, step or 1))
        codes = self.codes[self.rank(lo) : self.rank(hi + 1)]
        if step > self.interval[2]:
            codes = [code for code in codes if (code - lo) % step == 0]
        return Domain(codes)

    def where(self, keep: Callable[[int], Any]) -> "Domain":
        return self._or_same([code for code in self.codes if keep(code)])

    def among(self, sorted_codes: Sequence[int]) -> "Domain":
        if isinstance(self.codes, range):
            return self._or_same([code for code in sorted_codes if code in self.codes])
        return self.where(set(sorted_codes).__contains__)

    def without(self, code: int) -> "Domain":
        if code not in self:
            return self
        at = self.rank(code)
        if at in (0, self.count - 1):
            return Domain(self.codes[:-1] if at else self.codes[1:])
        if self.count > MAX_LISTED:
            return self
        return Domain([*self.codes[:at], *self.codes[at + 1 :]])

    def dividing(self, n: int) -> "Domain":
        """The codes that divide a positive `n`."""
        if self.count <= MAX_LISTED // 4 or not isinstance(self.codes, range):
            return self.where(lambda code: code and n % code == 0)
        found = _divisors(n, 1 << magnitude(self.interval).bit_length())
        if found is None:
            return self
        negatives = [-divisor for divisor in reversed(found)] if self.interval[0] < 0 else []
        return self.among(negatives + found)

    def with_one_bit_at_most(self) -> "Domain":
        return self.among([0, *(1 << bit for bit in range(self.interval[1].bit_length()))])

    def intersection(self, other: "Domain") -> "Domain":
        if isinstance(other.codes, range):
            return self.within(other.interval)
        return self.among(other.codes)

    def union(self, other: "Domain") -> "Domain":
        """The codes of both domains, and for large ones those in between too."""
        if self.count + other.count <= MAX_LISTED:
            return Domain(sorted({*self.codes, *other.codes}))
        lo, hi, step = hull(self.interval, other.interval)
        return Domain(range(lo, hi + 1, step))

    def _or_same(self, codes: list[int]) -> "Domain":
        return self if len(codes) == self.count else Domain(codes)


Domains = dict[str, Domain]
"""The state of a search: each variable's domain, by its key."""


@dataclass(frozen=True)
class Variable:
    """One unknown: a knob, an item of a split or permutation, or whether a knob is active."""

    key: str
    domain: Domain
    decode: Callable[[int], Any] | None = None
    """Gives a code's value. None where each code is its own value."""
    ordered: bool = True
    """Whether the values are numbers that rise with their codes."""

    def value(self, code: int) -> Any:
        return self.decode(code) if self.decode else code

    def within(self, domain: Domain, target: Interval) -> Domain:
        """The codes of `domain` whose values may lie in `target`."""
        if self.decode is None:
            return domain.within(target)
        start = bisect.bisect_left(domain.codes, target[0], key=self.decode)
        stop = bisect.bisect_right(domain.codes, target[1], key=self.decode)
        return domain if stop - start == domain.count else Domain(domain.codes[start:stop])


@functools.lru_cache(maxsize=256)
def _divisors(n: int, limit: int) -> list[int] | None:
    powers = prime_powers(n)
    return None if powers is None else divisors_up_to(powers, limit, _MAX_DIVISORS)
