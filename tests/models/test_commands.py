"""The commands on a model, with real workers: tasks, tune, compile and run."""

import json
import re
import shutil

import numpy as np
import pytest

from tests.cli.commands import command
from tests.helpers import aiotune, python, write
from tests.models import onnx_models
from tests.models.onnx_models import assert_matches_onnxruntime, save

FLAGS = ["--samples", "samples", "--threads", "1"]
IMAGES = np.random.default_rng(0).standard_normal((9, 4, 8, 8), np.float32)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A model that the command line has tuned and compiled, in a folder of its own."""
    folder = tmp_path_factory.mktemp("tuned")
    model = onnx_models.convnet(folder / "my model.onnx")
    (folder / "samples").mkdir()
    for name in "ab":
        np.savez(folder / "samples" / name, image=IMAGES[:2])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(folder))  # It has a CPU lock of its own there.
        tuning = aiotune("tune", model, *FLAGS, "--trials", 8, "--json", cwd=folder)
        assert tuning.returncode == 0, tuning.stderr
        compiling = aiotune("compile", model, *FLAGS, "-o", "m.so", cwd=folder)
    assert (compiling.returncode, compiling.stderr) == (0, "")
    return model, json.loads(tuning.stdout), compiling.stdout


def test_tune_compile_and_run_agree_with_onnxruntime_at_another_size(tuned):
    model, results, compiled = tuned
    assert [task["check"] for task in results] == ["reference"] * 4
    assert "4 of 4 tasks used a record" in compiled
    assert "batch 2 (in 2 samples)" in compiled
    np.savez("in.npz", image=IMAGES)
    words = "--inputs", "in.npz", "--outputs", "out.npz", "--repeat", 2
    done = command("run", model.with_name("m.so"), *words)
    assert "p99" in done.stdout and "ONNX Runtime: " in done.stdout
    with np.load("out.npz") as outputs:
        assert list(outputs) == ["maps", "scores"]
        assert_matches_onnxruntime(model, {"image": IMAGES}, outputs.values())


def test_run_reports_percentiles_each_layer_and_onnxruntime_over_the_samples(tuned):
    library, samples = tuned[0].with_name("m.so"), tuned[0].with_name("samples")
    words = "--samples", samples, "--profile", "--repeat", 7, "--json"
    report = json.loads(command("run", library, *words).stdout)
    assert (report["calls"], report["samples"]) == (14, 2)
    assert sorted(report["percentiles"].values()) == list(report["percentiles"].values())
    assert {row["name"] for row in report["profile"]} == {task["name"] for task in tuned[1]}
    assert report["onnxruntime"]["difference"] < 1e-5
    moved = shutil.copy(library, "alone.so")
    assert json.loads(command("run", moved, "--repeat", 1, "--json").stdout)["onnxruntime"] is None
    done = command("run", moved, "--compare", onnx_models.text_model())
    assert (done.returncode, "ONNX Runtime cannot run" in done.stderr) == (2, True)
    np.savez("wrong.npz", image=IMAGES[0])
    done = command("run", moved, "--samples", ".")
    assert (done.returncode, "wrong.npz does not fit: Input 'image'" in done.stderr) == (2, True)


@pytest.mark.usefixtures("no_worker")
def test_run_says_when_the_source_that_it_compares_with_was_exported_again():
    save("m.onnx", "(float[4] x) => (float[4] y) { y = Tanh(x) }")
    assert command("compile", "m.onnx", "-o", "m.so").returncode == 0
    assert "newer" not in command("run", "m.so", "--repeat", 1).stderr
    save("m.onnx", "(float[4] x) => (float[4] y) { y = Relu(x) }")
    assert "m.onnx is newer than m.so" in command("run", "m.so", "--repeat", 1).stderr


@pytest.mark.usefixtures("no_worker")
def test_compile_and_the_profile_name_what_runs_in_onnx_runtime():
    save("m.onnx", "(float[n,3,3] x) => (float[n] y) { t = Tanh(x)  y = Det(t) }")
    assert "Open sizes: n 1 (assumed)" in command("tasks", "m.onnx").stdout
    for words in ("compile m.onnx -o m.so", "run m.so --profile --repeat 1 --no-compare"):
        assert re.search(
            r"1 node runs in ONNX Runtime, in [\d.]+% of the time: Det",
            command(*words.split()).stdout,
        )


def test_a_finished_model_resumes_and_its_host_never_imports_tvm(tuned):
    script = f"""
        import asyncio, sys, aiotune as at
        from aiotune import models
        async def main():
            tasks = await models.extract_tasks({str(tuned[0])!r}, samples="samples", threads=1)
            seen = []
            await at.tune(tasks, trials=10, records="tuning", on_event=seen.append)
            print(sum(isinstance(event, at.TrialFinished) for event in seen))
        asyncio.run(main())
        print(sorted({{"tvm", "tvm_ffi", "onnx", "xgboost"}} & set(sys.modules)))
    """
    shutil.copytree(tuned[0].with_name("tuning"), "tuning")
    shutil.copytree(tuned[0].with_name("samples"), "samples")
    done = python(write("script.py", script))
    assert (done.stdout, done.stderr) == ("2\n[]\n", "")
