"""The sampler's decisions, on a fake clock."""

import itertools
import types

import pytest

from aiotune import InputError, Timing
from aiotune.measure import sampling
from aiotune.measure.sampling import SamplingBudget, TimingSampler


@pytest.fixture
def clock(monkeypatch):
    fake = types.SimpleNamespace(now=0.0, slept=[])
    fake.perf_counter, fake.sleep = lambda: fake.now, fake.slept.append
    monkeypatch.setattr(sampling, "time", fake)
    return fake


def sample(clock, per_call, best=None, seconds=30, **timing):
    times, batches = itertools.cycle(per_call), []

    def run(calls):
        batches.append(calls)
        clock.now += (took := calls * next(times))
        return took

    return TimingSampler(SamplingBudget(Timing(**timing), best, seconds)).timings(run, []), batches


def test_the_closer_to_the_best_the_more_samples(clock):
    noisy = [0.0100, 0.0117, 0.0103, 0.0112, 0.0101, 0.0119]
    counts = [len(sample(clock, noisy, best=0.01 / ratio)[0]) for ratio in (10, 2, 1.3, 1.05, 0.9)]
    assert counts[:4] == [1, 2, 3, 5]
    assert counts[4] > 5


def test_one_slow_sample_does_not_drop_a_winner(clock):
    samples, _ = sample(clock, [0.025, 0.009, 0.009, 0.009, 0.009], best=0.01)
    assert len(samples) == 5


def test_short_calls_are_batched(clock):
    samples, batches = sample(clock, [1e-7], min_repeat_ms=20)
    assert samples == pytest.approx([1e-7] * 5)
    assert all(calls * 1e-7 >= 0.02 for calls in batches[-5:])


def test_number_and_repeat_are_obeyed_even_by_a_slow_candidate(clock):
    assert sample(clock, [1e-6], best=1e-9, number=3, repeat=4)[1] == [3, 3, 3, 3]


def test_cooldown_comes_before_each_sample(clock):
    sample(clock, [0.01], repeat=3, cooldown_ms=50)
    assert clock.slept == [0.05] * 3


def test_sampling_stops_short_of_the_timeout(clock):
    assert len(sample(clock, [0.4], seconds=1)[0]) == 1


@pytest.mark.parametrize("option", [{"number": 0}, {"repeat": 1.5}, {"cooldown_ms": -1}])
def test_a_bad_timing_option_is_named(option):
    with pytest.raises(InputError, match=next(iter(option))):
        Timing(**option)
