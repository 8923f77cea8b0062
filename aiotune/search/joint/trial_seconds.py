"""Estimates what a trial will take: a time for its workload, and more if it needs a build."""

import statistics
from collections import defaultdict, deque

_RECENT = 8  # The latest trials of a workload that count. Four times as many count for the group.
_BUILD_IN_TRIALS = 0.25  # Where trials are the budget, a build still costs the user some waiting.
_MIN_SHARE = 0.1  # No trial counts as shorter than this share of the usual one.
_MIN_SECONDS = 1e-3  # The host's own work on a trial.


class TrialSeconds:
    """A config's first trial is taken to have paid for its build.

    If each workload needs a build of its own, later trials take as long, and builds come out free.
    """

    def __init__(self) -> None:
        self._firsts: deque[tuple[int, float]] = deque(maxlen=4 * _RECENT)
        self._repeats: deque[float] = deque(maxlen=4 * _RECENT)
        self._by_member: defaultdict[int, deque[tuple[float, bool]]] = defaultdict(
            lambda: deque(maxlen=_RECENT)
        )

    def learn(self, member: int, seconds: float, *, first: bool) -> None:
        self._by_member[member].append((seconds, first))
        if first:
            self._firsts.append((member, seconds))
        else:
            self._repeats.append(seconds)

    def estimate(self, members: list[int]) -> tuple[list[float], float]:
        """Each member's trial of a config that is built, and what a build adds."""
        if not self._repeats and not self._firsts:
            return [1.0] * len(members), _BUILD_IN_TRIALS
        usual = statistics.median(self._repeats or [took / 2 for _, took in self._firsts])
        extras = [took - self._repeat(member, usual) for member, took in self._firsts]
        build = max(statistics.median(extras or [0.0]), 0)
        least = max(_MIN_SHARE * usual, _MIN_SECONDS)
        runs = [[took - build * first for took, first in self._by_member[at]] for at in members]
        return [max(statistics.median(some or [usual]), least) for some in runs], build

    def _repeat(self, member: int, usual: float) -> float:
        repeats = [took for took, first in self._by_member[member] if not first]
        return statistics.median(repeats or [usual])
