"""Libraries of version 2 go on loading.

The fixtures hold `programs.reversed_sum` and `programs.with_piece`, for any x86-64 CPU. They are
never made again: if a test fails on them, the loader has broken a promise.
"""

import platform
from pathlib import Path

import numpy as np
import pytest

from aiotune import InputError, models
from tests.models.runtime.programs import assert_sums, floats, needs_linux

FIXTURES = Path(__file__).with_name("fixtures")

pytestmark = [
    needs_linux,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="they are for x86-64"),
]


def test_kernels_with_open_sizes():
    model = models.load(FIXTURES / "version2-kernels.so")
    for size in 0, 1, 50_000:
        assert_sums(model, size)
    assert (model.threads, model.source.name, model.get_inputs()[0].shape) == (2, "m.onnx", ["n"])
    assert [task for task, _ in model.profile(model.example_inputs())] == ["add", "reverse", "add"]
    with pytest.raises(InputError, match="must be equal"):
        model(a=floats(1), b=floats(2))


def test_a_piece_for_onnx_runtime():
    model = models.load(FIXTURES / "version2-fallback.so")
    assert model(ids=np.array([3, 499]))[0].tolist() == [6, 998]
