"""A model as the runtime runs it: buffers, and the calls that fill them, in order."""

from dataclasses import dataclass, field
from typing import Any, Literal

from numpy.typing import NDArray

from aiotune.models.graph.layer import Layer
from aiotune.models.graph.sizes import Size
from aiotune.models.graph.strides import Shape


@dataclass(frozen=True)
class Port:
    """An input or an output, of the model or of a piece. Its array is C-contiguous."""

    name: str
    dtype: str
    """NumPy's name. It is `object` for a string tensor, a sequence or a map."""
    shape: Shape | None
    """None if it depends on values, or is no tensor of numbers. Only ONNX Runtime makes those."""


@dataclass(frozen=True)
class Requirement:
    """What must hold of the sizes. If it does not, the error names the inputs that gave them."""

    left: Size
    relation: Literal["==", "<="]
    right: Size
    reason: str
    """As in "the node 'add_3' needs equal sides"."""


@dataclass(eq=False)
class Piece:
    """A part of the model that runs in ONNX Runtime."""

    model: bytes
    """A `ModelProto` whose large initializers are marked as external."""
    weights: dict[str, NDArray[Any]]
    """Those initializers, by name."""
    inputs: list[str]
    outputs: list[Port]
    nodes: list[str]
    """For users, as in "NonMaxSuppression /head/nms"."""


@dataclass(eq=False)
class Buffer:
    """A flat array: an input, an output, a constant, or else memory that the runtime plans."""

    dtype: str
    elements: Size
    data: NDArray[Any] | None = None
    """A constant's values, to be stored in C order. It may be a view of a mapped file."""
    packed_for: Layer | None = None
    """The layer whose config says how `data` is packed, if it is that layer's weights."""


@dataclass(eq=False)
class LayerCall:
    layer: Layer
    """Its symbols are s0, s1 and so on, so that like layers are equal."""
    sizes: dict[str, Size]
    """Each of `layer.symbols`, in that order, in terms of the model's."""
    arrays: list[Buffer | None]
    """The inputs, the weights if any, the extras (None for positions), and the output."""
    name: str = ""
    """The value in the user's model that it computes, if any."""
    shown: Any = None
    """How that value lies in the output, as a `Strided`."""


@dataclass(eq=False)
class FallbackCall:
    piece: Piece
    inputs: list[tuple[Buffer, Shape]]
    outputs: list[Buffer | None]
    """None for a port of unknown shape, which is the model's output of the same name."""


@dataclass
class Program:
    """No buffer is written twice, and no two inputs or outputs share one. A later call may read an
    output. A call whose output has no elements is left out at run time."""

    inputs: list[tuple[Port, Buffer]]
    outputs: list[tuple[Port, Buffer | None]]
    calls: list[LayerCall | FallbackCall]
    requirements: list[Requirement] = field(default_factory=list)
    counts: dict[str, str] = field(default_factory=dict)
    """Symbols that stand for how many elements of the named input are not zero."""
    panel_widths: dict[str, Layer] = field(default_factory=dict)
    """Symbols that stand for `LayerAlgorithms.panel_width` of a layer whose packed weights are also
    an embedding table. They appear in `LayerCall.sizes` alone, and are fixed with the configs."""
