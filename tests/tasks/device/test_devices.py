"""OpenCL runs on PoCL. CUDA is compiled by NVRTC, and runs on a fake driver."""

import asyncio
import dataclasses
import os
import sys
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import aiotune as at
from aiotune.records import log
from aiotune.space.expression import Formula
from aiotune.tasks.device import discovery
from aiotune.tasks.device.launch import LaunchGeometry, Sizes
from tests import kinds
from tests.helpers import python, statuses, trial_at, tune_one, write
from tests.kinds import N, Way, X
from tests.tasks.device.test_on_gpu import tune_example

QUICK = {"confirm": False, "strategy": "grid"}
ADDING = {"args": (at.inout(X), X, N, 2), "reference": lambda out, x, n, by: out + x * by}


def causes(result, knob):
    return {
        trial.config[knob]: f"{trial.status}: {trial.error}".splitlines()[0]
        for trial in result.trials
    }


def overlap(launch, other):
    return launch[2] < other[3] and other[2] < launch[3]


def device_locks():
    return len([*Path(os.environ["TMPDIR"]).glob("*/device-*.lock")])


REDUCTION = """
#include "weight.h"
typedef float real;
__kernel void total(__global float *sums, __local float *part, __global const float *x,
                    __constant float *weights, real plus, int2 shape) {
    int lane = get_local_id(0), row = get_global_id(1);
    part[lane] = 0;
    for (int i = lane; i < shape.y; i += get_local_size(0)) part[lane] += x[row * shape.y + i];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = 1; lane == 0 && i < get_local_size(0); i++) part[0] += part[i];
    if (lane == 0) sums[row] = part[0] * WEIGHT + plus;
}
"""


@pytest.mark.parametrize("as_gpus", [False, True], ids=["on the CPU", "as two GPUs"])
async def test_opencl_with_local_and_constant_memory_and_a_devices_limits(as_gpus, monkeypatch):
    kinds.require_pocl()
    if as_gpus:  # So PoCL goes a GPU's way: binaries, flushes, and a worker and a lock for each.
        monkeypatch.setenv("POCL_DEVICES", "pthread pthread")
        pretence = {"kind": "gpu", "compiles_at_launch": False, "flush_bytes": 1 << 20}
        gpus = [dataclasses.replace(cpu, **pretence) for cpu in discovery.all_devices("opencl")]
        monkeypatch.setattr(discovery, "all_devices", lambda api: gpus)
    Path("my kernels").mkdir()
    write("my kernels/weight.h", "#define WEIGHT weights[1]\n")
    x, shape = X.reshape(10, 100), np.array((10, 100), "i4,i4")[()]
    task = at.OpenCLKernel(
        write("my kernels/total.cl", REDUCTION),
        "total",
        {"W": [1, 8, 20, 32, 64, 1 << 20]},
        global_size=("W if W != 20 else 30", "rows"),
        local_size=("W", 1),
        local_memory="4 * W if W != 64 else 2**30",
        args=(at.out(10, "f4"), x, np.float32([0, 2]), np.float32(1), shape),
        reference=lambda x, weights, plus, shape: x.sum(1) * 2 + 1,
        workload={"rows": 10},
        device="Portable",
    )
    assert len(task.plan().devices) == 1 + as_gpus
    result = await tune_one(task, confirm=False, records="r")
    found = causes(result, "W")
    assert [trial_at(result, W=width).samples > 0 for width in (1, 8, 32)] == [True] * 3, found
    assert found[20] == "invalid: local_size [20, 1] does not divide global_size [30, 10]"
    assert found[64].startswith("invalid: 1073741824 bytes of local memory are more than")
    assert found[1 << 20].startswith("invalid: 1048576 work-items in a group are more than")
    records = log.read(Path("r"), pytest.fail)
    assert {record.task_key.device for record in records} == {task.plan().device}
    if as_gpus:  # That run used the second only if a candidate came while the first was busy.
        await tune_one(kinds.opencl({"WAY": [Way.FINE]}, device=1), confirm=False)
    assert device_locks() == (2 if as_gpus else 0)


