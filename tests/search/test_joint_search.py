"""The joint search of a group, driven as the engine drives it, on made-up kernels."""

import functools
import math
from collections import Counter
from random import Random

import pytest
from threadpoolctl import threadpool_limits

import aiotune as at
from aiotune.core.jsonvalue import canonical
from aiotune.search.knob_space import KnobSpace
from aiotune.search.worker import SearchWorker

TILES = at.Space({"rows": range(1, 13), "depth": at.pow2(8, 256), "order": ["across", "down"]})
SIZES = [{"m": m} for m in Random(0).sample(range(5, 60), 12)]


@pytest.fixture(autouse=True)
def one_thread():
    with threadpool_limits(1):
        yield


def tile_cost(workload, config):
    m, rows = workload["m"], config["rows"]
    order = 1 if (config["order"] == "down") == (m > 30) else 1.3
    depth = 1 + abs(math.log2(config["depth"] / 64)) / 6
    return math.ceil(m / rows) * (rows + 2) * order * depth


class Group:
    def __init__(self, workloads, spaces=TILES, seed=0, recorded=(), features=None, **by_member):
        self.workloads, self.trials = workloads, []
        self.spaces = spaces if isinstance(spaces, list) else [spaces] * len(workloads)
        makers = [functools.partial(KnobSpace, space, features) for space in self.spaces]
        self.worker = SearchWorker({str(index): make for index, make in enumerate(makers)}, seed)
        members = [
            {"id": str(index), "workload": workload, "weight": 1, "pending": [], "hints": []}
            | {name: values[index] for name, values in by_member.items()}
            for index, workload in enumerate(workloads)
        ]
        members += [{"id": None, "workload": there, "hints": [some]} for there, some in recorded]
        self.worker.start_group("kernel", members)

    def ask(self, n, results=(), closed=(), progress=None):
        return self.worker.exchange_group("kernel", results, closed, n, progress)

    def run(self, loss, trials, seconds=None, with_progress=False):
        results = []
        while (left := trials - len(self.trials)) and (
            pairs := self.ask(min(3, left), results, (), with_progress * (1 - left / trials))
        ):
            results = []
            for index, config in pairs:
                took = seconds and seconds(index, config in [c for _, c, _ in self.trials])
                self.trials.append((index, config, loss(self.workloads[index], config)))
                results.append((*self.trials[-1], took))
        return self

    def counts(self):
        return Counter(index for index, _, _ in self.trials)

    def score(self, loss):
        """The geometric mean of the optimum's cost over the best found, or the inverse."""
        logs = []
        for index, workload in enumerate(self.workloads):
            found = min(lost for at_, _, lost in self.trials if at_ == index and lost is not None)
            losses = (loss(workload, config) for config in self.spaces[index])
            logs.append(abs(math.log(found / min(x for x in losses if x is not None))))
        return math.exp(-sum(logs) / len(logs))


@pytest.mark.parametrize(
    "loss",
    [
        lambda workload, config: config["t"][0] - 2,
        lambda workload, config: None,
        lambda workload, config: 0,
        lambda workload, config: None if workload["n"] == 4 else config["t"][0] * 1e307,
    ],
)
def test_proposes_each_valid_pair_once_where_spaces_differ(loss):
    workloads = [{"n": 4, "type": "f4"}, {"n": 6, "type": None}, {"n": 12, "type": [1, "x"]}]
    knobs = {"kind": ["x", None, 2.5], "order": at.permutation("ij")}
    spaces = [at.Space(knobs | {"t": at.split(w["n"], 2)}, f"t[0] < {w['n']}") for w in workloads]
    trials = Group(workloads, spaces).run(loss, 200, with_progress=True).trials
    valid = [(index, canonical(config)) for index, space in enumerate(spaces) for config in space]
    assert sorted((index, canonical(config)) for index, config, _ in trials) == sorted(valid)


@pytest.mark.parametrize(
    "loss",
    [
        tile_cost,
        lambda workload, config: -1 / tile_cost(workload, config),
        lambda workload, config: None if config["depth"] > 64 else tile_cost(workload, config),
    ],
)
def test_eight_trials_a_workload_come_near_each_optimum(loss):
    assert Group(SIZES).run(loss, 96).score(loss) > 0.98  # Random search reaches about 0.8.


def test_a_space_too_large_to_list():
    def loss(workload, config):
        return 1 + sum(abs(math.log(value / workload["n"])) for value in config.values())

    workloads = [{"n": n} for n in (20, 50, 100, 200, 400, 800)]
    group = Group(workloads, at.Space({knob: range(1, 2000) for knob in "abcd"})).run(loss, 120)
    best = [min(lost for at_, _, lost in group.trials if at_ == index) for index in range(6)]
    assert sum(best) / 6 < 2.5  # Random search reaches about 6.


