"""Times each task's leader again now and then, to notice when the machine's speed changes."""

import time

from aiotune.core.errors import AiotuneError
from aiotune.core.jsonvalue import canonical
from aiotune.engine.record_writer import RecordWriter
from aiotune.engine.task_state import TaskState
from aiotune.runners.protocol import BaselineFailed, MeasureOptions, Runner

_SAMPLES = 3
_TRIALS_BETWEEN = 4
_SEARCH_PER_LOOK = 30
"""Between two looks, the search gets this many times as long as one takes."""


class DriftMonitor:
    """Watches one task."""

    def __init__(
        self, state: TaskState, runner: Runner, policy: MeasureOptions, journal: RecordWriter
    ) -> None:
        self._state = state
        self._runner = runner
        self._policy = policy
        self._journal = journal
        self._looking = self._announced = False
        self._trials = 0
        self._due = 0.0

    async def look_if_due(self) -> None:
        state = self._state
        if state.measured < self._trials + _TRIALS_BETWEEN or state.best is None:
            return
        due = self._due or 2 * _SAMPLES * state.sample_seconds(state.best)
        if state.seconds >= due:
            await self._look()

    async def look_last(self) -> None:
        if self._state.drift.witness is not None and self._state.measured > self._trials:
            await self._look()

    async def _look(self) -> None:
        state, drift = self._state, self._state.drift
        if self._looking or state.best is None or not state.task.noisy:
            return
        self._looking = True
        leaders = {canonical(one): one for one in (drift.witness, state.best.config) if one}
        start = time.perf_counter()
        try:
            turns = [*leaders.values()] * _SAMPLES
            samples = await self._runner.resample(state.plan, turns, self._policy)
            for at, config in enumerate(leaders.values()):
                if costs := [one for one in samples[at :: len(leaders)] if isinstance(one, float)]:
                    drift.observe(config, costs)
        except* (AiotuneError, BaselineFailed):
            pass  # The race deals with a failing leader; the next candidate, with a failing task.
        # Most of the wall time may have been a wait for the CPU, which is no reason to look less.
        needed = 3 * len(leaders) * _SAMPLES * state.sample_seconds(state.best)
        self._due = state.seconds + _SEARCH_PER_LOOK * min(time.perf_counter() - start, needed)
        self._trials, self._looking = state.measured, False
        if drift.is_notable and not self._announced:
            self._announced = True
            self._journal.notify(
                f"{state.task.name}: costs drift. One config's has changed {drift.ratio:.2f}-fold "
                "during the search, so only the final race can tell close rivals apart.",
                warn=False,
            )
