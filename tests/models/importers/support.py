"""Builds small ONNX models, and holds what is read from them against ONNX Runtime."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper

from aiotune.models.importers.model import read_model
from tests.models.graph_interpreter import interpret


def parse(text, opset=18, functions="", **weights):
    """`text` is a graph in ONNX's own syntax."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} model {text} {functions}")
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def single(op_type, shape, *constants, opset=19, dtype="float32", **attributes):
    """One operator, whose first input is `x`. A constant that is None is left out."""
    names = ["" if value is None else f"c{at}" for at, value in enumerate(constants)]
    pairs = zip(names, constants, strict=True)
    data_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        [helper.make_node(op_type, ["x", *names], ["y"], **attributes)],
        "single",
        [helper.make_tensor_value_info("x", data_type, shape)],
        [onnx.ValueInfoProto(name="y")],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in pairs if name],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def read(model, shapes=None):
    onnx.save(model, "model.onnx")
    return read_model("model.onnx", shapes)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def expected(model, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, enable_fallback=False
    )
    return session.run(None, feed)


def assert_same(got, wanted, rtol=1e-4, atol=2e-5):
    if isinstance(wanted, list):
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair, rtol, atol)
    elif not isinstance(wanted, np.ndarray):
        assert got == wanted
    elif wanted.dtype.kind == "f":
        floor = 2e-3 if wanted.dtype == np.float16 else 0
        np.testing.assert_allclose(got, wanted, max(rtol, floor), max(atol, floor), strict=True)
    else:
        np.testing.assert_array_equal(got, wanted, strict=True)


def check(model, *feeds, pieces=0, **tolerances):
    """Reads it once, and compares it with ONNX Runtime on each feed."""
    imported = read(model)
    assert sum(node.op == "fallback" for node in imported.graph.nodes()) == pieces, (
        imported.declined
    )
    for feed in feeds:
        assert_same(interpret(imported.graph, feed), expected(model, feed), **tolerances)
    return imported
