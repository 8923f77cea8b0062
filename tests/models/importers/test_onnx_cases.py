"""ONNX's own node tests, for the operators that have readers."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from aiotune.models.importers.reader import READERS
from tests.models.graph_interpreter import interpret
from tests.models.importers.support import assert_same, expected, read

ELSEWHERE = ("Attention", "RotaryEmbedding", "RMSNormalization")


def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collected = collect_testcases(None)
    for case in collected:
        node, *others = case.model.graph.node
        if others or (node.domain, node.op_type) not in READERS or node.op_type in ELSEWHERE:
            continue
        arrays = case.data_sets[0][0]
        if all(isinstance(array, np.ndarray | np.generic) for array in arrays):
            names = [value.name for value in case.model.graph.input]
            yield case.name, case.model, dict(zip(names, map(np.asarray, arrays), strict=True))


def with_parameters_and_open_sizes(original, feed):
    """As exporters write it: axes, bounds and weights are initializers, and the rest is open."""
    model, feed = onnx.ModelProto(), dict(feed)
    model.CopyFrom(original)
    has_weights = "Conv" in model.graph.node[0].op_type
    for value in list(model.graph.input)[1:]:
        if has_weights or feed[value.name].ndim < 2:
            model.graph.initializer.append(
                numpy_helper.from_array(feed.pop(value.name), value.name)
            )
            model.graph.input.remove(value)
    for value in model.graph.input:
        for side in value.type.tensor_type.shape.dim:
            side.dim_param = f"n{side.dim_value}"
    return model, feed


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_case_that_onnx_runtime_runs_agrees_with_it():
    ran = claimed = 0
    for name, model, feed in cases():
        try:
            wanted = expected(model, feed)
        except Exception:
            continue
        for variant, given in ((model, feed), with_parameters_and_open_sizes(model, feed)):
            imported = read(variant)
            try:
                assert_same(interpret(imported.graph, given), wanted)
            except AssertionError as error:
                pytest.fail(f"{name}: {error}")
        ran, claimed = ran + 1, claimed + (not imported.declined)
    assert claimed > 0.8 * ran > 500
