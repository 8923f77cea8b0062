"""An Engine inside a service: sharing it, serving while it tunes, and using a winner."""

import asyncio
import functools
import gc
import itertools
import json
import logging
import math
import os
import pickle
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import aiotune as at
from aiotune.engine.serving import winners
from aiotune.process import contention
from aiotune.process.offload import HEAVY, offload
from aiotune.process.payload import Payload
from aiotune.tasks.c import toolchain
from tests.helpers import STRAY_SECONDS, SharedLog, write


def valley(bottom=3, **options):
    options = {"name": "valley", "default": {"x": 9}} | options
    return at.Objective(lambda x: abs(x - bottom), {"x": range(10)}, **options)


def shape(n):
    return valley(1, name="shape", workload={"n": n}, default=None)


def stuck(name="stuck"):
    return at.Objective(lambda x: time.sleep(STRAY_SECONDS), {"x": range(9)}, name=name)


def started_runs(engine):
    runs = []
    engine._run_queue.on_start.append(lambda _: runs.append([*engine._run_queue.runs][-1]))
    return runs


async def background_done(engine):
    while engine._serving._background_tasks:
        await asyncio.wait(engine._serving._background_tasks)


async def first(run, kind):
    return await anext(event async for event in run.events() if isinstance(event, kind))


async def test_runs_past_max_runs_wait_in_a_queue_that_has_an_end():
    async with at.Engine(max_runs=1, max_queued=2) as engine:
        ahead = engine.start(stuck())
        dropped, waiting = (engine.start(valley(), strategy="grid") for _ in range(2))
        with pytest.raises(at.EngineBusy, match="max_queued"):
            engine.start(valley())
        assert "Queued" in (await first(waiting, at.Notice)).message
        dropped.cancel()
        assert (await dropped.result()).reason == "cancelled"
        await first(ahead, at.RunStarted)
        assert engine._run_queue.runs[waiting].queued
        ahead.cancel()
        assert (await waiting.result())["valley"].config == {"x": 3}


async def test_a_run_is_told_when_it_waits_for_anothers_workers(monkeypatch):
    monkeypatch.setattr(contention, "_QUIET_SECONDS", 0.05)
    async with at.Engine(workers=1) as engine:
        task = at.Objective(lambda x: write("begun", "") and time.sleep(STRAY_SECONDS), {"x": [1]})
        hog = engine.start(task, strategy="grid")
        while not os.path.exists("begun"):
            await asyncio.sleep(0.02)
        behind = engine.start(valley(), strategy="grid")
        assert "another run" in (await first(behind, at.Notice)).message
    assert not [event async for event in hog.events() if isinstance(event, at.Notice)]


async def test_runs_take_turns_never_time_at_once_and_a_race_spares_the_warm_worker(tmp_path):
    shared_log = SharedLog(tmp_path / "calls")

    def timed(name):
        def call(x):
            start = time.time()
            time.sleep(0.001)
            shared_log.write(start, time.time(), name, os.getpid())
            return x

        return at.Objective(call, {"x": range(6)}, name=name, noisy=True)

    async with at.Engine() as engine:
        runs = [engine.start(timed(name), strategy="grid") for name in "ab"]
        for run in runs:
            assert next(iter((await run.result()).values())).interval is not None
        await engine.start(timed("c"), trials=1, confirm=False, strategy="grid").result()
    calls = [line.split() for line in shared_log.lines()]
    assert all(float(a[1]) <= float(b[0]) for a, b in itertools.pairwise(calls))
    assert "abab" in "".join(name for name, _ in itertools.groupby(call[2] for call in calls))
    assert calls[0][3] == calls[-1][3] and len({call[3] for call in calls}) > 1


@pytest.mark.skipif(sys.platform != "linux", reason="asks Linux")
@pytest.mark.both_loops
async def test_workers_yield_to_the_host_and_keep_to_their_cores():
    def report(x):
        facts = os.nice(0), len(os.sched_getaffinity(0)), os.getsid(0), os.getpgid(os.getppid())
        raise at.InvalidConfig(json.dumps([*facts, os.environ.get("OMP_NUM_THREADS")]))

    async with at.Engine(cores=1, nice=7) as engine:
        run = engine.start(at.Objective(report, {"x": [0]}), strategy="grid")
        nice, cores, session, group, threads = json.loads(
            (await first(run, at.TrialFinished)).trial.error
        )
    assert (nice, cores) == (min(os.nice(0) + 7, 19), 1)
    assert session == os.getsid(0), "niceness counts only within a session"
    assert group != os.getpgrp(), "Ctrl-C must not reach a supervisor"
    assert threads == "1" or len(os.sched_getaffinity(0)) == 1 or "OMP_NUM_THREADS" in os.environ


