"""Nothing that a run starts outlives it."""

import asyncio
import contextlib
import ctypes
import gc
import os
import signal
import subprocess
import sys
import time

import anyio
import psutil
import pytest
from helpers import STRAY_SECONDS, Diary, is_alive, statuses, trial_at, wait_until, write

import aiotune as at

pytestmark = pytest.mark.both_loops
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="daemons escape without a subreaper")


def leave_strays(diary):
    for daemon in (False, True):
        command = ["/bin/sh", "-c", f"sleep {STRAY_SECONDS} & echo $! >> {diary.path}"]
        subprocess.run(command, start_new_session=daemon, env={"PATH": os.defpath})
    diary.write(os.getpid())


def hang_holding_the_gil():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ctypes.PyDLL(None).sleep(STRAY_SECONDS)


def assert_clean(temporary_folder):
    assert psutil.Process().children(recursive=True) == []
    assert list(temporary_folder.glob("aiotune-run-*")) == []


@on_linux
@pytest.mark.parametrize(
    ("ending", "status"), [(hang_holding_the_gil, "timeout"), (os.abort, "crashed")]
)
async def test_a_candidates_whole_tree_dies_with_it(tmp_path, ending, status):
    diary = Diary(tmp_path / "pids")

    def candidate(step):
        if step == "stray":
            leave_strays(diary)
            ending()
        wait_until(lambda: not any(map(is_alive, diary.lines())))
        return len(diary.lines())

    task = at.Objective(candidate, {"step": ["stray", "look"]})
    result = (await at.tune(task, strategy="grid", workers=1, run_timeout=2))["candidate"]
    assert statuses(result, "step") == {"stray": status, "look": "ok"}
    assert result.cost == 3


@on_linux
async def test_strays_of_a_candidate_that_returns_end_with_the_engine(tmp_path, temporary_folder):
    diary = Diary(tmp_path / "pids")
    await at.tune(at.Objective(lambda x: leave_strays(diary) or x, {"x": [1]}))
    assert [is_alive(pid) for pid in diary.lines()] == [False] * 3
    assert_clean(temporary_folder)


async def test_a_compiler_that_hangs_is_killed_with_its_children(tmp_path):
    diary = Diary(tmp_path / "pids")
    compiler = write(
        tmp_path / "cc",
        f"""\
        #!/bin/sh
        case "$*" in *-DK=1*) sleep {STRAY_SECONDS} & echo $! >> {diary.path}; wait;; esac
        exec cc "$@"
        """,
    )
    compiler.chmod(0o755)
    task = at.CKernel("void f(void) {}", "f", {"K": [1, 2]}, compiler=compiler, flags=[])
    result = (await at.tune(task, build_timeout=2))["f"]
    assert statuses(result, "K") == {1: "timeout", 2: "ok"}
    assert "build_timeout" in trial_at(result, K=1).error
    assert [is_alive(pid) for pid in diary.lines()] == [False]


async def test_a_timeout_does_not_count_the_wait_for_a_turn():
    tasks = [at.Function(lambda k: time.sleep(0.3), {"k": [1]}) for _ in range(4)]
    async with at.Engine() as engine:
        runs = [engine.start(task, run_timeout=2) for task in tasks]
        assert [(await run.result())["<lambda>"].config for run in runs] == [{"k": 1}] * 4


async def test_a_crash_in_a_worker_that_another_damaged_is_not_blamed():
    def candidate(x):
        if os.environ.get("DAMAGED"):
            os.abort()
        os.environ["DAMAGED"] = "yes"
        return x

    result = await at.tune(at.Objective(candidate, {"x": range(3)}), workers=1)
    assert set(statuses(result["candidate"], "x").values()) == {"ok"}


async def test_a_candidate_can_tune_something_itself():
    def outer(x):
        inner = at.Objective(lambda y: x + y, {"y": [1, 2]}, noisy=True, name="inner")
        return asyncio.run(at.tune(inner, strategy="grid"))["inner"].cost

    task = at.Objective(outer, {"x": [10]}, noisy=True)
    assert (await at.tune(task, timing=at.Timing(repeat=1)))["outer"].cost == 11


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
    descriptors = psutil.Process().num_fds()
    for delay in (0, 0.001, 0.003, 0.006, 0.01, 0.02, 0.05, 0.1, 0.3):
        assert await cancel(at.tune(task, records="r"), delay)
        assert_clean(temporary_folder)
    await asyncio.sleep(0.05)
    assert psutil.Process().num_fds() <= descriptors


@on_linux
def test_killing_the_host_leaves_nothing(tmp_path, temporary_folder):
    diary = Diary(tmp_path / "pids")
    script = f"""
        import asyncio, sys
        sys.path.insert(0, {os.path.dirname(__file__)!r})
        import aiotune as at, helpers, test_processes as t
        diary = helpers.Diary({diary.path!r})
        hang = lambda x: t.leave_strays(diary) or t.hang_holding_the_gil()
        asyncio.run(at.tune(at.Objective(hang, {{"x": [1]}})))
    """
    with subprocess.Popen([sys.executable, write("host.py", script)]) as host:
        wait_until(lambda: len(diary.lines()) == 3)
        family = psutil.Process(host.pid).children(recursive=True)
        host.kill()
    assert len(family) >= 6
    wait_until(lambda: not any(is_alive(member.pid) for member in family), seconds=10)
    assert_clean(temporary_folder)


async def test_two_engines_never_time_at_once(tmp_path):
    diary = Diary(tmp_path / "steps")

    def kernel(k):
        diary.write("start")
        time.sleep(0.01)
        diary.write("end")

    timing = at.Timing(number=1, repeat=2)
    task = at.Function(kernel, {"k": range(8)})
    await asyncio.gather(*(at.tune(task, strategy="grid", timing=timing) for _ in range(2)))
    lines = diary.lines()
    assert len(lines) >= 96
    assert lines == ["start", "end"] * (len(lines) // 2)
