"""`CudaKernel` and `OpenCLKernel` on a real GPU. These need no package but pytest and the API's.

With AIOTUNE_TEST_OPENCL=cpu, OpenCL's are rehearsed on the CPU.
"""

import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import aiotune as at
from aiotune.records import log
from aiotune.tasks.device import discovery
from tests import kinds
from tests.helpers import ROOT, aiotune, statuses
from tests.kinds import N, Way, X

pytestmark = pytest.mark.gpu
OPENCL_DEVICE = os.environ.get("AIOTUNE_TEST_OPENCL", "gpu")


def require(api):
    wish = OPENCL_DEVICE if api == "opencl" else None
    if not kinds.has_device(api, wish):
        pytest.skip(f"needs a GPU for {discovery.API_NAMES[api]}")
    return discovery.find(api, wish)[0]


@pytest.fixture
def cuda():
    return require("cuda")


@pytest.fixture(params=["cuda", "opencl"])
def make(request):
    """Makes the task `scale`, in blocks of `block` threads."""
    require(request.param)

    def opencl(space, block=64, **options):
        return kinds.opencl(space, local_size=block, device=OPENCL_DEVICE, **options)

    return kinds.cuda if request.param == "cuda" else opencl


def tune(task, **options):
    (result,) = at.tune_sync(task, **{"strategy": "grid", "confirm": False} | options).values()
    return result


def tune_example(name):
    words = "--trials", 2, "--seed", 0, "--strategy", "random", "--no-confirm", "--json"
    done = aiotune("tune", ROOT / "examples" / f"{name}.py", *words)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)[0]["check"] != "unchecked"
    records = log.read(Path("tuning"), pytest.fail)
    assert [record.trial.error for record in records if record.kind != "winner"] == [None] * 2


def test_each_fault_is_named_and_the_fastest_right_kernel_wins_the_race(make):
    expected = {Way.SLOW: "ok", Way.CRASH: "crashed", Way.FINE: "ok", Way.BROKEN: "build_error"}
    expected |= dict.fromkeys((Way.WRONG, Way.OVERRUN, Way.MEDDLE), "wrong_answer")
    result = tune(make({"WAY": list(expected)}), confirm=True)
    assert statuses(result, "WAY") == expected
    assert result.config == {"WAY": Way.FINE}


def test_the_gpu_works_again_after_a_hang(make):
    result = tune(make({"WAY": [Way.FINE, Way.HANG, Way.SLOW]}), run_timeout=5, workers=1)
    assert statuses(result, "WAY") == {Way.FINE: "ok", Way.HANG: "timeout", Way.SLOW: "ok"}


def test_inouts_are_restored_and_too_large_a_block_is_invalid(make):
    adding = {"args": (at.inout(X), X, N, 2), "reference": lambda out, x, n, by: out + x * by}
    result = tune(make({"WAY": [Way.ADD], "B": [32, 256, 1 << 16]}, block="B", **adding))
    assert statuses(result, "B") == {32: "ok", 256: "ok", 1 << 16: "invalid"}


def test_each_workload_gets_a_checked_winner(make):
    task = make(
        {"WAY": [Way.FINE, Way.WRONG]},
        workloads=[{"n": 33}, {"n": 1 << 20}],
        problem_size="n",
        args=lambda rng, n: (at.out(n, "f4"), np.ones(n, "f4"), n, 2),
    )
    results = at.tune_sync(task, strategy="grid", confirm=False).values()
    assert [statuses(result, "WAY") for result in results] == [{0: "ok", 2: "wrong_answer"}] * 2


def test_cudas_events_agree_with_the_gpus_own_timer(cuda):
    source = """__device__ long long now() {
            long long nanoseconds;
            asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
            return nanoseconds;
        }
        __global__ void pause(int *done) {
            for (long long start = now(); now() - start < 5000000;) {}
            *done = 1;
        }"""
    task = at.CudaKernel(source, "pause", {"A": [1]}, grid=1, block=1, args=(at.out(1, "i4"),))
    assert 0.004 < tune(task).cost < 0.01


