"""Finds the valid points of a network, by depth-first search with propagation at every node.

A dive is one randomised search from the root. Limits named `_WORK` are in `network.work`'s steps.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from random import Random
from typing import NamedTuple

from aiotune.space.solver.backtracking import Positions
from aiotune.space.solver.domain import Domain, Domains
from aiotune.space.solver.network import QUICK, THOROUGH, ConstraintNetwork

_Brancher = Callable[[Domains, list[str]], tuple[str, int]]
"""Given the unfixed variables, gives the one to branch on and the rank of the code to try first."""

_HALVED_ABOVE = 8  # The rest of a larger domain is bisected.
_SHORT_DIVE = 3  # Dead ends before a restart.
_FIRST_LONG_DIVE = 32
_REPAIR_WORK = 400  # With a share for the network's size, what `nearby` may spend.

_DIVE_WORK = 4000  # When dives have failed for this long, a known point is mixed instead.
_DIVE_WORK_PER_NODE = 40
_MIX_WORK = 1500
_MOVES_PER_VARIABLE = 3
_MANY_VARIABLES = 20  # With more, one long Markov chain is kept as well.
_CHAIN_SHARE = 0.5  # The share of draws that extend that chain.
_CHAIN_WORK = 5000
_BURN_IN_WORK = 60_000
_POPULATION = 128  # How many points are kept to start moves from.
_FRESH_SHARE = 0.05  # The share of draws that still dive once the population is full.
_BRIEF_MOVES = 4
_MAX_SEEN = 100_000
_OCTAVES = 64  # The most halvings of a domain that a proposal chooses among.


class Solution(NamedTuple):
    domains: Domains
    positions: Positions


def walk(network: ConstraintNetwork) -> Iterator[Positions | None]:
    """Every valid point once."""
    if network.root is not None:
        for found in _depth_first(network, network.root, _smallest_domain, THOROUGH):
            yield found and found.positions


def dives(network: ConstraintNetwork, rng: Random) -> Iterator[Solution | None]:
    """Random valid points, by search with restarts. It ends only if there is none.

    Short dives in many orders escape a bad early choice. Ever longer ones between them find what
    needs real search, and prove that there is nothing to find.
    """
    conditional = [encoding for encoding in network.encodings.values() if encoding.active_flag]
    late = {var.key for encoding in conditional for var in encoding.parts}

    def at_random(domains: Domains, keys: list[str]) -> tuple[str, int]:
        # A value for a conditional knob would force its condition, so the condition goes first.
        key = rng.choice([key for key in keys if key not in late] or keys)
        return key, rng.randrange(domains[key].count)

    def biased_low(domains: Domains, keys: list[str]) -> tuple[str, int]:
        key = rng.choice(keys)
        count = domains[key].count
        return key, rng.randrange(count >> rng.randrange(count.bit_length()))

    def smallest_first(domains: Domains, keys: list[str]) -> tuple[str, int]:
        rng.shuffle(keys)
        # The dom/deg heuristic: left until last, a variable in many rules would seldom suit all.
        key = min(
            keys, key=lambda key: (domains[key].count << 8) // (len(network.readers[key]) + 1)
        )
        return key, rng.randrange(domains[key].count)

    def restarts() -> Iterator[tuple[_Brancher, int, int]]:
        for doublings in itertools.count():
            for _ in range(1 << doublings):
                for choose in (at_random, smallest_first, biased_low):
                    yield choose, _SHORT_DIVE, QUICK
            yield smallest_first, _FIRST_LONG_DIVE << 2 * doublings, THOROUGH

    schedule = restarts()
    while network.root is not None:
        choose, max_dead_ends, max_enumerated = next(schedule)
        dive = _depth_first(network, network.root, choose, max_enumerated)
        for dead_ends, found in enumerate(dive):
            yield found
            if found:
                schedule = restarts()
            if found or dead_ends >= max_dead_ends:
                break
        else:
            return


def nearby(
    network: ConstraintNetwork, positions: Mapping[str, int], keep: str, rng: Random
) -> Positions | None:
    """A valid point with the same `keep`, and as many other values as a brief search can save."""
    if network.root is None:
        return None
    codes = {name: encoding.codes(positions[name]) for name, encoding in network.encodings.items()}
    old = {key: code for of_knob in codes.values() for key, code in of_knob.items()}
    if any(code not in network.root[key] for key, code in codes[keep].items()):
        return None

    def closest(domains: Domains, keys: list[str]) -> tuple[str, int]:
        saved = [key for key in keys if old[key] in domains[key]]
        key = rng.choice(saved) if saved else _smallest_domain(domains, keys)[0]
        return key, min(domains[key].rank(old[key]), domains[key].count - 1)

    limit = network.work + _REPAIR_WORK + 4 * network.size
    start = network.root | {key: Domain([code]) for key, code in codes[keep].items()}
    if network.propagate(start, codes[keep]):
        for found in _depth_first(network, start, closest, QUICK):
            if found or network.work > limit:
                return found and found.positions
    return None


def _smallest_domain(domains: Domains, keys: list[str]) -> tuple[str, int]:
    """Branches on the smallest domain, its lowest code first."""
    return min(keys, key=lambda key: domains[key].count), 0


def _depth_first(
    network: ConstraintNetwork, start: Domains, choose: _Brancher, max_enumerated: int
) -> Iterator[Solution | None]:
    """Tries one code, then the ranges on each side of it, which propagation may refute whole."""
    stack: list[tuple[Domains, dict[str, Domain]]] = [(start, {})]
    while stack:
        parent, choice = stack.pop()
        domains = parent | choice
        network.work += 6 + len(domains) // 4
        if not network.propagate(domains, choice, max_enumerated):
            yield None
        elif keys := [key for key, domain in domains.items() if domain.count > 1]:
            key, rank = choose(domains, keys)
            codes, count = domains[key].codes, domains[key].count
            if rank == 0 and count > _HALVED_ABOVE:
                rest = [codes[count // 2 :], codes[1 : count // 2]]
            else:
                below, above = codes[:rank], codes[rank + 1 :]
                rest = [below, above] if 2 * rank < count else [above, below]
            parts = [*rest, codes[rank : rank + 1]]
            stack += [(domains, {key: Domain(part)}) for part in parts if part]
        else:
            positions = network.positions(domains)
            yield None if positions is None else Solution(domains, positions)


class MetropolisSampler:
    """Spreads draws over the valid points of a sparse component.

    A dive is biased: the first variable of a sum takes most of it. So each point is then mixed by
    Metropolis-Hastings moves, under which every valid point is equally likely in the long run.
    """

    def __init__(self, network: ConstraintNetwork) -> None:
        self._network = network
        self._root = network.root or {}
        self._unfixed = [key for key, domain in self._root.items() if domain.count > 1]
        self._rng = Random()
        self._dives = dives(network, self._rng)
        self._population: list[Solution] = []
        self._chain: Solution | None = None
        self._seen: set[tuple[int, ...]] = set()

    def attempts(self, rng: Random) -> Iterator[Positions | None]:
        """None at each dead end, then one valid point. No point means that there is none."""
        self._rng.seed(rng.getrandbits(64))
        network, moves = self._network, _MOVES_PER_VARIABLE * len(self._unfixed)
        # Once there are many points to start from, a few moves replace a dive at far less cost.
        skip_dive = len(self._population) == _POPULATION and self._rng.random() > _FRESH_SHARE
        if skip_dive and (point := self._mix_known_point(_BRIEF_MOVES)):
            yield point
            return
        # Many variables need more moves than a draw can afford, so half the draws extend one chain.
        if self._chain and self._rng.random() < _CHAIN_SHARE:
            self._chain = self._mix(self._chain, moves, _CHAIN_WORK)
            if tuple(self._chain.positions.values()) not in self._seen:
                yield self._remember(self._chain)
                return
        dive_budget = _DIVE_WORK + _DIVE_WORK_PER_NODE * network.size
        limit = network.work + dive_budget
        for found in self._dives:
            if found:
                if self._chain is None and len(self._unfixed) > _MANY_VARIABLES:
                    self._chain = self._mix(found, moves, _BURN_IN_WORK)
                found = self._mix(found, moves)
                is_repeat = self._population and tuple(found.positions.values()) in self._seen
                yield (is_repeat and self._mix_known_point(moves)) or self._remember(found)
                return
            if self._population and network.work > limit:
                # Where dives seldom succeed, valid points may still lie next to each other.
                if point := self._mix_known_point(moves):
                    yield point
                    return
                limit = network.work + dive_budget
            yield None

    def _mix_known_point(self, moves: int) -> Positions | None:
        found = self._mix(self._rng.choice(self._population), moves)
        return None if tuple(found.positions.values()) in self._seen else self._remember(found)

    def _remember(self, found: Solution) -> Positions:
        if len(self._seen) >= _MAX_SEEN:
            self._seen.clear()
        self._seen.add(tuple(found.positions.values()))
        if len(self._population) < _POPULATION:
            self._population.append(found)
        else:
            self._population[self._rng.randrange(_POPULATION)] = found
        return dict(found.positions)

    def _mix(self, found: Solution, moves: int, work: int = _MIX_WORK) -> Solution:
        limit = self._network.work + work
        for _ in range(moves if self._unfixed else 0):
            found = self._metropolis_step(found.domains) or found
            if self._network.work > limit:
                break
        return found

    def _metropolis_step(self, point: Domains) -> Solution | None:
        """Draw two or three related variables afresh, with the others held. None if rejected."""
        rng, network = self._rng, self._network
        block = [rng.choice(self._unfixed)]
        for _ in range(rng.choice((1, 1, 2))):
            if readers := network.readers[rng.choice(block)]:
                related = [key for key in rng.choice(readers).variables if key not in block]
                block += rng.sample(related, min(len(related), 1))
        freed = point | {key: self._root[key] for key in block}
        if not network.propagate(freed, block) or all(freed[key].count == 1 for key in block):
            return None
        proposal = dict(freed)
        if (log_forward := self._propose(proposal, block, None)) is None:
            return None
        log_reverse = self._propose(freed, block, point)
        if log_reverse is None or rng.random() >= math.exp(min(0, log_reverse - log_forward)):
            return None
        positions = network.positions(proposal)
        return None if positions is None else Solution(proposal, positions)

    def _propose(self, domains: Domains, block: list[str], copied: Domains | None) -> float | None:
        """Fix each variable, at random or as in `copied`. Gives the log probability of that."""
        log_chance = 0.0
        for key in block:
            if (count := domains[key].count) == 1:
                continue
            # Under a bound on a product most valid points have small values, so half the draws
            # come from a random power-of-two fraction at the low end.
            is_last = key == block[-1]
            octaves = 1 if is_last else min(count.bit_length(), _OCTAVES)
            if copied:
                rank = domains[key].rank(copied[key].interval[0])
            else:
                octave = self._rng.randrange(octaves) if self._rng.random() < 0.5 else 0
                rank = self._rng.randrange(count >> octave)
            boost = sum(count / (count >> at) for at in range(octaves) if rank < count >> at)
            log_chance += math.log((1 + boost / octaves) / 2) - math.log(count)
            domains[key] = Domain(domains[key].codes[rank : rank + 1])
            if not is_last and not self._network.propagate(domains, [key]):
                return None
        return log_chance
