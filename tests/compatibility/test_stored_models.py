"""A release's libraries still run, and its records still compile to the same configs."""

from pathlib import Path

import numpy as np
import pytest

from aiotune import models
from tests.compatibility import jobs, support, tasks
from tests.compatibility.support import read_json, read_lines

pytestmark = [
    pytest.mark.skipif(bool(jobs.lacks("models")), reason=str(jobs.lacks("models"))),
    pytest.mark.parametrize("name", ["templates", "generated"]),
    pytest.mark.usefixtures("workplace"),
]


def arrays(name, which):
    with np.load(f"{Path(tasks.MODELS[name][0]).stem}-{which}.npz") as file:
        return dict(file)


def assert_agrees_with_onnx_runtime(model, name):
    expected = arrays(name, "outputs")
    assert model.outputs == [*expected]
    for found, right in zip(model(arrays(name, "inputs")), expected.values(), strict=True):
        np.testing.assert_allclose(found, right, rtol=1e-4, atol=1e-5)


def test_a_library_loads_and_is_right(name):
    model, inputs = models.load(f"{name}.so"), arrays(name, "inputs")
    assert_agrees_with_onnx_runtime(model, name)
    described = {key: (tensor.shape, tensor.dtype) for key, tensor in model.inputs.items()}
    assert described == {key: (array.shape, array.dtype) for key, array in inputs.items()}
    assert model.threads == 1
    assert Path(model.source).samefile(tasks.MODELS[name][0])
    layers = [layer for layer, _ in model.profile(model.example_inputs())]
    assert layers == read_json(Path(f"{name}.json"))["layers"]


async def test_records_choose_the_same_configs(name, release, facts):
    expected = read_json(Path(f"{name}.json"))
    lines = read_lines(release / "records" / facts["jobs"][name])
    support.write_records("records", support.without_close_rivals(lines, expected["winners"]))
    file, options = tasks.MODELS[name]

    report = await models.compile_model(file, "new.so", records="records", check=False, **options)

    assert report.untuned == {}
    assert report.configs == expected["configs"]
    assert report.estimated_latency == pytest.approx(expected["estimated_latency"])
    assert_agrees_with_onnx_runtime(models.load("new.so"), name)
