"""Candidates that misbehave get the right status and a useful message, and tuning goes on."""

import asyncio
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import pytest

import aiotune as at
from aiotune.core.machine import parse_bytes
from tests.helpers import (
    SEGFAULT,
    STRAY_SECONDS,
    WINDOWS,
    WINE,
    SharedLog,
    statuses,
    trial_at,
    tune_one,
)

pytestmark = pytest.mark.both_loops

UNRULY = r"""
    #include <signal.h>
    #include <stdio.h>
    #include <stdlib.h>
    #include <time.h>
    #include <unistd.h>
    static int deeper(volatile char *above) {
        volatile char here[1000] = {above[0]};
        return above[0] ? 0 : deeper(here) + here[1];
    }
    void unruly(int *answer) {
        *answer = 1;
        if (WAY == 1) *(volatile int *)0 = 1;
        if (WAY == 2) { fputs("last words", stderr); fflush(stderr); abort(); }
        if (WAY == 3) _exit(0);
        if (WAY == 4) deeper((volatile char[]){0});
        if (WAY == 5) { signal(SIGTERM, SIG_IGN); for (time_t t = time(0); time(0) < t + 45;) {} }
        if (WAY == 6) for (int i = 0; i < 20000; i++) { putchar(i); fputc('x', stderr); }
        if (WAY == 7) *answer = getchar() == EOF;
    }
"""


async def test_c_kernels_that_crash_spin_print_or_read():
    # Under Wine a stack overflow ends only its thread, so the worker hangs.
    space = {"WAY": [5, 1, 2, 3, *([] if WINE else [4]), 6, 7, 0]}
    checking = {"args": (at.out(1, "i4"),), "reference": lambda: 1}
    task = at.CKernel(UNRULY, "unruly", space, flags=["-O0"], **checking)
    result = await tune_one(task, run_timeout=3, confirm=False, workers=1)
    expected = {
        1: ("crashed", SEGFAULT),
        2: ("crashed", "last words"),
        3: ("crashed", "exited with status 0"),
        4: ("crashed", "stack overflow"),
        5: ("timeout", "more than 3 s, the limit set by run_timeout"),
    }
    for way in expected.keys() & space["WAY"]:
        status, words = expected[way]
        trial = trial_at(result, WAY=way)
        assert (trial.status, words in trial.error) == (status, True), trial
    assert [trial_at(result, WAY=way).status for way in (0, 6, 7)] == ["ok"] * 3


