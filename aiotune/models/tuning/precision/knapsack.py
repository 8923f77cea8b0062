"""Picks the options that save the most time within an error, if errors add up in their squares."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Group = TypeVar("Group", bound=Hashable)


@dataclass(frozen=True, eq=False)
class Offer(Generic[Group]):
    """At most one of a group's offers is taken."""

    group: Group
    mode: str
    seconds_saved: float
    errors: NDArray[np.float64]
    """Of each output."""


def seconds_saved(taken: Sequence[Offer[Group]]) -> float:
    return sum(offer.seconds_saved for offer in taken)


def summed_error(taken: Sequence[Offer[Group]]) -> float:
    return math.sqrt(np.max(sum(offer.errors**2 for offer in taken), initial=0))


def greedy_steps(
    offers: Sequence[Offer[Group]], limit: float = math.inf, start: Sequence[Offer[Group]] = ()
) -> Iterator[list[Offer[Group]]]:
    """Ever faster choices. Each step saves the most time for the error that it adds."""
    taken = {offer.group: offer for offer in start}
    squares = {offer: offer.errors**2 for offer in offers if np.isfinite(offer.errors).all()}
    while True:
        yield list(taken.values())
        total, steps = sum(squares[offer] for offer in taken.values()), []
        for offer, own in squares.items():
            held = taken.get(offer.group)
            gain = offer.seconds_saved - (held.seconds_saved if held else 0)
            added = own - (squares[held] if held else 0)
            if gain > 0 and np.max(total + added, initial=0) <= limit**2:
                steps.append((np.max(added, initial=0) / gain, offer))
        if not steps:
            return
        _, best = min(steps, key=lambda step: step[0])
        taken[best.group] = best


def fastest_within(offers: Sequence[Offer[Group]], limit: float) -> list[Offer[Group]]:
    """Greedy; but small gains must not crowd out one large one, so it also starts from that."""
    fitting = [o for o in offers if o.seconds_saved > 0 and summed_error([o]) <= min(limit, 1e30)]
    largest = sorted(fitting, key=lambda offer: offer.seconds_saved)[-1:]
    ends = ([*greedy_steps(fitting, limit, start)][-1] for start in ([], largest))
    return max(ends, key=seconds_saved)
