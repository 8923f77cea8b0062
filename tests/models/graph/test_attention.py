"""Exporters' spellings of attention become one layer, with no copy and no array of all scores."""

import numpy as np
import onnxruntime
import pytest

from aiotune.models.backend import targets
from aiotune.models.graph.lowering import lower
from aiotune.models.graph.sizes import evaluate
from aiotune.models.importers.model import read_model
from aiotune.models.kernels import reference
from aiotune.models.tuning.describe_layer import operators_of
from tests.models.compiling import compile_onnx
from tests.models.graph_interpreter import sizes_of
from tests.models.onnx_models import save

CONSTANTS = {
    "zero": np.float32(0),
    "unit": np.float32(1),
    "root": np.float32(0.6),
    "lowest": np.finfo(np.float32).min,
    "minus_infinity": np.float32(-np.inf),
    "first": np.int64(0),
    "step": np.int64(1),
    "heads": np.int64([0, 0, -1, 8]),
    "tokens": np.int64([0, 0, 32]),
    "middle": np.int64([1, 2]),
    "triangle": np.tri(64, dtype=bool)[None, None],
    "table": (64, 4),
    **{f"i{number}".replace("-", "m"): np.int64([number]) for number in (-1, 0, 1, 2, 3, 4, 8, 32)},
}
SPLIT = """
    b = Shape<end=1>(x)  s = Shape<start=1, end=2>(x)  length = Squeeze(s)
    q4 = Reshape(x, heads)  q = Transpose<perm=[0,2,1,3]>(q4)
    k4 = Reshape(u, heads)  k = Transpose<perm=[0,2,1,3]>(k4)  kt = Transpose<perm=[0,2,3,1]>(k4)
    v4 = Reshape(w, heads)  v = Transpose<perm=[0,2,1,3]>(v4)
    flags = Cast<to=9>(mask)  kept = Unsqueeze(flags, middle)
    places = Range(first, length, step)  rows = Unsqueeze(places, i1)
"""
JOIN = "back = Transpose<perm=[0,2,1,3]>(mixed)  y = Reshape(back, tokens)"
PLAIN = "p = Softmax(scores)  mixed = MatMul(p, v)" + " " + JOIN
GUARDED = (
    "p = Softmax(scores)  bad = IsNaN(p)  safe = Where(bad, zero, p)  mixed = MatMul(safe, v) "
)
GUARDED += JOIN
PADDING = """
    wide = Unsqueeze(mask, middle)  real = Cast<to=1>(wide)  gone = Sub(unit, real)
    bias = Mul(gone, lowest)
"""


def turned(name, source):
    """Dynamo's transpose of the keys, which merges the batch with the heads around it."""
    return f"""
        total = Shape<start=2, end=3>({source})
        flat = Concat<axis=0>(im1, total, i8)  whole = Concat<axis=0>(b, i4, i8, total)
        k3 = Reshape({source}, flat)  k3t = Transpose<perm=[0,2,1]>(k3)
        {name} = Reshape(k3t, whole)
    """


def rotated(name):
    return f"""
        {name}a = Slice({name}, i0, i4, i3)  {name}b = Slice({name}, i4, i8, i3)
        {name}n = Neg({name}b)  {name}h = Concat<axis=-1>({name}n, {name}a)
        {name}c = Mul({name}, cos)  {name}s = Mul({name}h, sin)  {name}r = Add({name}c, {name}s)
    """


def repeated(name, source):
    return f"""
        {name}5 = Unsqueeze({source}, i2)  {name}e = Expand({name}5, twice)
        {name} = Reshape({name}e, all_heads)
    """