def hog(megabytes):
    held = []
    for _ in range(megabytes // 10):
        held.append(b"x" * 10_000_000)
        time.sleep(0.005)
    return megabytes


async def test_memory_is_limited_and_a_higher_limit_tries_again(tree):
    task = at.Objective(hog, {"megabytes": [600, 10]})
    result = await tune_one(task, memory_limit="200MB", records="r")
    assert statuses(result, "megabytes") == {600: "crashed", 10: "ok"}
    message = "it took more than 200 MB, the limit set by memory_limit"
    assert trial_at(result, megabytes=600).error == message
    assert (await tune_one(task, memory_limit="200MB", records="r")).trials == result.trials
    assert (
        trial_at(await tune_one(task, memory_limit="1GB", records="r"), megabytes=600).cost == 600
    )


async def test_the_memory_of_a_candidates_children_counts(tree):
    def delegate(megabytes):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(hog, megabytes).result()

    result = await tune_one(at.Objective(delegate, {"megabytes": [3000, 10]}), memory_limit="400MB")
    assert statuses(result, "megabytes") == {3000: "crashed", 10: "ok"}
    assert "memory_limit" in trial_at(result, megabytes=3000).error


async def test_a_worker_that_leaks_is_replaced_before_any_candidate_suffers(tmp_path):
    shared_log, leaked = SharedLog(tmp_path / "calls"), []

    def leak(x):
        shared_log.write(x)
        leaked.append(b"x" * 20_000_000)
        return len(leaked)

    result = await tune_one(at.Objective(leak, {"x": range(20)}), workers=1, memory_limit="240MB")
    assert 2 <= max(trial.cost for trial in result.trials) <= 5
    assert len(shared_log.lines()) == 20


@pytest.mark.parametrize("symptom", ["crash", "raise", "wrong", "hang"])
async def test_a_failure_in_a_worker_that_another_damaged_is_not_blamed(symptom):
    def candidate(k):
        if os.environ.setdefault("OWNER", str(k)) == str(k):
            return 1
        return {
            "crash": os.abort,
            "raise": lambda: 1 / 0,
            "wrong": lambda: 2,
            "hang": lambda: time.sleep(STRAY_SECONDS),
        }[symptom]()

    task = at.Function(candidate, {"k": range(2)}, reference=lambda: 1)
    assert statuses(await tune_one(task, run_timeout=1, confirm=False), "k") == {0: "ok", 1: "ok"}


async def test_a_true_failure_is_run_twice_at_most_and_a_declared_one_once(tmp_path):
    shared_log = SharedLog(tmp_path / "calls")

    def candidate(way):
        shared_log.write(way)
        if way != "fine":
            raise at.InvalidConfig if way == "refuse" else KeyError
        return 1

    await tune_one(
        at.Objective(candidate, {"way": ["first", "fine", "refuse", "raise"]}), workers=1
    )
    assert shared_log.lines() == ["first", "fine", "refuse", "raise", "raise"]


async def test_a_task_is_not_blamed_for_a_worker_that_another_task_damaged():
    damage = at.Function(lambda k: os.environ.update(DAMAGED="1"), {"k": [1]}, name="damage")
    frail = at.Function(
        lambda k: 1, {"k": [1]}, reference=lambda: 1 / ("DAMAGED" not in os.environ)
    )
    async with at.Engine() as engine:
        await engine.start(damage, confirm=False).result()
        assert (await engine.start(frail, confirm=False).result())["<lambda>"].config == {"k": 1}


@pytest.mark.parametrize("method", ["spawn"] if sys.platform != "linux" else ["spawn", "fork"])
async def test_a_candidate_can_use_a_process_pool_and_keep_it(method):
    pools = []

    def candidate(x):
        pools[:] = pools or [multiprocessing.get_context(method).Pool(1)]
        return sum(pools[0].map(abs, [x, -x]))

    result = await tune_one(at.Objective(candidate, {"x": [1, 2]}), workers=1)
    assert [trial.cost for trial in result.trials] == [2, 4]


async def test_a_candidate_can_tune_something_itself(tree):
    def outer(x):
        inner = at.Objective(lambda y: x + y, {"y": [1, 2]}, noisy=True, name="inner")
        return asyncio.run(tune_one(inner)).cost

    task = at.Objective(outer, {"x": [10]}, noisy=True)
    assert (await tune_one(task, timing=at.Timing(repeat=1), confirm=False)).cost == 11


async def test_a_candidate_that_changes_folder_moves_no_other():
    def wander(x):
        here = os.getcwd()
        os.chdir("..")
        return len(here)

    result = await tune_one(at.Objective(wander, {"x": range(3)}), workers=1)
    assert {trial.cost for trial in result.trials} == {len(os.getcwd())}


@pytest.mark.skipif(WINDOWS, reason="there are no such signals")
async def test_a_candidate_that_stops_itself_or_signals_its_group_harms_no_other():
    import signal

    def candidate(name):
        return os.killpg(0, getattr(signal, name)) if name else 1

    result = await tune_one(
        at.Objective(candidate, {"name": ["SIGSTOP", "SIGTERM", ""]}), run_timeout=1
    )
    assert statuses(result, "name") == {"SIGSTOP": "timeout", "SIGTERM": "crashed", "": "ok"}


@pytest.mark.parametrize(
    ("given", "count"),
    [("512MB", 512 << 20), (" 1.5 GiB", 3 << 29), ("2g", 2 << 30), (4e9, 4 * 10**9), ("64", 64)],
)
def test_sizes_as_people_write_them(given, count):
    assert parse_bytes("size", given, 1) == count


@pytest.mark.parametrize("given", ["", "lots", "-1GB", "1,5GB", True, float("nan"), 512, [1]])
def test_a_size_that_is_none_or_lacks_its_unit_is_refused(given):
    with pytest.raises(at.InputError, match="memory_limit must be at least 32 MB"):
        at.Engine(memory_limit=given)
