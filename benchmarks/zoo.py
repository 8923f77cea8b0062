"""Makes the real models that the benchmarks time, as NAME/model.onnx beside NAME/samples/*.npz.

A model is made once, by its recipe in zoo_exports.py. The recipes need more than the bench group:

    pip install torch transformers scikit-learn onnxruntime-genai
"""

import argparse
import functools
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

# ONNX Runtime would start a reporting thread when imported, here and in the workers.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@dataclass(frozen=True)
class Model:
    folder: Path

    @property
    def name(self):
        return self.folder.name

    @property
    def path(self):
        return self.folder / "model.onnx"

    @functools.cached_property
    def samples(self):
        feeds = []
        for file in sorted(self.folder.glob("samples/*.npz")):
            with np.load(file) as arrays:
                feeds.append(dict(arrays))
        return feeds

    @property
    def largest_sample(self):
        return max(self.samples, key=lambda feed: sum(array.size for array in feed.values()))


def shapes_of(feed):
    return {name: list(array.shape) for name, array in feed.items()}


def add_flag(parser):
    default = os.environ.get("AIOTUNE_ZOO", "hub-models")
    parser.add_argument("--zoo", type=Path, default=default, help="the models' folder, AIOTUNE_ZOO")


def fetch(name, zoo):
    """The model in `zoo/name`, which may be a user's own. A missing one is made by its recipe."""
    model = Model(Path(zoo, name).resolve())
    if not (model.folder / "samples").is_dir():
        # Another process makes it, so that PyTorch's threads and memory stay out of the timings.
        subprocess.run(
            [sys.executable, __file__, name, "--zoo", zoo], check=True, stdout=sys.stderr
        )
    return model


def make(name, zoo):
    model = Model(zoo / name)
    if (model.folder / "samples").is_dir():
        return model
    from zoo_exports import QUANTISED, RECIPES

    if name in QUANTISED:
        quantise, source = QUANTISED[name]
        recipe = functools.partial(quantise, make(source, zoo))
    elif name in RECIPES:
        recipe = RECIPES[name]
    else:
        sys.exit(f"{model.folder} has no samples, and the recipes are {[*RECIPES, *QUANTISED]}.")
    # The samples get their name last, so an interrupted recipe is run again.
    unfinished = model.folder / "unfinished"
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    for number, feed in enumerate(recipe(model.path)):
        np.savez(unfinished / f"{number:03}.npz", **feed)
    unfinished.rename(model.folder / "samples")
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+")
    add_flag(parser)
    flags = parser.parse_args()
    for name in flags.names:
        model = make(name, flags.zoo)
        megabytes = model.path.stat().st_size / 1e6
        print(f"{model.path}: {megabytes:.0f} MB, {len(model.samples)} samples", flush=True)


if __name__ == "__main__":
    main()
