"""A whole Relax module: fusing it into kernels, scheduling those, and linking the library."""

import json
import shlex
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from aiotune.errors import InputError
from aiotune.models.codegen.kernels import describe, digest_of
from aiotune.models.facts import Kernel
from aiotune.models.runtime import LABEL_FUNCTION

# TVM's ready-made pipelines would legalise and fuse again, and so lose the schedules.
_LOWERING = (
    "ToNonDataflow",
    "RemovePurityChecking",
    "CallTIRRewrite",
    "StaticPlanBlockMemory",
    "LowerAllocTensor",
    "KillAfterLastUse",
    "LowerRuntimeBuiltin",
    "ComputePrimValue",
    "VMShapeLower",
    "AttachGlobalSymbol",
)


def fuse(module: Any, target: Any, layout: str | None) -> Any:
    """Lower every operator to TIR, fold constants, and fuse."""
    passes = [relax.transform.DecomposeOpsForInference(), relax.transform.CanonicalizeBindings()]
    if layout == "NHWC":
        passes.append(relax.transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "HWIO"]}))
    passes += [*relax.pipeline.library_dispatch_passes(target), relax.get_pipeline("zero")]
    # A reshape becomes a view, which costs nothing and so is no task.
    passes += [relax.transform.RewriteDataflowReshape(), relax.transform.DeadCodeElimination()]
    try:
        with target, tvm.transform.PassContext(opt_level=3):
            return tvm.transform.Sequential(passes)(module)
    except Exception as error:
        raise InputError(f"TVM cannot lower it: {str(error).strip()[-600:]}") from None


def kernels_of(module: Any) -> list[Kernel]:
    """The distinct kernels that can be scheduled, each with the count of its calls."""
    calls: Counter[str] = Counter()
    call_tir = tvm.ir.Op.get("relax.call_tir")

    def count(expression: Any) -> None:
        if isinstance(expression, tvm.ir.Call) and expression.op.same_as(call_tir):
            calls[expression.args[0].name_hint] += 1

    relax.analysis.post_order_visit(module["main"], count)
    names: dict[str, list[str]] = {}
    for name in calls:
        names.setdefault(digest_of(module[name]), []).append(name)
    kernels = (
        describe(module[alike[0]], alike[0], sum(calls[name] for name in alike))
        for alike in names.values()
    )
    return [kernel for kernel in kernels if kernel is not None]


def with_schedules(module: Any, scheduled: Callable[[str], Any]) -> Any:
    """A copy in which each kernel is replaced by `scheduled(digest)`, unless that is None."""
    module = module.clone()
    for name, function in list(module.functions_items()):
        if isinstance(function, tirx.PrimFunc) and (better := scheduled(digest_of(function))):
            better = better["main"].without_attr("global_symbol")
            module[name] = better.with_attr("tirx.is_scheduled", True)
    return module


def export(
    module: Any, target: Any, label: dict[str, Any], linker: Sequence[str], path: str
) -> None:
    """Write the library. `label` says how to call it, and travels inside as a constant."""
    builder = relax.BlockBuilder(module.clone())
    with builder.function(LABEL_FUNCTION, []):
        builder.emit_func_output(relax.const(np.frombuffer(json.dumps(label).encode(), np.uint8)))
    passes = [getattr(relax.transform, name)() for name in _LOWERING]
    if "gpu" in target.keys:
        passes.insert(0, tvm.s_tir.transform.DefaultGPUSchedule())
    with target, tvm.transform.PassContext(opt_level=3):
        pipeline = tvm.transform.Sequential(passes)
        link(relax.build(builder.get(), target, relax_pipeline=pipeline), linker, path)


def link(built: Any, linker: Sequence[str], path: str) -> None:
    def run_linker(output: str, objects: list[str], **_: Any) -> None:
        command = [*linker, "-shared", "-fPIC", *objects, "-lm", "-o", output]
        if sys.platform == "darwin":
            command += ["-undefined", "dynamic_lookup"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode != 0:
            raise InputError(
                f"{shlex.join(linker)} cannot link it. For another architecture, give a "
                f"cross-compiler (--cross-compiler, or compiler=).\n{done.stderr[-600:]}"
            )

    built.export_library(path, fcompile=run_linker)
