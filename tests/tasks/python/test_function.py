import functools
import time

import numpy as np
import pytest

import aiotune as at
from tests.helpers import SharedLog, spin, statuses, trial_at, tune_one


async def test_the_fastest_right_answer_wins():
    def total(x, way):
        time.sleep({"slow": 0.1, "quick": 0.002, "cheat": 0}[way])
        return x[1:].sum() if way == "cheat" else x.sum()

    task = at.Function(
        total,
        space={"way": ["cheat", "quick", "slow"]},
        args=lambda rng: (rng.random(100),),
        reference=np.sum,
        default={"way": "slow"},
    )
    result = await tune_one(task)
    assert result.config == {"way": "quick"}
    assert trial_at(result, way="cheat").status == "wrong_answer"
    assert result.speedup == result.default_cost / result.cost > 1


async def test_outputs_are_checked_in_order():
    def both(doubled, x, bumped, k):
        doubled[:] = 2 * x
        bumped += k

    args = (at.out(4, int), np.arange(4), at.inout(np.zeros(4)))
    task = at.Function(both, {"k": [1, 2]}, args=args, reference=lambda x, b: (2 * x, b + 1))
    result = await tune_one(task)
    assert statuses(result, "k") == {1: "ok", 2: "wrong_answer"}
    assert "args[2] is wrong" in trial_at(result, k=2).error


async def test_a_list_that_is_sorted_in_place_is_fresh_on_every_call():
    def sort(items, reverse):
        assert items == [2, 3, 1]
        items.sort(reverse=reverse)
        return items

    task = at.Function(sort, {"reverse": [False, True]}, args=([2, 3, 1],), reference=sorted)
    assert statuses(await tune_one(task), "reverse") == {False: "ok", True: "wrong_answer"}


async def test_a_candidate_that_spoils_an_input_spoils_no_other():
    def total(x, spoil):
        result = x.sum()
        if spoil:
            x[:] = 0
        return result

    task = at.Function(total, {"spoil": [True, False]}, args=(np.ones(9),), reference=np.sum)
    assert statuses(await tune_one(task), "spoil") == {True: "wrong_answer", False: "ok"}


async def test_a_slow_first_call_is_not_counted():
    compiled = set()

    def jitted(seconds):
        if seconds not in compiled:
            compiled.add(seconds)
            time.sleep(0.5)
        spin(seconds)

    result = await tune_one(at.Function(jitted, {"seconds": [0.05, 0.0001]}))
    assert result.config == {"seconds": 0.0001}
    assert result.check == "unchecked"


async def test_numba_functions_run_and_resume():
    numba = pytest.importorskip("numba")

    @numba.njit
    def total(x, step):
        return x[::step].sum()

    def make():
        return at.Function(total, {"step": [1, 2]}, args=(np.ones(8),), reference=np.sum)

    first = await tune_one(make(), records="r")
    total(np.ones(2), 1)  # Compiling in the host changes nothing that was measured.
    assert statuses(first, "step") == {1: "ok", 2: "wrong_answer"}
    assert (await tune_one(make(), records="r")).trials == first.trials


async def test_number_and_repeat_set_the_calls(tmp_path):
    log = SharedLog(tmp_path / "calls")
    task = at.Function(functools.partial(lambda k: log.write(k)), {"k": [1]})
    result = await tune_one(task, timing=at.Timing(number=5, repeat=4), confirm=False)
    assert result.trials[0].samples == 4
    assert len(log.lines()) == 5 * 4 + 2  # A check before, and one after for a new leader.


async def test_the_cache_is_flushed_before_every_call_when_asked():
    def flushes(k):
        from aiotune.measure import meters

        info = meters._eviction_buffer.cache_info()
        if info.hits + info.misses >= 6:
            raise at.InvalidConfig("six flushes")

    task = at.Function(flushes, {"k": [1]})
    assert (await tune_one(task, timing=at.Timing(number=3, repeat=2))).config == {"k": 1}
    with pytest.raises(at.TuningError, match="six flushes"):
        await tune_one(task, timing=at.Timing(number=3, repeat=2, flush_cache=True))


def test_functions_that_cannot_be_called_as_asked_are_refused():
    async def later(k): ...

    with pytest.raises(at.InputError, match="async"):
        at.Function(later, {"k": [1]})
    with pytest.raises(at.InputError, match=r"knobs tile, but its parameters are \(x, block\)"):
        at.Function(lambda x, block: 0, {"tile": [1]}, args=(1,))
    with pytest.raises(TypeError, match="Did you mean 'reference'"):
        at.Function(lambda k: 0, {"k": [1]}, referense=len)


async def test_a_candidate_earns_no_tolerance_by_returning_a_narrower_type():
    def narrow(x, dtype):
        return x.astype(dtype)

    space = {"dtype": ["f8", "f4", "f2"]}
    for given, passing in (("f8", ["f8"]), ("f4", ["f8", "f4"])):
        args = (np.linspace(1, 2, 99, dtype=given),)
        result = await tune_one(at.Function(narrow, space, args=args, reference=lambda x: x))
        passed = [trial.config["dtype"] for trial in result.trials if trial.status == "ok"]
        assert passed == passing


async def test_a_function_that_returns_a_generator_is_not_timed():
    with pytest.raises(at.TuningError, match="returned a generator"):
        await tune_one(at.Function(lambda k: (time.sleep(1) for _ in range(k)), {"k": [1]}))
