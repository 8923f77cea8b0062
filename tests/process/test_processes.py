"""Nothing that a run starts outlives it."""

import asyncio
import contextlib
import functools
import gc
import json
import os
import signal
import subprocess
import sys
import time

import anyio
import psutil
import pytest

import aiotune as at
from aiotune.process.child import WorkerSpec
from aiotune.process.payload import Payload, SharedParts
from aiotune.process.pool import Pool
from tests.helpers import (
    ROOT,
    STRAY_SECONDS,
    WINDOWS,
    SharedLog,
    compiler_script,
    hang_holding_the_gil,
    is_alive,
    leave_strays,
    statuses,
    trial_at,
    tune_one,
    wait_until,
    write,
)

pytestmark = pytest.mark.both_loops


def assert_clean(temporary_folder):
    assert list(filter(is_ours, psutil.Process().children(recursive=True))) == []
    assert list(temporary_folder.glob("aiotune*/run-*")) == []


def is_ours(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name() != "conhost.exe"  # Windows' own, and slow to follow its client.


def open_files():
    return psutil.Process().num_handles() if WINDOWS else psutil.Process().num_fds()


@pytest.mark.parametrize(
    ("ending", "status"), [(hang_holding_the_gil, "timeout"), (os.abort, "crashed"), (int, "ok")]
)
async def test_a_candidates_whole_tree_is_gone_by_the_next(tmp_path, ending, status, tree):
    shared_log = SharedLog(tmp_path / "pids")

    def candidate(step):
        if step == "stray":
            leave_strays(shared_log, clear_environment=tree == "native")
            return ending()
        wait_until(lambda: not any(map(is_alive, shared_log.lines())))
        return len(shared_log.lines())

    task = at.Objective(candidate, {"step": ["stray", "look"]})
    short = 6 if WINDOWS else 3
    result = await tune_one(task, workers=1, run_timeout=short if status == "timeout" else 60)
    assert statuses(result, "step") == {"stray": status, "look": "ok"}
    assert trial_at(result, step="look").cost == 3


async def test_a_worker_stays_if_its_candidates_children_have_ended(tree):
    def candidate(x):
        subprocess.run([sys.executable, "-S", "-c", ""], check=True)
        return os.getpid()

    result = await tune_one(at.Objective(candidate, {"x": range(3)}), workers=1)
    assert len({trial.cost for trial in result.trials}) == 1


async def test_what_the_reference_starts_lasts_as_long_as_the_engine(tmp_path, temporary_folder):
    shared_log = SharedLog(tmp_path / "pids")
    alive = lambda k: all(map(is_alive, shared_log.lines()))  # noqa: E731
    task = at.Function(alive, {"k": range(3)}, reference=lambda: leave_strays(shared_log) or True)
    assert set(statuses(await tune_one(task, confirm=False), "k").values()) == {"ok"}
    assert [is_alive(pid) for pid in shared_log.lines()] == [False] * 3
    assert_clean(temporary_folder)


async def test_a_compiler_that_hangs_is_killed_with_its_children(tmp_path, tree):
    shared_log = SharedLog(tmp_path / "pids")
    hang = f"""
        if "-DK=1" in sys.argv:
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(45)"])
            print(child.pid, file=open({shared_log.path!r}, "a"), flush=True)
            child.wait()
    """
    compiler = compiler_script(tmp_path / "cc.py", hang)
    task = at.CKernel("void f(void) {}", "f", {"K": [1, 2]}, compiler=compiler, flags=[])
    result = await tune_one(task, build_timeout=10 if WINDOWS else 2, confirm=False)
    assert statuses(result, "K") == {1: "timeout", 2: "ok"}
    assert "build_timeout" in trial_at(result, K=1).error
    assert [is_alive(pid) for pid in shared_log.lines()] == [False]


async def test_a_timeout_does_not_count_the_wait_for_a_turn():
    tasks = [at.Function(lambda k: time.sleep(0.2), {"k": [1]}) for _ in range(4)]
    async with at.Engine() as engine:
        runs = [engine.start(task, run_timeout=1.5, confirm=False) for task in tasks]
        assert [(await run.result())["<lambda>"].config for run in runs] == [{"k": 1}] * 4


async def test_a_run_that_waits_for_another_process_says_so_and_does_not_time_out(caplog):
    script = """
        import asyncio, sys
        from aiotune.process.rwlock import FileRWLock, lock_folder
        async def hold():
            async with FileRWLock(lock_folder()).hold(print, exclusive=True):
                print(flush=True)
                sys.stdin.readline()
        asyncio.run(hold())
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, write("holder.py", script)], **pipes) as holder:
        holder.stdout.readline()
        release = lambda event: isinstance(event, at.Notice) and holder.stdin.close()  # noqa: E731
        task = at.Objective(lambda x: x, {"x": [1]})
        assert (await tune_one(task, run_timeout=1, seconds=40, on_event=release)).cost == 1
    assert "Waiting for another tuning run" in caplog.text


async def cancel_twice(tuning, delay):
    task = asyncio.create_task(tuning)
    await asyncio.sleep(delay)
    for _ in range(2):
        task.cancel()
        await asyncio.sleep(0.001)
    with contextlib.suppress(asyncio.CancelledError):
        await task
    return task.cancelled()


async def cancel_by_scope(tuning, delay):
    with anyio.move_on_after(delay) as scope:
        await tuning
    return scope.cancelled_caught


async def cancel_by_timeout(tuning, delay):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(delay) as timeout:
            await tuning
    return timeout.expired()


@pytest.mark.parametrize("cancel", [cancel_twice, cancel_by_scope, cancel_by_timeout])
async def test_cancelling_at_any_moment_leaves_nothing(cancel, temporary_folder):
    task = at.Objective(lambda x: time.sleep(STRAY_SECONDS), {"x": range(9)})
    assert await cancel(at.tune(task), 0.3)  # The loop opens descriptors of its own, once.
    gc.collect()
    descriptors = open_files()
    for delay in (0, 0.001, 0.003, 0.006, 0.01, 0.02, 0.05, 0.1, 0.3):
        assert await cancel(at.tune(task, records="r"), delay)
        assert_clean(temporary_folder)
    await asyncio.sleep(0.05)
    gc.collect()
    assert open_files() <= descriptors + (8 if WINDOWS else 0)  # Idle threads hold handles.


@pytest.mark.parametrize("cancel", [cancel_twice, cancel_by_scope])
async def test_cancelling_a_build_or_a_race_leaves_nothing(cancel, temporary_folder):
    task = at.CKernel("int f(void) { return K; }", "f", {"K": range(3)}, flags=[])
    for kind in (at.RunStarted, at.TrialFinished, at.RaceStarted):
        async with at.Engine(records=kind.__name__) as engine:
            run = engine.start(task, timing=at.Timing(min_repeat_ms=20))
            async for event in run.events():
                if isinstance(event, kind):
                    break
            assert await cancel(engine.__aexit__(), 0) or run.done
        assert (await run.result()).reason == "cancelled"
        assert_clean(temporary_folder)


ENDINGS = ["SIGKILL"] if WINDOWS else ["SIGKILL", "SIGTERM", "SIGINT"]


@pytest.mark.parametrize("loop", ["asyncio"] if WINDOWS else ["asyncio", "uvloop"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_ending_the_host_leaves_nothing(tmp_path, temporary_folder, ending, loop, tree):
    shared_log = SharedLog(tmp_path / "pids")
    script = f"""
        import {loop}, os, signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        sys.path.insert(0, {str(ROOT)!r})
        import aiotune as at
        from tests import helpers
        shared_log = helpers.SharedLog({shared_log.path!r})
        def hang(x):
            helpers.leave_strays(shared_log, clear_environment={tree == "native"})
            helpers.hang_holding_the_gil()
        print(os.getpid(), flush=True)
        {loop}.run(at.tune(at.Objective(hang, {{"x": [1]}})))
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, write("host.py", script)], **pipes) as launcher:
        host = psutil.Process(int(launcher.stdout.readline()))
        wait_until(lambda: len(shared_log.lines()) == 3)
        pids = {child.pid for child in host.children(recursive=True)}
        pids |= set(map(int, shared_log.lines()))
        if ending == "SIGKILL":
            host.kill()
        else:
            host.send_signal(getattr(signal, ending))
    assert len(pids) >= 6
    wait_until(lambda: not any(map(is_alive, pids)), seconds=10)
    assert_clean(temporary_folder)


