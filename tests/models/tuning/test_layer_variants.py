"""From records to a layer's configs: one packing, a variant for each size, and close rivals."""

import numpy as np
import pytest

import aiotune as at
from aiotune import models
from aiotune.core.jsonvalue import canonical
from aiotune.models.tuning.ranked_trials import RankedTrials
from aiotune.models.tuning.samples import as_samples
from aiotune.runners.local.builds import BuildPool
from tests.models.compiling import compile_onnx
from tests.models.made_records import configs_of, record
from tests.models.onnx_models import assert_matches_onnxruntime, save

pytestmark = pytest.mark.usefixtures("no_worker")


def dense(rows="rows", activation="Relu"):
    text = f"""(float[{rows},96] x) => (float[{rows},192] y) {{
        p = MatMul(x, w)  y = {activation}(p)
    }}"""
    return save(f"{rows}{activation}.onnx", text, w=(96, 192))


def feeds(*row_counts):
    return [
        {"x": np.random.default_rng(0).standard_normal((n, 96), np.float32)} for n in row_counts
    ]


@pytest.fixture
def no_comparison(monkeypatch):
    monkeypatch.setattr("aiotune.models.tuning.model_builder._MAX_COMPARING_SECONDS", 0)


async def small_and_large(options):
    """The tasks, and a config for each at each of two widths of packing."""
    tasks = sorted(await models.extract_tasks(dense(), **options), key=lambda task: task.flops)
    widths = set.intersection(*({config["vectors"] for config in configs_of(t)} for t in tasks))
    configs = ({t: configs_of(t, vectors=v)[0] for t in tasks} for v in sorted(widths)[:2])
    return *tasks, *configs


async def test_the_packing_with_the_best_weighted_total_serves_every_size(no_comparison):
    options = {"samples": feeds(*[8] * 20, 200), "threads": 1}
    small, large, narrow, wide = await small_and_large(options)
    record(small, (narrow[small], 10e-6), (wide[small], 10.1e-6))
    record(large, (wide[large], 100e-6), (narrow[large], 200e-6))
    report = await models.compile_model(path := dense(), "m.so", records="r", **options)
    assert report.configs == {small.name: wide[small], large.name: wide[large]}
    assert report.estimated_latency >= small.weight * 10.1e-6 + large.weight * 100e-6
    model = models.load("m.so")
    for feed, task in zip(feeds(9, 170), (small, large), strict=True):
        assert [name for name, _ in model.profile(feed)] == [task.name]
        assert_matches_onnxruntime(path, feed, model(feed))


async def test_an_estimate_fills_the_gap_where_a_packing_was_not_measured(no_comparison):
    options = {"samples": feeds(*[8] * 20, 200), "threads": 1}
    small, large, narrow, wide = await small_and_large(options)
    record(small, (narrow[small], 1e-9))
    record(large, (wide[large], 1e-3))
    report = await models.compile_model(dense(), "m.so", records="r", check=False, **options)
    assert report.configs[large.name] == wide[large]
    assert report.configs[small.name]["vectors"] == wide[large]["vectors"]
    assert report.estimated_latency == pytest.approx(large.weight * 1e-3, rel=1e-3)


@pytest.mark.parametrize("tuned", [{}, {"rows": 60}, {"rows": 60, "activation": "Tanh"}])
async def test_an_open_layer_borrows_from_other_sizes_and_from_like_layers(tuned, no_comparison):
    (other,) = await models.extract_tasks(dense(**tuned), samples=feeds(60), threads=1)
    rivals = configs_of(other, prefetch=False, passes=1, parts=1, vectors=other.default["vectors"])
    winner = max(c for c in {c["rows"] for c in rivals} if c < other.default["rows"])
    record(other, (next(config for config in rivals if config["rows"] == winner), 1e-5))
    options = {"samples": feeds(120), "threads": 1}
    report = await models.compile_model(dense(), "m.so", records="r", **options)
    assert report.tuned == ["dense_relu 120x96>120x192"]
    assert report.configs[report.tuned[0]]["rows"] == winner
    assert report.estimated_latency is None


def test_sizes_far_from_the_samples_get_variants_of_their_own():
    """One row is too little work for two threads."""
    text = "(float[rows,96] x) => (float[rows,96] y) { y = Erf(x) }"
    compiled = compile_onnx(path := save("m.onnx", text), samples=as_samples(feeds(900)), threads=2)
    (layer,) = compiled.lowered.layers.values()
    variants = sorted(layer.variants(layer.defaults()), key=lambda pair: pair[0].extents)
    assert [variants[at][1]["parallel"] for at in (0, -1)] == [False, True]
    for feed in feeds(1, 2, 33):
        assert_matches_onnxruntime(path, feed, compiled(feed))
    assert compiled.model.profile(*feeds(1))[0][0] == "erf 96>96 (estimated)"


async def test_a_config_is_built_once_for_all_the_sizes_of_a_layer(monkeypatch):
    built, build = [], BuildPool.build

    def counted(pool, name, builder, request, *others):
        built.append(canonical(request.config))
        return build(pool, name, builder, request, *others)

    monkeypatch.setattr(BuildPool, "build", counted)
    tasks = await models.extract_tasks(dense(), samples=feeds(*[48] * 5, 240), threads=1)
    for task in tasks:
        task.default = tasks[0].default
    result = await at.tune(tasks, trials=2, confirm=False)
    assert [[trial.checked for trial in found.trials] for found in result.values()] == [[True]] * 2
    assert built == [canonical(tasks[0].default)]


async def test_a_winner_that_is_slow_in_the_whole_model_is_replaced():
    (task,) = await models.extract_tasks(path := dense(240), threads=1)
    latency_bound = task.default | {"rows": 1, "vectors": 1}
    record(task, (latency_bound, 0.95e-4), (task.default, 1e-4))
    report = await models.compile_model(path, "m.so", records="r", threads=1)
    assert report.configs == {task.name: task.default}
    assert report.latency > 0
    assert report.estimated_latency >= 1e-4


def test_close_configs_and_rival_algorithms_enter_end_to_end_selection():
    costs = [("a", 1.0), ("a", 1.1), ("b", 1.3), ("a", 1.2), ("b", 1.35), ("c", 1.5)]
    trials = [at.Trial({"algorithm": name, "n": cost}, "ok", cost) for name, cost in costs]
    assert [config["n"] for config in RankedTrials(trials).candidates()] == [1.0, 1.3, 1.1]
