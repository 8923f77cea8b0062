"""`around=` is entered once for a config's samples, and left whatever becomes of them."""

import asyncio
import contextlib
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import aiotune as at
from tests.helpers import (
    ROOT,
    STRAY_SECONDS,
    WINDOWS,
    SharedLog,
    aiotune,
    hang_holding_the_gil,
    is_alive,
    statuses,
    trial_at,
    tune_one,
    wait_until,
    write,
)


@pytest.fixture
def log(tmp_path):
    return SharedLog(tmp_path / "log")


def logging_server(log):
    @contextlib.contextmanager
    def server(x):
        log.write(f"up {x}")
        os.environ["SERVING"] = str(x)
        yield  # With no `finally`, since it is always left as if all went well.
        log.write(f"down {x}")

    return server


def entries(log):
    """Each entry's config and calls. Fails if entries overlap, or a call is outside its own."""
    found, held = [], None
    for what, value in map(str.split, log.lines()):
        assert held == (None if what == "up" else value), log.lines()
        if what == "up":
            found.append([held := value, 0])
        elif what == "call":
            found[-1][1] += 1
        else:
            held = None
    assert held is None
    return found


async def test_each_config_is_set_up_once_and_again_for_each_sample_of_the_race(log):
    def load_test(x):
        log.write(f"call {os.environ['SERVING']}")
        return x + time.perf_counter() % 1e-3

    task = at.Objective(load_test, {"x": [10, 11]}, around=logging_server(log), noisy=True)
    result = await tune_one(task, records="tuning")
    first, second, *race = entries(log)
    assert [first, second] == [[str(trial.config["x"]), trial.samples] for trial in result.trials]
    assert result.interval and {x for x, _ in race} == {"10", "11"}
    before = log.lines()
    assert (await tune_one(task, records="tuning")).trials == result.trials
    assert log.lines() == before


async def test_it_is_left_after_every_kind_of_failure_and_never_held_twice(log):
    def load_test(x):
        if x == "crash":
            os._exit(3)
        if x == "hang":
            hang_holding_the_gil()
        return 1 / (x == "fine")

    space = {"x": ["hang", "crash", "raise", "fine"]}
    task = at.Objective(load_test, space, around=logging_server(log))
    result = await tune_one(task, workers=2, run_timeout=1)
    assert [*statuses(result, "x").values()] == ["timeout", "crashed", "run_error", "ok"]
    assert [x for x, _ in entries(log)] == space["x"]


async def test_a_kernel_is_checked_against_the_default_under_its_own_set_up_and_untimed(log):
    @contextlib.contextmanager
    def scaled(scale):
        os.environ["SCALE"] = scale
        time.sleep(0.2)
        yield

    source = """#include <stdlib.h>
        void f(float *out) { out[0] = atof(getenv("SCALE")); }"""
    if WINDOWS:
        pytest.skip("The kernel has a C runtime of its own, with a copy of the environment.")
    task = at.CKernel(
        source,
        function="f",
        space={"scale": ["1", "2", "1.0"]},
        args=(at.out(1, np.float32),),
        default={"scale": "1"},
        around=scaled,
    )
    result = await tune_one(task, confirm=False)
    assert statuses(result, "scale") == {"1": "ok", "2": "wrong_answer", "1.0": "ok"}
    same_binary = trial_at(result, scale="1.0")
    assert same_binary.samples and same_binary.cost < 0.1 < same_binary.around_seconds


async def test_an_async_server_keeps_serving_and_each_workload_has_its_own():
    @contextlib.asynccontextmanager
    async def server(x, size):
        async def answer(reader, writer):
            writer.write(str(x * size).encode())
            writer.close()

        task = asyncio.current_task()
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as listening:
            os.environ["PORT"] = str(listening.sockets[0].getsockname()[1])
            yield
        assert asyncio.current_task() is task

    async def ask(x):
        reader, writer = await asyncio.open_connection("127.0.0.1", os.environ["PORT"])
        with contextlib.closing(writer):
            return float(await reader.read())

    task = at.Objective(ask, {"x": [2, 3]}, workloads=[{"size": 1}, {"size": 10}], around=server)
    result = await at.tune(task, strategy="grid")
    assert [result["ask", {"size": size}].cost for size in (1, 10)] == [2, 20]


