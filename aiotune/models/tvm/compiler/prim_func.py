"""What can be read off one TIR function."""

import dataclasses
import math
import re
from itertools import groupby
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, te, tirx

from aiotune.core.errors import InputError
from aiotune.models.tvm.features import AnchorBlock, BufferAccess
from aiotune.models.types import Kernel, Tensor

_REDUCTION = 2
_MAX_OPERATORS = 4


def as_module(function: Any) -> Any:
    """The function alone, without the attributes that tie it to one model."""
    function = function.without_attr("op_pattern").with_attr("global_symbol", "main")
    return tvm.IRModule({"main": function.with_attr("tirx.noalias", True)})


def digest_of(function: Any) -> str:
    return f"{tvm_ffi.structural_hash(as_module(function)['main']) % 2**64:016x}"


def describe(function: Any, name: str, calls: int = 1) -> Kernel | None:
    """None if the function cannot be scheduled, or has arguments that cannot be made up."""
    blocks = [block for block in _all(function.body, s_tir.SBlock) if block.iter_vars]
    if not blocks or launches_threads(function) or not all(map(_is_plain_buffer, function.params)):
        return None
    module = as_module(function)
    anchor = anchor_of(module)
    operators = _operators(name)
    return Kernel(
        ir=tvm.ir.save_json(module),
        digest=digest_of(function),
        operators=operators,
        family=re.sub(r"_?\d+$", "", anchor.name) if anchor else operators,
        tensors=tuple(_tensor(buffer, blocks) for buffer in function.params),
        flops=float(s_tir.analysis.estimate_tir_flops(module)),
        terms=int(anchor.extents[anchor.reduces].prod()) if anchor else 1,
        index_bound=index_bound(function),
        calls=calls,
    )


def launches_threads(function: Any) -> bool:
    """Whether a part of it was written for a GPU by hand, as TVM's scatters are."""
    return any(attr.attr_key == "thread_extent" for attr in _all(function.body, tirx.AttrStmt))


def describe_given(given: Any) -> Kernel:
    name = "kernel"
    if isinstance(given, list | tuple) and given and all(isinstance(t, te.Tensor) for t in given):
        name, given = str(given[-1].op.name), te.create_prim_func(list(given))
    elif isinstance(given, tvm.IRModule) and len(given.functions) == 1:
        (given,) = given.functions.values()
    if not isinstance(given, tirx.PrimFunc):
        raise InputError(
            "TVMKernel takes a PrimFunc, an IRModule of one, or a list of TE tensors, not "
            f"{type(given).__name__}."
        )
    symbol = str(given.attrs.get("global_symbol", "main")) if given.attrs else "main"
    kernel = describe(given, "kernel")
    if kernel is None:
        raise InputError(
            "The function needs blocks to schedule, and buffers of fixed shapes alone."
        )
    return dataclasses.replace(kernel, operators=name if symbol == "main" else symbol)


def anchor_of(module: Any) -> AnchorBlock | None:
    """The block that does the main sum, and how it walks its buffers."""
    block = s_tir.analysis.find_anchor_sblock(module)
    if block is None or not all(_is_constant(axis.dom.extent) for axis in block.iter_vars):
        return None
    axes = [axis.var for axis in block.iter_vars]
    accesses = []
    for region in [*block.writes[:1], *block.reads]:
        steps = np.zeros((len(region.region), len(axes)))
        for side, span in enumerate(region.region):
            terms = list(tvm.sym.detect_linear_equation(span.min, axes))[:-1]
            if terms and all(map(_is_constant, terms)):
                steps[side] = [abs(int(term)) for term in terms]
            else:  # Grouped or indirect: take each axis that it uses as a step of one.
                used = _all(span.min, tvm.ir.Var)
                steps[side] = [any(axis.same_as(variable) for variable in used) for axis in axes]
        shape = [int(side) if _is_constant(side) else 1 for side in region.source.shape]
        accesses.append(BufferAccess(np.array(shape, float), steps))
    return AnchorBlock(
        str(block.name_hint),
        np.array([int(axis.dom.extent) for axis in block.iter_vars], float),
        np.array([axis.iter_type == _REDUCTION for axis in block.iter_vars]),
        accesses,
        np.dtype(str(block.writes[0].source.dtype)).itemsize,
    )


def index_bound(function: Any) -> int | None:
    sides = [
        int(side)
        for load in _all(function.body, (tvm.ir.TensorLoad, tirx.BufferStore))
        for index, side in zip(load.indices, _buffer_of(load).shape, strict=False)
        if _all(index, tvm.ir.TensorLoad) and _is_constant(side)
    ]
    return min(sides, default=None)


def work_of(module: Any) -> float:
    elements = sum(math.prod(map(int, buffer.shape)) for buffer in module["main"].params)
    return float(max(s_tir.analysis.estimate_tir_flops(module) / 2, elements, 1))


def _buffer_of(access: Any) -> Any:
    return access.source if isinstance(access, tvm.ir.TensorLoad) else access.buffer


def _tensor(buffer: Any, blocks: list[Any]) -> Tensor:
    def touching(regions: str) -> list[int]:
        return [
            at
            for at, block in enumerate(blocks)
            if any(region.source.same_as(buffer) for region in getattr(block, regions))
        ]

    reads, writes = touching("reads"), touching("writes")
    read_first = reads and writes and reads[0] <= writes[0] and blocks[writes[0]].init is None
    role = "inout" if read_first else "out" if writes else "in"
    return Tensor(str(buffer.name), tuple(map(int, buffer.shape)), str(buffer.dtype), role)


def _operators(name: str) -> str:
    """`fused_conv2d3_add4_add5_relu1` becomes `conv2d_add_add_relu`."""
    words = [re.sub(r"(?<=[a-z])\d+$", "", word) for word in name.split("_")]
    words = [word for word in words if word not in ("fused", "tir", "")]
    if len(words) > _MAX_OPERATORS:
        words = [word for word, _ in groupby(words)]
    return "_".join(
        words if len(words) <= _MAX_OPERATORS else [*words[: _MAX_OPERATORS - 1], "etc"]
    )


def _is_plain_buffer(parameter: Any) -> bool:
    if not isinstance(parameter.ty, tirx.BufferType):
        return False
    plain = re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)", str(parameter.dtype))
    return bool(plain) and all(_is_constant(side) and int(side) > 0 for side in parameter.shape)


def _is_constant(expression: Any) -> bool:
    return isinstance(expression, tirx.IntImm)


def _all(root: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found
