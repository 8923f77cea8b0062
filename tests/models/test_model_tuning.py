"""Tuning a model's layers: defaults, algorithms, end-to-end selection, and a user's template."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import aiotune as at
from aiotune import models
from aiotune.models.tuning.record_lookup import RankedTrials
from tests.helpers import ROOT, aiotune
from tests.models.layer_checks import assemble, check_layer
from tests.models.onnx_models import assert_matches_onnxruntime, save

OWN = ROOT / "examples" / "own_template.py"
IMAGE = np.random.default_rng(0).standard_normal((1, 32, 16, 16), np.float32)


def one_convolution(folder="."):
    """Channels last at both ends, so that it is a single task."""
    text = """(float[1,16,16,32] x) => (float[1,16,16,32] y) {
        first = Transpose<perm=[0,3,1,2]>(x)
        c = Conv<pads=[1,1,1,1]>(first, w)
        y = Transpose<perm=[0,2,3,1]>(c)
    }"""
    return save(Path(folder, "conv.onnx"), text, w=(32, 32, 3, 3))


def perceptron():
    text = """(float[6,40] x) => (float[6,32] y) {
        product = Gemm(x, w, b)
        y = Erf(product)
    }"""
    return save("mlp.onnx", text, w=(40, 32), b=(32,))


async def test_tuning_starts_from_the_default_and_winograd_can_be_left_out():
    path, inputs = one_convolution(), {"x": IMAGE.transpose(0, 2, 3, 1)}
    (task,) = await models.extract_tasks(path, threads=1)
    (result,) = (await at.tune(task, trials=6, records="r", seed=0, confirm=False)).values()
    assert result.trials[0].config == task.default
    assert {trial.status for trial in result.trials} == {"ok"}
    assert {"winograd2", "winograd4"} <= {trial.config["algorithm"] for trial in result.trials}

    (plain,) = await models.extract_tasks(path, threads=1, winograd=False)
    (result,) = (await at.tune(plain, trials=3, records="r", confirm=False)).values()
    assert {trial.config["algorithm"] for trial in result.trials} == {"direct"}
    report = await models.compile_model(path, "m.so", records="r", threads=1, winograd=False)
    assert report.tuned == [task.name]
    assert report.configs[task.name]["algorithm"] == "direct"
    assert_matches_onnxruntime(path, inputs, models.load("m.so")(inputs))


async def test_a_winner_that_is_slow_in_the_whole_model_is_replaced():
    path = one_convolution()
    (task,) = await models.extract_tasks(path, threads=1)
    await at.tune(task, trials=1, records="r", confirm=False)
    (file,) = Path("r").glob("*.jsonl")
    record = json.loads(file.read_text().splitlines()[0])
    latency_bound = {"rows": 1, "vectors": 1, "blocks": 1, "parts": 1, "passes": 1}
    record["config"] = {"algorithm": "direct", **latency_bound, "prefetch": False}
    record["cost"] *= 0.95
    Path("r", "lucky.jsonl").write_text(json.dumps(record) + "\n")
    report = await models.compile_model(path, "m.so", records="r", threads=1)
    assert report.configs == {task.name: task.default}
    assert report.latency > 0
    assert report.estimated_latency == pytest.approx(record["cost"] / 0.95)


def test_close_configs_and_rival_algorithms_enter_end_to_end_selection():
    costs = [("a", 1.0), ("a", 1.1), ("b", 1.3), ("a", 1.2), ("b", 1.35), ("c", 1.5)]
    trials = [at.Trial({"algorithm": name, "n": cost}, "ok", cost) for name, cost in costs]
    assert [config["n"] for config in RankedTrials(trials).candidates()] == [1.0, 1.3, 1.1]


def test_a_template_of_ones_own_is_tried_and_kept_in_the_records():
    flags = perceptron(), "--templates", OWN, "--threads", 1
    done = aiotune("tune", *flags, "--trials", 4, "--no-confirm")
    assert done.returncode == 0, done.stderr
    (file,) = Path("tuning").glob("*.jsonl")
    records = [json.loads(line) for line in file.read_text().splitlines()]
    own = [record for record in records if record["config"]["algorithm"] == "Panels"]
    assert own and {record["status"] for record in own} == {"ok"}
    file.write_text("".join(f"{json.dumps(record)}\n" for record in own))
    done = aiotune("compile", *flags, "--json")
    assert len(json.loads(done.stdout)["tuned"]) == 1, done.stderr


def test_a_users_template_gets_the_epilogue_and_may_use_threads():
    assembly, _ = assemble(perceptron(), threads=2, templates=runpy.run_path(OWN)["templates"])
    ((digest, catalogue),) = assembly.catalogues.items()
    check_layer(
        assembly, digest, {"algorithm": "Panels"} | catalogue.algorithms["Panels"].listed[-1]
    )


class Faulty(models.Template):
    name = "faulty"

    def space(self, layer, cpu):
        return {"fault": ["wrong", "refused", "raises"]}

    def compute(self, layer, config, data, weights):
        from tvm import te

        if config["fault"] != "wrong":
            raise (at.InvalidConfig if config["fault"] == "refused" else ZeroDivisionError)("no")
        k = te.reduce_axis((1, layer.weights[0]))
        return te.compute(layer.shape, lambda i, j: te.sum(data[i, k] * weights[k, j], k))


async def test_a_faulty_template_loses_and_harms_nothing():
    path = save("m.onnx", "(float[2,8] x) => (float[2,4] y) { y = MatMul(x, w) }", w=(8, 4))
    (task,) = await models.extract_tasks(path, threads=1, templates=[Faulty()])
    (result,) = (await at.tune(task, strategy="grid", confirm=False)).values()
    faulty = [trial for trial in result.trials if "fault" in trial.config]
    faults = {trial.config["fault"]: trial.status for trial in faulty}
    assert faults == {"wrong": "wrong_answer", "refused": "invalid", "raises": "build_error"}
    assert result.config["algorithm"] == "packed"


async def test_what_is_no_template_is_refused():
    with pytest.raises(at.InputError, match="templates is a list of instances"):
        await models.extract_tasks(perceptron(), templates=[Faulty])
    with pytest.raises(at.InputError, match="two templates are named 'faulty'"):
        await models.extract_tasks(perceptron(), templates=[Faulty(), Faulty()])


async def test_without_onnxruntime_the_untuned_model_is_the_reference():
    """ONNX Runtime's Erf takes no doubles."""
    text = """(float[6,40] x) => (double[6,32] y) {
        p = MatMul(x, w)  wide = Cast<to=11>(p)  y = Erf(wide)
    }"""
    report = await models.compile_model(save("m.onnx", text, w=(40, 32)), "m.so")
    assert (report.checked_against, report.error < 1e-5) == ("the untuned model", True)


async def test_a_library_that_disagrees_is_written_only_if_asked():
    text = """(float[8,512] x) => (float[8,512] y) {
        p = MatMul(x, w)  large = Mul(p, factor)  y = Sin(large)
    }"""
    path = save("chaos.onnx", text, w=(512, 512), factor=np.float32(1e6))
    with pytest.raises(at.AiotuneError, match=r"differs from that of ONNX Runtime.*--no-check"):
        await models.compile_model(path, "m.so")
    assert not Path("m.so").exists()
    report = await models.compile_model(path, "m.so", check=False)
    assert (report.error, report.checked_against, report.path.exists()) == (None, None, True)