async def test_a_set_up_that_fails_fails_its_trial_alone(log):
    @contextlib.contextmanager
    def server(x):
        log.write(x)
        if x == 2:
            raise OSError("port in use")
        if x == 3:
            raise at.InvalidConfig("too large")
        if x == 4:
            try:
                time.sleep(STRAY_SECONDS)
            finally:
                log.write("undone")
        yield

    task = at.Objective(lambda x: x, {"x": [1, 2, 3, 4, 5]}, around=server)
    result = await tune_one(task, build_timeout=1)
    assert [*statuses(result, "x").values()] == ["ok", "run_error", "invalid", "timeout", "ok"]
    assert trial_at(result, x=2).error.startswith("the set-up failed: OSError: port in use")
    assert log.lines() == ["1", "2", "3", "4", "undone", "5"]


def failing_teardown(log, how):
    @contextlib.contextmanager
    def server(x):
        log.write(x)
        yield
        if x == 2 and how == "raises":
            raise OSError("no restart")
        if x == 2:
            time.sleep(STRAY_SECONDS)

    return at.Objective(lambda x: -x, {"x": range(1, 6)}, around=server, noisy=True, name="t")


async def assert_stops_after_two(task, log, says, **options):
    events = []
    options |= {"strategy": "grid", "records": "tuning", "on_event": events.append}
    result = await at.tune(task, **options)
    assert result.reason == "teardown_failed" and log.lines() == ["1", "2"]
    assert result["t"].config == at.Best.load("tuning").get("t") == {"x": 2}
    (message,) = (event.message for event in events if "teardown" in getattr(event, "message", ""))
    assert "state is unknown" in message and "x=2" in message and says in message


@pytest.mark.parametrize(("how", "says"), [("raises", "no restart"), ("hangs", "did not finish")])
async def test_a_teardown_that_fails_stops_the_run_and_keeps_its_trial(log, how, says):
    await assert_stops_after_two(failing_teardown(log, how), log, says, build_timeout=1)


async def test_a_trial_is_kept_if_its_run_is_cancelled_during_its_teardown(log):
    @contextlib.contextmanager
    def server(x):
        yield
        log.write("leaving")
        time.sleep(0.5)
        log.write("left")

    async with at.Engine() as engine:
        run = engine.start(at.Objective(lambda x: x, {"x": [1, 2]}, around=server, name="t"))
        await asyncio.to_thread(wait_until, log.lines)
        run.cancel()
        assert len((await run.result())["t"].trials) == 1 and log.lines() == ["leaving", "left"]


def endless_trial(log):
    def load_test(x):
        try:
            log.write(f"call {x}")
            time.sleep(STRAY_SECONDS)
        finally:
            time.sleep(0.1)
            print("Its host may have gone.")
            log.write(f"finally {x}")

    return at.Objective(load_test, {"x": [1, 2]}, around=logging_server(log))


ENDED_IN_ORDER = ["up 1", "call 1", "finally 1", "down 1"]


async def cancel_in_first_call(log, **options):
    tuning = asyncio.create_task(tune_one(endless_trial(log), **options))
    await asyncio.to_thread(wait_until, lambda: "call 1" in log.lines(), 60)
    while tuning.cancel():
        await asyncio.sleep(0.01)
    assert tuning.cancelled() and log.lines() == ENDED_IN_ORDER


@pytest.mark.both_loops
async def test_cancelling_again_and_again_runs_finally_and_then_the_teardown(log):
    await cancel_in_first_call(log)


async def test_a_set_up_under_way_may_end_when_the_run_is_cancelled_and_is_then_torn_down(log):
    @contextlib.contextmanager
    def server(x):
        log.write("up")
        time.sleep(0.7)
        yield
        log.write("down")

    async with at.Engine() as engine:
        run = engine.start(at.Objective(lambda x: x, {"x": [1]}, around=server))
        await asyncio.to_thread(wait_until, log.lines)
        run.cancel()
        await run.result()
        assert log.lines() == ["up", "down"]


