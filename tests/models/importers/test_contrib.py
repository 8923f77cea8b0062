"""Attention, rotary embeddings and Microsoft's fused operators, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from aiotune.models.importers.model import read_model
from tests.models.compiling import compile_graph
from tests.models.graph_interpreter import interpret

MICROSOFT = "com.microsoft"
LOWEST = np.finfo(np.float32).min
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def flags(*shape):
    """Random, but for a first row with none set."""
    mask = rng.random(shape) < 0.6
    mask.reshape(-1, shape[-1])[0] = False
    return mask


def int32(*values):
    return np.array(values, np.int32)


class Fixed:
    """Marks an operand as a weight."""

    def __init__(self, array):
        self.array = array


def weight(*shape):
    return Fixed(normal(*shape) * np.float32(0.3))


def case(op_type, *operands, outputs="y", opset=24, domain=MICROSOFT, **attributes):
    """A model of one operator, and its feed. An underscore in `outputs` leaves one out."""
    names = ["" if operand is None else f"x{at}" for at, operand in enumerate(operands)]
    given = dict(zip(names, operands, strict=True))
    feed = {name: x for name, x in given.items() if isinstance(x, np.ndarray)}
    weights = {name: x.array for name, x in given.items() if isinstance(x, Fixed)}
    results = [name.strip("_") for name in outputs.split()]
    node = helper.make_node(op_type, names, results, domain=domain, **attributes)
    shapes = {name: (x.dtype, x.shape) for name, x in feed.items()}
    model = make_model([node], shapes, filter(None, results), weights, opset)
    label = " ".join([op_type, *(f"{name}={value}" for name, value in attributes.items())])
    return pytest.param(model, feed, id=label)


def make_model(nodes, inputs, outputs, weights, opset=24):
    graph = helper.make_graph(
        nodes,
        "model",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
            for name, (dtype, shape) in inputs.items()
        ],
        [
            helper.make_tensor_value_info(name, 6 if name == "counts" else 1, None)
            for name in outputs
        ],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def assert_agrees(model, feed, outputs, tolerance=1e-5):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)
    for got, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(got, wanted, 1e-4, tolerance, strict=True)


def read(model, tmp_path):
    onnx.save(model, tmp_path / "model.onnx")
    imported = read_model(tmp_path / "model.onnx")
    assert not imported.declined
    return imported.graph


def attention(*rest, keys=5, **options):
    operands = normal(2, 4, 3, 8), normal(2, 2, keys, 8), normal(2, 2, keys, 6), *rest
    return case("Attention", *operands, domain="", **options)


def projected(*rest, **options):
    operands = normal(3, 4, 12), weight(12, 48), weight(48), *rest
    return case("Attention", *operands, num_heads=2, **options)


def multi_head(*rest, keys=4, **options):
    operands = normal(3, 4, 16), normal(3, keys, 16), normal(3, keys, 16), *rest
    return case("MultiHeadAttention", *operands, num_heads=2, **options)


def grouped(length, capacity, totals, *rest, packed=False, **options):
    batch = len(totals)
    new = [normal(batch, length, width) for width in (64, 32, 32)]
    new = [np.concatenate(new, 2), None, None] if packed else new
    past = [None if capacity is None else normal(batch, 2, capacity, 16) for _ in range(2)]
    operands = *new, *past, int32(*totals) - 1, Fixed(np.array(max(totals), np.int32)), *rest
    options |= {"num_heads": 4, "kv_num_heads": 2, "outputs": "y key value"}
    return case("GroupQueryAttention", *operands, **options)


def places(*shape, dtype=np.int64):
    return rng.integers(0, 9, shape, dtype)


PAST = normal(2, 2, 4, 8), normal(2, 2, 4, 6)
CACHED = {"outputs": "y key value"}
TABLES = weight(12, 8), weight(12, 8)
EMBEDDINGS = weight(9, 8), weight(9, 8), weight(9, 8), weight(8), weight(8)
CASES = [
    attention(),
    attention(is_causal=1, opset=23),
    attention(is_causal=1, keys=2),
    attention(flags(3, 5), scale=0.5),
    attention(flags(2, 1, 3, 5), is_causal=1),
    attention(np.where(flags(2, 4, 3, 5), normal(1), -np.float32(np.inf)), softcap=1.5),
    attention(np.where(flags(3, 5), normal(1), LOWEST)),
    attention(np.where(flags(3, 5), normal(1), LOWEST), is_causal=1),
    attention(normal(3, 7), *PAST, keys=3, is_causal=1, **CACHED),
    attention(None, *PAST, is_causal=1, **CACHED),
    attention(None, None, None, np.int64([0, 4])),
    attention(flags(3, 5), None, None, np.int64([2, 5]), is_causal=1),
    attention(left_window_size=1, right_window_size=1, opset=25),
    *(
        attention(normal(3, 5), softcap=2.0, outputs="y _ _ qk", qk_matmul_output_mode=mode)
        for mode in range(4)
    ),
    attention(flags(3, 5), outputs="y _ _ qk", qk_matmul_output_mode=2),
    case("Attention", *normal(3, 2, 3, 8), domain="", q_num_heads=2, kv_num_heads=2),
    projected(),
    projected(int32(0, 2, 4)),
    projected(int32(4, 3, 2, 0, 1, 3)),
    projected(flags(3, 4).astype(np.int32), mask_filter_value=-3.0),
    projected(flags(3, 4).astype(np.int32), mask_filter_value=float(LOWEST)),
    projected(flags(3, 4).astype(np.int32), unidirectional=1),
    projected(flags(3, 4, 4).astype(np.int32), None, normal(1, 2, 4, 4), scale=0.1),
    projected(None, normal(2, 3, 2, 5, 8), unidirectional=1, outputs="y present"),
    projected(None, unidirectional=1, mask_filter_value=-3.0),
    projected(qkv_hidden_sizes=[20, 20, 8]),
    multi_head(keys=7),
    multi_head(weight(48), flags(3, 4).astype(np.int32), normal(3, 1, 4, 4)),
    multi_head(None, int32(0, 2, 4), unidirectional=1),
    multi_head(weight(48), None, None, *normal(2, 3, 2, 5, 8), unidirectional=1, **CACHED),
    case("MultiHeadAttention", normal(3, 4, 16), *normal(2, 3, 2, 5, 8), weight(48), num_heads=2),
    grouped(4, None, [4, 4]),
    grouped(4, 0, [2, 4], packed=True, softcap=2.0),
    grouped(4, 0, [1, 4], local_window_size=2),
    grouped(1, 5, [3, 6], *TABLES, do_rotary=1),
    grouped(3, 5, [8], *TABLES, do_rotary=1, rotary_interleaved=1, local_window_size=3),
    grouped(4, 0, [3, 4], *TABLES, do_rotary=1, packed=True),
    grouped(1, 9, [3, 6], None, None, None, normal(2, 1, 1, 6), scale=0.3),
    grouped(1, 5, [6, 6], *TABLES, places(2, 1), do_rotary=1),
    grouped(3, 5, [8], *TABLES, places(1, 3), do_rotary=1),
    grouped(3, 0, [3, 3], *TABLES, places(2, 3), do_rotary=1),
    case("RotaryEmbedding", normal(2, 3, 4, 16), *TABLES, places(2, 4), domain=""),
    case("RotaryEmbedding", normal(2, 3, 4, 8), *normal(2, 2, 4, 4), domain="", interleaved=1),
    case(
        "RotaryEmbedding",
        *(normal(2, 4, 40), *TABLES, places(2, 4)),
        domain="",
        num_heads=2,
        rotary_embedding_dim=16,
    ),
    case("RotaryEmbedding", normal(2, 3, 32), places(1), *TABLES),
    case("RotaryEmbedding", normal(2, 3, 4, 16), places(2, 4), *TABLES, interleaved=1),
    case(
        "RotaryEmbedding",
        *(normal(2, 4, 40), places(2, 4), *TABLES),
        num_heads=2,
        rotary_embedding_dim=16,
    ),
    case("RMSNormalization", normal(2, 3, 8), weight(3, 8), domain="", axis=1),
    case("SimplifiedLayerNormalization", normal(2, 8), weight(8), domain="", epsilon=0.1),
    case("SkipLayerNormalization", normal(2, 3, 8), normal(3, 8), weight(8)),
    case("SkipLayerNormalization", *normal(2, 2, 3, 8), *normal(3, 8), outputs="y _ _ sum"),
    case("SkipSimplifiedLayerNormalization", *normal(2, 3, 8), *normal(2, 8), outputs="y _ _ sum"),
    case(
        "EmbedLayerNormalization",
        *(*places(2, 3, 4, dtype=np.int32), *EMBEDDINGS, flags(3, 4).astype(np.int32)),
        outputs="y counts sum",
    ),
    case(
        "EmbedLayerNormalization",
        *(int32([1, 2], [3, 8]), None, *EMBEDDINGS[:2], None, *EMBEDDINGS[3:], None, int32([5, 2])),
        outputs="y counts",
    ),
    case("Gelu", normal(3, 8)),
    case("BiasGelu", normal(3, 8), weight(8)),
    case("FastGelu", normal(3, 8), weight(8)),
    case("QuickGelu", normal(3, 8)),
    case("FusedMatMul", normal(2, 4, 3), weight(5, 4), transA=1, transB=1, alpha=0.5),
    case("FusedMatMul", normal(3, 2, 4), normal(5, 2, 4), transBatchA=1, transBatchB=1, transB=1),
    case("FusedGemm", normal(3, 4), weight(4, 5), weight(5), activation="Tanh"),
    case("FusedGemm", normal(3, 4), weight(4, 5), activation="LeakyRelu", activation_alpha=0.2),
    *(
        case(
            "FusedConv",
            *(normal(1, 3, 5, 5), weight(4, 3, 3, 3), weight(4), normal(1, 4, 3, 3)),
            activation=name,
            activation_params=[0.2, 0.6],
        )
        for name in ("Clip", "HardSigmoid")
    ),
]


@pytest.mark.parametrize(("model", "feed"), CASES)
def test_an_operator_is_read_as_onnx_runtime_runs_it(model, feed, tmp_path):
    # Beside the -10000 of Microsoft's masks, a score is rounded to a thousandth.
    node = model.graph.node[0]
    tolerance = (
        1e-3 if node.op_type in ("Attention", "MultiHeadAttention") and node.domain else 1e-5
    )
    assert_agrees(model, feed, interpret(read(model, tmp_path), feed), tolerance)


def test_a_decoder_with_a_ragged_cache_at_open_sizes(tmp_path):
    """As ONNX Runtime's model builder writes it."""
    node = helper.make_node
    nodes = [
        node("ReduceSum", ["mask", "axis"], ["lengths"]),
        node("Sub", ["lengths", "one"], ["last"]),
        node("Cast", ["last"], ["last32"], to=6),
        node("Shape", ["mask"], ["shape"]),
        node("Gather", ["shape", "one"], ["total"]),
        node("Cast", ["total"], ["total32"], to=6),
        node(
            "GroupQueryAttention",
            ["qkv", "", "", "old_key", "old_value", "last32", "total32", "cos", "sin"],
            ["y", "key", "value"],
            domain=MICROSOFT,
            num_heads=4,
            kv_num_heads=2,
            do_rotary=1,
        ),
    ]
    floats, cache = np.dtype("f4"), ["batch", 2, "past", "width"]
    inputs = {"qkv": (floats, ["batch", "new", 128]), "mask": (np.dtype("i8"), ["batch", "all"])}
    inputs |= {"old_key": (floats, cache), "old_value": (floats, cache)}
    weights = {
        "axis": np.int64([1]),
        "one": np.array(1),
        "cos": normal(64, 8),
        "sin": normal(64, 8),
    }
    model = make_model(nodes, inputs, ["y", "key", "value"], weights)
    compiled = compile_graph(read(model, tmp_path))
    kinds = [layer.kind for layer in compiled.layers]
    assert kinds.count("attention") == 1
    assert [bool(layer.extras) for layer in compiled.layers if layer.kind == "concat"] == [True] * 2
    for new, past, lengths in [(19, 0, [19, 7]), (1, 19, [20, 8]), (5, 33, [38]), (1, 40, [9])]:
        feed = {
            "qkv": normal(len(lengths), new, 128),
            "mask": (np.arange(max(lengths)) < np.c_[lengths]).astype(np.int64),
            "old_key": normal(len(lengths), 2, past, 16),
            "old_value": normal(len(lengths), 2, past, 16),
        }
        assert_agrees(model, feed, compiled(feed))
