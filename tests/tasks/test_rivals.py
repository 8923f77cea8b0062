"""Rival implementations: their joint space, tuning, resuming, and what is handed back."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest

import aiotune as at
from aiotune.tasks.c import toolchain
from aiotune.tasks.files.reader import read_task_file
from tests import kinds
from tests.helpers import WINDOWS, tune_one, write

QUICK = {"timing": at.Timing(repeat=1), "confirm": False}
PLAIN = """static float times(float x) { return 2 * x; }
void twice(float *out, const float *in, int n) {
    for (int i = 0; i < n; i++) out[i] = times(in[i]);  /* It has no TILE. */
}"""
TILED = """static float times(float x) { return x + x; }
void tiled(float *to, const float *from, int n) {
    int implementation = 0;
    for (int i = implementation; i < n; i += TILE)
        for (int j = i; j < i + TILE && j < n; j++) to[j] = times(from[j]);
}"""
FUNCTIONS = {"plain": "twice", "tiled": "tiled"}


def arguments(rng, n=64):
    return at.out(n, np.float32), rng.random(n, np.float32), n


def kernel(space, sources=None, **options):
    sources = sources or {"plain": PLAIN, "tiled": TILED}
    return at.CKernel(sources, FUNCTIONS, space, **{"args": arguments, "flags": "-O1"} | options)


def active(configs):
    """Each config as a tuple of the values that it has."""
    return {tuple(value for value in config.values() if value is not None) for config in configs}


def tried(result):
    return active(trial.config for trial in result.trials if trial.status == "ok")


@pytest.mark.parametrize(
    "space",
    [
        {"TILE": [4, 8]},
        {"tiled": {"TILE": [4, 8]}, "plain": {}},
        {"TILE": at.when("implementation == 'tiled'", [4, 8])},
        at.Space({"TILE": [2, 4, 8]}, where=["TILE > 2"]),
        {"tiled": at.Space({"TILE": [2, 4, 8]}, where=[lambda TILE: TILE > 2])},
    ],
)
def test_one_implementations_knob_does_not_multiply_anothers_configs(space):
    configs = list(kernel(space).space)
    assert len(configs) == 3 and active(configs) == {("plain",), ("tiled", 4), ("tiled", 8)}


def test_functions_own_the_knobs_that_they_take():
    functions = {
        "a": lambda block: 0,
        "b": lambda block, mode, depth: 0,
        "c": lambda flag, size: 0,
        "d": lambda size: 0,
    }
    space = {
        "block": [1, 2],
        "mode": ["flat", "deep"],
        "depth": at.when("mode == 'deep'", [7]),
        "flag": [None, "on"],
        "c": {"size": [10]},
        "d": at.Space({"size": [10, 20, 30]}, where=[lambda size: size > 10]),
    }
    configs = list(at.Function(functions, space).space)
    assert len(configs) == 10 and active(configs) == {
        *(("a", block) for block in (1, 2)),
        *(("b", block, *rest) for block in (1, 2) for rest in (["flat"], ["deep", 7])),
        *[("c", 10), ("c", "on", 10), ("d", 20), ("d", 30)],
    }


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: at.CKernel({}, "f"), "from 1 to 100 implementations"),
        (lambda: at.CKernel({1: PLAIN}, "twice"), "name must be text"),
        (lambda: kernel({"tild": {"TILE": [4]}}), "Did you mean 'tiled'"),
        (lambda: kernel({"TILE": [4]}, flags={"other": "-O2"}), "'other', which is no impl"),
        (lambda: kernel({"TILE": [4]}, reference="plan"), "Did you mean 'plain'"),
        (lambda: kernel({"TILE": [4]}, default={"implementation": "x"}), "only plain, tiled"),
        (lambda: kernel({"TILE": [4]}, default={"TILE": 4}), "no value for implementation"),
        (lambda: kernel({"TILE": [4], "tiled": {"TILE": [8]}}), "own knob and a common one"),
        (lambda: at.Function({"a": lambda: 0}, {"k": [1]}), "'k' is no parameter of a"),
        (lambda: at.Function({"a": lambda k: 0}), "missing a required argument: 'k'"),
        (lambda: at.Function({"a": 3}), "must be the function to tune"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(at.InputError, match=message):
        make()


async def test_editing_or_adding_an_implementation_keeps_the_records_of_the_others():
    async def measured(sources, space):
        task = at.CKernel(sources, "twice", space, args=arguments, reference="plain", flags="-O1")
        async with at.Engine(records="records") as engine:
            run = engine.start(task, strategy="grid", **QUICK)
            events = [event async for event in run.events() if isinstance(event, at.TrialFinished)]
            return (await run.result())["twice"], active(event.trial.config for event in events)

    tiled = TILED.replace("void tiled", "void twice")
    _, first = await measured({"plain": PLAIN}, {})
    result, second = await measured({"plain": PLAIN, "tiled": tiled}, {"TILE": [4]})
    assert (first, second) == ({("plain",)}, {("tiled", 4)})
    assert tried(result) == first | second and result.check == "reference"
    broken = tiled.replace("x + x", "x")
    result, third = await measured({"plain": PLAIN, "tiled": broken}, {"TILE": [4]})
    assert third == second and tried(result) == first
    assert at.Best.load("records").get("twice") == {"implementation": "plain", "TILE": None}
    # The reference decides what is right, so nothing outlives an edit to it.
    edited = PLAIN.replace("2 * x", "x")
    result, fourth = await measured({"plain": edited, "tiled": broken}, {"TILE": [4]})
    assert fourth == tried(result) == first | second


async def test_each_function_gets_its_own_knobs_and_tuned_gives_that_function():
    def whole(x):
        return x.sum()

    def blocked(x, block):
        return x.reshape(-1, block).sum(1)[: 64 // block - (block == 8)].sum()

    functions, x = {"whole": whole, "blocked": blocked}, np.arange(64.0)
    default = {"implementation": "whole", "block": 4}
    task = at.Function(functions, {"block": [4, 8]}, args=(x,), default=default)
    result = await tune_one(task, **QUICK)
    assert (result.name, tried(result)) == ("whole", {("whole",), ("blocked", 4)})
    assert task.tuned({"implementation": "whole"}).func is whole
    assert task.tuned({"implementation": "blocked", "block": 4})(x) == x.sum()


async def test_an_implementation_with_few_configs_is_tried_beside_one_with_many():
    functions = {"many": lambda a, b: 0, "one": lambda: 0, "never": lambda: 0}
    space = at.Space({"a": range(999), "b": range(999)}, where=["implementation != 'never'"])
    result = await tune_one(at.Function(functions, space), strategy="random", trials=3, **QUICK)
    assert sorted(config[0] for config in tried(result)) == ["many", "many", "one"]


@pytest.mark.parametrize(("strategy", "workloads_tried"), [("random", 2), ("xgb", 1)])
async def test_with_workloads_too_each_implementation_is_tried(strategy, workloads_tried):
    functions = {"many": lambda a, b: 0, "one": lambda: 0}
    space = {"a": range(999), "b": range(999)}
    task = at.Function(functions, space, args=lambda rng, n: (), workloads=[{"n": 1}, {"n": 2}])
    results = await at.tune(task, strategy=strategy, trials=4, workers=1, seed=0, **QUICK)
    assert sum(("one",) in tried(result) for result in results.values()) >= workloads_tried


@pytest.mark.skipif(WINDOWS, reason="the file exports nothing from a DLL")
@pytest.mark.parametrize("language", ["c", "c++"])
async def test_a_dispatcher_holds_several_implementations(language):
    # The constraint leaves one implementation for each workload.
    space = at.Space({"TILE": [4]}, where=["(implementation == 'tiled') == (n > 16)"])
    sources = {"plain": PLAIN, "tiled": TILED}
    if language == "c++":
        sources = {
            name: text.replace("void ", 'extern "C" void ') for name, text in sources.items()
        }
    options = {"workloads": [{"n": 8}, {"n": 64}], "reference": lambda x, n: 2 * x}
    task = kernel(space, sources, language=language, **options)
    await at.tune(task, strategy="grid", records="records", **QUICK)
    dispatch = at.Best.load("records").dispatch("twice")
    assert active(dispatch.configs) == {("plain",), ("tiled", 4)}
    dispatch.write(file := "tuned.cpp" if language == "c++" else "tuned.c")
    compiler = toolchain.find(None, cplusplus=language == "c++").command
    subprocess.run([*compiler, "-shared", "-fPIC", file, "-o", "tuned.so"], check=True)
    library, call = ctypes.CDLL(str(Path("tuned.so").absolute())), task.tuned(dispatch)
    for n in (5, 70):
        x, out = np.arange(n, dtype=np.float32), np.zeros(n, np.float32)
        library.twice(ctypes.c_void_p(out.ctypes.data), ctypes.c_void_p(x.ctypes.data), n)
        assert out.tolist() == call(x, n).tolist() == (2 * x).tolist()
    assert library.twice_variant(5) != library.twice_variant(70)


ARGS = """
workload = { n = 64 }
args = [
    { type = "float32", shape = "n", role = "out" },
    { type = "float32", shape = "n" },
    "n",
]
"""


async def test_a_task_file_gives_implementations_their_own_keys_and_knobs():
    write("plain.c", PLAIN)
    write("tiled.c", TILED.replace("i < n; i += TILE", "i + TILE <= n; i += TILE"))
    text = """