async def test_opencl_inouts_are_fresh_and_misfits_are_named():
    kinds.require_pocl()
    space = {"WAY": [Way.ADD]}
    misfits = {
        "it takes 4 argument(s), but args has 3": (at.out(N, "f4"), X, N),
        "args[1] holds float64, but the kernel takes float32": (at.out(N, "f4"), np.ones(N), N, 1),
        "args[2], 2.5, does not fit its parameter, of type int32": (at.out(N, "f4"), X, 2.5, 1),
        "args[1] is a value, but its parameter is a pointer": (at.out(N, "f4"), 1, N, 1),
    }
    tasks = [
        kinds.opencl(space, args=args, reference=None, name=why) for why, args in misfits.items()
    ]
    tasks.append(kinds.opencl(space, local_size=None, **ADDING))
    tasks.append(at.OpenCLKernel(kinds.OPENCL, "scal", space, global_size=1, device="cpu"))
    result = await at.tune(tasks, workers=1, **QUICK)
    assert [result[why].trials[0].error for why in misfits] == [
        f"cannot call scale: {why}" for why in misfits
    ]
    assert result["scale"].config == {"WAY": Way.ADD}
    assert result["scal"].trials[0].error == "there is no kernel scal. The source has scale."


async def test_opencl_buffers_count_towards_the_memory_limit():
    kinds.require_pocl()
    task = kinds.opencl({"WAY": [0]}, args=(at.out(1 << 27, "f4"), X, N, 2), reference=None)
    with pytest.raises(at.InputError, match="the limit set by memory_limit"):
        await tune_one(task, memory_limit="300MB")


async def test_cuda_launches_memories_and_limits(monkeypatch):
    fake_log = kinds.use_fake_gpus(monkeypatch)
    space = {"WAY": [0], "B": [32, 256, 1024, 2048], "UNUSED": [1, 2]}
    factors = np.float32([0, 3])
    tripled = {"args": (*kinds.CHECKING["args"], factors), "reference": lambda x, *_: x * 3}
    tasks = [
        kinds.cuda(space, block="B"),
        kinds.cuda({"WAY": [0], "KB": [0, 60, 999]}, shared_memory="KB << 10", name="shared"),
        kinds.cuda({"WAY": [Way.ADD]}, name="add", flush_l2=False, **ADDING),
        kinds.cuda({"WAY": [9]}, name="constant", constant_memory={"table::factors": 4}, **tripled),
    ]
    result = await at.tune(tasks, **QUICK)
    found = causes(result["scale"], "B")
    assert found[2048] == "invalid: 2048 threads in a block are more than the device's 1024"
    timed = [trial.config["B"] for trial in result["scale"].trials if trial.samples]
    assert (timed.count(32), timed.count(256)) == (1, 1)
    assert statuses(result["shared"], "KB") == {0: "ok", 60: "ok", 999: "invalid"}
    assert [result[name].trials[0].error for name in ("add", "constant")] == [None, None]
    # Its clock gives a block 1 ms, and a flush far more.
    assert [trial_at(result["scale"], B=b, UNUSED=1).cost for b in (32, 256)] == [0.032, 0.004]
    assert result["add"].cost == pytest.approx(0.016)
    assert "more than the 512 that the device allows this kernel" in found[1024]
    assert {entry[4] for entry in fake_log("memset")} == {2 << 20}
    assert {entry[4] for entry in fake_log("launch")} == {0, 60 << 10}


async def test_cuda_compiler_errors_are_told_apart(monkeypatch):
    kinds.use_fake_gpus(monkeypatch)
    source = """struct Pair { int a, b; };
        extern "C" __global__ void f(float *out, Pair pair, size_t n) {
            __shared__ float tile[SIZE];
            tile[threadIdx.x] = pair.a; __syncthreads(); out[0] = tile[n];
        }"""
    common = {"grid": 1, "block": 1, "args": (at.out(1, "f4"), 1, 1), "flags": "-std=c++11"}
    tasks = [at.CudaKernel(source, name, {"SIZE": [1, 10**6]}, **common) for name in "fg"]
    with pytest.raises(at.TuningError) as caught:
        await at.tune(tasks, **QUICK)
    assert "the kernel uses too much shared data" in str(caught.value)
    assert "(invalid at SIZE=1000000)" in str(caught.value)
    assert "Give a NumPy scalar of 8 bytes" in str(caught.value)
    assert 'cannot find the kernel or a constant: identifier "g" is undefined' in str(caught.value)
    large = kinds.cuda({"WAY": [0]}, args=(at.out(1 << 23, "f4"), X, N, 2), reference=None)
    with pytest.raises(at.InputError, match=r"Cannot put args on Fake A1: .*OUT_OF_MEMORY"):
        await tune_one(large)


