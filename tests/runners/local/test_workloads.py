"""One runner with many workloads: what they share, and what each must still do for itself."""

import contextlib
import dataclasses
import os
import sys
from collections import Counter
from pathlib import Path

import anyio
import numpy as np
import pytest

import aiotune as at
from aiotune.engine.options import Options
from aiotune.process.environment import WorkerEnvironment
from aiotune.runners.local import runner as local
from aiotune.runners.protocol import MeasureOptions, RunCallbacks
from aiotune.tasks.device import discovery
from aiotune.tasks.workloads import members
from tests import kinds
from tests.helpers import SharedLog, compiler_script, write

SOURCE = """
#if U == 0
#error no step
#endif
void f(float *y, const float *x, int n) {
    for (int i = 0; i + U <= n; i += U) for (int j = i; j < i + U; j++) y[j] = 2 * x[j];
}
"""


@contextlib.asynccontextmanager
async def opened(task, **keywords):
    """Give a function that measures pairs of a workload's index and a config, all at once."""
    placements, tasks = [], members(task)
    callbacks = RunCallbacks(lambda *_, **__: None, placements.append, lambda: None)
    options = MeasureOptions(at.Timing(), 60, 30, lambda: None, callbacks.notify)
    async with (
        at.Engine(**{"workers": 2} | keywords) as engine,
        engine._provider(tasks, Options()).open(tasks, callbacks),
    ):
        ((runner, given),) = placements
        plans = [task.plan() if given is None else given[task.key] for task in tasks]
        runner.set_environment(WorkerEnvironment.now())
        await runner.warm(plans)

        async def measure(*pairs):
            trials = {}

            async def one(place, index, config):
                trials[place] = await runner.measure(plans[index], config, options)

            async with anyio.create_task_group() as group:
                for place, pair in enumerate(pairs):
                    group.start_soon(one, place, *pair)
            return [trials[place] for place in range(len(pairs))]

        yield measure, runner, plans, options


def logged_kernel(sizes, **options):
    """A kernel that is wrong unless U divides n, and a function that counts its builds by U."""
    log = Path("builds.log").absolute()
    record = f"print(*(a[4:] for a in sys.argv if a[:4] == '-DU='), file=open({str(log)!r}, 'a'))"
    task = at.CKernel(
        SOURCE,
        "f",
        {"U": range(5)},
        args=lambda rng, n: (at.out(n, "f4"), rng.random(n, "f4"), n),
        workloads=[{"n": n} for n in sizes],
        compiler=compiler_script("cc.py", record),
        flags=[],
        **options,
    )
    return task, lambda: Counter(map(int, log.read_text().split()))


async def test_a_config_is_built_once_and_checked_on_each_workload():
    task, builds = logged_kernel([8, 12, 6], default={"U": 1})
    async with opened(task) as (measure, runner, plans, options):
        pairs = [(index, {"U": u}) for u in (0, 4) for index in range(3)]
        trials = await measure(*pairs)
        (sample,) = await runner.resample(plans[1], [{"U": 4}], options, fresh=True)
        assert await runner.verify_repeatedly(plans[1], {"U": 4}, options) is None
    statuses = [trial.status for trial in (*trials, sample)]
    assert statuses == [*["build_error"] * 3, "ok", "ok", "wrong_answer", "ok"]
    assert all("no step" in trial.error for trial in trials[:3])
    assert sorted(trial.seconds > 0 for trial in trials[:3]) == [False, False, True]
    assert builds() == {0: 1, 1: 1, 4: 1}


async def test_workloads_whose_arguments_differ_in_type_do_not_share_a_build():
    task = at.CKernel(
        "void f(double *y, double a) { *y = K * a / K; }",
        "f",
        {"K": [1]},
        args=lambda rng, a: (at.out(1, "f8"), a),
        reference=lambda a: np.array([a], "f8"),
        workloads=[{"a": 3}, {"a": 2.5}],
        flags=[],
    )
    async with opened(task) as (measure, *_):
        trials = await measure((0, {"K": 1}), (1, {"K": 1}))
    assert [trial.status for trial in trials] == ["ok", "ok"]


async def test_a_worker_drops_the_oldest_arguments_and_makes_them_again(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "_MAX_PAYLOAD_BYTES", 1)
    log = SharedLog(tmp_path / "log")

    def args(rng, n):
        if n == 9:
            raise ValueError("no such size")
        if rng.bit_generator.seed_seq.entropy == 0:  # Other seeds make second inputs.
            log.write(os.getpid(), n)
        return (rng.random(4) + n,)

    workloads = [{"n": n} for n in range(10)]
    task = at.Function(
        lambda x, k: x * k, {"k": [1, 2]}, args=args, default={"k": 1}, workloads=workloads
    )
    async with opened(task) as (measure, *_):
        for _ in range(2):  # A harness that failed to open must not pass for open.
            with pytest.RaisesGroup(pytest.RaisesExc(at.InputError, match=r"\(n=9\).*no such")):
                await measure((9, {"k": 1}))
        for index in (0, 1, 2, 3, 4, 5, 4, 0):
            (trial,) = await measure((index, {"k": 1}))
            assert trial.checked
        opens = [line.split() for line in log.lines()]
        assert (await measure((1, {"k": 2})))[0].status == "wrong_answer"
    assert len({pid for pid, _ in opens}) == 1
    assert [int(n) for _, n in opens] == [0, 1, 2, 3, 4, 5, 0]


