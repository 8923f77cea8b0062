"""Spreads draws over the valid points of a sparse group.

A dive is biased: the first cell of a sum takes most of it. So each point is then stirred by
Metropolis-Hastings moves, under which every valid point is equally likely in the long run.
"""

import math
from collections.abc import Iterator
from random import Random

from aiotune.space.solver.backtracking import Positions
from aiotune.space.solver.domain import Domain, Domains
from aiotune.space.solver.network import Network
from aiotune.space.solver.search import Found, dives

_DIVE_WORK = 4000
_DIVE_WORK_PER_NODE = 40
_STIR_WORK = 1500
_MOVES_PER_CELL = 3
_MANY_CELLS = 20
_CHAIN_SHARE = 0.5
_CHAIN_WORK = 5000
_BURN_IN_WORK = 60_000
_POPULATION = 128
_FRESH_SHARE = 0.05
_BRIEF_MOVES = 4
_REMEMBERED = 100_000
_OCTAVES = 64


class Sampler:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._root = network.root or {}
        self._open = [key for key, domain in self._root.items() if domain.count > 1]
        self._rng = Random()
        self._dives = dives(network, self._rng)
        self._population: list[Found] = []
        self._chain: Found | None = None
        self._seen: set[tuple[int, ...]] = set()

    def attempts(self, rng: Random) -> Iterator[Positions | None]:
        """None at each dead end, then one valid point. No point means that there is none."""
        self._rng.seed(rng.getrandbits(64))
        network, moves = self._network, _MOVES_PER_CELL * len(self._open)
        # Once there are many points to start from, a few moves do for a dive at far less cost.
        crowded = len(self._population) == _POPULATION and self._rng.random() > _FRESH_SHARE
        if crowded and (offspring := self._offspring(_BRIEF_MOVES)):
            yield offspring
            return
        # Many cells need more moves than one draw can afford, so half the draws extend one chain.
        if self._chain and self._rng.random() < _CHAIN_SHARE:
            self._chain = self._stirred(self._chain, moves, _CHAIN_WORK)
            if tuple(self._chain[1].values()) not in self._seen:
                yield self._adopt(self._chain)
                return
        allowance = _DIVE_WORK + _DIVE_WORK_PER_NODE * network.size
        limit = network.work + allowance
        for found in self._dives:
            if found:
                if self._chain is None and len(self._open) > _MANY_CELLS:
                    self._chain = self._stirred(found, moves, _BURN_IN_WORK)
                found = self._stirred(found, moves)
                is_repeat = self._population and tuple(found[1].values()) in self._seen
                yield (is_repeat and self._offspring(moves)) or self._adopt(found)
                return
            if self._population and network.work > limit:
                # Where dives seldom succeed, valid points may still lie next to each other.
                if offspring := self._offspring(moves):
                    yield offspring
                    return
                limit = network.work + allowance
            yield None

    def _offspring(self, moves: int) -> Positions | None:
        found = self._stirred(self._rng.choice(self._population), moves)
        return None if tuple(found[1].values()) in self._seen else self._adopt(found)

    def _adopt(self, found: Found) -> Positions:
        if len(self._seen) >= _REMEMBERED:
            self._seen.clear()
        self._seen.add(tuple(found[1].values()))
        if len(self._population) < _POPULATION:
            self._population.append(found)
        else:
            self._population[self._rng.randrange(_POPULATION)] = found
        return dict(found[1])

    def _stirred(self, found: Found, moves: int, work: int = _STIR_WORK) -> Found:
        limit = self._network.work + work
        for _ in range(moves if self._open else 0):
            found = self._moved(found[0]) or found
            if self._network.work > limit:
                break
        return found

    def _moved(self, point: Domains) -> Found | None:
        """Draw two or three related cells afresh, with the others held."""
        rng, network = self._rng, self._network
        block = [rng.choice(self._open)]
        for _ in range(rng.choice((1, 1, 2))):
            if readers := network.readers[rng.choice(block)]:
                related = [key for key in rng.choice(readers).cells if key not in block]
                block += rng.sample(related, min(len(related), 1))
        freed = point | {key: self._root[key] for key in block}
        if not network.propagate(freed, block) or all(freed[key].count == 1 for key in block):
            return None
        proposal = dict(freed)
        if (forth := self._fill(proposal, block, None)) is None:
            return None
        back = self._fill(freed, block, point)
        if back is None or rng.random() >= math.exp(min(0, back - forth)):
            return None
        positions = network.positions(proposal)
        return None if positions is None else (proposal, positions)

    def _fill(self, domains: Domains, block: list[str], copied: Domains | None) -> float | None:
        """Fix each cell, at random or as in `copied`. Gives the log of the chance of doing so."""
        log_chance = 0.0
        for key in block:
            if (count := domains[key].count) == 1:
                continue
            # Under a bound on a product most valid points have small values, so half the draws
            # come from a random power-of-two fraction at the low end.
            is_last = key == block[-1]
            octaves = 1 if is_last else min(count.bit_length(), _OCTAVES)
            if copied:
                rank = domains[key].rank(copied[key].span[0])
            else:
                octave = self._rng.randrange(octaves) if self._rng.random() < 0.5 else 0
                rank = self._rng.randrange(count >> octave)
            boost = sum(count / (count >> at) for at in range(octaves) if rank < count >> at)
            log_chance += math.log((1 + boost / octaves) / 2) - math.log(count)
            domains[key] = Domain(domains[key].codes[rank : rank + 1])
            if not is_last and not self._network.propagate(domains, [key]):
                return None
        return log_chance
