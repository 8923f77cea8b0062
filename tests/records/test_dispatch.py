"""Dispatchers, fitted to made-up trials whose true costs are known, and their files."""

import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest

import aiotune as at
from aiotune.records.dispatch_fit import fit_dispatch, summarise
from aiotune.records.record import RETRACTED, WINNER, Record
from tests.records.sample_records import task_key, write_run

STORED = Path(__file__).with_name("fixtures") / "dispatch_v1.json"
CONFIGS = [{"MR": mr, "NR": nr} for mr in (1, 2, 4, 6, 8) for nr in (4, 8, 16, 32)]


def seconds(workload, config):
    """A tiled kernel: large tiles are efficient, but whole ones must cover the output."""
    mr, nr = config["MR"], config["NR"]
    padded = math.ceil(workload["m"] / mr) * mr * math.ceil(workload["n"] / nr) * nr
    return 1e-9 * padded * (1 + 2 / mr + 6 / nr)


def allowed(workload):
    return [config for config in CONFIGS if config["MR"] <= workload["m"]]


def shapes(count, seed):
    rng = Random(seed)
    sizes = {(int(2 ** rng.uniform(1, 7)), int(2 ** rng.uniform(2, 8))) for _ in range(count)}
    return [{"m": m, "n": n} for m, n in sorted(sizes)]


def trial(config, outcome):
    if isinstance(outcome, str):
        return at.Trial(config, at.Status(outcome), error="it failed")
    return at.Trial(config, at.Status.OK, outcome)


def table(workload, outcomes, **traits):
    """`outcomes` maps values of the knob `tile` to a cost or a status."""
    trials = [trial({"tile": tile}, outcome) for tile, outcome in outcomes.items()]
    return task_key("k", workload, **traits), trials


def tiles(dispatch, *sizes):
    return [dispatch.get({"n": n})["tile"] for n in sizes]


def mean_ratio(workloads, costs, references):
    logs = [math.log(costs(workload) / references(workload)) for workload in workloads]
    return math.exp(sum(logs) / len(logs))


def optimum(workload):
    return min(seconds(workload, config) for config in allowed(workload))


@pytest.fixture(scope="module")
def gemm():
    """Six trials at each of 40 shapes, the dispatcher, and the pairs that have been measured."""
    rng, tables, measured = Random(0), [], []
    for workload in shapes(40, 0):
        key = task_key("gemm", workload, default=CONFIGS[0], constraints=("MR <= m",))
        configs = [CONFIGS[0], *rng.sample(allowed(workload)[1:], 5)]
        tables.append((key, [trial(config, seconds(workload, config)) for config in configs]))
        measured += [(workload, config) for config in configs]

    def measure(pairs):
        assert all(pair not in measured and pair[1] in allowed(pair[0]) for pair in pairs)
        measured.extend(pairs)
        return [trial(config, seconds(workload, config)) for workload, config in pairs]

    return tables, fit_dispatch(tables, 6, measure=measure), measured


def test_unseen_workloads_come_near_their_optimum_and_the_stated_loss_is_honest(gemm):
    _, dispatch, _ = gemm
    unseen = shapes(200, 1)

    def cost(workload):
        return seconds(workload, dispatch.get(workload))

    against_best = mean_ratio(unseen, cost, optimum)
    against_default = mean_ratio(unseen, cost, lambda workload: seconds(workload, CONFIGS[0]))
    singles = [c for c in CONFIGS if c["MR"] <= 2]
    best_single = min(mean_ratio(unseen, lambda w, c=c: seconds(w, c), optimum) for c in singles)
    assert len(dispatch.configs) == 6
    assert against_best < 1.12 < 1.4 < best_single
    assert 1 + dispatch.loss.against_best == pytest.approx(against_best, abs=0.06)
    assert 1 + dispatch.loss.against_default == pytest.approx(against_default, rel=0.15)
    assert f"{dispatch.loss.against_best:.1%} costlier than the best known" in repr(dispatch)


