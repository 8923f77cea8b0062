"""A FastAPI service that embeds sentences with a compiled model, and computes no padding.

    python examples/hub_models.py sentences.txt       # writes the folder `encoder`
    uvicorn --app-dir examples embedding_service:app
    curl localhost:8000/embed --json '["A short one.", "And one that is a good deal longer."]'

Serving needs aiotune without its extras, FastAPI, uvicorn and tokenizers.
"""

from typing import Annotated

import numpy as np
from fastapi import Body, FastAPI
from tokenizers import Tokenizer

from aiotune import models

MAX_TEXTS, MAX_TOKENS = 64, 256

model = models.load("encoder/model.so")
tokenizer = Tokenizer.from_file("encoder/tokenizer.json")
tokenizer.enable_truncation(MAX_TOKENS)
tokenizer.enable_padding()
app = FastAPI()


# FastAPI runs a plain function in its threads, and one model serves them all at once.
@app.post("/embed")
def embed(texts: Annotated[list[str], Body(min_length=1, max_length=MAX_TEXTS)]):
    """For each text, the mean of its tokens' states, scaled to a length of 1."""
    encodings = tokenizer.encode_batch(texts)
    states, *_ = model(
        input_ids=np.int64([encoding.ids for encoding in encodings]),
        attention_mask=np.int64([encoding.attention_mask for encoding in encodings]),
        token_type_ids=np.int64([encoding.type_ids for encoding in encodings]),
    )
    sums = states.sum(axis=1)  # With skip_padding, the states of the padding are zero.
    return (sums / np.linalg.norm(sums, axis=1, keepdims=True)).tolist()
