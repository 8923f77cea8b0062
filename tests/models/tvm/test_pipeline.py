"""The Relax pipeline, from a file to a library that TVM's virtual machine runs."""

import sys
from pathlib import Path

import numpy as np
import pytest

from aiotune import models
from aiotune.models.backend import targets
from aiotune.models.tvm.compiler.pipeline import RelaxModel
from tests.models.onnx_models import assert_matches_onnxruntime, save


def read(layout):
    text = """(float[batch,4,8,8] image) => (float[batch,4,8,8] maps) {
        a = Conv<pads=[1,1,1,1]>(image, w1)
        b = Relu(a)
        c = Conv<pads=[1,1,1,1]>(b, w2)
        maps = Relu(c)
    }"""
    path = save("m.onnx", text, w1=(4, 4, 3, 3), w2=(4, 4, 3, 3))
    return RelaxModel(str(path), {"image": [1, 4, 8, 8]}, targets.resolve(None, 1), layout)


@pytest.mark.skipif(sys.platform != "linux", reason="TVM's hashes differ between systems")
@pytest.mark.parametrize(
    ("layout", "in_version_0_1"), [(None, "80945fe452412212"), ("NHWC", "ddab38c1e422f7b6")]
)
def test_kernels_keep_the_digests_that_records_hold(layout, in_version_0_1):
    kernel = read(layout).kernels[in_version_0_1]
    assert (kernel.operators, kernel.calls) == ("conv2d_relu", 2)


def test_a_library_of_guessed_schedules_runs_and_names_its_tasks():
    model = read(None)
    model.write(Path("m.so"), {}, ["cc"], dict.fromkeys(model.kernels, "convolution"), None)
    loaded = models.load("m.so")
    inputs = {"image": np.random.default_rng(0).standard_normal((1, 4, 8, 8), np.float32)}
    assert_matches_onnxruntime("m.onnx", inputs, loaded(inputs))
    assert [name for name, _ in loaded.profile(inputs)] == ["convolution"] * 2
