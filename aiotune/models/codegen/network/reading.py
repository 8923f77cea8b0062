"""From one dataflow block of Relax to nodes.

A binding that no template fits becomes a `foreign` node, and is later written back as it was. An
`export` node gives such a binding, or the rest of the function, a variable that it needs.
"""

from typing import Any

import tvm
from tvm import relax, tirx

from aiotune.models.codegen.network.nodes import Node, constant
from aiotune.models.codegen.network.operators import READERS
from aiotune.models.layers.strides import Shape


class _Unfit(Exception):
    """It is not a float32 tensor of a known shape."""


class Reader:
    def __init__(self) -> None:
        self.roots: list[Node] = []
        self._ours: dict[Any, Any] = {}
        """A node, or a list of them, for each variable that has been taken over."""
        self._theirs: dict[Any, Node] = {}
        """The node after which each other variable exists."""
        self._given: dict[Any, Node] = {}

    def read(self, binding: Any) -> None:
        result = None
        if isinstance(binding, relax.VarBinding):
            try:
                result = self._translate(binding.value, binding.var.ty)
            except _Unfit:
                result = None
        if result is None:
            needed = [self._variable(one) for one in relax.analysis.free_vars(binding.value)]
            self._theirs[binding.var] = Node("foreign", list(filter(None, needed)), (), binding)
            self.roots.append(self._theirs[binding.var])
            return
        self._ours[binding.var] = result
        if not isinstance(binding.var, relax.DataflowVar):
            self.roots += filter(None, [self._variable(binding.var)])

    def _translate(self, value: Any, kind: Any) -> Any:
        if isinstance(value, tvm.ir.Var):
            return self._ours.get(value)
        if isinstance(value, tvm.ir.TupleGetItem):
            parts = self._ours.get(value.tuple_value)
            return parts and parts[value.index]
        if not isinstance(value, tvm.ir.Call) or not isinstance(value.op, tvm.ir.Op):
            return None
        reader = READERS.get(value.op.name.removeprefix("relax."))
        if reader is None:
            return None
        several = isinstance(kind, tvm.ir.TupleType)
        shape = [*map(_shape, kind.fields)] if several else _shape(kind)
        return reader(value.attrs, shape, *map(self._argument, value.args))

    def _argument(self, given: Any) -> Any:
        if isinstance(given, tirx.IntImm | tirx.FloatImm):
            return given.value
        if isinstance(given, tvm.ir.Tuple):
            return [*map(self._argument, given.fields)]
        if isinstance(given, relax.ShapeExpr):
            return None
        if given in self._ours:
            return self._ours[given]
        if isinstance(given, tvm.ir.GenericConst) and _is_float(given.ty):
            if not (array := given.value.numpy()).size:
                raise _Unfit
            return constant(array)
        if given not in self._given:
            after = [self._theirs[given]] if given in self._theirs else []
            self._given[given] = Node("given", after, _shape(given.ty), given)
        return self._given[given]

    def _variable(self, name: Any) -> Node | None:
        if name in self._ours and name not in self._theirs:
            parts = self._ours[name]
            self._theirs[name] = Node(
                "export", parts if isinstance(parts, list) else [parts], (), name
            )
        return self._theirs.get(name)


def _is_float(kind: Any) -> bool:
    return isinstance(kind, relax.TensorType) and str(kind.dtype) == "float32"


def _shape(kind: Any) -> Shape:
    sides = getattr(kind.shape, "values", None) if _is_float(kind) else None
    if not sides or not all(isinstance(side, tirx.IntImm) and side.value > 0 for side in sides):
        raise _Unfit
    return tuple(side.value for side in sides)
