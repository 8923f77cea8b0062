"""One kernel of a model, described apart from any way to compute it."""

import dataclasses
import hashlib
import inspect
import json
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from aiotune.models.layers.strides import Shape, Strided

RESULT, EXTRA, CONSTANT = "result", "extra", "constant"
ROW_REDUCTIONS = ("row_sum", "row_max")


class Step(NamedTuple):
    """A line of an epilogue. The last line's value is the layer's output."""

    op: str
    uses: tuple[int, ...] = ()
    """Earlier lines."""
    detail: str = ""
    """Which `extra`, or what `constant`. Text, as JSON has no infinity."""


@dataclass(frozen=True)
class Window:
    """Of a convolution or a pool. Each pair is the height, then the width."""

    size: Shape
    strides: Shape
    dilation: Shape
    before: Shape
    """The padding at the top and on the left."""
    after: Shape
    counts_padding: bool = False
    """Whether an average does."""


@dataclass(frozen=True)
class Layer:
    """Images are NHWC. Every array is a view of a flat one, and the kernel's arguments are those:
    the inputs, the packed weights if there are any, the extras, and the output."""

    kind: str
    """`conv2d`, `dense`, `matmul`, `max_pool`, `avg_pool`, `reduce_sum`, `reduce_max`, `concat`;
    or `rows`, which is an epilogue alone."""
    shape: Shape
    """Of the operator's result."""
    inputs: tuple[Strided, ...]
    output: Strided
    extras: tuple[Strided, ...] = ()
    """What the epilogue reads, such as a bias or a residual, broadcast to `shape`."""
    epilogue: tuple[Step, ...] = (Step(RESULT),)
    weights: Shape | None = None
    """Their shape before packing: height, width, inputs of a group, outputs; or inputs, outputs."""
    window: Window | None = None
    groups: int = 1
    axis: int = 0
    """Along which `concat` joins."""

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = _with_tuples(json.loads(text))
        for name in ("inputs", "extras"):
            fields[name] = tuple(Strided(**one) for one in fields[name])
        fields["output"] = Strided(**fields["output"])
        fields["epilogue"] = tuple(Step(*one) for one in fields["epilogue"])
        fields["window"] = fields["window"] and Window(**fields["window"])
        return cls(**fields)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @property
    def digest(self) -> str:
        """What identifies this layer in records. It must not change from release to release."""
        return hashlib.sha256(json.dumps(_identity(self)).encode()).hexdigest()[:16]

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.groups == self.shape[-1] == self.inputs[0].shape[-1]

    @property
    def terms(self) -> int:
        """How many inputs make each element of the operator's result."""
        if self.weights is not None:
            return math.prod(self.weights[:-1])
        if self.window is not None:
            return math.prod(self.window.size)
        if self.kind.startswith("reduce"):
            return self.inputs[0].shape[1]
        return self.inputs[0].shape[-1] if self.kind == "matmul" else 0

    @property
    def flops(self) -> float:
        """As if computed directly, whatever an algorithm saves."""
        each = self.terms * (2 if self.kind in ("conv2d", "dense", "matmul") else 1)
        return float(math.prod(self.shape) * (each + sum(bool(one.uses) for one in self.epilogue)))


_ALWAYS_HASHED = {
    Layer: "kind shape inputs output extras epilogue weights window groups axis",
    Window: "size strides dilation before after counts_padding",
    Strided: "shape strides offset",
    Step: "op uses detail",
}
"""The fields of version 0.1, in its order. Never add to them."""


def _identity(value: Any) -> Any:
    """A later field counts only where it is not at its default, so older layers keep theirs."""
    kind = type(value)
    if kind not in _ALWAYS_HASHED:
        return [*map(_identity, value)] if isinstance(value, tuple) else value
    fields = {name: getattr(value, name) for name in _ALWAYS_HASHED[kind].split()}
    for name, parameter in sorted(inspect.signature(kind).parameters.items()):
        if name not in fields and getattr(value, name) != parameter.default:
            fields[name] = getattr(value, name)
    hashed = {name: _identity(field) for name, field in fields.items()}
    # A step is hashed as a list, as JSON writes a tuple. Its later fields keep their names.
    return [*hashed.values()][:3] + [*hashed.items()][3:] if kind is Step else hashed


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(one) for key, one in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
