"""One kernel of a model, described apart from any way to compute it."""

import dataclasses
import hashlib
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from aiotune.models.graph import sizes
from aiotune.models.graph.sizes import Size, product
from aiotune.models.graph.strides import Shape, Strided

RESULT, EXTRA, CONSTANT = "result", "extra", "constant"
TAKE = "take"
"""Reads an extra, as many elements further on as the line that it uses says."""
ROW_REDUCTIONS = ("row_sum", "row_max")
USUAL_SEGMENT = 48
"""The length that estimates and tuning assume of packed sequences: that of a long sentence."""


class Step(NamedTuple):
    """A line of an epilogue. The last line's value is the layer's output."""

    op: str
    uses: tuple[int, ...] = ()
    """Earlier lines."""
    detail: str = ""
    """Which `extra`, or what `constant`. Text, as JSON has no infinity."""
    dtype: str = "float32"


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
    """`conv2d`, `dense`, `matmul`, `max_pool`, `avg_pool`, `reduce_sum`, `reduce_max`, `concat`,
    `cumsum`, `nonzero`, `attention`; or `rows`, which is an epilogue alone."""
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
    weight_dtype: str = "float32"
    """Before packing. With `int8`, the input is `uint8` and the result is their exact int32 sum.
    With `uint8`, the weights are the bytes that `block_weights` describes."""
    pad_value: int = 0
    """What the padding of an integer convolution holds: its input's zero point."""
    options: tuple[tuple[str, Any], ...] = ()
    """Names and plain values that only one kind of layer needs."""
    scores: tuple[Step, ...] = ()
    """What attention makes of each product of a query and a key, before the softmax. Its extras
    are read here, and not by its epilogue, so they have the shape of the scores."""
    segments: int | None = None
    """The extra that gives each query a number, if the queries and keys are sequences packed end to
    end. Each run of equal numbers is a segment, and attends to itself alone."""

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = _with_tuples(json.loads(text))
        for name in ("inputs", "extras"):
            fields[name] = tuple(Strided(**layout) for layout in fields[name])
        fields["output"] = Strided(**fields["output"])
        for name in {"epilogue", "scores"} & fields.keys():
            fields[name] = tuple(Step(*step) for step in fields[name])
        fields["window"] = fields["window"] and Window(**fields["window"])
        return cls(**fields)._map_sizes(sizes.parse)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), default=str)

    @property
    def symbols(self) -> list[str]:
        """Its open sizes, in the order in which its kernel is given them."""
        found: list[Size] = [*self.shape]
        for layout in (*self.inputs, *self.extras, self.output):
            found += [*layout.shape, *layout.strides, layout.offset]
        return sorted(sizes.symbols_of(*found), key=lambda name: (len(name), name))

    def at(self, values: Mapping[str, Size]) -> Self:
        """The same layer with these values for its symbols."""
        return self._map_sizes(lambda size: sizes.substitute(size, values)) if values else self

    def _map_sizes(self, change: Callable[[Any], Size]) -> Self:
        return dataclasses.replace(
            self,
            shape=tuple(map(change, self.shape)),
            inputs=tuple(layout.map_sizes(change) for layout in self.inputs),
            output=self.output.map_sizes(change),
            extras=tuple(layout.map_sizes(change) for layout in self.extras),
        )

    @property
    def extents(self) -> tuple[Size, ...]:
        """The sizes that decide which config is best, and so which variant is run."""
        if self.kind in ("matmul", "attention"):
            return product(self.shape[:-2]), *self.shape[-2:], self.terms
        return product(self.shape[:-1]), self.shape[-1], self.terms

    @property
    def digest(self) -> str:
        """What identifies this layer in records. It must not change from release to release."""
        text = json.dumps(_identity(self), default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.groups == self.shape[-1] == self.inputs[0].shape[-1]

    @property
    def terms(self) -> Any:
        """How many inputs make each element of the operator's result."""
        if self.kind == "dense":
            return self.inputs[0].shape[-1]
        if self.weights is not None:
            return product(self.weights[:-1])
        if self.window is not None:
            return product(self.window.size)
        if self.kind.startswith("reduce"):
            return self.inputs[0].shape[1]
        if self.kind == "attention":
            keys = self.inputs[1].shape[-2]
            return keys if self.segments is None else sizes.minimum(keys, USUAL_SEGMENT)
        return self.inputs[0].shape[-1] if self.kind == "matmul" else 0

    @property
    def flops(self) -> float:
        """As if computed directly, whatever an algorithm saves. Open sizes count as nominal."""
        per_term = {"conv2d": 2, "dense": 2, "matmul": 2, "attention": 4}.get(self.kind, 1)
        each = self.terms * per_term + sum(bool(step.uses) for step in self.epilogue)
        return float(sizes.nominal(product(self.shape) * each))


_ALWAYS_HASHED = {
    Layer: "kind shape inputs output extras epilogue weights window groups axis",
    Window: "size strides dilation before after counts_padding",
    Strided: "shape strides offset",
    Step: "op uses detail",
}
"""The fields of version 0.1, in its order. Never add to them."""
_DEFAULTS = {
    kind: [
        (name, field.default) for name, field in sorted(inspect.signature(kind).parameters.items())
    ]
    for kind in _ALWAYS_HASHED
}


def _identity(value: Any) -> Any:
    """A later field counts only where it is not at its default, so older layers keep theirs."""
    kind = type(value)
    if kind not in _ALWAYS_HASHED:
        return [*map(_identity, value)] if isinstance(value, tuple) else value
    fields = {name: getattr(value, name) for name in _ALWAYS_HASHED[kind].split()}
    for name, default in _DEFAULTS[kind]:
        if name not in fields and getattr(value, name) != default:
            fields[name] = getattr(value, name)
    hashed = {name: _identity(field) for name, field in fields.items()}
    # A step is hashed as a list, as JSON writes a tuple. Its later fields keep their names.
    return [*hashed.values()][:3] + [*hashed.items()][3:] if kind is Step else hashed


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