@pytest.mark.parametrize(
    "option", [{"nice": 20}, {"cores": 0}, {"max_runs": 0}, {"max_queued": -1}]
)
def test_bad_engine_options_are_named(option):
    with pytest.raises(at.InputError, match=next(iter(option))):
        at.Engine(**option)


def test_an_event_is_strict_json():
    trial = at.Trial({"a": [1, 2]}, at.Status.OK, 1.5, metrics={"m": math.nan})
    fields = at.RaceFinished(7, 0.5, "t", trial, (1.0, math.inf), False).to_json()
    assert json.loads(json.dumps(fields, allow_nan=False)) == fields
    assert (fields["type"], fields["number"], fields["interval"]) == ("race_finished", 7, [1, None])
    assert fields["winner"]["metrics"] == {"m": None} and type(fields["winner"]["status"]) is str


def test_large_arrays_of_any_layout_survive_pickling():
    base = np.arange(300_000.0).reshape(500, 600)
    arrays = [base, np.asfortranarray(base), base[::2, ::3], base[:0], bytes(range(256)) * 4000]
    for got, sent in zip(pickle.loads(Payload.of(arrays, "it").pickled), arrays, strict=True):
        assert np.array_equal(got, sent)


async def test_a_hundred_callers_start_one_run_and_a_restart_finds_its_winner():
    async with at.Engine("r") as engine:
        runs = started_runs(engine)
        answers = await asyncio.gather(
            *(engine.best(valley(), strategy="grid") for _ in range(100))
        )
        assert answers == [{"x": 9}] * 100
        await background_done(engine)
        task = valley()
        (await engine.best(task))["x"] = "changed by a caller"
        assert (await engine.best(task), len(runs)) == ({"x": 3}, 1)
    async with at.Engine("r") as engine:
        runs = started_runs(engine)
        assert await engine.best(valley()) == {"x": 3}
        await background_done(engine)
        assert runs == []
    async with at.Engine("r") as engine:  # New code: the old winner was never checked with it.
        assert await engine.best(valley(5), strategy="grid") == {"x": 9}
        await background_done(engine)
        assert await engine.best(valley(5)) == {"x": 5}


async def test_a_run_that_was_cut_short_is_not_served_but_resumed(tmp_path):
    gate = str(tmp_path / "open")

    def gated(x):
        while x == 5 and not os.path.exists(gate):
            time.sleep(0.02)
        return -x

    task = at.Objective(gated, {"x": range(6)}, default={"x": 0})
    async with at.Engine("r", workers=1) as engine:
        runs = started_runs(engine)
        await engine.best(task, strategy="grid")
        while not runs:
            await asyncio.sleep(0.01)
        await anext(event async for event in runs[0].events() if getattr(event, "best", 0) == -4)
        assert await engine.best(task) == {"x": 0}
    write(gate, "")
    async with at.Engine("r") as a, at.Engine("r") as b:  # As two processes of one service.
        runs = started_runs(a), started_runs(b)
        assert [await engine.best(task, strategy="grid") for engine in (a, b)] == [{"x": 0}] * 2
        await asyncio.gather(background_done(a), background_done(b))
        assert [await engine.best(task) for engine in (a, b)] == [{"x": 5}] * 2
    (run,) = runs[0] + runs[1]
    assert (await first(run, at.RunStarted)).resumed == {"gated": 5}


@pytest.mark.parametrize("by_environment", [False, True])
async def test_background_tuning_can_be_switched_off(by_environment, monkeypatch):
    monkeypatch.setenv("AIOTUNE_BACKGROUND", "0" if by_environment else "1")
    async with at.Engine("r", background=by_environment) as engine:
        runs = started_runs(engine)
        assert await engine.best(valley()) == {"x": 9}
        assert await engine.best(valley(default=None, name="other")) is None
        await background_done(engine)
    assert runs == []


