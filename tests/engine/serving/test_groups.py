"""A task with workloads, from its run to a C file, a callable and a service."""

import asyncio
import ctypes
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import aiotune as at
from tests.helpers import aiotune
from tests.records.c_file.building import build, compilers

SOURCE = """
int row_sums(float *out, const float *x, long rows, long columns) {
    for (long i = 0; i < rows; i++) {
        out[i] = 0;
        for (long j = 0; j < columns; j += STEP)
            for (int lane = 0; lane < STEP; lane++) out[i] += x[i * columns + j + lane];
    }
    return STEP;
}
"""
QUICK = {"timing": at.Timing(repeat=1), "confirm": False, "strategy": "grid"}


def row_sums():
    return at.CKernel(
        SOURCE,
        "row_sums",
        at.Space({"STEP": [2, 3]}, where=["n % STEP == 0"]),
        workloads=[{"m": 5, "n": 4}, {"m": 2, "n": 9}, {"m": 7, "n": 8}],
        args=lambda rng, m, n: (at.out(m, np.float32), rng.random((m, n), np.float32), m, n),
        reference=lambda x, *sizes: x.sum(axis=1),
        default={"STEP": 2},
        flags="-O1",
    )


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    records = tmp_path_factory.mktemp("records")
    return at.tune_sync(row_sums(), records=records, **QUICK).dispatch("row_sums"), records


def test_a_result_its_records_and_the_command_each_write_a_working_file(tuned):
    dispatch, records = tuned
    moved = shutil.copytree(records, "moved")
    dispatch.write("result.c")
    at.Best.load(moved).dispatch("row_sums").write("best.c")
    done = aiotune("export", moved, "--variants", 6, "-o", "command.c", "--json")
    assert json.loads(done.stdout)["variants"] == 2, done.stderr
    assert Path("best.c").read_text() == Path("command.c").read_text().replace(
        "command.c", "best.c"
    )
    for name in ("result.c", "best.c"):
        kernel = build(name, compilers()[0]).row_sums
        kernel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long, ctypes.c_long
        for columns, step in ((10, 2), (15, 3)):
            x, out = np.ones((3, columns), np.float32), np.zeros(3, np.float32)
            assert kernel(out.ctypes.data, x.ctypes.data, 3, columns) == step
            assert out.tolist() == [columns] * 3
    shutil.rmtree(Path(moved, "sources"))
    with pytest.raises(at.InputError, match="its source is not known"):
        at.Best.load(moved).dispatch("row_sums").write("lost.c")


def test_the_command_writes_json_that_best_reads(tuned):
    assert aiotune("export", tuned[1], "--variants", 6, "-o", "sums.json").returncode == 0
    assert at.Best.load("sums.json").dispatch("row_sums").get({"m": 1, "n": 21}) == {"STEP": 3}


def test_the_suggested_export_of_a_cplusplus_kernel_has_its_suffix():
    Path("f.cpp").write_text('extern "C" void f(int *y, int n) { *y = int(n * K); }')
    Path("aiotune.toml").write_text(
        'source = "f.cpp"\nfunction = "f"\nworkloads = [{ n = 1 }, { n = 2 }]\n'
        'args = [{ type = "int32", shape = [1], role = "out" }, "n"]\n'
        "default = { K = 1 }\nspace = { K = [1] }\n[tune]\nconfirm = false\n"
    )
    done = aiotune("tune", "--trials", 2, "--strategy", "grid", "--records", "tuning")
    assert "-o f_tuned.cpp" in done.stdout, done.stderr


def test_a_dispatched_kernel_takes_untuned_sizes_but_no_arguments_that_disagree(tuned):
    kernel, x = row_sums().tuned(tuned[0]), np.ones((4, 15), np.float32)
    assert kernel(x, 4, 15).tolist() == [15] * 4
    assert kernel(np.empty(4, np.float32), x[:, :14], 4, 14).tolist() == [14] * 4
    for args, message in [
        ((x, 40, 15), r"args\[1\] has the shape \(4, 15\), but \(m=40, n=15\) needs \(40, 15\)"),
        ((np.empty(3, np.float32), x, 4, 15), r"args\[0\] has the shape \(3,\)"),
        ((x[:, :7], 4, 7), "no variant for m=4, n=7"),
        ((x, -4, 15), "args fails for"),
        ((x, x, 15), r"takes m from args\[2\]"),
        ((x, 4), "takes 4 arguments, or the 3"),
    ]:
        with pytest.raises(at.InputError, match=message):
            kernel(*args)


