"""Tuning a model's layers: defaults, algorithms, typed arrays, and a user's template."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import aiotune as at
from aiotune import models
from aiotune.models.kernels.layer_algorithms import LayerAlgorithms
from tests.helpers import ROOT
from tests.models.made_records import configs_of, record
from tests.models.onnx_models import assert_matches_onnxruntime, save, text_model

pytestmark = pytest.mark.usefixtures("no_worker")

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


async def test_tuning_starts_from_the_default_and_winograd_can_be_left_out(monkeypatch):
    path, inputs = one_convolution(), {"x": IMAGE.transpose(0, 2, 3, 1)}
    (task,) = await models.extract_tasks(path, threads=1)
    (result,) = (await at.tune(task, trials=6, records="r", seed=0, confirm=False)).values()
    assert result.trials[0].config == task.default
    assert {trial.status for trial in result.trials} == {"ok"}
    assert {"winograd2", "winograd4"} <= {trial.config["algorithm"] for trial in result.trials}

    (plain,) = await models.extract_tasks(path, threads=1, winograd=False)
    (result,) = (await at.tune(plain, trials=3, records="r", confirm=False)).values()
    assert {trial.config["algorithm"] for trial in result.trials} == {"direct"}
    # Compiling finds the objects that tuning built, and so writes no kernel.
    monkeypatch.delattr(LayerAlgorithms, "llvm_ir")
    report = await models.compile_model(path, "m.so", records="r", threads=1, winograd=False)
    assert report.tuned == [task.name]
    assert report.configs[task.name]["algorithm"] == "direct"
    assert_matches_onnxruntime(path, inputs, models.load("m.so")(inputs))


async def test_look_ups_casts_and_open_sizes_are_checked_and_timed():
    text = """(int64[1,n] ids) => (float[1,n,8] y, bool[1,n] small) {
        y = Gather(table, ids)  small = Less(ids, five)
    }"""
    path = save("m.onnx", text, table=(100_000, 8), five=np.int64(5))
    tasks = await models.extract_tasks(path, samples=[{"ids": np.int64([[3, 9, 2]])}], threads=1)
    tasks += await models.extract_tasks(text_model(), threads=1)
    results = await at.tune(tasks, trials=len(tasks), confirm=False)
    outcomes = [(t.status, t.checked) for result in results.values() for t in result.trials]
    assert outcomes == [("ok", True)] * len(tasks)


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


async def test_a_record_of_ones_own_template_is_compiled():
    options = {"threads": 1, "templates": runpy.run_path(OWN)["templates"]}
    (task,) = await models.extract_tasks(path := perceptron(), **options)
    record(task, (config := configs_of(task, algorithm="Panels")[0], 1e-6))
    report = await models.compile_model(path, "m.so", records="r", **options)
    assert (report.configs, report.error < 1e-5) == ({task.name: config}, True)


async def test_a_template_that_fits_no_layer_is_named(caplog):
    path = save("m.onnx", "(float[n,40] x) => (float[n,32] y) { y = MatMul(x, w) }", w=(40, 32))
    templates = runpy.run_path(OWN)["templates"]
    await models.extract_tasks(path, templates=templates, input_shapes={"x": [6, 40]})
    assert "fits no layer" not in caplog.text
    await models.extract_tasks(path, templates=templates)
    assert "The template Panels fits no layer. It is offered only fixed sizes" in caplog.text


async def test_a_record_of_an_algorithm_that_does_not_fit_is_passed_over():
    (task,) = await models.extract_tasks(path := perceptron(), threads=1)
    record(task, (task.default | {"algorithm": "amx"}, 1e-7), (task.default, 1e-6))
    report = await models.compile_model(path, "m.so", records="r", threads=1, check=False)
    assert report.configs == {task.name: task.default}


async def test_what_is_no_template_is_refused():
    with pytest.raises(at.InputError, match="templates is a list of instances"):
        await models.extract_tasks(perceptron(), templates=[Faulty])
    with pytest.raises(at.InputError, match="two templates are named 'faulty'"):
        await models.extract_tasks(perceptron(), templates=[Faulty(), Faulty()])
