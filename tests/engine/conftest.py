import asyncio
import dataclasses

import pytest

from aiotune.runners.local.runner import LocalRunner


class SkippingClock:
    """The event loop's clock, plus the time that a test has skipped.

    Against budgets of hundreds of seconds, the delays of a busy machine count for nothing.
    """

    def __init__(self, loop, monkeypatch):
        self._monkeypatch = monkeypatch
        self._skipped, real_time = 0.0, loop.time
        self.now = lambda: real_time() + self._skipped
        monkeypatch.setattr(loop, "time", self.now)

    def skip(self, seconds):
        self._skipped += seconds

    def charge_samples(self, seconds):
        """Make every sample that the local runner takes last so long. Use it with one worker."""
        measure, resample = LocalRunner.measure, LocalRunner.resample

        async def slow_measure(*arguments):
            trial = await measure(*arguments)
            self.skip(seconds * trial.samples)
            return dataclasses.replace(trial, seconds=seconds * trial.samples)

        async def slow_resample(*arguments, **options):
            samples = await resample(*arguments, **options)
            self.skip(seconds * len(samples))
            return samples

        self._monkeypatch.setattr(LocalRunner, "measure", slow_measure)
        self._monkeypatch.setattr(LocalRunner, "resample", slow_resample)


@pytest.fixture
async def clock(monkeypatch):
    return SkippingClock(asyncio.get_running_loop(), monkeypatch)
