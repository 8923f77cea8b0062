"""Tunes a model with TVM's MetaSchedule for some seconds, and writes its library.

It gets TVM's own fused kernels and generated spaces. Its two blockers are worked round as in
aiotune: the ffi package is pinned, and only this CPU's intrinsics are imported.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

START = time.perf_counter()
POPULATION_PER_TRIAL = 8


def start_worker():
    from aiotune.models.tvm.compiler import load_intrinsics, tvm

    load_intrinsics(tvm.target.Target("llvm"))


def main(model, shapes, threads, seconds, round_trials, seed, output):
    os.environ["TVM_NUM_THREADS"] = str(threads)
    start_worker()
    import tvm
    from tvm.s_tir import meta_schedule as ms

    from aiotune.core import machine
    from aiotune.models.backend import targets
    from aiotune.models.tvm.compiler.pipeline import RelaxModel

    @tvm.ir.utils.derived_object
    class Clock(ms.measure_callback.PyMeasureCallback):
        """MetaSchedule has no time budget. This ends it after the round that passes ours."""

        def apply(self, *_):
            if time.perf_counter() - START >= seconds:
                raise RuntimeError("time is up")

    relax_model = RelaxModel(model, shapes, targets.resolve(None, threads), None)
    fused = relax_model.fused
    target = tvm.target.Target(relax_model.target.spec)
    tasks = ms.relax_integration.extract_tasks(fused, target)
    with tempfile.TemporaryDirectory() as folder:
        strategy = ms.search_strategy.EvolutionarySearch(
            population_size=POPULATION_PER_TRIAL * round_trials,
            init_min_unmeasured=round_trials * 2,
        )
        contexts, weights = ms.relax_integration.extracted_tasks_to_tune_contexts(
            tasks, folder, strategy=strategy, num_threads=machine.usable_cores(), seed=seed
        )
        database = ms.database.JSONDatabase(work_dir=folder)
        try:
            ms.tune_tasks(
                tasks=contexts,
                task_weights=weights,
                work_dir=folder,
                max_trials_global=10**6,
                num_trials_per_iter=round_trials,
                builder=ms.builder.LocalBuilder(initializer=start_worker),
                database=database,
                measure_callbacks=[*ms.measure_callback.MeasureCallback.create("default"), Clock()],
            )
        except RuntimeError as error:
            if "time is up" not in str(error):
                raise
        took = time.perf_counter() - START
        with target, database, tvm.transform.PassContext(opt_level=3):
            tuned = tvm.relax.transform.MetaScheduleApplyDatabase()(fused)
        relax_model.write_module(Path(output), tuned, ["cc"], {}, None)
        scheduled = sum(bool(f.attrs.get("tirx.is_scheduled")) for f in tuned.functions.values())
        facts = {"seconds": took, "trials": len(database), "scheduled": f"{scheduled}/{len(tasks)}"}
    print(json.dumps(facts))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
