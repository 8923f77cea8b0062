"""Tuning integer layers: what their check allows, and records from a CPU with AMX."""

import numpy as np
import pytest

import aiotune as at
from aiotune import models
from aiotune.measure.check import Failure
from aiotune.models.kernels import reference
from aiotune.models.kernels.random_arrays import make_arrays
from aiotune.models.tuning.layer_harness import LayerHarness
from tests.models.kernels.layer_checks import given
from tests.models.kernels.test_int8 import dense, only_layer, requantised, target_of
from tests.models.made_records import record
from tests.models.onnx_models import save

pytestmark = pytest.mark.usefixtures("no_worker")


class GivenOutput(LayerHarness):
    """Its candidates are the outputs themselves."""

    def clock(self, candidate, calls):
        self.arguments.values[-1][:] = candidate
        return 1.0, None


def test_an_output_may_be_one_step_off_only_at_a_tie():
    sums = dense(given("x", 60, 64, dtype="uint8"), np.ones((64, 64), np.int8))
    found = only_layer(requantised(sums, 64), target_of("host"))
    harness = GivenOutput(found, 0)
    harness.open()
    arrays = make_arrays(found.layer, np.random.default_rng(0))
    low, high = reference.bounds_at_ties(found.layer, *arrays)
    for right in (low, high):
        harness.call_and_check(right, harness.expected)
    inner = (high > 0) & (high < 255)
    for place in np.argmax(inner & (low != high)), np.argmax(inner & (low == high)):
        wrong = high.copy()
        wrong[place] += 1
        with pytest.raises(Failure, match="1 of 3840 values differ"):
            harness.call_and_check(wrong, harness.expected)


def quantised_product():
    text = """(uint8[40,64] x) => (uint8[40,32] y) {
        y = QLinearMatMul(x, scale, zero, w, small, none, scale, zero)
    }"""
    weights = np.random.default_rng(0).integers(-64, 64, (64, 32), np.int8)
    numbers = {"scale": np.float32(0.37), "small": np.float32(0.00213), "zero": np.uint8(120)}
    return save("product.onnx", text, w=weights, none=np.int8(0), **numbers)


async def test_candidates_of_a_quantised_layer_pass_their_check():
    (task,) = await models.extract_tasks(quantised_product(), threads=1)
    (result,) = (await at.tune(task, trials=2, seed=0, confirm=False)).values()
    assert {(trial.status, trial.checked) for trial in result.trials} == {("ok", True)}


async def test_a_record_that_used_amx_is_passed_over_where_there_is_none():
    path, options = quantised_product(), {"threads": 1, "target": "x86-64"}
    (task,) = await models.extract_tasks(path, **options)
    config = {"algorithm": "amx", "rows": 32, "vectors": 2, "passes": 1, "blocks": 1, "parts": 1}
    record(task, (config | {"prefetch": False}, 1e-6))
    report = await models.compile_model(path, "m.so", records="r", **options)
    assert report.configs.get(task.name, task.default)["algorithm"] == "int8"