SPELLINGS = {
    "BERT by TorchScript": f"""{PADDING}
        raw = MatMul(q, kt)  scaled = Div(raw, root)  scores = Add(scaled, bias)  {PLAIN}""",
    "dynamo, with a split scale and a causal mask": f"""{turned("columns", "k")}
        qs = Mul(q, root)  ks = Mul(columns, root)  raw = MatMul(qs, ks)
        earlier = LessOrEqual(places, rows)  seen = And(earlier, kept)
        square = Concat<axis=0>(b, i1, s, s)  spread = Expand(seen, square)
        bias = Where(spread, zero, lowest)  scores = Add(raw, bias)  {GUARDED}""",
    "rows of -inf give NaN": f"""
        raw = MatMul(q, kt)  scores = Where(kept, raw, minus_infinity)  {PLAIN}""",
    "rows of -inf give 0 after a guard": f"""
        raw = MatMul(q, kt)  scores = Where(kept, raw, minus_infinity)  {GUARDED}""",
    "BART's batched products, with a dropout": f"""{PADDING}
        flat = Concat<axis=0>(im1, s, i8)  whole = Concat<axis=0>(b, i4, s, s)
        thin = Concat<axis=0>(im1, s, s)  apart = Concat<axis=0>(b, i4, s, i8)
        q3 = Reshape(q, flat)  k3 = Reshape(k, flat)  v3 = Reshape(v, flat)
        k3t = Transpose<perm=[0,2,1]>(k3)  raw = MatMul(q3, k3t)
        raw4 = Reshape(raw, whole)  masked = Add(raw4, bias)  scores = Reshape(masked, thin)
        p = Softmax(scores)  dropped = Dropout(p)  same = Cast<to=1>(dropped)
        mixed3 = MatMul(same, v3)  mixed = Reshape(mixed3, apart)  {JOIN}""",
    "GPT-2's sliced triangle": f"""{PADDING}
        upper = Slice(triangle, i0, s, i2)  corner = Slice(upper, i0, s, i3)
        raw = MatMul(q, kt)  causal = Where(corner, raw, lowest)  scores = Add(causal, bias)
        {PLAIN}""",
    "a soft cap, and a triangle that is computed": f"""
        square = Concat<axis=0>(s, s)  full = Expand(lowest, square)  bias = Trilu(full, step)
        raw = MatMul(q, kt)  small = Mul(raw, root)  bent = Tanh(small)  capped = Div(bent, root)
        scores = Add(bias, capped)  {PLAIN}""",
    "a bias that is looked up by distance": f"""
        apart = Sub(places, rows)  distance = Abs(apart)  found = Gather(table, distance)
        bias = Transpose<perm=[2,0,1]>(found)  raw = MatMul(q, kt)  scores = Add(raw, bias)
        {PLAIN}""",
    "Einsum": """
        scores = Einsum<equation="bqhd,bkhd->bhqk">(q4, k4)  p = Softmax(scores)
        mixed = Einsum<equation="bhqk,bkhd->bqhd">(p, v4)  y = Reshape(mixed, tokens)""",
    "heads folded into the rows, for one head of keys": """
        key = Slice(u, i0, i8, i2)  value = Slice(w, i0, i8, i2)
        long = Concat<axis=0>(b, im1, i8)  whole = Concat<axis=0>(b, s, i4, s)
        thin = Concat<axis=0>(b, im1, s)  joined = Concat<axis=0>(b, s, i32)
        folded = Reshape(x, long)  columns = Transpose<perm=[0,2,1]>(key)
        raw = MatMul(folded, columns)  raw4 = Reshape(raw, whole)
        scores = Where(kept, raw4, lowest)  p = Softmax(scores)  p3 = Reshape(p, thin)
        mixed = MatMul(p3, value)  y = Reshape(mixed, joined)""",
}
LLAMA = f"""(
    float[batch,sequence,32] x, float[batch,sequence,16] u, float[batch,sequence,16] w,
    int64[batch,total] mask, float[sequence,8] cos, float[sequence,8] sin,
    float[batch,2,past,8] past_keys, float[batch,2,past,8] past_values
) => (float y, float keys, float values) {{
    {SPLIT} {rotated("q")} {rotated("k")}
    keys = Concat<axis=2>(past_keys, kr)  values = Concat<axis=2>(past_values, v)
    all = Shape<start=2, end=3>(keys)  before = Sub(all, s)  count = Squeeze(all)
    twice = Concat<axis=0>(b, i2, i2, all, i8)  all_heads = Concat<axis=0>(b, i4, all, i8)
    {repeated("kk", "keys")} {repeated("vv", "values")} {turned("columns", "kk")}
    qq = Mul(qr, root)  scaled = Mul(columns, root)  raw = MatMul(qq, scaled)
    key_places = Range(first, count, step)  query_places = Add(rows, before)
    earlier = LessOrEqual(key_places, query_places)  seen = And(earlier, kept)
    bias = Where(seen, zero, lowest)  scores = Add(raw, bias)  {GUARDED.replace(" v)", " vv)")}
}}"""


def model(tmp_path, body, outputs="float y", sizes="batch,sequence", opset=17):
    inputs = ", ".join(f"float[{sizes},32] {name}" for name in "xuw")
    text = f"({inputs}, int64[{sizes}] mask) => ({outputs}) {{ {SPLIT} {body} }}"
    return save(tmp_path / "model.onnx", text, opset, **CONSTANTS)


