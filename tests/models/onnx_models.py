"""Small ONNX models, made on the spot."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import numpy_helper


def save(path, text, opset=17, **weights):
    """`text` is a graph in ONNX's own syntax. A weight given as a shape is filled at random."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> model {text}')
    rng = np.random.default_rng(0)
    for name, given in weights.items():
        array = rng.normal(0, 0.2, given).astype("f4") if isinstance(given, tuple) else given
        array = np.asarray(array)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    onnx.save(model, path)
    return Path(path).absolute()


def convnet(path="convnet.onnx"):
    """Two layers share one kernel; the batch is symbolic; there are two outputs."""
    text = """(float[batch,4,8,8] image) => (float[batch,4,8,8] maps, float[batch,5] scores) {
        a = Conv<pads=[1,1,1,1]>(image, w1)
        b = Relu(a)
        c = Conv<pads=[1,1,1,1]>(b, w2)
        maps = Relu(c)
        flat = Flatten(maps)
        scores = Gemm(flat, w3, bias)
    }"""
    return save(path, text, w1=(4, 4, 3, 3), w2=(4, 4, 3, 3), w3=(256, 5), bias=(5,))


def text_model(path="text.onnx"):
    """An old opset, whose Softmax flattens; integer inputs; and a root of a sum."""
    text = """(int64[1,6] ids, int32[1,6] mask) => (float[1,6,8] y) {
        words = Gather(table, ids)
        kept = Cast<to=1>(mask)
        wide = Unsqueeze<axes=[2]>(kept)
        masked = Mul(words, wide)
        mixed = MatMul(masked, w)
        soft = Softmax<axis=1>(mixed)
        y = Sqrt(soft)
    }"""
    return save(path, text, opset=9, table=(11, 8), w=(8, 8))


def chain(path, length):
    steps = "\n".join(f"v{n + 1} = {('Tanh', 'Neg')[n % 2]}(v{n})" for n in range(length))
    return save(path, f"(float[1,16] v0) => (float[1,16] v{length}) {{ {steps} }}")


def assert_matches_onnxruntime(path, inputs, outputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # It warns of outputs whose shape was left out.
    expected = onnxruntime.InferenceSession(str(path), options).run(None, inputs)
    for got, wanted in zip(outputs, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        assert np.abs(got - wanted).max() <= 1e-4 * np.abs(wanted).max()
