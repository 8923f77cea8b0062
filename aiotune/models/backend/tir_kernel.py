"""Turns a scheduled TIR function into a kernel that needs none of TVM's runtime.

TVM would call its thread pool for a parallel loop, and its allocator for a large buffer. Here the
outermost parallel loops become the kernel's stages, and buffers lie in shared or scratch memory.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

from aiotune.models.backend.builder import FUNCTION
from aiotune.models.backend.tvm_import import tvm, tvm_ffi

tirx = tvm.tirx

_MAX_STAGES = 8
_ALIGNMENT = 64
_FAULT_RECORD_BYTES = 64
_MAX_STACK_BYTES = 4096  # A tile of accumulators stays on the stack, so that it gets registers.
_POINTER = tvm.ir.PointerType(tvm.ir.PrimType("float32"), "global")
_BODY = "template_stages"
_LINKAGE = re.compile(r"^define (?:(?:internal|private|weak|dso_local|dllexport) )*", re.MULTILINE)
# The last two refuse a function whose parameters are still buffers.
_SKIPPED_PASSES = ["tirx.MakePackedAPI", "tirx.FP8StorageLegalize", "tirx.BF16StorageLegalize"]


@dataclass
class _Stage:
    statements: list[Any]
    items: int = 1


class _Region:
    """The shared or the scratch memory, from which buffers are allocated one after another."""

    def __init__(self, name: str, size: int) -> None:
        self.start, self.size = tirx.Var(name, _POINTER), size

    def place(self, allocation: Any) -> Any:
        buffer, offset = allocation.buffer, self.size
        self.size += math.ceil(_bytes_of(buffer) / _ALIGNMENT) * _ALIGNMENT
        address = tirx.reinterpret("uint64", self.start) + tirx.IntImm("uint64", offset)
        return tirx.DeclBuffer(buffer, data=tirx.reinterpret(buffer.data.ty, address))


def kernel_ir(function: Any, spec: dict[str, Any]) -> str:
    """LLVM IR in the kernel ABI, whose arrays are the function's float32 buffers."""
    target = tvm.target.Target(spec)
    target = target.with_host(target)
    module = tirx.transform.BindTarget(target)(tvm.IRModule({"main": function}))
    with tvm.transform.PassContext(disabled_pass=_SKIPPED_PASSES):
        module = tirx.get_tir_pipeline("default")[0](module)
    staged, plan = _in_stages(module["main"], spec.get("num-cores", 1))
    module = tirx.transform.BindTarget(target)(tvm.IRModule({_BODY: staged}))
    module = tirx.transform.LowerIntrin()(module)
    text = str(tvm.get_global_func("target.build.llvm")(module, target).inspect_source("ll"))
    return _LINKAGE.sub("define internal ", text) + _entry(len(function.params), plan)


