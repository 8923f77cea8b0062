"""Backtracking over a network. Each search yields None at a dead end, so callers can bound it."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from random import Random

from aiotune.space.solver.backtracking import Positions
from aiotune.space.solver.domain import Domain, Domains
from aiotune.space.solver.network import QUICK, THOROUGH, Network

Found = tuple[Domains, Positions]
Chooser = Callable[[Domains, list[str]], tuple[str, int]]
"""Given the open cells, gives the one to branch on and the rank of the code to try first."""

_HALVED_ABOVE = 8
_SHORT_DIVE = 3
_FIRST_LONG_DIVE = 32
_REPAIR_WORK = 400


def walk(network: Network) -> Iterator[Positions | None]:
    """Every valid point once."""
    if network.root is not None:
        for found in _descend(
            network, network.root, lambda *state: (_smallest(*state), 0), THOROUGH
        ):
            yield found and found[1]


def dives(network: Network, rng: Random) -> Iterator[Found | None]:
    """Random valid points, for ever. It ends only if there is none.

    Short dives in many orders escape a bad early choice. Ever longer ones between them find what
    needs real search, and prove that there is nothing to find.
    """
    late = {cell.key for one in network.layouts.values() if one.switch for cell in one.parts}

    def at_random(domains: Domains, keys: list[str]) -> tuple[str, int]:
        # A value for a conditional knob would force its condition, so the condition goes first.
        key = rng.choice([key for key in keys if key not in late] or keys)
        return key, rng.randrange(domains[key].count)

    def leaning_low(domains: Domains, keys: list[str]) -> tuple[str, int]:
        key = rng.choice(keys)
        count = domains[key].count
        return key, rng.randrange(count >> rng.randrange(count.bit_length()))

    def smallest_first(domains: Domains, keys: list[str]) -> tuple[str, int]:
        rng.shuffle(keys)
        # A cell in many rules counts as small: left until last, it would seldom suit them all.
        key = min(
            keys, key=lambda key: (domains[key].count << 8) // (len(network.readers[key]) + 1)
        )
        return key, rng.randrange(domains[key].count)

    def plans() -> Iterator[tuple[Chooser, int, int]]:
        for doublings in itertools.count():
            for _ in range(1 << doublings):
                for choose in (at_random, smallest_first, leaning_low):
                    yield choose, _SHORT_DIVE, QUICK
            yield smallest_first, _FIRST_LONG_DIVE << 2 * doublings, THOROUGH

    schedule = plans()
    while network.root is not None:
        choose, allowance, sift_limit = next(schedule)
        for dead_ends, found in enumerate(_descend(network, network.root, choose, sift_limit)):
            yield found
            if found:
                schedule = plans()
            if found or dead_ends >= allowance:
                break
        else:
            return


def nearby(
    network: Network, positions: Mapping[str, int], keep: str, rng: Random
) -> Positions | None:
    """A valid point with the same `keep`, and as many other values as a brief search can save."""
    if network.root is None:
        return None
    codes = {name: layout.codes(positions[name]) for name, layout in network.layouts.items()}
    old = {key: code for cells in codes.values() for key, code in cells.items()}
    if any(code not in network.root[key] for key, code in codes[keep].items()):
        return None

    def closest(domains: Domains, keys: list[str]) -> tuple[str, int]:
        saved = [key for key in keys if old[key] in domains[key]]
        key = rng.choice(saved) if saved else _smallest(domains, keys)
        return key, min(domains[key].rank(old[key]), domains[key].count - 1)

    limit = network.work + _REPAIR_WORK + 4 * network.size
    start = network.root | {key: Domain([code]) for key, code in codes[keep].items()}
    if network.propagate(start, codes[keep]):
        for found in _descend(network, start, closest, QUICK):
            if found or network.work > limit:
                return found and found[1]
    return None


def _smallest(domains: Domains, keys: list[str]) -> str:
    return min(keys, key=lambda key: domains[key].count)


def _descend(
    network: Network, start: Domains, choose: Chooser, sift_limit: int
) -> Iterator[Found | None]:
    """After one code come the stretches on each side of it, which narrowing may refute whole."""
    stack: list[tuple[Domains, dict[str, Domain]]] = [(start, {})]
    while stack:
        parent, choice = stack.pop()
        domains = parent | choice
        network.work += 6 + len(domains) // 4
        if not network.propagate(domains, choice, sift_limit):
            yield None
        elif keys := [key for key, domain in domains.items() if domain.count > 1]:
            key, rank = choose(domains, keys)
            codes, count = domains[key].codes, domains[key].count
            if rank == 0 and count > _HALVED_ABOVE:
                rest = [codes[count // 2 :], codes[1 : count // 2]]
            else:
                rest = [codes[:rank], codes[rank + 1 :]][:: 1 if 2 * rank < count else -1]
            parts = [*rest, codes[rank : rank + 1]]
            stack += [(domains, {key: Domain(part)}) for part in parts if part]
        else:
            positions = network.positions(domains)
            yield None if positions is None else (domains, positions)
