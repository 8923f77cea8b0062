"""Xenova/all-MiniLM-L6-v2 as it is published, on real sentences. Nothing is downloaded here."""

import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from tokenizers import Tokenizer

from aiotune import InputError, models

FOLDER = os.environ.get("AIOTUNE_MINILM")
TEXTS = [
    "Hello",
    "A tuner measures each candidate, and keeps the fastest one that gives the right answer.",
    "Sentences of different lengths are padded to the longest in their batch.",
]

pytestmark = [
    pytest.mark.skipif(not FOLDER, reason="AIOTUNE_MINILM names no folder"),
    pytest.mark.usefixtures("no_worker"),
]


def encode(texts):
    tokenizer = Tokenizer.from_file(str(Path(FOLDER, "tokenizer.json")))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(texts)
    ids, mask = (
        np.int64([getattr(row, name) for row in encoded]) for name in ("ids", "attention_mask")
    )
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}


async def test_the_float_file_stands_alone_and_skips_padding():
    path, feed = Path(FOLDER, "onnx/model.onnx"), encode(TEXTS)
    await models.compile_model(path, "m.so", skip_padding=True, standalone=True, threads=1)
    model = models.load("m.so")
    with pytest.raises(InputError, match="input_ids"):
        model(feed | {"input_ids": feed["input_ids"] + 30_000})
    with pytest.raises(InputError, match="too long"):
        model({name: np.ones((1, 513), np.int64) for name in feed})
    (wanted,) = onnxruntime.InferenceSession(path).run(None, feed)
    wanted *= feed["attention_mask"][..., None]
    np.testing.assert_allclose(model(feed)[0], wanted, atol=1e-4)


async def test_the_int8_file_runs_on_integer_kernels_and_passes_its_check():
    path = Path(FOLDER, "onnx/model_quantized.onnx")
    shapes = {name: array.shape for name, array in encode(TEXTS).items()}
    options = {"input_shapes": shapes, "samples": [encode(TEXTS)], "threads": 1}
    report = await models.compile_model(path, "m.so", standalone=True, **options)
    assert report.error < 1e-4
    assert {kind for name, kind in report.precision.items() if "dense" in name} == {"int8"}
