from pathlib import Path

import numpy as np
import onnx
import pytest

from aiotune.core.errors import InputError
from aiotune.models.importers.model import read_model
from tests.helpers import WINDOWS
from tests.models import onnx_models
from tests.models.graph_interpreter import interpret
from tests.models.importers.support import assert_same, normal, parse

X = {"x": normal(2, 64)}
WEIGHTS = normal(32, 64)


def save(folder="."):
    Path(folder).mkdir(exist_ok=True)
    text = (
        "(float[n,64] x) => (float[n,32] y) { inner = Gemm<transB=1>(x, w, b)\n y = Relu(inner) }"
    )
    model, path = parse(text, w=WEIGHTS, b=normal(32)), Path(folder, "model.onnx")
    onnx.save(model, path, save_as_external_data=True, location="w.bin", size_threshold=0)
    return path


@pytest.mark.skipif(WINDOWS, reason="Links need a privilege there.")
def test_linked_external_weights_are_mapped_and_stay_views():
    path = save("snapshot")
    for name in ("w.bin", "model.onnx"):
        Path("snapshot", name).rename(f"blob_{name}")
        Path("snapshot", name).symlink_to(f"../blob_{name}")
    imported = read_model(path)
    (array,) = (node.detail.weights for node in imported.graph.nodes() if node.op == "dense")
    while isinstance(array.base, np.ndarray):
        array = array.base
    assert isinstance(array, np.memmap)
    assert_same(interpret(imported.graph, X), imported.session().run(None, X))


def test_the_session_also_gives_the_inner_values_that_nodes_are_named_after():
    imported = read_model(save())
    names = [node.name for node in imported.graph.nodes() if node.name and node.inputs]
    assert names == ["inner", "y"]
    y, inner = imported.session([*names, "absent"]).run(None, X)
    assert_same(inner, X["x"] @ WEIGHTS.T + normal(32))
    assert_same(y, np.maximum(inner, 0))


def point_at(key, value):
    model = onnx.load("model/model.onnx", load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = value if entry.key == key else entry.value
    Path("model/model.onnx").write_bytes(model.SerializeToString())


def replace(name, content):
    Path("model", name).write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: replace("model.onnx", b"just some text"), "not an ONNX model"),
        (lambda: replace("model.onnx", b"version https://git-lfs.example"), "Git LFS pointer"),
        (lambda: Path("model/model.onnx").unlink(), "cannot read it"),
        (lambda: Path("model/w.bin").unlink(), r"external weights are missing.*w\.bin"),
        (lambda: replace("w.bin", b""), r"w\.bin is cut short"),
        (lambda: point_at("offset", "-4"), "external weights cannot be read"),
        (lambda: point_at("offset", "many"), "external weights cannot be read"),
        (lambda: point_at("location", "a/../../model/w.bin"), "outside the model's folder"),
        (lambda: point_at("location", str(Path("model/w.bin").absolute())), "outside the model"),
        (lambda: point_at("location", "."), "is not a file"),
    ],
)
def test_damaged_files_are_explained(damage, message):
    path = save("model")
    damage()
    with pytest.raises(InputError, match=message):
        read_model(path)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"xx": [1]}, "no input 'xx'. Did you mean 'x'"),
        ({"x": [1, 3]}, r"\[1, 3\] does not fit its input 'x', \[n,64\]"),
        ({"x": [64]}, "does not fit its input 'x'"),
    ],
)
def test_wrong_shapes_are_explained(shapes, message):
    with pytest.raises(InputError, match=message):
        read_model(save(), shapes)


def test_an_input_of_unknown_rank_needs_a_shape():
    onnx.save(parse("(float[] x) => (y) { y = Relu(x) }"), "model.onnx")
    with pytest.raises(InputError, match=r"'x' does not say how many axes.*--input-shapes"):
        read_model("model.onnx")
    assert read_model("model.onnx", {"x": [2, 3]}).graph.outputs["y"].shape == (2, 3)


@pytest.mark.parametrize("inputs", ["float[2] x", "float[2] x, float[64,64] spare"])
def test_a_model_with_a_large_weight_that_nothing_uses_still_has_a_reference(inputs):
    path = onnx_models.save(
        "m.onnx", f"({inputs}) => (float[2] y) {{ y = Neg(x) }}", spare=(64, 64)
    )
    (y,) = read_model(path).session(optimise=False).run(None, {"x": np.float32([1, 2])})
    assert y.tolist() == [-1, -2]
