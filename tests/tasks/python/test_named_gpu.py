"""Build workers compile real Triton kernels for the run worker's GPU, without using one."""

import json
import os
import pickle
import runpy
from pathlib import Path

import pytest

import aiotune as at
from aiotune.decorator.tuner import Tuner
from aiotune.process.payload import Payload
from aiotune.tasks.python import jit, named_gpu
from tests.helpers import ROOT, python

pytest.importorskip("triton")
torch = pytest.importorskip("torch")

A100 = ["cuda", 80, 32]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    variables = {"TMPDIR": str(folder), "TRITON_CACHE_DIR": str(folder / "cache")}
    environment = os.environ | variables | {"TRITON_INTERPRET": "0", "PYTHONPATH": path}
    done = python(Path(__file__).with_name("triton_builds_program.py"), env=environment, cwd=folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_builds_compile_every_kernel_and_the_run_worker_only_hits_the_cache(outcome):
    def lines(*starts):
        return sorted(line for line in outcome["log"] if line.startswith(starts))

    kernels = ["checked sm80"] * 2 + ["fill sm80"] * 3
    assert lines("compile") == [f"compile build {kernel}" for kernel in kernels]
    assert {*lines("hit run")} == {f"hit run {kernel}" for kernel in kernels}
    assert {*lines("launch")} == {"launch run checked", "launch run fill"}


def test_a_config_that_cannot_fit_is_invalid_and_one_that_cannot_compile_is_not(outcome):
    trials = outcome["trials"]
    assert {name: status for name, (status, _) in trials.items()} == {
        "two_kernels 8": "invalid",
        "two_kernels 16": "ok",
        "two_kernels 64": "invalid",
        "reads_data 32": "ok",
        "miscounts 3": "build_error",
        "miscounts 4": "ok",
    }
    assert "a dot needs 16 columns" in trials["two_kernels 8"][1]
    assert "shared memory" in trials["two_kernels 64"][1]
    assert "power of 2" in trials["miscounts 3"][1]


def test_a_decorated_kernel_is_built_from_its_call_as_the_host_will_launch_it(monkeypatch):
    example, compiled = runpy.run_path(str(ROOT / "examples/triton_matmul.py")), []
    config = example["configs"][0]
    kernel = at.autotune([config], key=["M"])(example["matmul_kernel"])

    def build_elsewhere(tuner, task, call):
        builder = task.for_call(call).plan().builder.load()
        builder.open()
        run_worker = {"temporary": None, "variables": {}, "has_device": True, "triton_target": A100}
        assert builder.build(config.all_kwargs(), run_worker, "build")["status"] == "ok"
        return config.all_kwargs()

    monkeypatch.setattr(Tuner, "_tune_and_wait", build_elsewhere)
    monkeypatch.setenv("TRITON_CACHE_DIR", "cache")
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns if it is not set.
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")  # A builder sets it for good.
    listener = "triton.knobs.compilation.listener"
    monkeypatch.setattr(listener, lambda cache_hit, **others: compiled.append(cache_hit))
    with (
        named_gpu.compiling_for(A100, "meta"),
        jit.intercepted([jit.TRITON], lambda kernel, compile_, launch: compile_(), Path()),
    ):
        example["matmul"](kernel, *torch.ones(2, 32, 32, dtype=torch.float16))
    assert compiled == [False, True]


def test_a_cuda_tensor_takes_no_memory_and_keeps_its_alignment():
    with named_gpu.compiling_for(A100, "meta"):
        made = [
            torch.empty(1 << 40, device="cuda:0")[1:],
            torch.ones(4).cuda()[1:],
            torch.ones(4).to(torch.device("cuda"), torch.int32)[1:],
        ]
        assert [(t.is_cuda, t.device.type, t.data_ptr() % 16) for t in made] == [(1, "cuda", 4)] * 3
        assert not torch.ones(1).is_cuda
    assert all(tensor.is_meta for tensor in made)


def test_a_pickled_cuda_tensor_loads_without_its_gpu_and_still_shares_memory():
    whole = torch.arange(12, dtype=torch.bfloat16).reshape(3, 4)
    on_gpu_3 = property(lambda storage: torch.device("cuda", 3))
    with named_gpu.compiling_for(A100, "cpu"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.UntypedStorage, "device", on_gpu_3)  # No GPU is at hand to hold it.
        pickled = Payload.of([whole, whole.t()[1:]], "Tensors").pickled
    with named_gpu.compiling_for(A100, "meta"):
        loaded = pickle.loads(pickled)
    assert [(t.is_meta, t.stride()) for t in loaded] == [(True, (4, 1)), (True, (1, 4))]
    with named_gpu.compiling_for(A100, "cpu"):
        first, second = pickle.loads(pickled)
    first += 1
    assert torch.equal(second, whole.t()[1:] + 1)