async def test_a_folder_that_a_killed_host_left_is_removed_by_the_next_and_a_live_one_is_not(
    temporary_folder,
):
    script = "import os, aiotune.process.scratch as scratch; scratch.ScratchFolder(); os._exit(0)"
    async with at.Engine():
        live = list(temporary_folder.glob("aiotune*/run-*"))
        subprocess.run([sys.executable, "-c", script], check=True)
        assert len(list(temporary_folder.glob("aiotune*/run-*"))) == 2
        async with at.Engine():
            pass
        assert list(temporary_folder.glob("aiotune*/run-*")) == live


async def test_only_the_finalists_libraries_are_kept(temporary_folder):
    task = at.CKernel("int f(void) { return K; }", "f", {"K": range(44)}, flags=[])
    async with at.Engine(workers=1) as engine:
        await engine.start(task, strategy="grid", confirm=False).result()
        kept = [*temporary_folder.rglob("kernel.*")]
    assert 20 <= len(kept) <= (44 if WINDOWS else 25)  # Windows holds on to a loaded library.
    assert_clean(temporary_folder)


async def test_two_engines_never_time_at_once(tmp_path):
    shared_log = SharedLog(tmp_path / "steps")

    def kernel(k):
        shared_log.write("start")
        time.sleep(0.01)
        shared_log.write("end")

    timing = at.Timing(number=1, repeat=2)
    task = at.Function(kernel, {"k": range(8)})
    await asyncio.gather(
        *(at.tune(task, strategy="grid", timing=timing, confirm=False) for _ in range(2))
    )
    lines = shared_log.lines()
    assert len(lines) >= 96
    assert lines == ["start", "end"] * (len(lines) // 2)


async def test_payloads_share_one_copy_of_their_parts_in_a_worker(tmp_path):
    table = list(range(100_000))
    parts = SharedParts({"table": table}, "A table")
    payloads = [Payload.of(functools.partial(id, table), "A call", parts) for _ in range(9)]
    assert max(len(payload.pickled) for payload in payloads) < 1000
    assert payloads[0].load().args == (table,)
    pool = Pool(1, WorkerSpec(tmp_path, {}, 1 << 32, payload_limit=1))
    try:
        async with pool.lease() as child:
            addresses = {await child.call(payload, "__call__") for payload in payloads}
            assert not child.holds(payloads[0]) and child.holds(payloads[-1])
    finally:
        await pool.aclose()
    assert len(addresses) == 1


def test_a_module_with_a_class_of_its_own_is_sent_by_its_name(monkeypatch):
    class Lazy(type(sys)):
        pass

    monkeypatch.setattr(json, "__class__", Lazy)
    assert Payload.of([json], "A module").load()[0] is json
