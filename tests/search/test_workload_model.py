import math
from random import Random

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from aiotune.search.surrogate.workload_model import WorkloadModel, regrets

CONFIGS = [
    {"rows": r, "tile": [c, 2], "by": b} for r in range(2, 9) for c in (2, 4, 8) for b in "xy"
]


@pytest.fixture(autouse=True)
def one_thread():
    with threadpool_limits(1):
        yield


def cost(workload, config):
    padded = math.ceil(workload["m"] / config["rows"]) * (config["rows"] + 0.5)
    suits = (config["by"] == "x") == (workload["type"] == "f4")
    return padded * (1 + 1 / config["tile"][0]) * (1 if suits else 1.5)


@pytest.mark.parametrize("each", [6, 20])  # With 20, the process leaves results to the trees.
def test_it_predicts_unseen_workloads_from_remainders_and_names_whatever_their_scales(each):
    rng = Random(0)
    workloads = [{"m": m, "type": kind} for m in range(3, 40) for kind in ("f4", "f8")]
    rng.shuffle(workloads)
    rows = [
        (index, config, cost(workload, config) * 10.0 ** (index % 9))
        for index, workload in enumerate(workloads[:50])
        for config in rng.sample(CONFIGS, each)
    ]
    predicted = WorkloadModel(0).fit(workloads[:50], rows).predict(workloads[50:], CONFIGS)
    true = np.log([[cost(workload, config) for config in CONFIGS] for workload in workloads[50:]])
    true -= true.min(axis=1, keepdims=True)
    assert true[np.arange(len(true)), predicted.argmin(axis=1)].mean() < 0.01
    assert abs(predicted - true).mean() < 0.06


@pytest.mark.parametrize("losses", [[], [None], [1.0], [0.0, 0.0], [-1e308, 1e308, None, math.inf]])
@pytest.mark.parametrize("workload", [{}, {"m": 0}, {"m": 10**400}, {"m": {"a": [None, -1.5]}}])
def test_it_gives_finite_estimates_from_few_or_odd_results(losses, workload):
    rows = [(0, config, loss) for config, loss in zip(CONFIGS[::5], losses, strict=False)]
    model = WorkloadModel(0).fit([workload], rows)
    predicted = model.predict([workload, {"m": "new"}], [*CONFIGS[:2], {"rows": "new"}])
    assert predicted.shape == (2, 3)
    assert np.isfinite(predicted).all()
    assert model.predict([], CONFIGS).shape == (0, len(CONFIGS))
    assert model.predict([workload], []).shape == (1, 0)


def test_regret_is_a_log_ratio_where_there_is_one_and_else_keeps_the_order():
    groups, losses = np.repeat([0, 1, 2], 3), np.array([2, 4, np.nan, -8, -2, -4, 5, -1, 0])
    found = regrets(groups, losses)
    assert np.exp(found[:6]) == pytest.approx([1, 2, np.nan, 1, 4, 2], nan_ok=True)
    assert 0 == found[7] < found[8] < found[6]
