"""Inputs for the zoo's models: real English and real photographs, which installed packages hold."""

import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

MAX_TOKENS = 128
SAMPLE_RATE = 16000


def passages():
    """The paragraphs of prose in Python's language reference, in a seeded order."""
    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    prose = (" ".join(block.split()) for block in blocks if re.match(r"[A-Z][a-z]* ", block))
    unique = [text for text in dict.fromkeys(prose) if text.endswith(".")]
    return [unique[index] for index in np.random.default_rng(0).permutation(len(unique))]


def sentences(count):
    """The first one or two sentences of each passage: about 40 of BERT's tokens, on average."""
    split = (re.split(r"(?<=\.) (?=[A-Z])", text) for text in passages()[:count])
    return [" ".join(parts[: 1 + number % 2]) for number, parts in enumerate(split)]


def tokenizer(repository):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    loaded = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    loaded.no_padding()
    loaded.no_truncation()
    return loaded


def sentence_feeds(repository, names, count=256):
    """One feed for each sentence, with no padding."""
    encoder = tokenizer(repository)
    encoder.enable_truncation(MAX_TOKENS)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return [
        {name: np.int64([getattr(encoding, fields[name])]) for name in names}
        for encoding in encoder.encode_batch(sentences(count))
    ]


def running_text(repository, length):
    """That many tokens of prose, as a batch of one."""
    return np.int64([tokenizer(repository).encode("\n\n".join(passages())).ids[:length]])


def photographs(sizes):
    """For each height and width, a seeded crop of a photograph, normalised as for ImageNet."""
    import matplotlib.cbook
    import sklearn.datasets
    from PIL import Image

    files = sorted(Path(sklearn.datasets.__file__).with_name("images").glob("*.jpg"))
    files.append(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    rng, images = np.random.default_rng(0), []
    for number, (height, width) in enumerate(sizes):
        with Image.open(files[number % len(files)]) as photograph:
            extent = np.array(photograph.size) * rng.uniform(0.5, 1)
            corner = (photograph.size - extent) * rng.random(2)
            crop = photograph.resize((width, height), box=(*corner, *(corner + extent)))
        pixels = (np.asarray(crop) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        images.append(np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32))
    return images


def sound(seconds):
    """A synthetic vowel of wandering pitch and loudness. No installed package holds speech."""
    time = np.arange(int(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(2.3 * time)) / SAMPLE_RATE
    wave = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 20))
    wave = wave * np.sin(7 * time) ** 2 + np.random.default_rng(0).normal(0, 0.02, time.size)
    return np.float32(wave / wave.std())
