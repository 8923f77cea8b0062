"""The examples of compiled models run on small ones, and agree with ONNX Runtime."""

import asyncio
import json
import runpy
import sys
from pathlib import Path

import httpx
import numpy as np
import onnxruntime
import pytest
from tokenizers import Tokenizer, pre_tokenizers, processors
from tokenizers.models import WordLevel

from aiotune import models
from tests.models.small_transformers import small_decoder, small_encoder

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
TEXTS = ["the cat sat on the mat", "a dog", "", "the dog sat on a cat on a mat by the door"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", *sorted({word for text in TEXTS for word in text.split()})]


def run_example(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def write_tokenizer(folder):
    tokenizer = Tokenizer(WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", None, [("[CLS]", 2)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"model_max_length": 64, "pad_token": "[PAD]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """The folder that hub_models.py has compiled, and each text's embedding by ONNX Runtime."""
    folder = tmp_path_factory.mktemp("served") / "encoder"
    (folder / "onnx").mkdir(parents=True)
    tokenizer = write_tokenizer(folder)
    session = onnxruntime.InferenceSession(small_encoder(folder / "onnx/model.onnx", len(WORDS)))
    (folder / "sentences.txt").write_text("\n".join(TEXTS[:2]))
    run_example("hub_models.py", folder / "sentences.txt", "--folder", folder, "--seconds", 0)
    means = []
    for text in TEXTS:
        ids = np.int64([tokenizer.encode(text).ids])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        means.append(session.run(None, feed)[0][0].mean(axis=0))
    return folder, means / np.linalg.norm(means, axis=1, keepdims=True)


async def test_the_service_embeds_padded_batches_as_each_text_alone(encoder, monkeypatch):
    folder, expected = encoder
    monkeypatch.chdir(folder.parent)
    transport = httpx.ASGITransport(run_example("embedding_service.py")["app"])
    async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
        counts = range(1, len(TEXTS) + 1)
        replies = await asyncio.gather(*(client.post("/embed", json=TEXTS[:n]) for n in counts))
        assert (await client.post("/embed", json=[])).status_code == 422
    for count, reply in zip(counts, replies, strict=True):
        np.testing.assert_allclose(reply.json(), expected[:count], atol=1e-5)


def test_fastembed_runs_on_a_compiled_model(encoder, monkeypatch, capsys):
    folder, expected = encoder
    monkeypatch.chdir(folder.parent)
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", None)
    example = run_example("fastembed_session.py", *TEXTS)
    np.testing.assert_allclose(example["embeddings"], expected, atol=1e-5)
    assert f"1.00  {TEXTS[0]}" in capsys.readouterr().out


def test_generated_tokens_equal_those_of_onnx_runtime(tmp_path, capsys):
    tokenizer, source = write_tokenizer(tmp_path), small_decoder("decoder.onnx", len(WORDS))
    asyncio.run(models.compile_model(source, "decoder.so"))
    arguments = "decoder.so", tmp_path / "tokenizer.json", TEXTS[0], "--tokens", 30
    run_example("generate_text.py", *arguments)

    # The reference keeps no cache: it reads all of the tokens again for each new one.
    session, tokens = onnxruntime.InferenceSession(source), tokenizer.encode(TEXTS[0]).ids
    empty = np.zeros((1, 1, 0, 16), np.float32)
    for _ in range(30):
        ids = np.int64([tokens])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        feed |= {"position_ids": np.arange(ids.size)[None]}
        feed |= {"past_key_values.0.key": empty, "past_key_values.0.value": empty}
        tokens.append(int(session.run(["logits"], feed)[0][0, -1].argmax()))
    assert len(set(tokens[-30:])) > 3
    assert capsys.readouterr().out.strip() == tokenizer.decode(tokens)