def test_each_tuned_workload_gets_a_variant_that_passed_there(gemm):
    tables, dispatch, measured = gemm
    assert len(measured) > 6 * len(tables)
    assert all((key.workload, dispatch.get(key.workload)) in measured for key, _ in tables)
    assert dispatch.unchecked == []
    assert len(dispatch.rule.exact) < len(tables) / 2


def test_no_workload_gets_a_forbidden_config_though_none_so_small_was_tuned(gemm):
    tables, dispatch, _ = gemm
    assert min(key.workload["m"] for key, _ in tables) > 1
    for m in (*range(1, 10), 10**400):
        for n in (0, 1, 33, 2.5, 10**30):
            assert dispatch.get({"m": m, "n": n})["MR"] <= m
    with pytest.raises(at.InputError, match=r"m=0, n=4: the constraints \(MR <= m\) forbid all 6"):
        dispatch.get({"m": 0, "n": 4})


def test_a_file_gives_the_same_answers_without_numpy_or_xgboost(gemm, tmp_path):
    tables, dispatch, _ = gemm
    dispatch.write(path := tmp_path / "gemm.json")
    workloads = shapes(100, 2) + [key.workload for key, _ in tables]
    program = f"""
import json, sys, aiotune
best = aiotune.Best.load({str(path)!r})
print(json.dumps([best.get("gemm", workload) for workload in {workloads}]))
assert not {{"numpy", "xgboost"}} & set(sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    assert json.loads(output) == [dispatch.get(workload) for workload in workloads]
    assert repr(at.Best.load(path).dispatch("gemm")) == repr(dispatch)


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ({"m": 8}, "lacks 'n'. Its workloads have m, n"),
        ({"m": 8, "N": 8}, "no workload key 'N'. Did you mean 'n'"),
        ({"m": 8, "n": "8"}, "tuned with numbers for 'n', not '8'"),
        ({"m": 8, "n": math.nan}, "holds nan"),
        ((8, 8), "is a dict of its entries"),
    ],
)
def test_a_bad_look_up_is_explained(gemm, workload, message):
    with pytest.raises(at.InputError, match=message):
        gemm[1].get(workload)


@pytest.mark.parametrize(("weight", "tile"), [(1, 2), (20, 1)])
def test_one_variant_is_the_best_single_config_by_weighted_ratios(weight, tile):
    small = table({"n": 1}, {1: 1.0, 2: 1.2, 3: 2.0}, weight=weight)
    large = table({"n": 1000}, {1: 2000.0, 2: 1200.0, 3: 1000.0})
    assert fit_dispatch([small, large], 1).configs == [{"tile": tile}]


@pytest.mark.parametrize(("maximize", "shift"), [(True, 0), (False, -5), (True, -5)])
def test_costs_may_be_maximised_or_negative(maximize, shift):
    traits = {"maximize": maximize, "timed": False}
    tables = [table({"n": n}, {1: n + shift, 2: 10 - n + shift}, **traits) for n in (1, 2, 8, 9)]
    dispatch = fit_dispatch(tables, 2)
    assert tiles(dispatch, 1, 9) == ([2, 1] if maximize else [1, 2])
    assert (dispatch.loss.against_best is None) == (shift < 0)


def test_a_config_that_was_wrong_once_serves_only_where_it_passed():
    tables = [table({"n": n}, {1: 2.0, 4: 1.0}) for n in (4, 8, 16, 32)]
    tables.append(table({"n": 7}, {1: 2.0, 4: "wrong_answer"}))
    assert tiles(fit_dispatch(tables, 2), 4, 32, 7, 15, 12) == [4, 4, 1, 1, 1]
    assert fit_dispatch(tables, 1).configs == [{"tile": 1}]


def test_a_variant_that_fails_its_check_is_not_sent_there():
    tables = [table({"n": n}, {1: 2.0, 4: 1.0}) for n in (4, 8, 16)] + [table({"n": 7}, {1: 2.0})]
    tables.append(table({"n": 9}, {1: 2.0, 2: 3.0}))
    asked = []

    def measure(pairs):
        asked.extend(pairs)
        return [trial(config, "crashed") for _, config in pairs]

    assert fit_dispatch(tables, 1, measure=measure).configs == [{"tile": 1}]
    assert ({"n": 7}, {"tile": 4}) in asked


def test_a_workload_where_all_failed_is_refused_and_an_untried_one_is_flagged(caplog):
    tables = [table({"n": 1}, {1: 1.0}), table({"n": 2}, {2: "run_error"}), table({"n": 3}, {})]
    dispatch = fit_dispatch(tables, 2)
    assert tiles(dispatch, 1, 3) == [1, 1]
    assert dispatch.unchecked == [{"n": 3}]
    assert "no variant has been run on 1 of its 3 tuned workloads, such as (n=3)" in caplog.text
    with pytest.raises(at.InputError, match="no variant for n=2: each failed there"):
        dispatch.get({"n": 2})


def test_without_measuring_a_checked_variant_beats_a_faster_one_and_the_price_is_told(caplog):
    tables = [table({"n": n}, {1: 3.0, 4: 1.0}) for n in (4, 8, 16)] + [table({"n": 7}, {1: 3.0})]
    assert fit_dispatch(tables, 1).configs == [{"tile": 1}]
    assert "but were not run everywhere" in caplog.text
    assert tiles(fit_dispatch(tables, 2), 7, 8) == [1, 4]


def test_variants_that_would_lose_to_the_default_on_unseen_workloads_are_told(caplog):
    def fit(costs):
        tables = [table({"n": n}, {1: 1.0, 2: costs[n]}, default={"tile": 1}) for n in costs]
        return fit_dispatch(tables, 2).loss.against_default

    costs = dict.fromkeys(range(64, 512, 64), 0.9)
    assert fit(costs) < 0 and "than the default" not in caplog.text
    assert f"cost {fit(costs | {256: 8.0}):.0%} more than the default" in caplog.text


def test_entries_may_be_texts_and_lists_with_unseen_values():
    def outcomes(dtype, rows):
        best = 3 if dtype == "int8" else 1 if rows < 100 else 2
        return {tile: 1.0 if tile == best else 2.0 for tile in (1, 2, 3)}

    pairs = [
        (dtype, rows) for dtype in ("f32", "int8", None) for rows in (8, 16, 32, 256, 512, 999)
    ]
    tables = [table({"dtype": d, "shape": [r, 5]}, outcomes(d, r)) for d, r in pairs]
    dispatch = fit_dispatch(tables, 3)
    asked = [("f32", (20, 5)), ("f32", (700, 5)), ("int8", (20, 5)), (None, (700, 9))]
    assert [dispatch.get({"dtype": d, "shape": s})["tile"] for d, s in asked] == [1, 2, 3, 2]
    assert dispatch.get({"dtype": {"bits": 4}, "shape": []}) in dispatch.configs


def test_constraints_that_were_not_recorded_need_the_task(tmp_path):
    tables = [table({"n": n}, {1: 2.0, 4: 1.0}, constraints=None) for n in (4, 8)]
    dispatch = fit_dispatch(tables, 2, valid=lambda config, w: w["n"] % config["tile"] == 0)
    assert tiles(dispatch, 4, 12, 13) == [4, 4, 1]
    dispatch.write(tmp_path / "k.json")
    best = at.Best.load(tmp_path / "k.json")
    assert best.get("k", {"n": 8}) == {"tile": 4}
    with pytest.raises(at.InputError, match="constraint that could not be recorded"):
        best.get("k", {"n": 13})


@pytest.mark.parametrize(
    ("tables", "variants", "message"),
    [
        ([table({"n": 1}, {1: 1.0})], 0, "variants must be a whole number of at least 1"),
        ([table({"n": 1}, {1: 1.0})], 257, "at most 256"),
        ([table({"n": 1}, {1: "crashed"})], 2, "No config of k has worked"),
        ([table({"n": 1}, {1: 1.0}), table({"m": 1}, {1: 1.0})], 2, "unlike keys"),
        ([table({"n": 1}, {4: 1.0}, constraints=("tile <= n",))], 2, "forbid every config"),
    ],
)
def test_a_fit_that_cannot_be_made_is_explained(tables, variants, message):
    with pytest.raises(at.InputError, match=message):
        fit_dispatch(tables, variants)


def test_the_summary_agrees_with_the_dispatchers_whatever_the_order_of_the_tables():
    costs = {n: {tile: 1 + abs(math.log(tile / n)) for tile in (1, 4, 16)} for n in (16, 1, 4, 5)}
    tables = [table({"n": n}, outcomes) for n, outcomes in costs.items()]
    steps = summarise(tables)
    assert [step.count for step in steps] == [1, 2, 3]
    assert steps[0].tuned.against_best > steps[1].tuned.against_best > 0
    for step in steps:
        dispatch = fit_dispatch(tables[::-1], step.count)
        assert (dispatch.configs, dispatch.loss) == (step.configs, step.unseen)
        assert [step.configs[s.variant]["tile"] for s in step.served] == tiles(dispatch, *costs)


def test_records_give_the_races_winner_and_heed_retractions_and_devices(tmp_path, caplog):
    def records(workload, outcomes, **traits):
        key, trials = table(workload, outcomes, **traits)
        return [Record(key, found) for found in trials]

    lucky, raced = records({"n": 1}, {1: 1.0, 2: 1.2})
    wrong, right = records({"n": 2}, {3: 1.0, 4: 2.0})
    earlier_form = replace(records({"size": 1}, {5: 1.0})[0], time=0)
    retraction = replace(wrong, kind=RETRACTED, trial=trial({"tile": 3}, "wrong_answer"))
    elsewhere = records({"n": 3}, {6: 0.1}, device="Another CPU")
    write_run(tmp_path, earlier_form, lucky, raced, replace(raced, kind=WINNER))
    write_run(tmp_path, wrong, right, retraction, *elsewhere)
    best = at.Best.load(tmp_path, device="Example CPU")
    dispatch = best.dispatch("k")
    assert (tiles(dispatch, 1, 2), len(dispatch.configs)) == ([2, 4], 2)
    assert "left out 1 of 3 workloads" in caplog.text
    with pytest.raises(at.InputError, match=r"no task 'K'. Did you mean 'k'"):
        best.dispatch("K")


def test_a_file_of_version_1_still_means_the_same(tmp_path):
    best = at.Best.load(STORED)
    expected = {
        (16, 9, "float32"): 8,
        (12, 9, "float32"): 6,
        (7, 9, "bfloat16"): 6,  # The first choice is forbidden.
        (5, 9, "float32"): 1,
        (16, 9, "int8"): 1,
        (16, 99, "int8"): 8,
        (64, 64, "float32"): 6,
    }
    for (m, n, dtype), rows in expected.items():
        assert best.get("gemm", {"m": m, "n": n, "dtype": dtype}) == {"MR": rows}
    assert best
    assert best.get("other", {"m": 1}, "default") == "default"
    best.dispatch("gemm").write(tmp_path / "again.json")
    assert at.Best.load(tmp_path / "again.json").dispatch("gemm").rule == best.dispatch("gemm").rule
    with pytest.raises(at.InputError, match=r"has 3 variants. To have 2, load the records"):
        best.dispatch("gemm", variants=2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "dispatch format 2.*Upgrade aiotune"),
        ("MR <= m", "__import__('os').getpid()", "is not allowed"),
        ("MR <= m", "MR <= k", "uses 'k', which it lacks"),
        ("[0, 50, 400]", "[0, 50]", "dispatcher 1: its 'trees' is wrong"),
        ('"operand": 8', '"operand": 0', "its 'operand' is wrong"),
        ('"threshold": 0.1', '"threshold": NaN', "its 'threshold' is wrong"),
        ("}, 1]", "}, 3]", "its 'exact' is wrong"),
        ('"keys"', '"key"', "its 'keys' is missing"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, old, new, message):
    (path := tmp_path / "k.json").write_text(STORED.read_text().replace(old, new))
    with pytest.raises(at.InputError, match=message):
        at.Best.load(path)
