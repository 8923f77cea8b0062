"""Compiles a small model in this process, with no worker and no check."""

import os
import random
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from aiotune import models
from aiotune.models.backend import targets
from aiotune.models.tuning.describe_layer import operators_of
from aiotune.models.tuning.lowered_model import LoweredModel


@dataclass
class Compiled:
    lowered: LoweredModel
    path: Path
    model: models.Model | None

    def __call__(self, feed=None, /, **named):
        return self.model(feed, **named)

    def __del__(self):
        shutil.rmtree(self.path.parent, ignore_errors=True)

    @property
    def program(self):
        return self.lowered.program

    @property
    def layers(self):
        return [call.layer for call in self.lowered.calls]

    @property
    def kinds(self):
        return sorted(map(operators_of, self.layers))

    @property
    def fallback(self):
        return self.lowered.fallback


def compile_onnx(model, input_shapes=None, **options):
    """`model` is a path or a `ModelProto`."""
    from aiotune.models.importers.model import read_model

    with tempfile.TemporaryDirectory() as folder:
        if not isinstance(model, str | os.PathLike):
            Path(folder, "model.onnx").write_bytes(model.SerializeToString())
            model = Path(folder, "model.onnx")
        graph = read_model(Path(model).absolute(), input_shapes or {}).graph
        return compile_graph(graph, **options)


def compile_graph(graph, *, target=None, threads=1, seed=None, linker=("cc",), **options):
    """Every layer gets its default configs; or, with a `seed`, one config drawn at random."""
    resolved = targets.resolve(target, threads)
    lowered = LoweredModel(graph, resolved, **options)
    choice = lowered.defaults() if seed is None else random_choice(lowered, random.Random(seed))
    compiled = Compiled(lowered, Path(tempfile.mkdtemp(), "model.so"), None)
    lowered.write(compiled.path, [choice], list(linker), {})
    if resolved.unsupported_reason is None:
        compiled.model = models.load(compiled.path)
    return compiled


def random_choice(lowered, rng):
    choice = {}
    for digest, layer in lowered.layers.items():
        configs = [config for _, config in layer.algorithms.estimates()]
        algorithm = rng.choice(sorted({config["algorithm"] for config in configs}))
        config = rng.choice([config for config in configs if config["algorithm"] == algorithm])
        choice |= {sized.key: config for sized in layer.tuned}
        lowered.layers[digest] = type(layer)(layer.tuned)  # The drawn config runs at every size.
    return choice
