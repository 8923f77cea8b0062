"""Whole models, end to end: extracting, tuning, compiling, loading and running."""

import asyncio
import importlib.util
import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

import aiotune as at
from aiotune import models
from aiotune.models.runtime import extra
from tests.helpers import aiotune, python, write
from tests.models import onnx_models
from tests.models.onnx_models import assert_matches_onnxruntime, save

SHAPES = {"image": [2, 4, 8, 8]}
FLAGS = ["--input-shapes", "image:[2,4,8,8]", "--threads", "1"]
IMAGE = np.random.default_rng(0).standard_normal((2, 4, 8, 8), np.float32)
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A model that the command line has tuned and compiled, in a folder of its own."""
    folder = tmp_path_factory.mktemp("tuned")
    model = onnx_models.convnet(folder / "my model.onnx")
    tuning = aiotune("tune", model, *FLAGS, "--trials", 14, "--json", cwd=folder)
    assert tuning.returncode == 0, tuning.stderr
    compiling = aiotune("compile", model, *FLAGS, "--records", "tuning", "-o", "m.so", cwd=folder)
    assert (compiling.returncode, compiling.stderr) == (0, "")
    return model, json.loads(tuning.stdout), compiling.stdout


def test_tasks_are_deduplicated_weighted_and_named():
    done = aiotune("tasks", onnx_models.convnet(), *FLAGS, "--json")
    conv, dense, *copies = json.loads(done.stdout)
    assert (conv["name"], conv["weight"]) == ("conv3x3_relu 2x8x8x4>2x8x8x4", 1)
    assert conv["flops"] == 2 * 4 * 8 * 8 * (2 * 4 * 3 * 3 + 1)
    assert conv["workload"]["tensors"][1] == "float32[3,3,4,4]"
    assert [task["name"].split()[0] for task in [dense, *copies]] == [
        "conv3x3_relu",
        "dense_add",
        "copy",
    ]
    done = aiotune("tasks", onnx_models.convnet(), *FLAGS, "--no-templates", "--json")
    named = [(task["name"], task["weight"]) for task in json.loads(done.stdout)]
    assert named == [("conv2d_relu 2x4x8x8>2x4x8x8", 2), ("matmul_add 2x256>2x5", 1)]


def test_tune_compile_and_run_agree_with_onnxruntime(tuned):
    model, results, compiled = tuned
    assert [task["check"] for task in results] == ["reference"] * 4
    assert "4 of 4 tasks used a record" in compiled
    np.savez("in.npz", image=IMAGE)
    done = aiotune("run", model.with_name("m.so"), "--inputs", "in.npz", "--outputs", "out.npz")
    assert "p99" in done.stdout and "ONNX Runtime: " in done.stdout
    with np.load("out.npz") as outputs:
        assert list(outputs) == ["maps", "scores"]
        assert_matches_onnxruntime(model, {"image": IMAGE}, outputs.values())


def test_run_reports_percentiles_each_layer_and_onnxruntime(tuned):
    library = tuned[0].with_name("m.so")
    report = json.loads(aiotune("run", library, "--profile", "--repeat", 7, "--json").stdout)
    assert report["calls"] == 7
    assert sorted(report["percentiles"].values()) == list(report["percentiles"].values())
    assert {row["name"] for row in report["profile"]} == {task["name"] for task in tuned[1]}
    assert report["onnxruntime"]["difference"] < 1e-5
    moved = shutil.copy(library, "alone.so")
    assert json.loads(aiotune("run", moved, "--repeat", 1, "--json").stdout)["onnxruntime"] is None
    done = aiotune("run", moved, "--compare", onnx_models.text_model())
    assert (done.returncode, "ONNX Runtime cannot run" in done.stderr) == (2, True)


def test_running_a_model_needs_no_compiler(tuned):
    script = f"""
        import sys
        from aiotune import models
        model = models.load({str(tuned[0].with_name("m.so"))!r})
        model(model.example_inputs())
        print("tvm" in sys.modules)
    """
    assert python(write("script.py", script)).stdout == "False\n"


def test_no_module_outside_codegen_imports_tvm_as_it_loads():
    root = Path(models.__file__).parent
    files = [file.relative_to(root).with_suffix("") for file in root.rglob("[!_]*.py")]
    names = [".".join(file.parts) for file in files if file.parts[0] != "codegen"]
    imports = "".join(f"import aiotune.models.{name}\n" for name in names)
    done = python(write("script.py", f"{imports}import sys\nprint('tvm' in sys.modules)"))
    assert (done.stdout, done.stderr) == ("False\n", "")


def test_a_finished_model_resumes_and_its_host_never_imports_tvm(tuned):
    script = f"""
        import asyncio, sys, aiotune as at
        from aiotune import models
        async def main():
            tasks = await models.extract_tasks({str(tuned[0])!r}, input_shapes={SHAPES}, threads=1)
            seen = []
            await at.tune(tasks, trials=16, records="tuning", on_event=seen.append)
            print(sum(isinstance(event, at.TrialFinished) for event in seen))
        asyncio.run(main())
        print(sorted({{"tvm", "tvm_ffi", "onnx", "xgboost"}} & set(sys.modules)))
    """
    shutil.copytree(tuned[0].with_name("tuning"), "tuning")
    done = python(write("script.py", script))
    assert (done.stdout, done.stderr) == ("2\n[]\n", "")


@on_x86
@pytest.mark.parametrize(
    ("options", "why"),
    [({"threads": 2}, "threads=1, not"), ({"threads": 1, "target": "x86-64-v2"}, "not x86-64-v2")],
)
async def test_records_of_other_options_are_not_used_and_that_is_said(tuned, caplog, options, why):
    records = tuned[0].with_name("tuning")
    report = await models.compile_model(
        tuned[0], "m.so", records=records, input_shapes=SHAPES, **options
    )
    assert (report.tuned, len(report.untuned), report.estimated_latency) == ([], 4, None)
    assert caplog.text.count(why) == 4
    assert_matches_onnxruntime(tuned[0], {"image": IMAGE}, models.load("m.so")(image=IMAGE))


async def test_an_old_opset_with_integer_inputs_gets_a_schedule_for_every_task_from_few_trials():
    path = onnx_models.text_model()
    tasks = await models.extract_tasks(onnx.load(path))
    result = await at.tune(tasks, trials=len(tasks), records="r")
    assert [[trial.status for trial in task.trials] for task in result.values()] == [["ok"]] * len(
        tasks
    )
    report = await models.compile_model(path, "m.so", records="r")
    assert (report.untuned, report.error < 1e-5) == ({}, True)
    inputs = {"ids": np.int64([[0, 10, 3, 3, 7, 1]]), "mask": np.int32([[1, 1, 1, 1, 0, 0]])}
    assert_matches_onnxruntime(path, inputs, models.load("m.so", threads=1)(inputs))


async def test_a_path_that_is_compiled_again_loads_the_new_code_and_layout_can_change():
    first = save("a.onnx", "(float[2,4,8,8] image) => (float[2,4,8,8] y) { y = Neg(image) }")
    await models.compile_model(first, "m.so")
    old = models.load("m.so")
    options = {"input_shapes": SHAPES, "layout": "NHWC", "templates": False}
    await models.compile_model(onnx_models.convnet(), "m.so", **options)
    assert_matches_onnxruntime("convnet.onnx", {"image": IMAGE}, models.load("m.so")(image=IMAGE))
    assert_matches_onnxruntime(first, {"image": IMAGE}, old(image=IMAGE))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"imgae": IMAGE}, "no input 'imgae'. Did you mean 'image'"),
        ({}, r"'image' is missing.*float32\[2,4,8,8\]"),
        ({"image": IMAGE[:1]}, r"shape \[1, 4, 8, 8\], but the model was compiled for \[2,"),
        ({"image": IMAGE.astype(float)}, "dtype float64, but the model takes float32"),
    ],
)
def test_wrong_inputs_are_named(tuned, inputs, message):
    with pytest.raises(at.InputError, match=message):
        models.load(tuned[0].with_name("m.so"))(**inputs)


@pytest.mark.parametrize("keep", [0, 100, 20_000])
def test_a_damaged_library_is_refused(tuned, keep):
    Path("cut.so").write_bytes(tuned[0].with_name("m.so").read_bytes()[:keep])
    with pytest.raises(at.InputError, match="not a library that `aiotune compile` made"):
        models.load("cut.so")


def without_its_weights():
    model = onnx.load(onnx_models.convnet())
    onnx.save(model, "bad.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    Path("w.bin").unlink()


def cut_short():
    Path("bad.onnx").write_bytes(onnx_models.convnet().read_bytes()[:3000])


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: write("bad.onnx", "just some text"), {}, "not an ONNX model"),
        (cut_short, {}, "cut short"),
        (without_its_weights, {"input_shapes": SHAPES}, r"external weights are missing.*w\.bin"),
        (
            lambda: save("bad.onnx", "(float[3,3] x) => (float y) { y = Det(x) }"),
            {},
            "does not support: Det",
        ),
        (
            lambda: onnx_models.convnet("bad.onnx"),
            {},
            r'image \[batch,4,8,8\].*--input-shapes "image:\[1,4,8,8\]"',
        ),
        (
            lambda: onnx_models.convnet("bad.onnx"),
            {"input_shapes": {"images": [1]}},
            "no input 'images'. Did you mean 'image'",
        ),
        (
            lambda: onnx_models.convnet("bad.onnx"),
            {"input_shapes": {"image": [1, 3, 8, 8]}},
            "does not fit its input 'image'",
        ),
        (
            lambda: save("bad.onnx", "(float[3] x) => (float[3] y) { y = Identity(x) }"),
            {},
            "nothing to tune",
        ),
        (lambda: write("bad.onnx", ""), {"target": "skylak"}, "Did you mean 'skylake'"),
        (lambda: None, {}, "does not exist"),
    ],
)
async def test_bad_models_are_explained(make, options, message):
    make()
    with pytest.raises(at.InputError, match=message):
        await models.extract_tasks("bad.onnx", **options)


async def test_a_missing_extra_gives_the_command(monkeypatch):
    monkeypatch.setitem(extra._WANTED, "no-such-package", None)
    extra.require_extra.cache_clear()
    with pytest.raises(at.InputError, match=r"pip install .*aiotune\[models\]"):
        await models.extract_tasks(onnx_models.convnet())


async def test_when_tvm_crashes_or_stalls_the_host_says_so_and_lives(temporary_folder):
    path = onnx_models.convnet()
    with pytest.raises(at.AiotuneError, match=r"TVM was stopped after 0\.2 s of extracting"):
        await models.extract_tasks(path, timeout=0.2)
    extraction = asyncio.create_task(models.extract_tasks(path))
    while len(family := psutil.Process().children(recursive=True)) < 2:
        await asyncio.sleep(0.01)
    family[1].send_signal(11)
    with pytest.raises(at.AiotuneError, match=r"TVM crashed while extracting.*SIGSEGV"):
        await extraction
    assert list(temporary_folder.glob("aiotune-run-*")) == []


def test_a_chain_of_twenty_thousand_operators_extracts_on_a_small_stack():
    path = onnx_models.chain("deep.onnx", 20_000)
    command = ["sh", "-c", 'ulimit -s 1024; exec "$@"', "sh", sys.executable, "-m", "aiotune"]
    done = subprocess.run([*command, "tasks", path, "--json"], capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert sum(task["weight"] for task in json.loads(done.stdout)) >= 20_000 // 256


@on_x86
async def test_another_architecture_can_be_listed_but_not_tuned_here():
    path = onnx_models.convnet()
    tasks = await models.extract_tasks(path, input_shapes=SHAPES, target="neoverse-n1")
    with pytest.raises(at.InputError, match="Cannot tune for neoverse-n1 here: this machine is"):
        await at.tune(tasks, trials=1)


def gpu_is_present():
    import tvm

    return tvm.cuda().exist


async def test_cuda_code_is_generated_without_a_gpu():
    options = {"input_shapes": SHAPES, "target": "cuda -arch=sm_80"}
    report = await models.compile_model(onnx_models.convnet(), "m.so", **options)
    assert b"__global__" in Path("m.so").read_bytes() or b".entry" in Path("m.so").read_bytes()
    assert (report.error is None) == (not gpu_is_present())


async def test_a_model_tunes_and_runs_on_a_gpu():
    if not gpu_is_present():
        pytest.skip("there is no GPU")
    path, options = onnx_models.convnet(), {"input_shapes": SHAPES, "target": "cuda"}
    await at.tune(await models.extract_tasks(path, **options), trials=16, records="r")
    assert (await models.compile_model(path, "m.so", records="r", **options)).untuned == {}
    assert_matches_onnxruntime(path, {"image": IMAGE}, models.load("m.so")(image=IMAGE))


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
def test_a_torch_export_program():
    script = """
        import asyncio, numpy as np, torch, aiotune as at
        from aiotune import models
        net = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU()).eval()
        x = torch.randn(4, 16)
        program = torch.export.export(net, (x,))
        async def main():
            await at.tune(await models.extract_tasks(program), trials=3, records="r")
            print((await models.compile_model(program, "m.so", records="r")).untuned)
        asyncio.run(main())
        (y,) = models.load("m.so")(input=x.numpy())
        print(np.allclose(y, net(x).detach().numpy(), atol=1e-5))
    """
    done = python(write("script.py", script))
    assert done.stdout == "{}\nTrue\n", done.stderr


async def test_float16_sums_are_accurate_and_integers_may_be_scaled_and_divided_by():
    text = """(float16[2,8192] x, int64[4] ids, int64[4] n)
        => (float16[2,1] mean, float[4,2] found, int64[4] quotient) {
        squashed = Sigmoid(x)
        shifted = Add(squashed, one)
        mean = ReduceMean<axes=[1]>(shifted)
        scaled = Mul(ids, thousand)
        found = Gather(table, scaled)
        quotient = Div(ids, n)
    }"""
    weights = {"one": np.float16([1]), "thousand": np.int64([1000]), "table": (50_000, 2)}
    path = save("m.onnx", text, **weights)
    assert (await models.compile_model(path, "m.so")).error < 1e-3
    model = models.load("m.so")
    inputs = model.example_inputs()
    mean, *_ = model(inputs)
    assert mean.dtype == np.float16
    assert np.allclose(mean, 1.5, atol=0.02)
    with pytest.raises(at.InputError, match="'ids' has dtype float64"):
        await models.compile_model(path, "m.so", inputs=inputs | {"ids": np.ones(4)})
