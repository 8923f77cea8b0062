"""TVM itself writes the database that is imported, and reads the one that is exported."""

import json
from pathlib import Path

import numpy as np
import pytest

import aiotune as at
from aiotune import models
from aiotune.models.tvm.compiler import load_intrinsics, tvm
from tests.helpers import aiotune
from tests.models.onnx_models import assert_matches_onnxruntime, save

pytestmark = pytest.mark.usefixtures("no_worker")


def lower_as_a_user_of_tvm():
    """With nothing of ours but the quick import."""
    import onnx
    from tvm import relax
    from tvm.relax.frontend.onnx import from_onnx
    from tvm.s_tir import meta_schedule as ms

    target = tvm.target.Target({"kind": "llvm", "num-cores": 1})
    load_intrinsics(target)
    with target, tvm.transform.PassContext(opt_level=3):
        module = relax.transform.DecomposeOpsForInference()(from_onnx(onnx.load("m.onnx")))
        module = relax.get_pipeline("zero")(relax.transform.CanonicalizeBindings()(module))
    return target, module, ms.relax_integration.extract_tasks(module, target)


def write_with_tvm(target, module, tasks):
    from tvm.s_tir import meta_schedule as ms

    database = ms.database.JSONDatabase(work_dir="theirs")
    for task in tasks:
        kernel = task.dispatched[0]
        context = ms.TuneContext(kernel, target=target, space_generator="post-order-apply")
        workload = database.commit_workload(kernel)
        for seed, seconds in enumerate([3e-3, 1e-3, 1e10], 1):
            schedule = tvm.s_tir.Schedule(kernel, seed=seed)
            steps = context.generate_design_space()[0].trace.simplified(True).insts
            tvm.s_tir.schedule.Trace(steps, {}).apply_to_schedule(schedule, True)
            schedule.enter_postproc()
            assert all(step.apply(schedule) for step in context.space_generator.postprocs)
            arguments = ms.arg_info.ArgInfo.from_prim_func(kernel["main"])
            record = schedule.trace, workload, [seconds], target, arguments
            database.commit_tuning_record(ms.database.TuningRecord(*record))


def read_with_tvm(target, module, tasks):
    from tvm import relax
    from tvm.s_tir import meta_schedule as ms

    database = ms.database.JSONDatabase(work_dir="ours")
    with target, database, tvm.transform.PassContext(opt_level=3):
        tuned = relax.transform.MetaScheduleApplyDatabase()(module)
    tvm.compile(tuned, target)
    tops = [database.query_tuning_record(task.dispatched[0], target, "") for task in tasks]
    scheduled = sum(bool(f.attrs.get("tirx.is_scheduled")) for f in tuned.functions.values())
    return [len(database), scheduled, sorted(float(top.run_secs[0]) for top in tops)]


async def test_a_database_is_compiled_guides_a_search_and_is_written_again(caplog):
    text = """(float[16,40] x) => (float[16,32] y) {
        product = Gemm(x, w, b)
        y = Softmax(product)
    }"""
    path = save("m.onnx", text, w=(40, 32), b=(32,))
    Path("theirs").mkdir()
    write_with_tvm(*(lowered := lower_as_a_user_of_tvm()))
    done = aiotune("import", "theirs", "--records", "r", "--json")
    (report,) = json.loads(done.stdout)
    assert (report["tasks"], report["added"], report["failed"], done.stderr) == (2, 6, 2, "")

    options = {"threads": 1, "templates": False}
    compiled = await models.compile_model(path, "m.so", records="r", **options)
    assert not compiled.untuned and compiled.estimated_latency == pytest.approx(2e-3)
    inputs = {"x": np.random.default_rng(0).standard_normal((16, 40), np.float32)}
    assert_matches_onnxruntime(path, inputs, models.load("m.so")(**inputs))
    assert "--no-templates" not in caplog.text
    await models.compile_model(path, "templates.so", records="r", threads=1)
    assert "compile with --no-templates" in caplog.text

    product, _softmax = await models.extract_tasks(path, **options)
    (result,) = (await at.tune(product, trials=1, records="r", confirm=False, workers=1)).values()
    tiles = [value for value in result.config.values() if isinstance(value, list)]
    decisions = compiled.configs[product.name]["trace"][1]
    theirs = [value for _, value in decisions if isinstance(value, list)]
    assert tiles == theirs

    done = aiotune("export", "r", "-o", "ours", "--model", path, "--threads", 1)
    assert "3 trials of 2 tasks" in done.stdout and "that failed: 2" in done.stderr
    assert read_with_tvm(*lowered) == [3, 2, pytest.approx(sorted([result.cost, 1e-3]))]