def test_opencls_events_agree_with_the_hosts_clock():
    device = require("opencl")
    import pyopencl as cl

    source = """__kernel void churn(__global uint *out) {
        uint x = get_global_id(0) + 1;
        for (int turn = 0; turn < 10000000; turn++) x = (x ^ x >> 7) * 1664525 + turn;
        *out = x;
    }"""
    handles = [handle for platform in cl.get_platforms() for handle in platform.get_devices()]
    queue = cl.CommandQueue(context := cl.Context([handles[device.index]]))
    kernel, out = cl.Program(context, source).build().churn, cl.Buffer(context, 0, 4)
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        kernel(queue, (1,), None, out).wait()
        seconds.append(time.perf_counter() - start)
    options = {"global_size": 1, "args": (at.out(1, "u4"),), "device": device.index}
    cost = tune(at.OpenCLKernel(source, "churn", {"A": [1]}, **options)).cost
    assert 0.2 < cost / min(seconds) < 5


def test_shared_memory_beyond_48_kb_and_constant_memory(cuda):
    shared = kinds.cuda({"WAY": [0], "KB": [0, 60, 999]}, shared_memory="KB << 10")
    large = "ok" if cuda.architecture >= 70 else "invalid"
    assert statuses(tune(shared), "KB") == {0: "ok", 60: large, 999: "invalid"}
    constant = kinds.cuda(
        {"WAY": [Way.CONSTANT]},
        constant_memory={"table::factors": np.float32([0, 3])},
        reference=lambda x, n, by: x * 3,
    )
    assert tune(constant).trials[0].error is None


def test_tensor_cores_cub_and_cooperative_groups_compute(cuda):
    from tests.tasks.device.test_cuda_compiler import has_all_headers

    if cuda.architecture < 70 or not has_all_headers():
        pytest.skip("needs tensor cores, and the cuda extra's headers")
    source = """#include <cooperative_groups.h>
        #include <cub/warp/warp_reduce.cuh>
        #include <mma.h>
        using namespace nvcuda::wmma;
        __global__ void total(float *out, const half *a, const half *b) {
            __shared__ __align__(32) float product[256];
            __shared__ cub::WarpReduce<float>::TempStorage room;
            fragment<matrix_a, 16, 16, 16, half, row_major> left;
            fragment<matrix_b, 16, 16, 16, half, row_major> right;
            fragment<accumulator, 16, 16, 16, float> tile;
            fill_fragment(tile, 0.f);
            load_matrix_sync(left, a, 16);
            load_matrix_sync(right, b, 16);
            mma_sync(tile, left, right, tile);
            store_matrix_sync(product, tile, 16, mem_row_major);
            cooperative_groups::this_thread_block().sync();
            float sum = cub::WarpReduce<float>(room).Sum(product[threadIdx.x]);
            if (threadIdx.x == 0) *out = sum;
        }"""
    a, b = np.random.default_rng(0).integers(0, 4, (2, 16, 16)).astype("f2")
    checking = {
        "args": (at.out(1, "f4"), a, b),
        "reference": lambda a, b: (a[:2].astype("f4") @ b.astype("f4")).sum().reshape(1),
    }
    task = at.CudaKernel(source, "total", {"A": [1]}, grid=1, block=32, **checking)
    assert tune(task).trials[0].error is None


@pytest.mark.parametrize("flags", ["-O3 -arch=native", "-arch=compute_75"])
def test_nvccs_flags_give_code_that_loads(cuda, flags):
    if "compute" in flags and not (cuda.reads_ptx and cuda.architecture >= 75):
        pytest.skip("needs a driver that is as new as NVRTC")
    assert tune(kinds.cuda({"WAY": [0]}, flags=flags)).trials[0].error is None


def test_a_lock_is_named_by_the_address_that_nvidia_smi_shows(cuda):
    query = ["nvidia-smi", "--query-gpu=pci.domain,pci.bus,pci.device", "--format=csv,noheader"]
    rows = subprocess.check_output(query, text=True).splitlines()
    addresses = {"pci {}:{}:{}".format(*(int(x, 16) for x in row.split(","))) for row in rows}
    devices = [*discovery.all_devices("cuda")]
    if kinds.has_device("opencl", "NVIDIA"):
        devices += discovery.find("opencl", "NVIDIA")
    assert {" ".join(device.location.split()[:2]) for device in devices} <= addresses


@pytest.mark.parametrize("name", ["cuda_convolution", "triton_softmax"])
def test_examples_tune_with_no_failure(cuda, name):
    if name.startswith("triton"):
        pytest.importorskip("triton")
    tune_example(name)