source = { plain = "plain.c", tiled = "tiled.c" }
function = { plain = "twice", tiled = "tiled" }
flags = "-O1"
reference = "plain"
check_args = [
    { n = 12 },
    [{ type = "float", shape = 32, role = "out" }, { type = "float", shape = 32, fill = 0 }, 32],
]
where = ["TILE <= n"]
[space.tiled]
TILE = [4, 8, 16, 128]
"""
    (task,) = read_task_file(write("task.toml", ARGS + text)).tasks
    result = await tune_one(task, **QUICK)
    # 16 is not meant for n = 12, so it is not tried there.
    assert tried(result) == {("plain",), ("tiled", 4), ("tiled", 16)}
    (failed,) = (trial for trial in result.trials if trial.error)
    assert failed.error.startswith("on check_args[0] (n=12), args[0] is wrong")


async def test_device_kernels_have_their_own_launches_and_a_reference_in_c():
    kinds.require_pocl()
    signature = "__kernel void twice(__global float *out, __global float *in, int n)"
    write("one.cl", signature + "{ int i = get_global_id(0); if (i < n) out[i] = 2 * in[i]; }")
    loop = "for (int i = get_global_id(0) * EACH, k = 0; k < EACH; k++) out[i + k] = 2 * in[i + k];"
    write("many.cl", f"{signature} {{ {loop} }}")
    write("plain.c", PLAIN)
    text = """
source = { one = "one.cl", many = "many.cl" }
function = "twice"
device = "cpu"
global_size = { one = "n", many = "n // EACH" }
reference = "plain.c"
check_args = [{ n = 70 }]
space = { EACH = [2, 4] }
"""
    (task,) = read_task_file(write("task.toml", ARGS + text)).tasks
    result = await tune_one(task, **QUICK)
    assert (len(result.trials), tried(result)) == (3, {("one",), ("many", 2)})
