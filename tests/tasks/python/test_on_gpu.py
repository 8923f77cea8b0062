"""`Function` and `autotune` on a real GPU. More kernels are in tests/decorator/test_triton.py."""

import os
import runpy
import statistics
from pathlib import Path

import numpy as np
import pytest

import aiotune as at
from aiotune.records import log
from tests.helpers import ROOT, SharedLog, spin, statuses

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    if not (torch := pytest.importorskip("torch")).cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    return torch


def tune(task):
    options = {"strategy": "grid", "confirm": False, "workers": 2, "run_timeout": 60}
    return at.tune_sync(task, **options)[task.name]


def test_triton_compiles_in_builds_that_never_open_the_gpu(torch, monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns if it is not set.
    matmul_kernel = runpy.run_path(str(ROOT / "examples/triton_matmul.py"))["matmul_kernel"]
    shared_log, host_temporary = SharedLog(tmp_path / "log"), os.environ["TMPDIR"]

    def note(cache_hit, **others):
        has_context = torch._C._cuda_hasPrimaryContext(0)
        shared_log.write(os.environ["TMPDIR"] == host_temporary, cache_hit, has_context)

    def arguments(rng):
        triton.knobs.compilation.listener = note
        return [torch.randn(1024, 1024, device="cuda") for _ in "ab"]

    def matmul(a, b, stages):
        c, tiles = torch.empty_like(a), {"BM": 64, "BN": 64, "BK": 64}
        matmul_kernel[(16 * 16,)](c, a, b, 1024, 1024, 1024, **tiles, num_stages=stages)
        return c

    space = {"stages": [1, 2, 16]}
    result = tune(at.Function(matmul, space, args=arguments, reference=torch.matmul, device="cuda"))
    assert statuses(result, "stages") == {1: "ok", 2: "ok", 16: "invalid"}
    # Whether it is the run worker, whether it hit the cache, and whether it has a context.
    assert {*shared_log.lines()} == {"False False False", "True True True"}
    a, b = torch.randn(2, 1024, 1024, device="cuda")
    theirs = triton.testing.do_bench(lambda: matmul(a, b, **result.config), return_mode="median")
    assert result.cost * 1e3 == pytest.approx(theirs, rel=0.5)


def test_a_default_device_of_cuda_puts_arguments_and_outs_there(torch):
    def double(out, x, times):
        assert out.is_cuda and x.is_cuda
        torch.mul(x, times, out=out)

    def arguments(rng):
        return at.out(64, torch.float32), torch.arange(64.0)

    with torch.device("cuda"):
        task = at.Function(double, {"times": [2, 3]}, args=arguments, reference=lambda x: x + x)
    assert statuses(tune(task), "times") == {2: "ok", 3: "wrong_answer"}


def test_pytorch_is_timed_on_the_device_and_its_tensors_are_restored(torch):
    def double(x, delay):
        spin(delay)  # This passes while the cache is being flushed.
        return x.mul_(2)

    x = torch.rand(1024, device="cuda")
    result = tune(at.Function(double, {"delay": [40e-6]}, args=(x,), reference=lambda x: 2 * x))
    assert statuses(result, "delay") == {40e-6: "ok"}
    assert result.cost < 40e-6


def test_a_fault_on_the_device_costs_one_trial(torch):
    def gather(x, index):
        return x[torch.tensor([index], device="cuda")]

    x = torch.ones(8, device="cuda")
    result = tune(at.Function(gather, {"index": [99, 0]}, args=(x,), reference=lambda x: x[:1]))
    assert statuses(result, "index") == {99: "crashed", 0: "ok"}


def test_a_decorated_function_is_tuned_on_the_gpu_of_its_tensors(torch):
    @at.autotune({"parts": [64, 1]}, key=["y"], records="records", strategy="grid", confirm=False)
    def increment(y, *, parts):
        for part in y.chunk(parts):
            part += 1

    last = torch.cuda.device_count() - 1
    increment(y := torch.zeros(1 << 16, device=last))
    assert y.eq(1).all()
    records = [*log.read(Path("records"), pytest.fail)]
    assert {record.task_key.device for record in records} == {torch.cuda.get_device_name(last)}
    assert min(records, key=lambda record: record.trial.cost).trial.config == {"parts": 1}


def test_cupy_is_checked_and_timed_on_the_device():
    if not (cupy := pytest.importorskip("cupy")).cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    source = """extern "C" __global__ void twice(float *y, const float *x, int n) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < n) y[i] = 2 * x[i];
    }"""
    size, kernel = 1 << 22, cupy.RawKernel(source, "twice")

    def twice(x, skipped):
        y = cupy.empty_like(x)
        kernel((size // 256,), (256,), (y, x, np.int32(size - skipped)))
        return y

    def arguments(rng):
        return (cupy.asarray(rng.random(size, np.float32)),)

    result = tune(
        at.Function(twice, {"skipped": [0, 1]}, args=arguments, reference=lambda x: 2 * x)
    )
    assert statuses(result, "skipped") == {0: "ok", 1: "wrong_answer"}
    from cupyx.profiler import benchmark

    warm = benchmark(twice, (*arguments(np.random.default_rng(0)), 0), n_repeat=20).gpu_times[0]
    assert 0.1 < result.cost / statistics.median(warm) < 10