async def test_a_background_failure_is_logged_once_and_a_full_queue_reaches_no_caller(caplog):
    broken = at.Objective(lambda x: 1 / 0, {"x": [1]}, default={"x": 1}, name="broken")
    async with at.Engine(max_runs=1, max_queued=0) as engine:
        for _ in range(3):
            assert await engine.best(broken, strategy="grid") == {"x": 1}
            await background_done(engine)
        engine.start(stuck())
        assert await engine.best(valley()) == {"x": 9}
        await background_done(engine)
        with pytest.raises(at.InputError, match="trials"):
            await engine.best(valley(name="new"), trials=-1)
    (warning,) = (entry for entry in caplog.records if entry.levelno >= logging.WARNING)
    assert "ZeroDivisionError" in warning.message


SCALE = """
void scale(float *restrict to, const float *restrict from, long *where, int n, float by) {
    for (volatile int idle = 0; idle < SLOW * 300000; idle++) {}
    for (int i = 0; i < n; i++) to[n - 1 - i] = by * from[i];
    *where = ((long)(__SIZE_TYPE__)to | (long)(__SIZE_TYPE__)from) % 64;
}"""
X = np.arange(8, dtype=np.float32)


def scale(**options):
    args = (at.out(8, np.float32), X, at.out(1, np.dtype("l")), 8, 2.0)
    return at.CKernel(SCALE, "scale", {"SLOW": [0, 1]}, args=args, default={"SLOW": 1}, **options)


def test_a_tuned_kernel_takes_any_layout_and_refuses_what_would_crash_it():
    kernel, where = scale().tuned({"SLOW": 0}), np.ones(1, "l")
    strided, unaligned = np.repeat(X, 2)[::2], np.concatenate([X[:1], X])[1:]
    for x in (X, strided, unaligned):
        y, offset = kernel(x, 8, 3)
        assert y.tolist() == (3 * X[::-1]).tolist() and offset == 0
    for to, x in ((np.zeros(16, np.float32)[::2], X), (same := X.copy(), same)):
        assert kernel(to, x, where, 8, 1.0)[0] is to and to.tolist() == X[::-1].tolist()
    frozen = X.copy()
    frozen.flags.writeable = False
    for arguments, message in [
        ((X[:4], 8, 1.0), r"args\[1\] has the shape \(4,\)"),
        ((X.astype(float), 8, 1.0), "must hold float32"),
        ((X.astype(">f4"), 8, 1.0), "must hold float32"),
        ((X.tolist(), 8, 1.0), "must be a NumPy array"),
        ((X, 10**6, 1.0), "tuned with 8"),
        ((X, 8.0, 1.0), "must be an integer"),
        ((X, 8, "1"), "must be a number"),
        ((frozen, X, where, 8, 1.0), "read-only"),
        ((X,), "takes 5 arguments, or the 3"),
    ]:
        with pytest.raises(at.InputError, match=message):
            kernel(*arguments)
    loose = scale().tuned({"SLOW": 0}, any_shape=True)
    assert loose(np.empty(2, np.float32), X[:2], where, 2, 1.0)[0].tolist() == [1, 0]
    for longer in (np.full(9, 7, np.float32)[skip:][:8] for skip in (0, 1)):  # One is unaligned.
        assert loose(longer, X, where, 2, 1.0)[0].tolist() == [1, 0, *[7] * 6]
    with pytest.raises(at.InputError, match="not in its space"):
        scale().tuned({"SLOW": "1; evil()"})


async def test_a_served_kernel_becomes_the_winner_once_that_is_confirmed():
    task = scale()
    async with at.Engine("r") as engine:
        assert (await engine.tuned(task, strategy="grid")).config == {"SLOW": 1}
        await background_done(engine)
        assert (await engine.tuned(task)).config == {"SLOW": 1}, "it serves on during the build"
        await background_done(engine)
        kernel = await engine.tuned(task)
        with pytest.raises(at.InputError, match="Only a CKernel or a Function"):
            await engine.tuned(valley())
    assert kernel.config == {"SLOW": 0} and kernel(X, 8, 1.0)[0][0] == 7
    assert at.Best.load("r").winner("scale").interval is not None


def test_a_tuned_function_has_its_knobs_set():
    task = at.Function(lambda x, by: x * by, {"by": [2, 3]}, args=(X,))
    assert task.tuned({"by": 3})(X).tolist() == (3 * X).tolist()


