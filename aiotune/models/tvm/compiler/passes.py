"""A whole Relax module: fusing it into kernels, scheduling those, and linking the library."""

import contextlib
import shlex
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from aiotune.core.errors import InputError
from aiotune.core.excerpt import shorten
from aiotune.models.backend import cuda_runtime
from aiotune.models.tvm.compiler.constants import fold_constants
from aiotune.models.tvm.compiler.prim_func import describe, digest_of, launches_threads
from aiotune.models.types import Kernel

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
_THREADS = 256  # In a block, for a copy that is not worth tuning.
_device_modules: list[Any] = []
"""Modules that are never freed, as that would make a context on a GPU that no build has locked."""


def simplify(module: Any, target: Any) -> Any:
    """Break up compound operators, and work out all that is constant."""
    steps = relax.transform
    passes = [steps.ConvertToDataflow(1)]  # The importer makes no such block if there is an If.
    passes += [steps.DecomposeOpsForInference(), steps.CanonicalizeBindings()]
    module = _run(passes, module, target)
    passes = [steps.FoldConstant(), steps.CanonicalizeBindings(), steps.DeadCodeElimination()]
    return _run(passes, fold_constants(module), target)


def fuse(module: Any, target: Any, layout: str | None) -> Any:
    """Lower every operator to TIR, and fuse."""
    passes = []
    if layout == "NHWC":
        passes.append(relax.transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "HWIO"]}))
    passes += [*relax.pipeline.library_dispatch_passes(target), relax.get_pipeline("zero")]
    # A reshape becomes a view, which costs nothing and so is no task.
    passes += [relax.transform.RewriteDataflowReshape(), relax.transform.DeadCodeElimination()]
    return _run(passes, module, target)


def _run(passes: list[Any], module: Any, target: Any) -> Any:
    try:
        with target, tvm.transform.PassContext(opt_level=3):
            return tvm.transform.Sequential(passes)(module)
    except Exception as error:
        raise InputError(f"TVM cannot lower it: {shorten(str(error).strip(), 1000)}") from None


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


def with_schedules(module: Any, schedules: Mapping[str, Any]) -> Any:
    """A copy in which each kernel is replaced by the module that its digest has, if any."""
    module = module.clone()
    for name, function in list(module.functions_items()):
        if isinstance(function, tirx.PrimFunc) and (better := schedules.get(digest_of(function))):
            better = better["main"].without_attr("global_symbol")
            module[name] = better.with_attr("tirx.is_scheduled", True)
    return module


def build(module: Any, target: Any) -> Any:
    """An executable for TVM's virtual machine."""
    passes = [getattr(relax.transform, name)() for name in _LOWERING]
    if "gpu" in target.keys:
        module = _finish_handwritten(module)
        passes.insert(0, s_tir.transform.DefaultGPUSchedule())
    with _building_for(target), tvm.transform.PassContext(opt_level=3):
        return relax.build(module, target, relax_pipeline=tvm.transform.Sequential(passes))


def _finish_handwritten(module: Any) -> Any:
    """Give threads to the plain loops of functions that launch their own threads elsewhere.

    TVM's default schedule would put all their launches into one kernel, or refuse them.
    """
    module = module.clone()
    for name, function in list(module.functions_items()):
        if not isinstance(function, tirx.PrimFunc) or not launches_threads(function):
            continue
        if not function.attrs.get("tirx.is_scheduled"):
            schedule = s_tir.Schedule(function)
            root = schedule.get_sblock(function.body.block.name_hint)
            for block in schedule.get_child_blocks(root):
                loops = [*schedule.get_loops(block)]
                axes = schedule.get(block).iter_vars
                if loops and all(axis.iter_type == tirx.IterVar.DataPar for axis in axes):
                    blocks, threads = schedule.split(schedule.fuse(*loops), [None, _THREADS])
                    schedule.bind(blocks, "blockIdx.x")
                    schedule.bind(threads, "threadIdx.x")
            module[name] = schedule.mod["main"].with_attr("tirx.is_scheduled", True)
    return module


def build_kernel(module: Any, target: Any) -> Any:
    with _building_for(target):
        built = tirx.build(module, target)
    _device_modules.extend(built.imports)
    return built


@contextlib.contextmanager
def _building_for(target: Any) -> Iterator[None]:
    """Outside a target's scope, TVM asks the GPU at hand what to build for."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(target)
        if target.kind.name == "cuda":
            stack.enter_context(cuda_runtime.compiling_for(str(target.attrs["arch"])))
        yield


def link(built: Any, linker: Sequence[str], path: Path) -> None:
    def run_linker(output: str, objects: list[str], **_: Any) -> None:
        command = [*linker, "-shared", "-fPIC", *objects, "-lm", "-o", output]
        if sys.platform == "darwin":
            command += ["-undefined", "dynamic_lookup"]
        elif sys.platform == "win32":  # A DLL may leave no symbol undefined.
            command += ["-static", str(Path(tvm_ffi.__file__).with_name("lib") / "tvm_ffi.dll")]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode != 0:
            raise InputError(
                f"{shlex.join(linker)} cannot link it. For another architecture, give a "
                f"cross-compiler (--cross-compiler, or compiler=).\n{shorten(done.stderr, 1000)}"
            )

    built.export_library(str(path), fcompile=run_linker)
