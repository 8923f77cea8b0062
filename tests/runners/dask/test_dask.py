"""Tuning on a real scheduler and real workers."""

import asyncio
import contextlib
import json
import os
import runpy
import shutil
import socket
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import aiotune as at
from aiotune.records import log
from tests.helpers import (
    ROOT,
    SharedLog,
    aiotune,
    is_alive,
    leave_strays,
    spin,
    statuses,
    tune_one,
    wait_until,
    write,
)
from tests.runners.local.test_workloads import logged_kernel, opened

distributed = pytest.importorskip("distributed")

from aiotune.runners.dask import runner, wire  # noqa: E402
from tests.runners.dask.dask_cluster import HOST, DaskCluster  # noqa: E402


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two like workers, `a` under a nanny and `b` without. A test removes those that it adds."""
    with DaskCluster(tmp_path_factory.mktemp("dask")) as cluster:
        cluster.add_worker(nanny=True, WHO="a")
        cluster.add_worker(WHO="b")
        cluster.wait_for_workers()
        yield cluster


@pytest.fixture(autouse=True)
def no_leftovers(request):
    cluster = request.getfixturevalue("cluster") if "cluster" in request.fixturenames else None
    yield
    if cluster is not None:
        for extra in cluster.workers[2:]:
            cluster.kill(extra)
        assert cluster.descendants() == set()


@pytest.fixture
def shared_log(tmp_path):
    return SharedLog(tmp_path / "shared_log")


async def until(condition):
    await asyncio.to_thread(wait_until, condition, 60)


def wait_for_file(path):
    wait_until(lambda: os.path.exists(path), 45)


def notices(events):
    return "\n".join(event.message for event in events if isinstance(event, at.Notice))


@pytest.mark.both_loops
async def test_every_worker_measures_and_the_data_crosses_once_for_each(cluster, shared_log):
    data = np.random.default_rng(0).integers(0, 256, 6 << 20, np.uint8)

    def pick(x):
        shared_log.write(os.environ["WHO"], os.environ.get("OMP_NUM_THREADS"), x)
        return float(data[x])

    task, sent = at.Objective(pick, {"x": range(30)}), []
    async with distributed.Client(cluster.address, asynchronous=True) as client:
        run = client.run

        def counted(function, *arguments, **options):
            sent.append(len(distributed.protocol.pickle.dumps(arguments)))
            return run(function, *arguments, **options)

        client.run = counted
        result = (await at.tune(task, runner=client, strategy="grid"))["pick"]
        assert client.status == "running"
    assert result.cost == data[:30].min() and list(result.by_device) == [result.device]
    who, threads, configs = zip(*(line.split() for line in shared_log.lines()), strict=True)
    assert set(who) == {"a", "b"} and sorted(map(int, configs)) == list(range(30))
    assert set(threads) == {str(os.environ.get("OMP_NUM_THREADS"))}
    assert 2 * data.nbytes < sum(sent) < 2.5 * data.nbytes
    assert "aiotune_collect" not in cluster.log()


def test_faults_are_contained_remotely_and_the_records_resume_here(cluster):
    write("shift.h", "#define SHIFT 1")
    source = """
        #include "shift.h"
        void add(float *y, const float *x) {
        #if MODE == 1
            nonsense
        #elif MODE == 2
            *(volatile int *)0 = 1;
        #elif MODE == 3
            for (volatile long i = 0; i < 40000000000; i++);
        #endif
            for (int i = 0; i < 64; i++) y[i] = x[i] + SHIFT + (MODE == 4);
        }"""
    write("add.c", source)
    tasks = """
        import numpy as np, aiotune as at
        x = np.arange(64, dtype=np.float32)
        tasks = [at.CKernel("add.c", "add", {"MODE": range(5)}, args=(at.out(64, x.dtype), x),
                            reference=lambda x: x + 1)]"""
    words = "tune", write("tasks.py", tasks), "--strategy", "grid", "--run-timeout", 1
    done = aiotune(*words, "--scheduler", cluster.address, "--json")
    assert done.returncode == 0, done.stderr
    (result,) = json.loads(done.stdout)
    assert result["config"] == {"MODE": 0} and result["interval"] and result["check"] == "reference"
    for mode, status in enumerate(("build_error", "crashed", "timeout", "wrong_answer"), 1):
        assert f"{status} at MODE={mode}" in done.stderr
    assert "Measured 0 configs" in aiotune(*words).stdout


async def test_workers_of_one_machine_time_in_turn_and_one_holds_the_race(cluster, shared_log):
    def work(x):
        start = time.monotonic()
        spin(0.004 + x * 1e-5)
        shared_log.write(start, time.monotonic(), os.environ["WHO"])

    async def mark(event):
        if isinstance(event, at.RaceStarted):
            marks.append(time.monotonic())

    marks, task = [], at.Function(work, {"x": range(8)})
    result = await at.tune(task, runner=cluster.address, strategy="grid", on_event=mark)
    calls = sorted((float(a), float(b), who) for a, b, who in map(str.split, shared_log.lines()))
    assert result["work"].interval and {who for *_, who in calls} == {"a", "b"}
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(calls))
    assert len({who for start, _, who in calls if start > marks[0]}) == 1


async def test_a_lost_workers_candidate_is_measured_again_and_its_processes_end(
    cluster, shared_log
):
    def work(x):
        if os.environ["WHO"] == "doomed":
            leave_strays(shared_log)
            time.sleep(45)
        wait_for_file(shared_log.path)
        return x

    events = []
    task = at.Objective(work, {"x": range(10)})
    options = {"strategy": "random", "on_event": events.append}
    tuning = asyncio.create_task(at.tune(task, runner=cluster.address, run_timeout=90, **options))
    await until(lambda: any(isinstance(event, at.RunStarted) for event in events))
    doomed = cluster.add_worker(WHO="doomed")
    await until(lambda: len(shared_log.lines()) == 3)
    cluster.kill(doomed)
    assert statuses((await tuning)["work"], "x") == dict.fromkeys(range(10), "ok")
    assert "has joined" in notices(events) and "was lost" in notices(events)
    await until(lambda: not any(map(is_alive, shared_log.lines())))


async def test_a_race_starts_again_when_its_worker_is_lost(cluster, shared_log):
    offsets = {"a": 0, "b": 1000}

    def cost(x):
        shared_log.write(os.environ["WHO"])
        if len(shared_log.lines()) == 7:  # Two trials, then the first rounds of the race.
            time.sleep(45)
        return offsets[os.environ["WHO"]] + np.random.default_rng().random()

    task, events = at.Objective(cost, {"x": range(2)}, noisy=True), []
    options = {"strategy": "grid", "timing": at.Timing(repeat=1), "on_event": events.append}
    tuning = asyncio.create_task(at.tune(task, runner=cluster.address, run_timeout=90, **options))
    await until(lambda: len(shared_log.lines()) >= 7)
    if (victim := shared_log.lines()[6]) == "a":
        cluster.kill_under_nanny(cluster.workers[0])
    else:
        cluster.kill(cluster.workers[1])
        cluster.add_worker(WHO="b")
    result = (await tuning)["cost"]
    await asyncio.to_thread(cluster.wait_for_workers)
    assert sum(isinstance(event, at.RaceStarted) for event in events) == 2
    assert 0 < result.cost - offsets["b" if victim == "a" else "a"] < 1


async def test_a_model_of_device_that_joins_late_gets_its_own_winner(cluster, shared_log):
    def gap(x):
        if os.environ["WHO"] == "other":
            shared_log.write(x)
            return 100 + abs(x - 5)
        wait_for_file(shared_log.path)
        return abs(x - 2)

    task, events = at.Objective(gap, {"x": range(8)}), []
    async with at.Engine("tuning", runner=at.DaskRunner(cluster.address)) as engine:
        run = engine.start(task, trials=8, strategy="random", run_timeout=90)
        async for event in run.events():
            events.append(event)
            if isinstance(event, at.RunStarted):
                cluster.add_worker(WHO="other", AIOTUNE_DEVICE_NAME="Other CPU")
        result = (await run.result())["gap"]
        found = {name: (best.config, best.cost) for name, best in result.by_device.items()}
        assert found == {result.device: ({"x": 2}, 0), "Other CPU": ({"x": 5}, 100)}
        trials = [event for event in events if isinstance(event, at.TrialFinished)]
        assert len(trials) == 16
        assert all((event.best >= 100) == (event.device == "Other CPU") for event in trials)
        again = engine.start(task, trials=8, strategy="random")
        assert not [event async for event in again.events() if isinstance(event, at.TrialFinished)]
        assert (await again.result())["gap"].by_device["Other CPU"].config == {"x": 5}
    assert len(os.listdir("tuning")) == 1
    assert at.Best.load("tuning").get("gap") == {"x": 2}
    assert at.Best.load("tuning", device="Other CPU").get("gap") == {"x": 5}
    (best,) = json.loads(aiotune("best", "--json").stdout)
    assert [entry["config"] for entry in (best, *best["other_devices"])] == [{"x": 2}, {"x": 5}]

    shown = """
        import os, aiotune as at
        def f(x): return x + 7 * (os.environ["WHO"] == "other")
        tasks = [at.Objective(f, {"x": [1, 2]})]
    """
    done = aiotune(
        "tune", write("tasks.py", shown), "--strategy", "grid", "--scheduler", cluster.address
    )
    assert f"f on {result.device}: 1\n" in done.stdout and "f on Other CPU: 8\n" in done.stdout


async def test_cancelling_ends_remote_process_trees(cluster, shared_log):
    def stuck(x):
        leave_strays(shared_log)
        time.sleep(45)

    async with at.Engine(runner=cluster.address) as engine:
        run = engine.start(at.Objective(stuck, {"x": range(4)}), strategy="grid", run_timeout=90)
        await until(lambda: len(shared_log.lines()) == 6)
        run.cancel()
        assert (await run.result()).reason == "cancelled"
        assert not any(map(is_alive, shared_log.lines()))


def test_a_host_that_dies_leaves_nothing_on_the_workers(cluster, shared_log):
    script = f"""
        import asyncio, sys, time
        sys.path.append({str(ROOT / "tests")!r})
        import aiotune as at, aiotune.runners.dask.rpc as rpc, helpers
        rpc.LEASE_SECONDS = 3
        def stuck(x):
            helpers.leave_strays(helpers.SharedLog({shared_log.path!r}))
            time.sleep(45)
        task = at.Objective(stuck, {{"x": range(4)}})
        asyncio.run(at.tune(task, strategy="grid", runner={cluster.address!r}))
    """
    with subprocess.Popen([sys.executable, write("host.py", script)]) as host:
        try:
            wait_until(lambda: len(shared_log.lines()) >= 6, 60)
        finally:
            host.kill()
    wait_until(lambda: not any(map(is_alive, shared_log.lines())) and not cluster.descendants(), 20)


async def test_a_worker_that_is_unlike_the_rest_is_left_out_with_a_notice(cluster, shared_log):
    cluster.add_worker(WHO="odd", OPENBLAS_NUM_THREADS="3")
    await asyncio.to_thread(cluster.wait_for_workers)
    task = at.Function(lambda x: shared_log.write(os.environ["WHO"]), {"x": range(4)}, name="f")
    events, options = (
        [],
        {"strategy": "grid", "confirm": False, "timing": at.Timing(number=1, repeat=1)},
    )
    await at.tune(task, runner=cluster.address, on_event=events.append, **options)
    assert "odd" not in shared_log.lines() and "in: threads" in notices(events)


async def test_what_no_worker_can_run_is_a_clear_error(cluster, monkeypatch):
    task = at.CKernel("void f(void) {}", "f", {"A": [1]}, compiler="no-such-cc")
    with pytest.raises(at.InputError, match=r"f: no worker can run it.*'no-such-cc'.*not found"):
        await at.tune(task, runner=cluster.address)
    broken = at.Function(lambda x: x, {"x": range(4)}, reference=lambda: 1 / 0, name="f")
    with pytest.raises(at.InputError, match="ZeroDivisionError"):
        await tune_one(broken, runner=cluster.address)
    with pytest.raises(at.TuningError, match=r"(?s)ZeroDivisionError.*To see it again: .* # on "):
        await tune_one(at.Objective(lambda x: 1 / 0, {"x": [1]}), runner=cluster.address)
    monkeypatch.setattr(wire, "python_version", lambda: "CPython 3.99")
    with pytest.raises(at.InputError, match=r"it has Python 3\.\d+, but this program has 3\.99"):
        await at.tune(task, runner=cluster.address)


async def test_a_worker_with_another_protocol_is_refused_plainly(cluster, monkeypatch):
    monkeypatch.setattr(wire, "PROTOCOL", 99)
    with pytest.raises(at.InputError, match=r"it has another aiotune, .* is \d+, not 99"):
        await at.tune(at.Objective(lambda x: x, {"x": [1]}), runner=cluster.address)


async def test_a_missing_scheduler_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(runner, "CONNECT_SECONDS", 0.3)
    task = at.Objective(lambda x: x, {"x": [1]})
    with socket.socket() as ours:
        ours.bind((HOST, 0))
        address = f"tcp://{HOST}:{ours.getsockname()[1]}"
        with pytest.raises(at.InputError, match=f"Cannot reach a Dask scheduler at {address}"):
            await at.tune(task, runner=address)
        ours.listen()
        with pytest.raises(at.InputError, match="it does not answer"):
            await at.tune(task, runner=address)
    with pytest.raises(at.InputError, match="Cannot reach a Dask scheduler at nonsense://"):
        await at.tune(task, runner=f"nonsense://{HOST}")


@pytest.mark.parametrize("make", [lambda: at.Engine(runner=3), lambda: at.DaskRunner("")])
def test_a_runner_that_is_none_of_the_kinds_is_refused(make):
    with pytest.raises(at.InputError, match="A runner is a DaskRunner"):
        make()


def certificate(folder):
    words = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 -subj /CN=t"
    key, cert = str(folder / "key.pem"), str(folder / "cert.pem")
    command = ["openssl", *words.split(), "-keyout", key, "-out", cert]
    subprocess.run(command, check=True, capture_output=True)
    return key, cert


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
async def test_over_tls_to_a_worker_that_comes_late_and_lacks_the_files(tmp_path, monkeypatch):
    project = tmp_path / "project"
    (project / "include").mkdir(parents=True)
    monkeypatch.chdir(project)
    monkeypatch.syspath_prepend(project)
    write("include/shift.h", "#define SHIFT 1")
    write("add.c", "#include <shift.h>\nvoid add(float *y, float x) { *y = x + SHIFT + WRONG; }")
    write("own_module.py", "def expected(x): return [x + 1]")
    import own_module

    arguments = {"args": (at.out(1, np.float32), 2.0), "reference": own_module.expected}
    task = at.CKernel(Path("add.c"), "add", {"WRONG": [0, 1]}, flags=["-Iinclude"], **arguments)
    key, cert = certificate(tmp_path)
    security = distributed.Security(
        tls_ca_file=cert, tls_client_cert=cert, tls_client_key=key, require_encryption=True
    )
    flags = "--protocol", "tls", "--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key
    with DaskCluster(tmp_path, *flags) as own, contextlib.chdir(project):
        assert own.address.startswith("tls://")
        with pytest.raises(at.InputError, match="needs certificates"):
            await at.tune(task, runner=own.address)
        async with distributed.Client(own.address, security=security, asynchronous=True) as client:
            with pytest.raises(at.AiotuneError, match=r"No worker joined .* within 0\.1 s"):
                await at.tune(task, runner=at.DaskRunner(client, wait=0.1))

            def on_event(event):
                if isinstance(event, at.Notice) and "Waiting for a worker" in event.message:
                    for name in ("add.c", "include/shift.h", "own_module.py"):
                        (project / name).unlink()
                    own.add_worker()

            result = await tune_one(task, runner=client, on_event=on_event, confirm=False)
            assert statuses(result, "WRONG") == {0: "ok", 1: "wrong_answer"}

            def kill_the_worker(event):
                if isinstance(event, at.TrialFinished) and own.workers:
                    own.kill(own.workers[0])

            endless = at.Objective(lambda x: x, {"x": range(10**6)}, name="f")
            brief = at.DaskRunner(client, wait=0.1)
            result = await at.tune(
                endless, runner=brief, strategy="random", on_event=kill_the_worker
            )
            assert result.reason == "no_workers" and result["f"].config is not None
            assert {trial.status for trial in result["f"].trials} == {"ok"}
    del sys.modules["own_module"]


async def test_the_example_tunes_on_a_cluster(cluster):
    example = runpy.run_path(str(ROOT / "examples/cluster.py"))
    (result,) = (await example["main"](cluster.address, trials=2)).values()
    assert [trial.status for trial in result.trials] == ["ok"] * 2


async def test_a_command_runs_on_a_cluster(cluster):
    write("gap.py", "import sys; print('gap', abs(int(sys.argv[1]) - 2))")
    words = [sys.executable, "-S", "gap.py", "{x}"]
    task = at.Command(words, space={"x": range(4)}, metric=r"gap (\d+)", noisy=False)
    result = await at.tune(task, runner=cluster.address, strategy="grid", confirm=False)
    assert (result["gap"].config, len(result["gap"].trials)) == ({"x": 2}, 4)


def test_a_model_is_tuned_on_a_cluster(cluster):
    pytest.importorskip("tvm")
    from tests.models.onnx_models import save

    model = save("m.onnx", "(float[8,16] x) => (float[8,64] y) { y = MatMul(x, w) }", w=(16, 64))
    words = "--trials", 2, "--threads", 1, "--strategy", "random", "--no-confirm", "--json"
    done = aiotune("tune", model, *words, "--scheduler", cluster.address)
    assert done.returncode == 0, done.stderr
    assert "Tuning on 2 workers" in done.stderr
    records = log.read(Path("tuning"), pytest.fail)
    trials = [record.trial for record in records if record.kind != "winner"]
    assert [(trial.status, trial.checked) for trial in trials] == [("ok", True)] * 2, done.stdout


async def test_a_config_goes_to_the_worker_that_has_built_it(cluster):
    task, builds = logged_kernel([4, 8], reference=lambda x, n: 2 * x)
    async with opened(task, runner=cluster.address) as (measure, *_):
        trials = await measure((0, {"U": 1}), (0, {"U": 2}))  # One goes to each worker.
        for step in (2, 1):
            trials += await measure((1, {"U": step}))
    assert [trial.status for trial in trials] == ["ok"] * 4
    assert builds() == {1: 1, 2: 1}


async def test_a_workload_that_cannot_be_planned_does_not_stop_the_others(cluster):
    write("1.txt", "1\n")
    task = at.Command(
        [sys.executable, "-S", "-c", "print({n})  # {k}"],
        space={"k": [1]},
        expect=Path("{n}.txt"),
        workloads=[{"n": 1}, {"n": 2}],
        name="f",
    )
    result = await at.tune(task, runner=cluster.address, strategy="grid", confirm=False)
    assert result["f", {"n": 1}].config == {"k": 1}
    assert "No worker can run it" in (error := result["f", {"n": 2}].error) and "2.txt" in error
