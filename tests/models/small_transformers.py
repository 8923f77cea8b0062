"""An encoder and a decoder of one block each, with open sizes and the names that Optimum gives."""

import numpy as np

from tests.models.onnx_models import save

WIDTH, HEAD_WIDTH, POSITIONS = 32, 16, 256
CONSTANTS = {
    "heads": np.int64([0, 0, -1, HEAD_WIDTH]),
    "rows": np.int64([0, 0, WIDTH]),
    "middle": np.int64([1, 2]),
    "gain": np.ones(WIDTH, np.float32),
    "scale": np.float32(HEAD_WIDTH**-0.5),
    "zero": np.float32(0),
    "lowest": np.finfo(np.float32).min,
}
ATTENTION = """
    padding = Cast<to=9>(attention_mask)
    kept = Unsqueeze(padding, middle)
    x = LayerNormalization(embedded, gain)
    q1 = MatMul(x, query)  q2 = Reshape(q1, heads)  q = Transpose<perm=[0,2,1,3]>(q2)
    k1 = MatMul(x, key)    k2 = Reshape(k1, heads)  k = Transpose<perm=[0,2,1,3]>(k2)
    v1 = MatMul(x, value)  v2 = Reshape(v1, heads)  v = Transpose<perm=[0,2,1,3]>(v2)
    {between}
    columns = Transpose<perm=[0,1,3,2]>({keys})
    products = MatMul(q, columns)
    scaled = Mul(products, scale)
    bias = Where({visible}, zero, lowest)
    scores = Add(scaled, bias)
    shares = Softmax(scores)
    mixed = MatMul(shares, {values})
    by_token = Transpose<perm=[0,2,1,3]>(mixed)
    merged = Reshape(by_token, rows)
    projected = MatMul(merged, output)
    summed = Add(x, projected)
    states = LayerNormalization(summed, gain)
"""


def weights(vocabulary, key_width):
    shapes = {"words": (vocabulary, WIDTH), "places": (POSITIONS, WIDTH)}
    shapes |= dict.fromkeys(("query", "output"), (WIDTH, WIDTH))
    return CONSTANTS | shapes | dict.fromkeys(("key", "value"), (WIDTH, key_width))


def small_encoder(path, vocabulary):
    text = f"""(
        int64[batch,sequence] input_ids,
        int64[batch,sequence] attention_mask,
        int64[batch,sequence] token_type_ids
    ) => (float[batch,sequence,{WIDTH}] states) {{
        length = Shape<start=1>(input_ids)
        place = Slice(places, first, length, first)
        word = Gather(words, input_ids)
        kind = Gather(kinds, token_type_ids)
        typed = Add(word, kind)
        embedded = Add(typed, place)
        {ATTENTION.format(between="", keys="k", values="v", visible="kept")}
    }}"""
    return save(path, text, first=np.int64([0]), kinds=(2, WIDTH), **weights(vocabulary, WIDTH))


def small_decoder(path, vocabulary):
    """Its two heads share one head of keys and values."""
    past_key, past_value = '"past_key_values.0.key"', '"past_key_values.0.value"'
    keys, values = '"present.0.key"', '"present.0.value"'
    between = f"""
        {keys} = Concat<axis=2>({past_key}, k)
        {values} = Concat<axis=2>({past_value}, v)
        mask_shape = Shape(attention_mask)
        total = Gather(mask_shape, step)
        key_places = Range(first, total, step)
        query_places = Unsqueeze(position_ids, outer)
        earlier = LessOrEqual(key_places, query_places)
        visible = And(earlier, kept)
    """
    text = f"""(
        int64[batch,sequence] input_ids,
        int64[batch,total] attention_mask,
        int64[batch,sequence] position_ids,
        float[batch,1,past,{HEAD_WIDTH}] {past_key},
        float[batch,1,past,{HEAD_WIDTH}] {past_value}
    ) => (
        float[batch,sequence,{vocabulary}] logits,
        float[batch,1,total,{HEAD_WIDTH}] {keys},
        float[batch,1,total,{HEAD_WIDTH}] {values}
    ) {{
        word = Gather(words, input_ids)
        place = Gather(places, position_ids)
        embedded = Add(word, place)
        {ATTENTION.format(between=between, keys=keys, values=values, visible="visible")}
        logits = MatMul(states, head)
    }}"""
    numbers = {"first": np.int64(0), "step": np.int64(1), "outer": np.int64([1, 3])}
    return save(path, text, head=(WIDTH, vocabulary), **numbers, **weights(vocabulary, HEAD_WIDTH))
