import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import aiotune as at
from aiotune.records import log
from tests.helpers import ROOT, aiotune, python

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    ("name", "trials"), [("matmul.py", 6), ("resnet18_convs.py", 33), ("numba_transpose.py", 2)]
)
def test_examples_tune_with_no_failure(name, trials):
    if "numba" in name:
        pytest.importorskip("numba")
    done = aiotune("tune", EXAMPLES / name, "--trials", trials, "--seed", 0, "--json")
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    for task in results:
        # However noisy the machine, the race must not crown a config that it showed to be slower.
        low, high = task["speedup_interval"]
        assert low * 0.999 <= task["speedup"] <= high * 1.001 and high >= 1, task
        assert task["speedup"] == pytest.approx(task["default_cost"] / task["cost"])
        assert task["check"] == "reference"
    records = [
        record for record in log.read(Path("tuning"), pytest.fail) if record.kind != "winner"
    ]
    assert [record.trial.status for record in records] == ["ok"] * trials


def test_the_python_example_runs_as_a_script():
    assert "the default's speed" in python(EXAMPLES / "nearest.py").stdout


async def test_the_matmul_is_right_for_sides_that_no_tile_divides():
    example = runpy.run_path(str(EXAMPLES / "matmul.py"))["tasks"][0]
    rng = np.random.default_rng(0)
    a, b = rng.random((37, 131), np.float32), rng.random((131, 203), np.float32)
    task = at.CKernel(
        EXAMPLES / "matmul.c",
        function="matmul",
        space=example.space,
        args=(at.out((37, 203), np.float32), a, b, 37, 203, 131, 3),
        reference=lambda a, b, *sizes: a @ b,
    )
    result = await at.tune(task, trials=16, strategy="random", seed=0, timing=at.Timing(repeat=1))
    assert [trial.error for trial in result["matmul"].trials] == [None] * 16


def test_the_matmul_for_many_shapes_is_right_at_every_edge():
    example = runpy.run_path(str(EXAMPLES / "matmul_shapes.py"))
    task = example["matmul_task"](example["random_shapes"](4, seed=0, largest=16))
    config = {"MR": 5, "NV": 4, "KC": 64, "NC": 128, "PACK_FROM": 16, "UNROLL": 2}
    matmul, rng = task.tuned(config), np.random.default_rng(0)
    shapes = [shape.values() for shape in example["random_shapes"](200, 1, 1, 300)]
    for m, n, k in [*shapes, (3, 5, 0), (0, 5, 3), (19, 300, 200)]:
        a, b = rng.random((m, k), np.float32), rng.random((k, n), np.float32)
        np.testing.assert_allclose(matmul(a, b, m, n, k), a @ b, rtol=1e-4)
