"""From a layer and a config to machine code."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, te, tirx

from aiotune.core.jsonvalue import Config
from aiotune.models.codegen.code import Code
from aiotune.models.codegen.vectors import Vectors
from aiotune.models.layers.layer import EXTRA, RESULT
from aiotune.models.layers.strides import Strided
from aiotune.models.templates.algorithm import Ports
from aiotune.models.templates.catalogue import Catalogue
from aiotune.models.templates.epilogue import Epilogue, evaluate
from aiotune.models.templates.own import OwnAlgorithm

_LOWERING = (
    tirx.transform.MakePackedAPI,
    tirx.transform.LowerTVMBuiltin,
    tirx.transform.LowerIntrin,
)


def build_layer(catalogue: Catalogue, config: Config, spec: dict[str, Any], name: str) -> Any:
    """An LLVM module with one function, of that name."""
    layer, algorithm = catalogue.layer, catalogue.algorithms[config["algorithm"]]
    if isinstance(algorithm, OwnAlgorithm):
        function = _own_function(algorithm, config).with_attr("global_symbol", name)
        # Its callers are trusted, and pass tensors of other shapes.
        with tvm.transform.PassContext(config={"tirx.disable_assert": True}):
            return tirx.build(function, tvm.target.Target(spec))
    code = Code(catalogue.cpu.threads)
    inputs = [code.parameter() for _ in layer.inputs]
    weights = code.parameter() if layer.weights else None
    extras = [code.parameter() for _ in layer.extras]
    output = code.parameter()
    ports = Ports(inputs, weights or output, Epilogue(code, layer, extras, output))
    algorithm.write(code, ports, config)
    target = tvm.target.Target(spec)
    target = target.with_host(target)
    module = tirx.transform.BindTarget(target)(tvm.IRModule({name: code.function(name)}))
    for step in _LOWERING:
        module = step()(module)
    return tvm.get_global_func("target.build.llvm")(module, target)


class _Scalars(Vectors):
    """For TE, whose loops TVM vectorises later."""

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return a * b + c

    def apply(self, op: str, values: Sequence[Any], lanes: int) -> Any:
        if op in ("exp", "sigmoid"):  # TVM's simplifier would cancel the sum that rounds.
            return getattr(tirx, op)(*values)
        return super().apply(op, values, lanes)


def _own_function(algorithm: OwnAlgorithm, config: Config) -> Any:
    layer, template = algorithm.layer, algorithm.template
    inputs, extras = (
        [te.placeholder((one.span,), name=f"{role}{at}_flat") for at, one in enumerate(layouts)]
        for role, layouts in (("input", layer.inputs), ("extra", layer.extras))
    )
    views = [
        te.compute(layout.shape, _reader(flat, layout), f"input{at}")
        for at, (flat, layout) in enumerate(zip(inputs, layer.inputs, strict=True))
    ]
    weights = []
    if layer.weights is not None:
        shape = np.shape(algorithm.pack(config, np.zeros(layer.weights, np.float32)))
        weights.append(te.placeholder(shape, name="weights"))
    result = template.compute(layer, config, *views, *weights)
    if not isinstance(result, te.Tensor) or tuple(map(int, result.shape)) != layer.shape:
        raise ValueError(f"compute must return a TE tensor of shape {layer.shape}, not {result!r}")
    order = layer.output.order if not layer.output.is_packed else range(len(layer.shape))

    def finish(*stored: Any) -> Any:
        place = [stored[order.index(axis)] for axis in range(len(stored))]

        def leaf(at: int) -> Any:
            step = layer.epilogue[at]
            if step.op == EXTRA:
                return _reader(extras[int(step.detail)], layer.extras[int(step.detail)])(*place)
            return result(*place) if step.op == RESULT else None

        return evaluate(_Scalars(), layer.epilogue, len(layer.epilogue) - 1, 1, leaf)

    output = te.compute([layer.shape[axis] for axis in order], finish, "epilogue")
    schedule = s_tir.Schedule(te.create_prim_func([*inputs, *weights, *extras, output]))
    for view in views:
        schedule.compute_inline(schedule.get_sblock(view.op.name))
    template.schedule(layer, config, schedule)
    return schedule.mod["main"]


def _reader(flat: Any, layout: Strided) -> Any:
    def read(*place: Any) -> Any:
        steps = (at * stride for at, stride in zip(place, layout.strides, strict=True))
        return flat[sum(steps, layout.offset)]

    return read
