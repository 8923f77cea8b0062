"""Greedy text generation with a cache of keys and values, from one library for every length.

    python benchmarks/zoo.py smollm2       # or any decoder with the names that Optimum gives
    aiotune compile hub-models/smollm2/model.onnx -o smollm2.so
    python examples/generate_text.py smollm2.so hub-models/smollm2/tokenizer.json "The moon is"

`generate` takes an onnxruntime.InferenceSession just as well.
"""

import argparse

import numpy as np
from tokenizers import Tokenizer

from aiotune import models


def generate(model, prompt, count):
    """Yield the `count` tokens that follow those of the prompt."""
    shapes = {value.name: value.shape for value in model.get_inputs()}
    cache = {
        name: np.zeros((1, shape[1], 0, shape[3]), np.float32)
        for name, shape in shapes.items()
        if name.startswith("past_key_values")
    }
    present = [name.replace("past_key_values", "present") for name in cache]
    tokens, past = prompt, 0
    for _ in range(count):
        total = past + len(tokens)
        feed = {"input_ids": np.int64([tokens]), "attention_mask": np.ones((1, total), np.int64)}
        if "position_ids" in shapes:
            feed["position_ids"] = np.arange(past, total, dtype=np.int64)[None]
        logits, *arrays = model.run(["logits", *present], feed | cache)
        cache = dict(zip(cache, arrays, strict=True))  # The model reads these where they lie.
        tokens, past = [int(logits[0, -1].argmax())], total
        yield tokens[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("library")
    parser.add_argument("tokenizer", help="a tokenizer.json")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=40)
    flags = parser.parse_args()
    tokenizer = Tokenizer.from_file(flags.tokenizer)
    prompt = tokenizer.encode(flags.prompt).ids
    print(tokenizer.decode([*prompt, *generate(models.load(flags.library), prompt, flags.tokens)]))
