"""A function's `finally` blocks run before its worker is killed, and only they delay the kill."""

import asyncio
import contextlib
import functools
import itertools
import multiprocessing
import sys
import time

import pytest

import aiotune as at
from aiotune.process.cleanup_code import grace_for
from aiotune.process.termination import is_cleaning_up
from tests.helpers import (
    STRAY_SECONDS,
    WINDOWS,
    SharedLog,
    hang_holding_the_gil,
    statuses,
    tune_one,
    wait_until,
)


def tidy():
    try:
        time.sleep(0)
    finally:
        time.sleep(0)


class Client:
    @staticmethod
    def run():
        tidy()


def imports_own_module():
    from tests import kinds

    return kinds


@pytest.mark.parametrize(
    ("function", "has_grace"),
    [
        (tidy, True),
        (functools.partial(lambda step: step(), tidy), True),
        (lambda client=Client(): client.run(), True),  # noqa: B008
        (functools.singledispatch(tidy), True),
        (imports_own_module, True),
        (hang_holding_the_gil, False),
        (lambda: [asyncio.run(step) for step in itertools.count()], False),
    ],
)
def test_only_the_users_own_clean_up_code_earns_a_grace(function, has_grace):
    assert bool(grace_for([function])) == has_grace


def test_a_frame_is_cleaning_up_in_a_finally_block_and_the_exit_of_a_with():
    seen = {}

    def look(where):
        seen[where] = is_cleaning_up(sys._getframe(1))

    frame = sys._getframe()
    try:
        while look("condition") or "body" not in seen:
            look("body")
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: seen.update(exit=is_cleaning_up(frame)))
            look("with")
    finally:
        with contextlib.nullcontext():
            look("finally")
    assert [where for where in seen if seen[where]] == ["exit", "finally"]


async def test_a_timeout_runs_finally_before_the_next_trial_and_kills_what_is_stuck(tmp_path):
    log = SharedLog(tmp_path / "log")

    async def load_test(way):
        log.write(f"start-{way}")
        try:
            if way == "stuck":
                hang_holding_the_gil()
            await asyncio.sleep(STRAY_SECONDS if way == "waits" else 0)
            return 1
        finally:
            await asyncio.sleep(0.2)
            log.write(f"end-{way}")

    task = at.Objective(load_test, {"way": ["waits", "stuck", "fine"]})
    result = await tune_one(task, workers=1, run_timeout=1)
    assert [*statuses(result, "way").values()] == ["timeout", "timeout", "ok"]
    assert log.lines() == ["start-waits", "end-waits", "start-stuck", "start-fine", "end-fine"]


async def test_a_finally_block_under_way_is_not_cut_short(tmp_path):
    log = SharedLog(tmp_path / "log")

    def work(x):
        try:
            return x
        finally:
            log.write("restoring")
            time.sleep(0.7)
            log.write("restored")

    async with at.Engine() as engine:
        run = engine.start(at.Function(work, {"x": [1]}))
        await asyncio.to_thread(wait_until, log.lines)
        run.cancel()
        await run.result()
        assert log.lines() == ["restoring", "restored"]


@pytest.mark.skipif(WINDOWS, reason="Windows cannot fork.")
async def test_a_forked_child_still_dies_of_sigterm():
    def work(x):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
        child.start()
        try:
            time.sleep(0.1)
        finally:
            child.terminate()
        child.join()
        return child.exitcode

    assert (await tune_one(at.Objective(work, {"x": [1]}))).cost == -15
