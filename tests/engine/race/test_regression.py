"""The verdicts of `RegressionTest`, on simulated samples from a drifting machine."""

import math
from random import Random

from aiotune.core.trial import Lead, RaceStats, Status, Trial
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


def test_the_lead_is_compared_in_the_state_that_the_machine_had_for_its_record():
    """A busy neighbour slows the default by 60%, and the pinned config by only 40%."""
    quiet, busy = (1.0, 3.0), (1.4, 4.8)

    def has_regressed(recorded, states, slowdown):
        stats = RaceStats((1, 1), [], 3.0, None, None, "", {}, Lead(*recorded, 0.005))
        record = Record(TaskKey("t", {}, "cpu", {}), sample(1.0), race_stats=stats)
        test, rng = RegressionTest(record, False, True, True, False, 0.05), Random(0)
        while not test.is_settled:
            ours, other = rng.choice(states)
            test.blocks.append([(sample(ours * slowdown * rng.gauss(1, 0.01)), sample(other))])
        return any(found.has_regressed for found in test.comparisons())

    for recorded in quiet, busy:
        for states in [quiet], [busy], [quiet, busy]:
            assert not has_regressed(recorded, states, 1)
            assert has_regressed(recorded, states, 1.15 if recorded in states else 1.5)


def test_a_slow_spell_of_the_pinned_config_alone_is_no_regression():
    stats = RaceStats((1, 1), [], 3.0, None, None, "", {}, Lead(1.0, 3.0, 0.005))
    record = Record(TaskKey("t", {}, "cpu", {}), sample(1.0), race_stats=stats)
    for spell, has_regressed in (9, False), (99, True):
        test = RegressionTest(record, False, True, True, False, 0.05)
        while not test.is_settled:
            test.blocks.append([(sample(1.35 if len(test.blocks) < spell else 1), sample(3))])
        assert any(found.has_regressed for found in test.comparisons()) == has_regressed
