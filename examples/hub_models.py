"""Fetches a sentence encoder, tunes it on your own text, and compiles it for every size.

    pip install ".[models]" huggingface_hub tokenizers
    python examples/hub_models.py sentences.txt --seconds 60

The file has a sentence on each line. The folder `encoder` gets the library and the tokenizer, which
is all that embedding_service.py and fastembed_session.py need.
"""

import argparse
import asyncio
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import aiotune as at
from aiotune import models

FILES = ["onnx/model.onnx", "tokenizer.json", "tokenizer_config.json"]
BATCH, MAX_TOKENS = 32, 256


def tokenize(tokenizer, texts):
    encodings = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.int64([encoding.ids for encoding in encodings]),
        "attention_mask": np.int64([encoding.attention_mask for encoding in encodings]),
        "token_type_ids": np.int64([encoding.type_ids for encoding in encodings]),
    }


async def build(folder, texts, seconds):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(MAX_TOKENS)
    tokenizer.enable_padding()
    # The samples tell the tuner which sizes come, and how often. The library runs any others too.
    starts = range(0, len(texts), BATCH)
    samples = [tokenize(tokenizer, texts[start : start + BATCH]) for start in starts]
    options = {"samples": samples, "skip_padding": True}
    source, records = folder / "onnx/model.onnx", None
    if seconds:
        tasks, records = await models.extract_tasks(source, **options), folder / "tuning"
        await at.tune(tasks, seconds=seconds, records=records)
    report = await models.compile_model(source, folder / "model.so", records=records, **options)
    print(f"{report.path}: {len(report.tuned)} tasks tuned, outputs within {report.error:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sentences", type=Path)
    parser.add_argument("--repository", default="Xenova/all-MiniLM-L6-v2")
    parser.add_argument("--folder", type=Path, default="encoder")
    parser.add_argument("--seconds", type=float, default=60, help="of tuning; 0 for the defaults")
    flags = parser.parse_args()
    for name in FILES:
        if not (flags.folder / name).exists():
            hf_hub_download(flags.repository, name, local_dir=flags.folder)
    lines = flags.sentences.read_text(encoding="utf-8").splitlines()
    asyncio.run(build(flags.folder, lines, flags.seconds))