def test_a_look_up_in_the_records_names_the_key_that_it_lacks(tuned, caplog):
    best = at.Best.load(tuned[1])
    assert best.get("row_sums", {"m": 5}) is None
    assert "lacks 'n'" in caplog.text
    assert best.get("row_sums", {"m": 5, "n": 5}) is None
    assert best.get("row_sums", {"m": 5}, {"STEP": 1}) == {"STEP": 1}


def test_a_kernel_that_keeps_its_first_size_is_served_apart_and_not_written_as_c():
    task = at.CKernel(
        "void f(int *y, int n) { static int first; *y = first = first ? first : n; }",
        "f",
        {"K": [1]},
        args=lambda rng, n: (at.out(1, "i4"), n),
        reference=lambda n: np.int32([n]),
        workloads=[{"n": 1}, {"n": 2}],
        flags=[],
    )
    result = at.tune_sync(task, records="tuning", **QUICK)
    with pytest.raises(at.InputError, match="keeps state from one workload to the next"):
        result.dispatch("f").write("f.c")
    result.dispatch("f").write("f.json")
    for source in (result, at.Best.load("tuning"), at.Best.load("f.json")):
        dispatch = source.dispatch("f")
        with pytest.raises(at.InputError):
            dispatch.write("f.c")
        kernel = task.tuned(dispatch)
        assert [kernel(n)[0] for n in (1, 2, 5)] == [1, 2, 5]
    assert not Path("f.c").exists()


def step_of(x, scale, *, STEP):
    return STEP


def test_a_function_reads_its_workload_from_shapes_and_keywords(tuned):
    def task(args):
        space = at.Space({"STEP": [2, 3]}, where=["n % STEP == 0"])
        return at.Function(step_of, space, workloads=row_sums().workloads, args=args)

    function = task(lambda rng, m, n: (np.ones((2, n)), m)).tuned(tuned[0])
    assert (function(np.ones((2, 15)), 1), function(scale=1, x=np.ones((2, 14)))) == (3, 2)
    with pytest.raises(at.InputError, match="the entry 'n' cannot be known from a call"):
        task(lambda rng, m, n: (np.ones(2 * n), m)).tuned(tuned[0])


async def test_a_service_dispatches_from_its_records_with_no_run(tuned):
    task, x = row_sums(), np.ones((4, 15), np.float32)
    async with at.Engine(records=tuned[1]) as engine:
        assert await engine.best(task, {"m": 4, "n": 15}) == {"STEP": 3}
        assert await engine.best(task, {"m": 4, "n": 7}) is None
        assert (await engine.tuned(task))(x, 4, 15).tolist() == [15] * 4
        with pytest.raises(at.InputError, match=r"has 3 workloads\. Say which"):
            await engine.best(task)
        assert not engine._run_queue._started


@pytest.mark.parametrize("records", [None, "tuning"])
async def test_a_service_gives_the_default_until_one_run_has_tuned_all_workloads(records):
    task, x = row_sums(), np.ones((4, 15), np.float32)
    async with at.Engine(records=records) as engine:
        first = await engine.tuned(task, **QUICK)
        assert first(x[:, :14], 4, 14).tolist() == [14] * 4
        with pytest.raises(at.InputError, match="neither a variant nor a default"):
            first(x, 4, 15)
        async with asyncio.timeout(120):
            while await engine.best(row_sums(), {"m": 4, "n": 15}) is None:
                await asyncio.sleep(0.05)
            while (latest := await engine.tuned(task)) is first:
                await asyncio.sleep(0.05)
        assert latest(x, 4, 15).tolist() == [15] * 4
        assert engine._run_queue._started == 1
