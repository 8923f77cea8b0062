"""Single TE and TIR functions, and the spaces generated for them."""

import pickle
from random import Random

import numpy as np
import pytest

import aiotune as at
from aiotune import models
from aiotune.measure.sampling import SamplingBudget
from aiotune.models.backend.tvm_import import tvm
from aiotune.models.tvm.tensor_harness import GpuHarness
from aiotune.search.strategies.evolutionary import EvolutionarySearch, SharedModel
from aiotune.tasks.workloads import members

te = tvm.te


def matmul(m=32, n=64, k=16):
    a, b = te.placeholder((m, k), name="a"), te.placeholder((k, n), name="b")
    r = te.reduce_axis((0, k), "k")
    return [a, b, te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[r, j], r), name="product")]


def space_of(tensors, **options):
    return models.TVMKernel(tensors, **options).search_space()()


async def test_te_tensors_are_tuned_with_generated_schedules():
    task = models.TVMKernel(matmul())
    result = (await at.tune(task, trials=8))["product"]
    assert task.flops == 2 * 32 * 64 * 16
    assert [trial.status for trial in result.trials] == ["ok"] * 8
    assert (np.prod(result.config["j"]), result.check) == (64, "reference")


def test_each_workload_has_its_own_tensors():
    task = models.TVMKernel(matmul, workloads=[{"m": 2}, {"m": 8}])
    small, large = members(task)
    assert (small.flops, large.flops) == (2 * 2 * 64 * 16, 2 * 8 * 64 * 16)
    assert small.plan().workload == {"m": 2}
    assert small.plan().fingerprint["source"] != large.plan().fingerprint["source"]
    with pytest.raises(at.InputError, match="fixed shapes"):
        models.TVMKernel(matmul(), workloads=[{"m": 2}])


async def test_workloads_are_tuned_checked_and_resumed_each_by_itself():
    task = models.TVMKernel(matmul, workloads=[{"m": 2}, {"m": 12}], threads=1)
    options = {"trials": 4, "records": "r", "confirm": False, "workers": 1}
    results = list((await at.tune(task, **options)).values())
    best = at.Best.load("r")
    for result, rows in zip(results, (2, 12), strict=True):
        assert {trial.status for trial in result.trials} == {"ok"} and result.check == "reference"
        assert np.prod(result.config["i"]) == rows
        assert best.get("product", {"m": rows}) == result.config
    events = []
    await at.tune(task, on_event=events.append, **options)
    assert not any(isinstance(event, at.TrialFinished) for event in events)


async def test_a_users_schedule_is_the_space_and_a_wrong_one_cannot_win():
    def schedule(sch):
        block = sch.get_sblock("product")
        _, j, _ = sch.get_loops(block)
        sch.split(j, sch.sample_perfect_tile(j, 2, max_innermost_factor=4))
        wrong = sch.copy()
        wrong.unsafe_set_dtype(wrong.cache_write(block, 0, "global"), 0, "float32")
        wrong.unsafe_set_dtype(block, 0, "float16")
        return [sch, wrong]

    task = models.TVMKernel(te.create_prim_func(matmul()), schedule=schedule, name="mine")
    result = (await at.tune(task, strategy="grid"))["mine"]
    working = [trial.config for trial in result.trials if trial.status == "ok"]
    working.sort(key=lambda config: config["j"])
    assert working == [{"sketch": 0, "j": [64 // inner, inner]} for inner in (4, 2, 1)]
    assert "wrong_answer" in {trial.status for trial in result.trials}


def test_a_users_rules_replace_the_targets():
    def rules():
        return [tvm.s_tir.meta_schedule.schedule_rule.MultiLevelTiling("SRS")]

    space = space_of(matmul(), rules=rules)
    config = space.to_config(space.sample(1, Random(0))[0])
    assert [len(config[axis]) for axis in "ij"] == [2, 2]
    assert "unroll" not in config


def test_points_survive_json_and_stand_for_distinct_programs():
    space = space_of(matmul())
    points = set(space.sample(30, Random(0)))
    points |= set(space.mutate(sorted(points), Random(0)))
    configs = [space.to_config(point) for point in points]
    assert {space.to_point(config) for config in configs} == points
    assert len({space.sketches.build(config).script() for config in configs}) == len(points) > 30
    assert space.to_point(configs[0] | {"sketch": 99}) is None


def test_a_small_space_is_exhausted_without_repeats():
    x = te.placeholder((64,), name="x")
    space = space_of([x, te.compute((64,), lambda i: x[i] + 1, name="plus")])
    search = EvolutionarySearch(space, Random(0), SharedModel(0))
    assert sorted(search.ask(100)) == sorted(space.walk()) != []
    assert search.ask(1) == []


def test_what_one_task_teaches_the_model_guides_anothers_first_trials():
    def unrolls(model):
        space = space_of(matmul(64, 32, 32))
        return [
            space.to_config(p)["unroll"] for p in EvolutionarySearch(space, Random(0), model).ask(8)
        ]

    model, teacher = SharedModel(0), space_of(matmul())
    points = teacher.sample(60, Random(0))
    # A world in which, against the prior, only code that is not unrolled is fast.
    losses = [1e-6 if teacher.to_config(point)["unroll"] == 0 else 1e-3 for point in points]
    EvolutionarySearch(teacher, Random(0), model).tell(list(zip(points, losses, strict=True)))
    assert unrolls(model).count(0) >= 7
    assert unrolls(SharedModel(0)).count(0) <= 3


def test_the_device_path_checks_what_comes_back_from_the_device(tmp_path):
    """With the CPU standing in for the device."""
    task = models.TVMKernel(matmul(), threads=1)
    builder = pickle.loads(task.plan().builder.pickled)
    builder.open()
    library = builder.build({"sketch": None}, [], str(tmp_path / "plain"))["artifact"]
    harness = GpuHarness(task.kernel, task.target, None, None)
    harness.open()
    harness.run_baseline({}, library)
    budget = SamplingBudget(at.Timing(repeat=2), None, 30)
    assert harness.measure({}, library, budget)["status"] == "ok"
    harness.download = lambda: None
    assert harness.measure({}, library, budget)["status"] == "wrong_answer"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: models.TVMKernel("matmul"), "takes a PrimFunc"),
        (lambda: models.TVMKernel(matmul(m=te.var("m"))), "fixed shapes"),
        (lambda: models.TVMKernel(matmul(), rules=[object()]), "lambda"),
        (
            lambda: space_of(matmul(), schedule=lambda sch: sch.get_sblock("no")),
            "schedule function",
        ),
    ],
)
def test_bad_kernels_are_explained(make, message):
    with pytest.raises(at.InputError, match=message):
        make()