async def test_like_gpus_work_at_once_and_two_engines_take_turns_on_each(monkeypatch):
    entries = kinds.use_fake_gpus(monkeypatch, "Fake A1,Fake B2,Fake A1")
    monkeypatch.setenv("FAKE_MICROSECONDS", "30000")
    task = kinds.cuda({"WAY": [0], "B": range(32, 40)}, block="B")
    options = {"timing": at.Timing(repeat=2), **QUICK}
    await asyncio.gather(at.tune(task, **options), at.tune(task, **options))
    launches = entries("launch")
    assert len({(process, device) for process, device, *_ in launches}) == 4
    assert {device for _, device, *_ in launches} == {0, 2}
    together = {
        first[1] == second[1]
        for first, second in combinations(launches, 2)
        if overlap(first, second)
    }
    assert together == {False}
    assert device_locks() == 2


async def test_builds_overlap_a_gpus_timing_and_a_program_sees_its_own_gpu(monkeypatch, tmp_path):
    kinds.use_fake_gpus(monkeypatch, "Fake B2,Fake A1,Fake A1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    running, built = tmp_path / "running", tmp_path / "built"
    # Each of these waits for the other, so they end only if they overlap.
    code = """
        import os, pathlib, sys, time
        _, mine, theirs, waits = sys.argv
        if waits == "1":
            open(mine, "w").close()
            while not os.path.exists(theirs):
                time.sleep(0.01)
        print("gpu", os.environ["CUDA_VISIBLE_DEVICES"])
    """
    meet = [sys.executable, "-S", write("meet.py", code)]
    run, build = [*meet, running, built, "{x[0]}"], [*meet, built, running, "{x[1]}"]
    space = {"x": [(1, 0), (0, 1)]}
    task = at.Command(run, build, space, r"gpu (.*)", device="A1")
    result = await tune_one(task, workers=2, confirm=False, timing=at.Timing(repeat=1))
    assert [trial.cost for trial in result.trials] == [2, 2]


def test_devices_are_chosen_by_name_kind_or_index(monkeypatch):
    kinds.use_fake_gpus(monkeypatch, "Fake A1,Fake B2,Fake A1")
    for asked, found in [(None, [0, 2]), ("gpu", [0, 2]), ("b2", [1]), (2, [2]), ([0, 2], [0, 2])]:
        devices = kinds.cuda({"WAY": [0]}, device=asked).plan().devices
        assert [device.index for device in devices] == found
    with pytest.raises(at.InputError, match="names several models"):
        kinds.cuda({"WAY": [0]}, device=[0, 1]).plan()
    with pytest.raises(at.InputError, match="There are 0: Fake A1; 1: Fake B2; 2: Fake A1"):
        kinds.cuda({"WAY": [0]}, device=3).plan()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(at.InputError, match=r"There is no CUDA device\. .*nvidia-smi"):
        kinds.cuda({"WAY": [0]}).plan()
    monkeypatch.setattr(discovery, "is_installed", lambda api: False)
    with pytest.raises(at.InputError, match=r"pip install .*aiotune\[opencl\]"):
        kinds.opencl({"WAY": [0]}).plan()


def test_the_host_imports_neither_library(monkeypatch):
    kinds.require_pocl()
    kinds.use_fake_gpus(monkeypatch)
    code = """import sys, aiotune as at
at.OpenCLKernel("k", "k", {"a": [1]}, global_size=1).plan()
at.CudaKernel("k", "k", {"a": [1]}, grid=1, block=1).plan()
print([name for name in sys.modules if name.startswith(("pyopencl", "cuda."))])"""
    assert python("-c", code).stdout == "[]\n"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"block": None}, "give block="),
        ({"grid": 1}, "either grid= or problem_size="),
        ({"block": (1, 1, 1, 1)}, "1 to 3 dimensions"),
        ({"block": 0}, "block cannot be 0"),
        ({"block": "way"}, "'way', which is no knob, and not in workload. Did you mean 'WAY'"),
        ({"block": 1.5}, "if it is no whole number, is an expression"),
        ({"problem_size": None, "grid": 1, "grid_divisors": 2}, "goes with problem_size"),
        ({"constant_memory": {"a": [1.0]}}, "NumPy array"),
        ({"device": -1}, "device is a part"),
        ({"args": ("text",), "reference": None}, "cannot be passed to a kernel"),
    ],
)
def test_bad_input_is_refused(options, words):
    with pytest.raises(at.InputError, match=words):
        kinds.cuda({"WAY": [0]}, **options)