def test_every_workload_gets_a_first_trial_before_any_a_second_and_they_share_builds():
    workloads = [{"m": m} for m in range(1, 301)]
    default = {"rows": 1, "depth": 8, "order": "down"}
    group = Group(workloads, pending=[[default] * (index == 7) for index in range(300)])
    pairs = group.ask(298, closed=[9])
    assert sorted(index for index, _ in pairs) == sorted(set(range(300)) - {7, 9})
    assert len({canonical(config) for _, config in pairs}) <= 4


def test_a_closed_workload_gets_no_more_trials():
    group = Group(SIZES[:3]).run(tile_cost, 21)
    assert {index for index, _ in group.ask(20, closed=[0, 2])} == {1}
    assert group.ask(1, closed=[1]) == []


def test_a_workload_where_all_fails_does_not_take_the_budget():
    group = Group(SIZES[:6]).run(lambda w, c: None if w == SIZES[0] else tile_cost(w, c), 60)
    assert group.counts()[0] < 20


def test_trials_follow_weights_and_seconds():
    counts = Group(SIZES[:6], weight=[100] * 3 + [1] * 3).run(tile_cost, 54).counts()
    assert counts[0] + counts[1] + counts[2] > 33
    counts = Group(SIZES[:6]).run(tile_cost, 54, lambda index, _: 1 if index < 3 else 100).counts()
    assert counts[0] + counts[1] + counts[2] > 33


def test_slow_builds_make_it_reuse_configs():
    def builds(seconds):
        trials = Group(SIZES).run(tile_cost, 72, lambda _, built: 1 + seconds * (not built)).trials
        return len({canonical(config) for _, config, _ in trials})

    assert builds(100) < 0.8 * builds(0)


def test_records_of_other_workloads_make_a_new_one_cheap():
    rng, configs = Random(0), list(TILES)
    recorded = [(w, [(c, tile_cost(w, c)) for c in rng.sample(configs, 20)]) for w in SIZES]
    group = Group([{"m": 21}, {"m": 44}], recorded=recorded).run(tile_cost, 4)
    assert group.score(tile_cost) > 0.95


def test_a_hint_is_tried_first_and_a_malformed_one_is_passed_over():
    hint = {"rows": 7, "depth": 64, "order": "down"}
    hints = [[[("text", 0.5), ({"other": [1]}, 0.7), (hint, 1.0), (hint | {"rows": 2}, None)]], []]
    group = Group(SIZES[:2], hints=hints).run(tile_cost, 24)
    assert group.trials[0][:2] == (0, hint)


def test_the_users_features_reach_the_model():
    def hidden(config):
        return config["a"] * 7919 % 1009

    def loss(workload, config):
        return workload["m"] * (50 + hidden(config))

    group = Group(SIZES[:6], at.Space({"a": range(1000)}), features=lambda c: [hidden(c)])
    late = group.run(loss, 48).trials[-12:]
    assert sorted(hidden(config) for _, config, _ in late)[6] < 30


def test_the_end_of_the_budget_checks_six_variants_where_they_would_serve():
    workloads = [{"m": m} for m in range(10, 410, 10)]  # Each has its own optimum.
    group = Group(workloads, at.Space({"a": range(1, 420)}))
    group.run(lambda workload, config: 1 + ((config["a"] - workload["m"]) / 60) ** 2, 240)
    pairs = group.ask(14, progress=0.95)
    variants = {config["a"] for _, config in pairs}
    assert len(variants) <= 6
    assert variants <= {config["a"] for _, config, _ in group.trials}
    assert len({index for index, _ in pairs}) == 14
    assert all(abs(config["a"] - workloads[index]["m"]) < 70 for index, config in pairs)


def test_a_seed_repeats():
    first, second, other = (Group(SIZES[:4], seed=s).run(tile_cost, 30).trials for s in (1, 1, 2))
    assert first == second != other


def test_with_many_trials_each_of_a_few_unrelated_workloads_reaches_its_own_optimum():
    def loss(workload, config):
        rng = Random(workload["name"])
        return 1 + sum(abs(value - rng.randrange(12)) for value in config.values())

    space = at.Space({knob: range(12) for knob in "abcd"})
    trials = Group([{"name": "x"}, {"name": "y"}], space).run(loss, 130).trials
    assert {index for index, _, lost in trials if lost == 1} == {0, 1}