def test_a_header_compiles_to_the_values_of_the_config():
    space = {"N": [4], "TILE": [[2, 3]], "FAST": [True], "TYPE": ["short", "a\nb"], "OFF": [None]}
    task = at.CKernel("void f(void) {}", "f", space, name="*/ #error")
    config = {knob: values[0] for knob, values in space.items()}
    write("tuned.h", task.header(config))
    check = "N * TILE_0 * TILE_1 * FAST * sizeof(TYPE) == 48"
    write(
        "use.c", f'#include "tuned.h"\n#ifndef OFF\n_Static_assert({check}, "");\n#else\nno\n#endif'
    )
    compiler = toolchain.find(None, cplusplus=False).command
    subprocess.run([*compiler, "-Werror", "-fsyntax-only", "use.c"], check=True)
    with pytest.raises(at.InputError, match="cannot be written as a #define"):
        task.header(config | {"TYPE": "a\nb"})


async def test_heavy_threads_go_one_by_one_and_one_that_is_stuck_is_overtaken(monkeypatch):
    inside, crowds, freed = [], [], threading.Event()

    def work():
        inside.append(1)
        time.sleep(0.005)
        crowds.append(len(inside))
        inside.pop()

    monkeypatch.setattr("aiotune.process.offload._STALL_SECONDS", STRAY_SECONDS)
    await asyncio.gather(*(offload(work, executor=HEAVY) for _ in range(8)))
    assert crowds == [1] * 8
    monkeypatch.setattr("aiotune.process.offload._STALL_SECONDS", 0.01)
    both = functools.partial(freed.wait, STRAY_SECONDS), freed.set
    assert (await asyncio.gather(*(offload(call, executor=HEAVY) for call in both)))[0]


@pytest.mark.parametrize("ending", ["trials", "cancelled", "failed", "refused"])
async def test_an_ended_run_frees_its_pickles_without_waiting_for_a_collection(ending, monkeypatch):
    payloads, pack = weakref.WeakSet(), Payload.of
    monkeypatch.setattr(Payload, "of", lambda *given: payloads.add(made := pack(*given)) or made)
    task = {
        "trials": scale(),
        "cancelled": at.CKernel("void f(void) {}", "f", {"K": range(1000)}),
        "failed": at.Function(lambda x: 1 / 0, {"x": [1]}),
        "refused": at.Function(lambda x: x, {"x": [1]}, reference=lambda: 1 / 0),
    }[ending]
    async with at.Engine() as engine:
        gc.disable()
        try:
            run = engine.start(task, strategy="grid")
            if ending == "cancelled":
                await first(run, at.TrialFinished)
                assert payloads
                run.cancel()
            await first(run, at.RunFinished)
            await asyncio.sleep(0.05)
            assert not payloads
        finally:
            gc.enable()


async def test_winners_that_nobody_asks_for_are_left_to_the_records(monkeypatch):
    monkeypatch.setattr(winners, "_MAX_UNASKED", 2)
    async with at.Engine("r", background=False) as engine:
        assert await engine.best(shape(0)) is None
        for n in range(6):
            await engine.start(shape(n), trials=2, strategy="grid").result()
        assert len(engine._serving._entries) == 3
        for task in map(shape, (0, 1, 5)):
            assert await engine.best(task) == {"x": 1}


async def test_heavy_work_shares_a_thread_and_is_dropped_if_cancelled_in_the_queue(monkeypatch):
    monkeypatch.setattr("aiotune.process.offload._STALL_SECONDS", 60)
    freed, ran = threading.Event(), []

    def queue(work):
        return asyncio.create_task(offload(work, executor=HEAVY))

    first, dropped = queue(lambda: freed.wait(60)), queue(lambda: ran.append(1))
    others = [queue(threading.current_thread) for _ in range(8)]
    await asyncio.sleep(0)
    dropped.cancel()
    await asyncio.wait([dropped])
    freed.set()
    assert len(set(await asyncio.gather(*others))) == 1
    assert await first and not ran


async def test_a_first_call_for_the_best_does_not_wait_behind_runs_that_are_starting(monkeypatch):
    monkeypatch.setattr("aiotune.process.offload._STALL_SECONDS", 60)
    under_way, behind = threading.Event(), threading.Event()
    async with at.Engine("r", background=False) as engine:
        waits = (functools.partial(event.wait, 60) for event in (under_way, behind))
        ahead = asyncio.gather(*(offload(call, executor=HEAVY) for call in waits))
        asking = asyncio.create_task(engine.best(shape(1)))
        for _ in range(3):  # Until it is in the queue.
            await asyncio.sleep(0)
        under_way.set()
        try:
            assert await asyncio.wait_for(asking, 30) is None
        finally:
            behind.set()
            await ahead