@given(*[st.integers(1, 10**6)] * 2, *[st.integers(1, 64)] * 3)
def test_a_problem_is_covered_by_the_fewest_blocks(width, height, bx, by, tile):
    def sizes(keyword, *parts):
        return Sizes(keyword, [Formula(part, keyword) for part in parts])

    problem, block = sizes("problem_size", "w", "h / 1"), sizes("block", "shape")
    divisors = sizes("grid_divisors", "shape[0] * tile")
    geometry = LaunchGeometry(problem, block, divisors, sizes("shared"), {"w": width, "h": height})
    launch = geometry.launch({"shape": [bx, by], "tile": tile})
    assert launch.block == [bx, by]
    for blocks, step, size in zip(launch.grid, (bx * tile, by), (width, height), strict=True):
        assert (blocks - 1) * step < size <= blocks * step


def test_an_old_driver_keeps_out_kernels_but_not_functions_or_programs(monkeypatch):
    kinds.use_fake_gpus(monkeypatch)
    monkeypatch.setenv("FAKE_VERSION", "11080")
    assert at.Function(lambda x: x, {"x": [1]}, device="cuda").plan().device == "Fake A1"
    with pytest.raises(at.InputError, match=r"of CUDA 11\.8, cannot run what NVRTC"):
        kinds.cuda({"WAY": [0]}).plan()


@pytest.mark.parametrize("name", ["gcc_flags", "opencl_matmul"])
def test_examples_tune_with_no_failure(name):
    if name.startswith("opencl"):
        kinds.require_pocl()
    tune_example(name)


def stand_in_handle(**attributes):
    return SimpleNamespace(platform=SimpleNamespace(name="Other"), **attributes)


def test_opencl_names_the_lock_of_a_gpu_as_cuda_does(monkeypatch):
    opencl = pytest.importorskip("aiotune.tasks.device.opencl")
    kinds.use_fake_gpus(monkeypatch, "Fake A1,Fake A1")
    nvidia = {"extensions": "cl_nv_device_attribute_query", "pci_domain_id_nv": 0}
    handles = [stand_in_handle(**nvidia, pci_bus_id_nv=0, pci_slot_id_nv=n) for n in (0xD8, 0xE0)]
    locations = [device.location for device in discovery.all_devices("cuda")]
    assert [*map(opencl._pci_address, handles)] == locations and len(set(locations)) == 2
    places = (opencl.cl.DeviceTopologyAmd(0, number) for number in (0x1B, 0x1C))
    amd = [
        stand_in_handle(extensions="cl_amd_device_attribute_query", topology_amd=p) for p in places
    ]
    assert [*map(opencl._pci_address, amd)] == locations


def test_apples_events_count_ticks_of_its_timebase(monkeypatch):
    """PoCL is given Apple's name, and the timebase and events of an M1."""
    kinds.require_pocl()
    from aiotune.tasks.device import opencl

    def mach_timebase_info(timebase):
        timebase[:] = 125, 3

    def milliseconds_of(ticks):
        device = next(device for device in opencl.list_devices() if device.kind == "cpu")
        event = SimpleNamespace(profile=SimpleNamespace(start=7, end=7 + ticks))
        return device.driver, 1e3 * opencl.OpenCLDriver(device).time(lambda: event, 2, None)

    monkeypatch.setattr(opencl.cl, "wait_for_events", lambda events: None)
    assert milliseconds_of(24_000)[1] == pytest.approx(0.048)
    monkeypatch.setattr(opencl.cl.Platform, "name", "Apple")
    library = SimpleNamespace(mach_timebase_info=mach_timebase_info)
    monkeypatch.setattr(opencl.ctypes, "CDLL", lambda name: library)
    driver, milliseconds = milliseconds_of(24_000)
    assert milliseconds == pytest.approx(2) and driver.endswith("ticks of 41.7 ns")
