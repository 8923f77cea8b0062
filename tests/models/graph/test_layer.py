"""A layer's identity, by which users' records are found."""

from aiotune.models.graph.layer import Layer, Step, Window
from aiotune.models.graph.sizes import symbol
from aiotune.models.graph.strides import Strided


def test_the_digest_is_that_of_the_first_release():
    layer = Layer(
        "conv2d",
        (1, 4, 4, 16),
        inputs=(Strided((1, 8, 8, 3), (0, 24, 3, 1)),),
        output=Strided((1, 4, 4, 16), (0, 64, 16, 1), 32),
        extras=(Strided((1, 4, 4, 16), (0, 0, 0, 1)),),
        epilogue=(
            Step("result"),
            Step("extra", detail="0"),
            Step("add", (0, 1)),
            Step("constant", detail="0.0"),
            Step("maximum", (2, 3)),
        ),
        weights=(3, 3, 3, 16),
        window=Window((3, 3), (2, 2), (1, 1), (1, 1), (0, 0)),
    )
    assert layer.digest == Layer.from_json(layer.to_json()).digest == "bb580f3ffd6e48f0"


def test_an_open_layer_survives_json_and_takes_sizes():
    rows = (symbol("s0") + 3) // 4 * symbol("s1")
    layer = Layer("dense", (rows, 8), (Strided.packed((rows, 5)),), Strided.packed((rows, 8)))
    assert Layer.from_json(layer.to_json()) == layer
    assert layer.symbols == ["s0", "s1"]
    assert layer.at({"s0": 6, "s1": 3}).output == Strided.packed((6, 8))
