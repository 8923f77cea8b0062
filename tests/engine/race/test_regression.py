"""The verdicts of `RegressionTest`, on simulated samples from a drifting machine."""

import math
from random import Random

from aiotune.core.trial import RaceStats, Status, Trial
from aiotune.engine.race.regression import RegressionTest
from aiotune.records.record import Record, TaskKey


def sample(cost):
    return Trial({}, Status.OK, cost)


def regressions(seed, slowdown=1.0, everything=1.0, lead=3.0, has_default=True):
    """The record says that the pinned config took 1, with a lead of 3."""
    rng = Random(seed)
    recorded = 3 * math.exp(rng.gauss(0, 0.01))
    stats = RaceStats(
        (0.98, 1.02), [], recorded, (recorded / 1.022, recorded * 1.022), None, "", {}
    )
    record = Record(TaskKey("t", {}, "cpu", {}), sample(1.0), race_stats=stats)
    test = RegressionTest(record, False, True, True, False, 0.05)
    while not test.is_settled:
        drift, luck = everything * rng.uniform(0.8, 1.5), math.exp(rng.gauss(0, 0.03))

        def timed(cost, drift=drift):
            return sample(cost * drift * math.exp(rng.gauss(0, 0.03)) * rng.choice([1] * 9 + [3]))

        pairs = [(timed(slowdown * luck), timed(lead)) for _ in range(9)]
        test.blocks.append([(ours, other if has_default else None) for ours, other in pairs])
    return {found.basis for found in test.comparisons() if found.has_regressed}


def test_drift_and_outliers_raise_no_alarm_and_hide_no_regression():
    assert not any(regressions(seed) for seed in range(100))
    assert all(regressions(seed, slowdown=1.15) == {"lead"} for seed in range(100))
    assert not any(regressions(seed, slowdown=0.5) for seed in range(10))


def test_a_slowdown_of_every_config_shows_once_no_drift_explains_it():
    assert regressions(0, everything=1.5) == set()
    assert regressions(0, everything=4) == {"drifting cost"}
    assert regressions(0, slowdown=4, has_default=False) == {"drifting cost"}
    assert regressions(0, lead=0.8) == {"lead", "default"}
