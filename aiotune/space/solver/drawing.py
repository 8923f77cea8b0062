"""Shares the effort of a draw between propagation and two remedies for hard functions."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from random import Random

from aiotune.space.constraint import Constraint
from aiotune.space.knobs import Knob
from aiotune.space.solver.backtracking import Level, Positions, descend, order
from aiotune.space.solver.lowering import Translation
from aiotune.space.solver.network import Network
from aiotune.space.solver.sampler import Sampler

_DEAD_ENDS_PER_WAY = 4
_DEAD_ENDS_IN_A_WAY = 24
_KEPT_WAYS = 64
_ENOUGH_WAYS = 12
_NEW_WAY_SHARE = 0.2
_BLIND_TRIES = 256
_MAX_LEAD = 3


class Drawing:
    def __init__(
        self,
        knobs: Mapping[str, Knob],
        constraints: Sequence[Constraint],
        translation: Translation,
        network: Network,
    ) -> None:
        self._knobs, self._constraints = knobs, constraints
        self._translation, self._network = translation, network
        self._sampler = Sampler(network)
        self._fruitful_ways: list[Sampler] = []
        self._from_ways: set[tuple[int, ...]] = set()
        self._blind_lead = 0
        """How many more recent points came from blind tries than not. It sets their share."""

    def attempts(self, rng: Random) -> Iterator[Positions | None]:
        """None at each dead end, then one valid point. No point means that there is none."""
        network = self._network
        if network.has_calls and self._blind_lead >= 0 and (found := self._blindly(rng)):
            yield found
            return
        paid_until = network.work
        for dead_ends, found in enumerate(self._sampler.attempts(rng)):
            if found is None and dead_ends % _DEAD_ENDS_PER_WAY == 0:
                found = self._along_a_new_way(rng) or self._along_a_known_way(rng)
                # A way may hold few points, and its repeats would pass for an exhausted space.
                if found is not None and not self._is_new(found):
                    found = None
            if found is not None:
                self._blind_lead = max(self._blind_lead - 1, -_MAX_LEAD)
                yield found
                return
            while network.has_calls and network.work > paid_until + self._blind_price:
                paid_until += self._blind_price
                if found := self._blindly(rng):
                    yield found
                    return
                yield None
            yield None

    def _blindly(self, rng: Random) -> Positions | None:
        tries = _BLIND_TRIES << max(self._blind_lead, 0)
        if found := _first(descend(self._levels, rng), tries):
            self._blind_lead = min(self._blind_lead + 1, _MAX_LEAD)
        return found

    def _is_new(self, positions: Positions) -> bool:
        known = len(self._from_ways)
        self._from_ways.add(tuple(positions.values()))
        return len(self._from_ways) > known

    @property
    def _blind_price(self) -> int:
        """The work of propagation for each round of blind tries, which test a function sooner."""
        return 2 * _BLIND_TRIES << max(-self._blind_lead, 0)

    @functools.cached_property
    def _levels(self) -> list[Level]:
        return order(self._knobs, self._constraints)

    def _along_a_new_way(self, rng: Random) -> Positions | None:
        """A function with too many branches to reason about is simple along any one of them."""
        if rng.random() > max(_NEW_WAY_SHARE, 1 - len(self._fruitful_ways) / _ENOUGH_WAYS):
            return None
        if not (rules := self._translation.random_ways(self._constraints, rng)):
            return None
        narrower = self._network.assuming(rules)
        sampler = Sampler(narrower)
        if found := _brief_draw(sampler, rng):
            self._fruitful_ways = [*self._fruitful_ways[1 - _KEPT_WAYS :], sampler]
        self._network.work = narrower.work
        return found

    def _along_a_known_way(self, rng: Random) -> Positions | None:
        return _brief_draw(rng.choice(self._fruitful_ways), rng) if self._fruitful_ways else None


def _brief_draw(sampler: Sampler, rng: Random) -> Positions | None:
    return _first(sampler.attempts(rng), _DEAD_ENDS_IN_A_WAY)


def _first(attempts: Iterator[Positions | None], most: int) -> Positions | None:
    return next(filter(None, islice(attempts, most)), None)
