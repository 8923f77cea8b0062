"""An interval has the sign of its samples, and still holds the truth."""

import random

import pytest

from aiotune.engine.race.race import Race


def race_result(draw, rounds, *, count=1, default=None, maximize=False):
    race = Race(count, default, timed=False, maximize=maximize)
    while (order := race.next_round()) and race.rounds < rounds:
        race.add({candidate: draw(candidate) for candidate in order})
    return race.result()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("maximize", [False, True])
def test_short_and_noisy_races_keep_the_sign_and_the_coverage(sign, maximize):
    rng = random.Random(0)
    results = [
        race_result(lambda _: sign * rng.uniform(0.05, 1.95), rounds, maximize=maximize)
        for rounds in [3, 4, 6] * 100
    ]
    assert all(sign * end > 0 for result in results for end in result.interval)
    assert sum(result.interval[0] <= sign <= result.interval[1] for result in results) >= 270


def test_samples_of_both_signs_may_span_zero_and_samples_with_zeros_stop_there():
    low, high = race_result(lambda _, samples=[-1, 5, 2]: samples.pop(), 3).interval
    assert low < -1 < 5 < high
    assert race_result(lambda _, samples=[0, 0, 1]: samples.pop(), 3).interval[0] == 0


def test_a_small_default_stays_positive_beside_a_noisy_winner():
    rng = random.Random(0)

    def draw(candidate):
        return rng.uniform(1, 2) if candidate else rng.uniform(1e5, 3e5)

    for _ in range(20):
        assert 1 <= race_result(draw, 5, count=2, default=1, maximize=True).default_cost <= 2
