"""A second input may break what a right kernel relies on, and must not count against it."""

import gc
import time

import numpy as np
import pytest

import aiotune as at
from aiotune.measure import derived_inputs
from tests.helpers import SharedLog, spin, statuses, tune_one

X = np.random.default_rng(3).standard_normal(300).astype("f4")
ONCE = {"confirm": False, "timing": at.Timing(repeat=1)}
PROBED = {"objective": "0 * time"}


async def test_a_default_whose_output_grows_on_another_input_is_not_wrong():
    source = """#include <math.h>
    void keep(float *y, const float *x) {
        for (int i = 0; i < 300; i++) if (fabsf(x[i]) < 0.5f) *y++ = x[i];
    }"""
    args = at.out(int(np.sum(np.abs(X) < 0.5)), "f4"), X
    task = at.CKernel(source, "keep", {"K": [1]}, args=args, default={"K": 1})
    assert statuses(await tune_one(task, **ONCE), "K") == {1: "ok"}


async def test_an_estimate_near_its_first_answer_does_not_ignore_its_input():
    def args(rng):
        is_first = rng.random() == np.random.default_rng(0).random()
        return (np.array([100.0, 100.0] if is_first else [100.5, 104.5]),)

    def mean(x, step):
        return x[::step].mean()

    checking = {"args": args, "reference": np.mean, "rtol": 0.01, "atol": 0}
    task = at.Function(mean, {"step": [1, 2]}, **checking, **PROBED)
    assert statuses(await tune_one(task, **ONCE), "step") == {1: "ok", 2: "ok"}


async def test_ties_that_are_broken_differently_from_call_to_call_are_no_kept_state():
    calls = []

    def args(rng):
        is_first = rng.random() == np.random.default_rng(0).random()
        return (np.array([1, 2, 3] if is_first else [3, 3, 1]),)

    def argmax(x, k):
        ties = np.flatnonzero(x == x.max())
        calls.append(k)
        return ties[0 if len(calls) == 1 else -1]

    task = at.Function(argmax, {"k": [1]}, args=args, reference=np.argmax)
    assert statuses(await tune_one(task, **ONCE), "k") == {1: "ok"}


async def test_a_failure_on_the_new_inputs_of_a_timing_does_not_count(tmp_path):
    log, seen = SharedLog(tmp_path / "inputs"), set()

    def double(x, k):
        if x.tobytes() not in seen:
            time.sleep(0.12)
            seen.add(x.tobytes())
            if not np.array_equal(x, X):
                log.write("new")
                assert len(log.lines()) <= 5, "only those of the probe are valid"
        return 2 * x

    task = at.Function(double, {"k": [1]}, args=(X,), reference=lambda x: 2 * X)
    result = await tune_one(task, confirm=False, timing=at.Timing(repeat=3))
    assert statuses(result, "k") == {1: "ok"}


async def test_a_long_batch_on_new_inputs_is_cut_short():
    seen = set()

    def double(x, k):
        time.sleep(0 if x.tobytes() in seen else 0.02)
        seen.add(x.tobytes())
        return 2 * x

    task = at.Function(double, {"k": [1]}, args=(X,), reference=lambda x: 2 * x)
    result = await tune_one(task, confirm=False, timing=at.Timing(number=2000, repeat=1))
    assert result.cost >= 0.02


def test_the_new_inputs_of_a_timing_take_the_same_branches():
    inputs = [derived_inputs.derive(derived_inputs.nudged, X, seed) for seed in range(50)]
    assert len({values.tobytes() for values in [X, *inputs]}) == 51
    assert all(np.sum((np.abs(values) < 0.5) != (np.abs(X) < 0.5)) <= 2 for values in inputs)
    keys = np.sort(np.random.default_rng(0).choice(9999, 500, replace=False))
    new_keys = derived_inputs.derive(derived_inputs.nudged, keys, 1)
    assert 0 < np.sum(new_keys != keys) <= 3
    assert np.all(np.diff(new_keys) > 0)


async def test_args_may_set_what_the_function_reads():
    state = {}

    def args(rng):
        state["weights"] = rng.random(50)
        return (rng.random(50),)

    def weigh(x, k=0):
        return x * state["weights"]

    task = at.Function(weigh, {"k": [1, 2]}, args=args, reference=weigh, **PROBED)
    assert statuses(await tune_one(task), "k") == {1: "ok", 2: "ok"}


async def test_an_answer_that_the_reference_does_not_repeat_convicts_nobody():
    heap = set()

    def find(x, k):
        if 9.5 not in x:  # With no sentinel, a search ends wherever earlier work has left one.
            return len(x) + len(heap)
        heap.add(k)
        return int(np.argmax(x == 9.5))

    args = (np.append(X, 9.5),)
    task = at.Function(find, {"k": [1, 2]}, args=args, default={"k": 1}, **PROBED)
    assert statuses(await tune_one(task, **ONCE), "k") == {1: "ok", 2: "ok"}


@pytest.mark.parametrize("confirm", [True, False])
async def test_a_cheat_with_a_small_gain_loses_whether_or_not_a_race_follows(confirm):
    def total(x, cheat, kept={}):  # noqa: B006
        spin(0.004 if cheat else 0.005)
        return kept.setdefault("total", x.sum()) if cheat else x.sum()

    args = {"args": lambda rng: (rng.random(16),), "reference": lambda x: x.sum()}
    task = at.Function(total, {"cheat": [False, True]}, default={"cheat": False}, **args)
    result = (await at.tune(task, strategy="grid", confirm=confirm))["total"]
    assert (result.config, result.warnings) == ({"cheat": False}, [])


async def test_a_worker_frees_a_dropped_tasks_arguments_without_a_collection():
    def count_live(x, k):
        gc.disable()
        return sum(type(thing).__name__ == "Arguments" for thing in gc.get_objects())

    async with at.Engine(workers=1) as engine:
        for _ in range(4):
            metrics = {"live": lambda output: output}
            task = at.Function(count_live, {"k": [1]}, args=(np.ones(4),), metrics=metrics)
            result = await engine.start(task, strategy="grid", confirm=False).result()
            del task
            gc.collect()
    assert result["count_live"].metrics["live"] <= 2
