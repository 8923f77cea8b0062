"""TVM's real CUDA runtime and code generator, over a fake driver and a fake libcudart."""

import subprocess
from pathlib import Path

from aiotune.tasks.c import toolchain
from tests import kinds
from tests.helpers import ROOT, python, write
from tests.models.onnx_models import save

TUNE = """
    import aiotune as at
    from aiotune import models
    from aiotune.models.backend.tvm_import import tvm

    x = tvm.te.placeholder((1024,), name="x")
    y = tvm.te.compute((1024,), lambda i: x[i] * 2, name="scale")
    task = models.TVMKernel([x, y], target="cuda -arch=sm_80")
    result = at.tune_sync(task, strategy="random", trials=3, workers=1, confirm=False)["scale"]
    print(*(trial.status for trial in result.trials))
"""
COMPILE = """
    from pathlib import Path
    import aiotune as at
    from aiotune import models
    from aiotune.models.backend import targets
    from aiotune.models.tvm.compiler.pipeline import RelaxModel
    from aiotune.tasks.device import cuda_compiler

    def compile_to(name):
        target = targets.resolve("cuda -arch=sm_80", 1)
        RelaxModel("m.onnx", {}, target, None).write(Path(name), {}, ["cc"], {}, None)
        return target

    def spy(self, text, compile=cuda_compiler.Nvrtc.compile):
        options = [option for option in self._options if "arch" in option or "fast" in option]
        print(*options, text.count(b"__launch_bounds__") // 2, b"tanhf(" in text)
        return compile(self, text)

    cuda_compiler.Nvrtc.compile = spy
    print(compile_to("binary.so").unsupported_reason)
    try:
        models.load("binary.so")
    except at.InputError as error:
        print(error)
"""
EXPLAIN = """
    import os
    from aiotune.models.backend import cuda_runtime, targets

    from_wheel = cuda_runtime.cuda_toolkit.load_from_wheel
    for version, has_wheel in (("12080", True), ("13000", False), ("13000", True)):
        cuda_runtime.cuda_toolkit.load_from_wheel = from_wheel if has_wheel else lambda *_: None
        os.environ["FAKE_VERSION"] = version
        cuda_runtime.load.cache_clear()
        try:
            targets.resolve("cuda", 1)
        except Exception as error:
            print(error)
"""


def use_fake_runtime(monkeypatch, names):
    """libcudart is in a wheel, where the loader does not look, and there is no toolkit."""
    entries = kinds.use_fake_gpus(monkeypatch, names)
    driver, wheel = kinds._fake_library_folder(), Path("site/nvidia/cu13/lib").absolute()
    wheel.mkdir(parents=True)
    words = ["-shared", "-fPIC", ROOT / "tests/fake_libcudart.c", f"-L{driver}", "-l:libcuda.so.1"]
    words += ["-Wl,-soname,libcudart.so.13,--default-symver", "-o", wheel / "libcudart.so.13"]
    subprocess.run([*toolchain.find(None, cplusplus=False).command, *words], check=True)
    write("libcudart.so.13", "The loader stops at this, and so misses that of a toolkit.")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{driver}:{Path.cwd()}")
    monkeypatch.setenv("PYTHONPATH", f"{Path('site').absolute()}:{ROOT}")
    monkeypatch.setenv("CUDA_PATH", "no toolkit")
    return entries


def run(script):
    done = python(write("script.py", script))
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_candidates_are_built_for_the_target_and_only_the_run_worker_has_a_context(monkeypatch):
    entries = use_fake_runtime(monkeypatch, "Fake A1:86")
    assert run(TUNE) == ["ok ok ok"]
    assert {entry[4] for entry in entries("binary")} == {80}
    assert {entry[0] for entry in entries("context")} == {entry[0] for entry in entries("launch")}


def test_scatters_compile_with_no_fast_math_and_another_gpu_refuses_the_binary(monkeypatch):
    use_fake_runtime(monkeypatch, "Fake H:90")
    text = """(float[8,4] x, int64[3,1] rows, int64[3,4] cells, float[3,4] new) => (float[8,4] y) {
        a = ScatterND(x, rows, new)
        b = ScatterElements(a, cells, new)
        y = Tanh(b)
    }"""
    save("m.onnx", text)
    compiled, reason, refusal = run(COMPILE)
    # Each scatter's copy must end before its writes begin, so they are kernels of their own.
    assert compiled == "--gpu-architecture=sm_80 7 True"
    assert reason == "this machine's GPU, Fake H, is sm_90" and reason in refusal


def test_what_keeps_tvm_from_the_gpu_is_named(monkeypatch):
    use_fake_runtime(monkeypatch, "Fake K80:37")
    old_driver, no_runtime, old_gpu = run(EXPLAIN)
    assert "TVM needs a driver for CUDA 13, and this machine's is for CUDA 12" in old_driver
    assert "libcudart.so.13" in no_runtime and "nvidia-cuda-runtime==13.*" in no_runtime
    assert old_gpu.startswith("Cannot compile for Fake K80: NVRTC")
