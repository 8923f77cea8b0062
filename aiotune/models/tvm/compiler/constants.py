"""Works out common operators on constants with NumPy. TVM would compile each, which for the batch
norms of one network takes ten seconds."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "sqrt")},
    "isnan": np.isnan,
    "where": np.where,
    "astype": np.asarray,
}
_RESHAPES = ("reshape", "expand_dims", "squeeze")


def fold_constants(module: Any) -> Any:
    main, known = module["main"], dict[Any, Any]()

    def folded(binding: Any) -> Any:
        value = _evaluate(binding, known) if isinstance(binding, relax.VarBinding) else None
        if value is None:
            return binding
        known[binding.var] = value
        return relax.VarBinding(binding.var, relax.const(value, value.dtype.name))

    blocks = [type(block)([*map(folded, block.bindings)]) for block in main.body.blocks]
    body = relax.SeqExpr(blocks, main.body.body)
    module = module.clone()
    module.update_func(
        module.get_global_var("main"),
        relax.Function(main.params, body, main.ret_ty, main.is_pure, main.attrs),
    )
    passes = relax.transform.Normalize, relax.transform.CanonicalizeBindings
    return tvm.transform.Sequential([make() for make in passes])(module)


def _evaluate(binding: Any, known: dict[Any, Any]) -> Any:
    call, kind = binding.value, binding.var.ty
    if not isinstance(call, tvm.ir.Call) or not isinstance(call.op, tvm.ir.Op):
        return None
    name = call.op.name.removeprefix("relax.")
    given = call.args[:1] if name in _RESHAPES else call.args
    if name not in (*_OPERATORS, *_RESHAPES, "permute_dims"):
        return None
    if not all(
        argument in known or isinstance(argument, tvm.ir.GenericConst) for argument in given
    ):
        return None
    sides = getattr(kind.shape, "values", None)
    if sides is None or not all(isinstance(side, tirx.IntImm) for side in sides):
        return None
    if not {str(value.ty.dtype) for value in (*given, binding.var)} <= {
        "float32",
        "float16",
        "bool",
    }:
        return None  # NumPy's rules for integers are not TVM's.
    arrays = [
        known[argument] if argument in known else argument.value.numpy() for argument in given
    ]
    if name in _RESHAPES:
        return arrays[0].reshape([side.value for side in sides])
    if name == "permute_dims":
        axes = call.attrs.axes
        return np.array(arrays[0].transpose(axes and [*map(int, axes)]), order="C")
    with np.errstate(all="ignore"):
        return np.asarray(_OPERATORS[name](*arrays), str(kind.dtype))