@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_it_is_left_when_the_host_is_interrupted_or_killed(log, tree, ending):
    if WINDOWS and ending != "SIGKILL":
        pytest.skip("Ctrl-C would reach the tests too, and SIGTERM is a kill.")
    code = f"""if True:
        import signal, sys; sys.path.insert(0, {str(ROOT)!r})
        signal.signal(signal.SIGINT, signal.default_int_handler)
        from {__name__} import SharedLog, at, endless_trial
        at.tune_sync(endless_trial(SharedLog({log.path!r})), strategy="grid")"""
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL) as host:
        wait_until(lambda: "call 1" in log.lines(), 60)
        descendants = psutil.Process(host.pid).children(recursive=True)
        host.kill() if ending == "SIGKILL" else host.send_signal(getattr(signal, ending))
    wait_until(lambda: not any(is_alive(process.pid) for process in descendants))
    assert sorted(log.lines()) == sorted(ENDED_IN_ORDER)


def test_a_task_file_gives_commands_and_its_teardown_follows_a_failed_set_up():
    write(
        "note.py", "import sys; print(*sys.argv[1:], file=open('log', 'a')); 1 / len(sys.argv[2])"
    )
    python = json.dumps(sys.executable)
    file = f"""
        [[task]]
        kind = "command"
        run = [{python}, "-Sc", "print(len(open(r'{{here}}/log').read()))"]
        metric = '(\\d+)'
        noisy = false
        space.x = ["a; b", ""]
        around.setup = [{python}, "-S", "note.py", "up", "{{x}}"]
        around.teardown = [[{python}, "-S", "note.py", "down", "{{x}}."]]
    """
    done = aiotune(
        "tune", write("aiotune.toml", file), "--strategy", "grid", "--workers", 1, "--json"
    )
    assert done.returncode == 0 and "holds {x}" not in done.stderr, done.stderr
    assert Path("log").read_text().splitlines() == ["up a; b", "down a; b.", "up ", "down ."]
    assert json.loads(done.stdout)[0]["cost"] == len("up a; b\n")


def test_the_command_line_fails_if_a_teardown_does():
    python = json.dumps(sys.executable)
    file = f"""
        [[task]]
        kind = "command"
        run = [{python}, "-Sc", "{{x}}"]
        space.x = [1]
        around.teardown = [{python}, "-Sc", "raise SystemExit('no restart')"]
    """
    done = aiotune("tune", write("aiotune.toml", file), "--strategy", "grid")
    assert done.returncode == 1 and "no restart" in done.stderr and "x=1" in done.stdout
    assert "Traceback" not in done.stderr


def undecorated(x):
    yield


@pytest.mark.parametrize(
    ("around", "says"),
    [
        (undecorated, "Decorate it with contextlib.contextmanager"),
        (contextlib.nullcontext(), "around must be a function"),
        (lambda threds: None, "'threds', which is no knob. Did you mean 'threads'"),
        ({"set_up": ["true"]}, "Did you mean 'setup'"),
        ({"setup": "redis-cli ping"}, "setup is a list of arguments"),
        ({"teardown": ["echo", "{y}"]}, "{y}, which is no knob"),
    ],
)
def test_an_around_that_cannot_work_is_refused(around, says):
    with pytest.raises(at.InputError, match=says):
        at.Objective(lambda x, threads: x, {"x": [1], "threads": [1]}, around=around)


@pytest.mark.skipif(not shutil.which("redis-benchmark"), reason="It needs redis-server.")
async def test_the_redis_example_beats_its_default_within_the_limit_and_leaves_no_server():
    example = runpy.run_path(str(ROOT / "examples" / "redis_server.py"))
    task, servers = example["redis_task"](p99_ms=250, requests=1000), []

    def find_servers(event):
        if isinstance(event, at.RunFinished):
            children = psutil.Process().children(recursive=True)
            servers.extend(child for child in children if "redis" in child.name())

    options = {"trials": 5, "seed": 0, "confirm": False, "on_event": find_servers}
    result = await tune_one(task, strategy="random", **options)
    assert {trial.status for trial in result.trials} <= {"ok", "invalid"} and not servers
    assert result.cost > result.default_cost and result.metrics["p99"] < 250
