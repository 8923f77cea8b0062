"""Random graphs through the whole compiler, with random configs and CPUs, against ONNX Runtime.

AIOTUNE_FUZZ_SEEDS=500 runs more seeds, and AIOTUNE_FUZZ_SEEDS=500:1000 that range of them.
"""

import os
import platform
import random

import numpy as np
import onnx
import pytest

from aiotune import InputError
from aiotune.models.backend import targets
from tests.models.compiling import compile_onnx
from tests.models.kernels.layer_checks import guarded
from tests.models.random_graphs import RandomGraph

SEEDS = range(*map(int, os.environ.get("AIOTUNE_FUZZ_SEEDS", "16").split(":")))
OLDER_CPUS = ["haswell", "x86-64-v2"] if platform.machine() == "x86_64" else []


def compile_at_random(model, seed):
    rng = random.Random(seed)
    target = rng.choice([None, *OLDER_CPUS])
    if targets.resolve(target, 1).unsupported_reason is not None:
        target = None
    configs = seed if rng.random() < 0.7 else None
    return compile_onnx(model, target=target, threads=rng.randint(1, 3), seed=configs)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph(seed):
    graph = RandomGraph(seed)
    compiled = compile_at_random(model := graph.model(), seed)
    for run, feed, expected in graph.runs():
        label = f"{[x.shape for x in feed.values()]} in\n{onnx.printer.to_text(model)[:4000]}"
        try:
            outputs = compiled(
                {name: guarded(x, at_end=run % 2 == 0).reshape(x.shape) for name, x in feed.items()}
            )
        except InputError:
            if graph.has_empty_value(run):  # ONNX leaves much undefined there, such as a mean.
                continue
            raise
        for got, wanted in zip(outputs, expected, strict=True):
            tolerance = 1e-3 * np.abs(wanted).max(initial=1) if wanted.dtype.kind == "f" else 0
            np.testing.assert_allclose(got, wanted, 0, tolerance, err_msg=label, strict=True)
