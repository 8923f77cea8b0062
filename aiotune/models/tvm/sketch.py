"""A sketch is a schedule whose tile sizes and other decisions are left open, as in Ansor.

A point is a sketch's number, followed by the values of all its decisions.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

from aiotune.space.knobs import divisors, split

INLINED, AT_ROOT = -2, -1  # TVM's compute locations that are not the depth of a loop.

_divisors = functools.cache(divisors)


@dataclass(frozen=True)
class TileDecision:
    """A loop's extent as `width` factors, outermost first. The last is at most `innermost`."""

    name: str
    extent: int
    width: int
    innermost: int

    def draw(self, rng: Random) -> Sequence[int]:
        factors, left = [1] * self.width, self.extent
        for part in rng.sample(range(1, self.width), self.width - 1):
            options = _divisors(left)
            if part == self.width - 1:
                options = [option for option in options if option <= self.innermost]
            factors[part] = rng.choice(options)
            left //= factors[part]
        factors[0] = left
        return factors

    def mutate_unchecked(self, factors: Sequence[int], rng: Random) -> Sequence[int]:
        """Move a divisor from one factor to another."""
        source = rng.choice([part for part, factor in enumerate(factors) if factor > 1])
        destination = (source + rng.randrange(1, self.width)) % self.width
        moved = rng.choice(_divisors(factors[source])[1:])
        changed = list(factors)
        changed[source] //= moved
        changed[destination] *= moved
        return changed if changed[-1] <= self.innermost else self.draw(rng)

    def every(self) -> Iterator[Sequence[int]]:
        return (tile for tile in split(self.extent, self.width) if tile[-1] <= self.innermost)

    @property
    def is_open(self) -> bool:
        return self.extent > 1 and self.width > 1

    def to_json(self, values: Sequence[int]) -> Any:
        return list(values)


@dataclass(frozen=True)
class ChoiceDecision:
    """One of a few integers: an unroll limit, or the loop under which a block is computed."""

    name: str
    options: tuple[int, ...]
    is_location: bool
    width = 1

    def draw(self, rng: Random) -> Sequence[int]:
        return [rng.choice(self.options)]

    def mutate_unchecked(self, values: Sequence[int], rng: Random) -> Sequence[int]:
        return self.draw(rng)

    def every(self) -> Iterator[Sequence[int]]:
        return ([option] for option in self.options)

    @property
    def is_open(self) -> bool:
        return len(self.options) > 1

    def to_json(self, values: Sequence[int]) -> Any:
        return values[0]


Decision = TileDecision | ChoiceDecision


@dataclass
class Sketch:
    decisions: list[Decision] = field(default_factory=list)
    steps: Counter[str] = field(default_factory=Counter)
    """How often it uses each schedule primitive."""
    tiling: str = ""
    """The main block's levels of spatial and reduction tiles, outermost first, as `SSRSRS`."""
    first_tile: int = 0
    """Which decision tiles the main block's first axis. The other axes follow it."""
    fused_under: int = -1
    """The depth of the loop in which the epilogue runs, or the result is written back."""

    @functools.cached_property
    def spans(self) -> list[slice]:
        """Where each decision's values lie in a point."""
        starts = itertools.accumulate((decision.width for decision in self.decisions), initial=1)
        return [slice(start, stop) for start, stop in itertools.pairwise(starts)]

    @functools.cached_property
    def open_decisions(self) -> list[tuple[Decision, slice]]:
        return [pair for pair in zip(self.decisions, self.spans, strict=True) if pair[0].is_open]