def _in_stages(function: Any, threads: int) -> tuple[Any, list[int]]:
    """A function of pointers that runs a range of one stage, and the kernel's plan."""
    stage, begin, end = (tirx.Var(name, "int64") for name in ("stage", "begin", "end"))
    shared, scratch = _Region("shared", 0), _Region("scratch", _FAULT_RECORD_BYTES)
    pointers = [tirx.Var(f"array{at}", _POINTER) for at in range(len(function.params))]
    declarations, stages = [], list[_Stage]()
    for statement in _statements(function.body):
        if isinstance(statement, tirx.AllocBuffer | tirx.DeclBuffer | tirx.Bind):
            declarations.append(statement)
            continue
        has_room = len(stages) < _MAX_STAGES - 1  # The last stage takes all that is left.
        if threads > 1 and has_room and (parallel := _parallel_stage(statement, begin, end)):
            stages.append(parallel)
        elif stages and stages[-1].items == 1:
            stages[-1].statements.append(statement)
        else:
            stages.append(_Stage([statement]))

    def place_local(allocation: Any) -> Any:
        is_small = _bytes_of(allocation.buffer) <= _MAX_STACK_BYTES
        return allocation if is_small else scratch.place(allocation)

    body = [
        tirx.DeclBuffer(buffer, data=pointer)
        for buffer, pointer in zip(function.params, pointers, strict=True)
    ]
    is_one_call = [each.items for each in stages] == [1]
    for statement in declarations:
        is_shared = isinstance(statement, tirx.AllocBuffer) and not is_one_call
        body.append(shared.place(statement) if is_shared else statement)
    for number, each in enumerate(stages):
        body.append(tirx.IfThenElse(stage == number, tirx.stmt_seq(*each.statements), None))
    rewrites = [(tirx.AllocBuffer, place_local), (tirx.For, _serial)]
    staged = tirx.PrimFunc(
        [*pointers, shared.start, scratch.start, stage, begin, end],
        tvm_ffi.structural_map(tirx.stmt_seq(*body), rewrites),
    )
    plan = [shared.size, scratch.size, len(stages), *(each.items for each in stages)]
    return staged.with_attr({"global_symbol": _BODY, "tirx.noalias": True}), plan


def _parallel_stage(statement: Any, begin: Any, end: Any) -> _Stage | None:
    """The statement with its parallel loop cut to a range, if all of its work is in that loop."""
    if isinstance(statement, tirx.SeqStmt):
        *before, last = statement.seq
        if not all(isinstance(earlier, tirx.Bind | tirx.DeclBuffer) for earlier in before):
            return None
        inner = _parallel_stage(last, begin, end)
        return inner and _Stage([*before, *inner.statements], inner.items)
    if not isinstance(statement, tirx.For):
        return None
    loop = statement
    if loop.kind == tirx.ForKind.PARALLEL and isinstance(loop.extent, tirx.IntImm):
        if int(loop.extent) < 2:
            return None
        first, count = (value.astype(loop.loop_var.ty) for value in (begin, end - begin))
        part = tirx.For(loop.loop_var, loop.min + first, count, tirx.ForKind.SERIAL, loop.body)
        return _Stage([part], int(loop.extent))
    if (inner := _parallel_stage(loop.body, begin, end)) is None:
        return None
    body = tirx.stmt_seq(*inner.statements)
    return _Stage([tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body)], inner.items)


def _serial(loop: Any) -> Any:
    if loop.kind != tirx.ForKind.PARALLEL:
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)


def _statements(body: Any) -> list[Any]:
    return list(body.seq) if isinstance(body, tirx.SeqStmt) else [body]


def _bytes_of(buffer: Any) -> int:
    if not all(isinstance(dim, tirx.IntImm) for dim in buffer.shape):
        raise ValueError(f"the schedule leaves the buffer {buffer.name} with no fixed size")
    return math.prod(map(int, buffer.shape)) * int(tvm.DataType(str(buffer.dtype)).itemsize)


def _entry(arrays: int, plan: list[int]) -> str:
    """The exported function, which gives the plan or else unpacks the arrays."""
    loads = "".join(
        f"  %slot{at} = getelementptr ptr, ptr %arrays, i64 {at}\n"
        f"  %array{at} = load ptr, ptr %slot{at}\n"
        for at in range(arrays)
    )
    pointers = "".join(f"ptr %array{at}, " for at in range(arrays))
    return f"""
define void @{FUNCTION}(ptr %arrays, ptr %sizes, ptr %shared, ptr %scratch, i64 %stage,
    i64 %begin, i64 %end) nounwind {{
  %planning = icmp slt i64 %stage, 0
  br i1 %planning, label %plan, label %run
plan:
  store [{len(plan)} x i64] [{", ".join(f"i64 {value}" for value in plan)}], ptr %shared
  ret void
run:
{loads}  call void @{_BODY}({pointers}ptr %shared, ptr %scratch, i64 %stage, i64 %begin, i64 %end)
  ret void
}}
"""
