"""Runs fastembed, which is written for ONNX Runtime, on a compiled model.

    python examples/hub_models.py sentences.txt       # writes the folder `encoder`
    pip install fastembed
    python examples/fastembed_session.py "A cat sat." "A kitten rested." "Rates rose again."

A loaded model has an InferenceSession's methods, so it can be put wherever a library keeps one.
"""

import sys

import numpy as np
from fastembed import TextEmbedding

from aiotune import models


def compiled_embedder(folder):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    embedder = TextEmbedding(name, specific_model_path=folder, lazy_load=True)
    embedder.token_count("")  # This loads its tokenizer, and opens no session.
    embedder.model.model = models.load(f"{folder}/model.so")  # In place of its session.
    return embedder


if __name__ == "__main__":
    texts = sys.argv[1:]
    embeddings = np.array([*compiled_embedder("encoder").embed(texts)])
    for text, similarity in zip(texts, embeddings @ embeddings[0], strict=True):
        print(f"{similarity:5.2f}  {text}")
