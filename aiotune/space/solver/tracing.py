"""Learns what a function tests, by calling it with symbols once for each way through it.

A way that cannot be followed ends in a plain call of the function, so what came before it is kept.
"""

import contextlib
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from random import Random

from aiotune.space.constraint import Call, Constraint
from aiotune.space.solver.layout import Layout
from aiotune.space.solver.logic import NO, all_of, branch, conjuncts, negation
from aiotune.space.solver.run import Runner
from aiotune.space.solver.stand_ins import can_tell_symbols
from aiotune.space.solver.term import Term, TooLarge

_STEPS = 16_000
_STEPS_PER_WAY = 4000
_MAX_SIZE = 150
_MAX_PART_SIZE = 40
_SPOT_CHECKS = 24


@dataclass
class _Fork:
    """A place that a run reaches: a test with two ways on, or the result."""

    term: Term
    ways: dict[bool, "_Fork"] = field(default_factory=dict)


class Trace:
    """`term` is true where the function is. `opaque` is a term that simply calls it."""

    def __init__(
        self, constraint: Constraint, call: Call, layouts: Mapping[str, Layout], opaque: Term
    ) -> None:
        self._runner, self._opaque = Runner(constraint, call, layouts), opaque
        self.term = opaque
        self.is_partial = False
        """Whether the function has more ways than `term` tells of."""
        if can_tell_symbols(call.function):
            return
        term = self._explore()
        if self.is_partial or any(
            part.size > _MAX_SIZE and part.op == "or" for part in conjuncts(term)
        ):
            self.is_partial = True
            term = all_of([*(one for one in conjuncts(term) if one.size < _MAX_PART_SIZE), opaque])
        if _agree(term, opaque):
            self.term = term

    def random_way(self, rng: Random) -> list[Term]:
        """The tests along one way that does not end in False, or none if none is found soon."""
        runner, steps = self._runner, 0
        script: list[bool] = []
        # Tests made in a loop are alike, and often only nearly all or none of them can be true.
        lean = rng.choice((0.5, 0.5, 0.03, 0.97))
        while steps < _STEPS_PER_WAY:
            result = runner.run(script, lambda: rng.random() < lean)
            if result != NO:
                tests = [test if way else negation(test) for test, way in runner.decided.items()]
                return [*tests, *conjuncts(result)] if result else tests
            steps += runner.steps
            ways = list(runner.decided.values())
            script = [*ways[:-1], not ways[-1]] if len(ways) > len(script) else []
        return []

    def _explore(self) -> Term:
        forks, steps = [_Fork(self._opaque)], 0
        waiting: deque[list[bool]] = deque([[]])
        while waiting and steps < _STEPS:
            script = waiting.popleft()
            result = self._runner.run(script, lambda: True)
            steps += self._runner.steps
            fork = forks[0]
            taken: list[bool] = []
            for test, way in self._runner.decided.items():
                if not fork.ways:
                    fork.term = test
                    fork.ways = {side: _Fork(self._opaque) for side in (True, False)}
                    forks += fork.ways.values()
                    waiting.append([*taken, False])
                if fork.term != test:  # The function does not do the same thing each time.
                    return self._opaque
                fork = fork.ways[way]
                taken.append(way)
            if result and not fork.ways:
                fork.term = result
        self.is_partial = bool(waiting)
        for fork in reversed(forks):  # Each was made before those that follow it.
            if fork.ways:
                try:
                    fork.term = branch(fork.term, fork.ways[True].term, fork.ways[False].term)
                except TooLarge:
                    fork.term, self.is_partial = self._opaque, True
        return forks[0].term


def _agree(term: Term, opaque: Term) -> bool:
    """Catches a function that treats symbols otherwise than numbers, in ways that leave no sign."""
    rng = Random(0)
    for _ in range(_SPOT_CHECKS):
        domains = {key: cell.domain for key, cell in opaque.cells.items()}
        codes = {key: one.codes[rng.randrange(one.count)] for key, one in domains.items()}
        with contextlib.suppress(Exception):
            if bool(term.evaluate(codes)) != opaque.evaluate(codes):
                return False
    return True