def feed_for(session, **sizes):
    """The rows of a mask are whole, padded on the left, and empty."""
    rng, feed = np.random.default_rng(0), {}
    for port in session.get_inputs():
        shape = [sizes.get(side, side) for side in port.shape]
        feed[port.name] = rng.standard_normal(shape, np.float32)
    batch, total = feed["mask"].shape
    starts = np.array([0, total // 2, total])[:batch, None]
    return feed | {"mask": (np.arange(total) >= starts).astype(np.int64)}


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(path, options)


def check(path, *size_choices):
    """Run each layer in NumPy, and compare with ONNX Runtime. Gives the last sizes' layers."""
    graph, session = read_model(path, {}).graph, session_of(path)
    program = lower(graph, targets.resolve(None, 1).cpu)
    for choice in size_choices:
        feed, layers = feed_for(session, **choice), []
        sizes = sizes_of(graph, feed)
        memory = {buffer: feed[port.name].ravel() for port, buffer in program.inputs}
        for call in program.calls:
            layer = call.layer.at({name: evaluate(s, sizes) for name, s in call.sizes.items()})
            arrays = [
                buffer and (memory[buffer] if buffer.data is None else buffer.data.ravel())
                for buffer in call.arrays[:-1]
            ]
            memory[call.arrays[-1]] = reference.compute(layer, arrays, None)
            layers.append(layer)
        for (_, buffer), wanted in zip(program.outputs, session.run(None, feed), strict=True):
            np.testing.assert_allclose(memory[buffer], wanted.ravel(), 1e-4, 1e-5)
    return layers


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_one_layer_with_nothing_large_beside_it(tmp_path, name):
    choices = {"batch": 1, "sequence": 1}, {"batch": 3, "sequence": 21}
    *others, last = check(model(tmp_path, SPELLINGS[name]), *choices)
    assert last.kind == "attention"
    assert all(layer.output.span <= 3 * 21 for layer in others), [*map(operators_of, others)]


@pytest.mark.parametrize("sizes", ["1,1", "1,8", "3,4", "3,1"])
@pytest.mark.parametrize("name", [*SPELLINGS][:5])
def test_fixed_sizes_are_fused_too(tmp_path, name, sizes):
    layers = check(model(tmp_path, SPELLINGS[name], sizes=sizes), {})
    assert layers[-1].kind == "attention" and "copy" not in map(operators_of, layers)


@pytest.mark.parametrize("sizes", ["batch,sequence", "3,1"])
def test_the_operator_of_opset_23_is_one_layer(tmp_path, sizes):
    body = """
        square = Concat<axis=0>(b, i1, s, s)  seen = Expand(kept, square)
        y = Attention<q_num_heads=4, kv_num_heads=4, is_causal=1>(x, u, w, seen)"""
    *others, last = check(
        model(tmp_path, body, sizes=sizes, opset=23), {"batch": 3, "sequence": 21}
    )
    assert last.kind == "attention" and all(layer.output.span <= 3 * 21 for layer in others)


def test_a_costly_bias_is_computed_once_for_all_layers(tmp_path):
    body = """
        apart = Sub(places, rows)  far = Abs(apart)  real = Cast<to=1>(far)  more = Add(real, unit)
        scaled = Log(more)  bucket = Cast<to=7>(scaled)  found = Gather(table, bucket)
        bias = Transpose<perm=[2,0,1]>(found)
        raw0 = MatMul(q, kt)  scores0 = Add(raw0, bias)  p0 = Softmax(scores0)  q1 = MatMul(p0, v)
        raw = MatMul(q1, kt)  scores = Add(raw, bias)
    """
    layers = check(model(tmp_path, body + PLAIN), {"batch": 3, "sequence": 5})
    assert [*map(operators_of, layers[-3:])] == ["copy", "attention", "attention"]
    assert layers[-1].extras[0].strides[-2] == 1


@pytest.mark.parametrize("shown", ["raw", "scores", "p", "bad"])
def test_scores_that_are_used_elsewhere_stay_unfused(tmp_path, shown):
    body = SPELLINGS["rows of -inf give 0 after a guard"] + f" shown = Cast<to=1>({shown})"
    layers = check(model(tmp_path, body, "float y, float shown"), {"batch": 3, "sequence": 5})
    assert [layer.kind for layer in layers].count("matmul") == 2


@pytest.mark.parametrize(
    "body",
    [
        "scores = MatMul(q, kt)  p = Softmax<axis=2>(scores)  mixed = MatMul(p, v) " + JOIN,
        "raw = MatMul(q, kt)  scores = Transpose<perm=[0,1,3,2]>(raw) " + PLAIN,
        "raw = MatMul(q, kt)  scores = Where(kept, raw, minus_infinity) "
        + GUARDED.replace("zero", "unit"),
    ],
)
def test_what_only_resembles_attention_stays_unfused(tmp_path, body):
    layers = check(model(tmp_path, body), {"batch": 3, "sequence": 5})
    assert "attention" not in [layer.kind for layer in layers]


def test_a_decoder_copies_its_cache_once_and_its_groups_never(tmp_path):
    path = save(tmp_path / "llama.onnx", LLAMA, **CONSTANTS)
    compiled, session = compile_onnx(path, threads=2), session_of(path)
    floats = [layer.kind for layer in compiled.layers if layer.output.dtype == "float32"]
    assert sorted(floats) == ["attention", "concat", "concat", "rows", "rows"]
    for sequence, past in ((70, 0), (1, 70), (3, 1)):
        feed = feed_for(session, batch=3, sequence=sequence, past=past, total=sequence + past)
        for got, wanted in zip(compiled(feed), session.run(None, feed), strict=True):
            np.testing.assert_allclose(got, wanted, 1e-4, 1e-5)
