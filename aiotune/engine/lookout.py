"""Times each task's leader again now and then, to notice when the machine's speed changes."""

import time

from aiotune.engine.journal import Journal
from aiotune.engine.ledger import Ledger
from aiotune.errors import AiotuneError
from aiotune.jsonvalue import canonical
from aiotune.runners.runner import BaselineFailed, Policy, Runner

_SAMPLES = 3
_TRIALS_BETWEEN = 4
_SEARCH_PER_LOOK = 30
"""Between two looks, the search gets this many times as long as one takes."""


class Lookout:
    """Watches one task."""

    def __init__(self, ledger: Ledger, runner: Runner, policy: Policy, journal: Journal) -> None:
        self._ledger = ledger
        self._runner = runner
        self._policy = policy
        self._journal = journal
        self._looking = self._announced = False
        self._trials = 0
        self._due = 0.0

    async def look_if_due(self) -> None:
        ledger = self._ledger
        if ledger.measured < self._trials + _TRIALS_BETWEEN or ledger.best is None:
            return
        due = self._due or 2 * _SAMPLES * ledger.sample_seconds(ledger.best)
        if ledger.seconds >= due:
            await self._look()

    async def look_last(self) -> None:
        if self._ledger.drift.witness is not None and self._ledger.measured > self._trials:
            await self._look()

    async def _look(self) -> None:
        ledger, drift = self._ledger, self._ledger.drift
        if self._looking or ledger.best is None or not ledger.task.noisy:
            return
        self._looking = True
        leaders = {canonical(one): one for one in (drift.witness, ledger.best.config) if one}
        start = time.perf_counter()
        try:
            turns = [*leaders.values()] * _SAMPLES
            samples = await self._runner.resample(ledger.plan, turns, self._policy)
            for at, config in enumerate(leaders.values()):
                if costs := [one for one in samples[at :: len(leaders)] if isinstance(one, float)]:
                    drift.observe(config, costs)
        except* (AiotuneError, BaselineFailed):
            pass  # The race deals with a failing leader; the next candidate, with a failing task.
        # Most of the wall time may have been a wait for the CPU, which is no reason to look less.
        needed = 3 * len(leaders) * _SAMPLES * ledger.sample_seconds(ledger.best)
        self._due = ledger.seconds + _SEARCH_PER_LOOK * min(time.perf_counter() - start, needed)
        self._trials, self._looking = ledger.measured, False
        if drift.is_notable and not self._announced:
            self._announced = True
            self._journal.notify(
                f"{ledger.task.name}: costs drift. One config's has changed {drift.ratio:.2f}-fold "
                "during the search, so only the final race can tell close rivals apart.",
                warn=False,
            )
