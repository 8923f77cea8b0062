"""`skip_padding`: real tokens get the padded model's outputs, or the model is refused."""

import numpy as np
import onnxruntime
import pytest

from aiotune import InputError
from aiotune.models.graph.padding import skip_padding
from aiotune.models.importers.model import read_model
from tests.models.compiling import compile_graph
from tests.models.onnx_models import save
from tests.models.small_transformers import ATTENTION, WIDTH, weights

MASKS = np.int64(
    [
        [1, 1, 1, 1, 0, 0, 0, 0, 0],
        [0, 0, 0, 0, 0, 0, 1, 1, 1],
        [0, 0, 0, 0, 0, 0, 0, 0, 0],
        [0, 1, 0, 1, 1, 0, 0, 1, 0],
        [1, 1, 1, 1, 1, 1, 1, 1, 1],
    ]
)
CAUSAL = """
    length = Shape<start=1>(ids)  stop = Squeeze(length)  at = Range(origin, stop, unit)
    query_at = Unsqueeze(at, second)  earlier = LessOrEqual(at, query_at)  seen = And(kept, earlier)
"""
MEAN = """
    real = Cast<to=1>(attention_mask)  wide = Unsqueeze(real, last)  counted = Mul(states, wide)
    total = ReduceSum<keepdims=0>(counted, second)  count = ReduceSum<keepdims=0>(wide, second)
    safe = Max(count, scale)  y = Div(total, safe)
"""
FIRST_TOKEN = "token = Gather<axis=1>(states, origin)  y = MatMul(token, output)"
BY_ID = """
    is_plain = Equal(ids, origin)  real = Cast<to=1>(is_plain)  wide = Unsqueeze(real, last)
    counted = Mul(states, wide)  y = ReduceSum<keepdims=0>(counted, second)
"""
POSITIONS_FIRST = """
    turned = Transpose<perm=[1,0,2]>(states)  flat = Flatten<axis=2>(turned)  shape = Shape(turned)
    mapped = Gemm(flat, output, gain)  back = Reshape(mapped, shape)
    y = Transpose<perm=[1,0,2]>(back)
"""


def encoder(
    head="y = Identity(states)", between="", visible="kept", sides="batch,sequence", mask_sides=None
):
    text = f"""(int64[{sides}] ids, int64[{mask_sides or sides}] attention_mask) => (float y) {{
        embedded = Gather(words, ids)
        {ATTENTION.format(between=between, keys="k", values="v", visible=visible)}
        {head}
    }}"""
    indices = {"origin": np.int64(0), "unit": np.int64(1), "second": np.int64([1])}
    more = indices | {"last": np.int64([-1]), "filter": (4, WIDTH, 3), "yes": np.array([True])}
    more["pairs"] = ~np.eye(9, k=2, dtype=bool)
    return save("m.onnx", text, **weights(50, WIDTH), **more)


def compile_skipping(path):
    return compile_graph(skip_padding(read_model(path, {}, has_mask=True).graph))


def padded(path, feed):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options).run(None, feed)[0]


def feed_for(mask):
    return {"ids": np.random.default_rng(0).integers(0, 50, mask.shape), "attention_mask": mask}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"between": CAUSAL, "visible": "seen"},
        {"sides": "5,9"},
        {"sides": "1,9"},
        {"head": POSITIONS_FIRST, "mask_sides": "rows,?"},
    ],
)
def test_real_tokens_keep_their_outputs_and_masked_ones_are_zero(options):
    path = encoder(**options)
    model = compile_skipping(path)
    masks = {"5,9": [MASKS, 0 * MASKS], "1,9": MASKS[:, None]}.get(options.get("sides"))
    for mask in (
        [MASKS, 0 * MASKS, MASKS[:1, :1], np.tile(MASKS, (4, 3))] if masks is None else masks
    ):
        (got,), wanted = model(feed := feed_for(mask)), padded(path, feed)
        np.testing.assert_allclose(got[mask == 1], wanted[mask == 1], atol=1e-5)
        assert not got[mask == 0].any()
    calls = [call for call in model.program.calls if call.layer.kind in ("dense", "attention")]
    assert len(calls) == 5 + ("head" in options)
    assert all("real_tokens" in str(call.sizes) for call in calls)


@pytest.mark.parametrize(
    "options",
    [
        {"head": MEAN},
        {"head": FIRST_TOKEN},
        {"head": FIRST_TOKEN, "between": "seen = And(kept, pairs)", "visible": "seen"}
        | {"sides": "5,9"},
    ],
    ids=["mean", "first token", "first token, with a stored mask for each pair"],
)
def test_pooled_outputs_equal_the_padded_models_in_every_row_with_a_token(options):
    path = encoder(**options)
    (got,), wanted = compile_skipping(path)(feed := feed_for(MASKS)), padded(path, feed)
    has_tokens = MASKS.any(1)
    np.testing.assert_allclose(got[has_tokens], wanted[has_tokens], atol=1e-5)
    assert not got[~has_tokens].any()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (
            {"visible": "yes"},
            "the attention at '.*' attends to positions where 'attention_mask' is 0",
        ),
        ({"between": "wrong = Not(kept)", "visible": "wrong"}, "attends to positions where"),
        ({"head": "y = ReduceMean<axes=[1]>(states)"}, "the sum at 'y' combines positions"),
        ({"head": BY_ID}, "the sum at '.*' combines positions"),
        ({"head": "t = Transpose<perm=[0,2,1]>(states)  y = Conv(t, filter)"}, "conv2d at 'y'"),
        ({"head": "y = Gather<axis=1>(states, ids)"}, "picks positions that may be masked"),
        ({"head": "y = Asinh(states)"}, "Asinh.* runs in ONNX Runtime"),
    ],
)
def test_a_model_in_which_masked_positions_may_matter_is_refused(options, reason):
    graph = read_model(encoder(**options), {}).graph
    with pytest.raises(InputError, match=reason):
        skip_padding(graph)


def test_a_model_with_no_mask_is_refused():
    path = save("m.onnx", "(float[n,3,4] x) => (float y) { y = MatMul(x, w) }", w=(4, 4))
    with pytest.raises(InputError, match="needs a mask"):
        skip_padding(read_model(path, {}).graph)