async def test_a_config_that_never_leads_still_gets_a_second_input():
    source = """
    void f(float *y, const float *x, int n) {
        static float first;
        if (!first || !STALE) first = x[0];
        for (int i = 0; i < n; i++) y[i] = first;
    }"""
    task = at.CKernel(
        source,
        "f",
        {"STALE": [0, 1]},
        args=lambda rng, n: (at.out(1 << 19, "f4"), rng.random(4, "f4"), 1 << 19),
        reference=lambda x, n: np.full(n, x[0]),
        workloads=[{"n": 1}, {"n": 2}],
        objective="1.2 + 0 * time",
        flags=[],
    )
    async with opened(task) as (_, runner, plans, options):
        behind = MeasureOptions(at.Timing(), 60, 30, lambda: 1.0, options.notify)
        trials = [await runner.measure(plan, {"STALE": 1}, behind) for plan in plans]
    assert all("keeps state between calls" in trial.error for trial in trials)


async def test_a_kernel_that_keeps_its_first_size_is_found_out_and_still_tuned():
    task = at.CKernel(
        "void f(int *y, int n) { static int first; *y = first = first ? first : n; }",
        "f",
        {"K": [1]},
        args=lambda rng, n: (at.out(1, "i4"), n),
        reference=lambda n: np.int32([n]),
        workloads=[{"n": n} for n in (1, 2, 3)],
        flags=[],
    )
    notices = []
    async with opened(task) as (_, runner, plans, options):
        options = dataclasses.replace(options, notify=notices.append)
        trials = [await runner.measure(plan, {"K": 1}, options) for plan in plans[:2]]
        workers = set(runner.pools[1]._children)
        trials.append(await runner.measure(plans[2], {"K": 1}, options))
        assert runner.pools[1]._children == workers  # It did not fail there first.
    assert [trial.status for trial in trials] == ["ok"] * 3
    assert sum("f (n=2): a candidate failed after its library" in text for text in notices) == 1


async def test_commands_that_share_a_build_take_turns_in_its_folder():
    script = (
        "import os, sys, time; os.mkdir('busy'); time.sleep(0.2); os.rmdir('busy'); "
        "print('cost', sys.argv[1])"
    )
    python = [sys.executable, "-S", "-c"]
    task = at.Command(
        [*python, script, "{n}"],
        space={"k": [1]},
        build=[*python, "open('built', 'w').write('{k}')"],
        metric=r"cost (\d+)",
        noisy=False,
        workloads=[{"n": 1}, {"n": 2}],
    )
    async with opened(task) as (measure, _, plans, _):
        assert not plans[0].alone and plans[0].build_key == plans[1].build_key is not None
        trials = await measure((0, {"k": 1}), (1, {"k": 1}))
    assert [trial.cost for trial in trials] == [1, 2]


async def test_a_devices_kernel_is_compiled_once_and_launched_with_each_workloads_sizes(
    monkeypatch,
):
    kinds.require_pocl()
    write("scale.h", "#define BY 2\n")
    source = """
    #include "scale.h"
    __kernel void f(__global float *y, __global const float *x, int n) {
        y[get_global_id(0)] = BY * x[get_global_id(0)] + n;
    }"""
    task = at.OpenCLKernel(
        write("f.cl", source),
        "f",
        {"W": [4]},
        global_size="n",
        local_size="W",
        args=lambda rng, n: (at.out(n, "f4"), rng.random(n, "f4"), n),
        reference=lambda x, n: 2 * x + n,
        workloads=[{"n": n} for n in (6, 8, 64)],
        device="Portable",
    )
    # So PoCL goes a GPU's way, and a build gives a binary.
    found = discovery.all_devices("opencl")
    pretence = [dataclasses.replace(cpu, compiles_at_launch=False) for cpu in found]
    monkeypatch.setattr(discovery, "all_devices", lambda api: pretence)
    async with opened(task, workers=1) as (measure, *_):
        trials = [*await measure((0, {"W": 4})), *await measure((1, {"W": 4}))]
        write("scale.h", "#error it was compiled again\n")
        trials += await measure((2, {"W": 4}))
    assert [trial.status for trial in trials] == ["invalid", "ok", "ok"]
