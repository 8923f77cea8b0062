"""How the reader of an ONNX operator is written and registered.

    @reads("LeakyRelu")
    def _leaky_relu(op: Operator, x: Node) -> Node:
        return leaky(op, x, op.attribute("alpha", 0.01))

A reader takes the operator's inputs, with None for one that is left out. It returns the output, or
a sequence of them in which unused ones may be None or missing. It raises `Decline` for a case that
it does not understand, and the operator then runs in ONNX Runtime. So does one with an attribute
that its reader never asked for, or with inputs that do not fit the reader's signature.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from aiotune.models.graph import nodes, sizes
from aiotune.models.graph.nodes import Node, Operand
from aiotune.models.graph.sizes import Expr, Size, nominal, product
from aiotune.models.graph.strides import Shape
from aiotune.models.importers.constraints import Constraints, is_symbol, limit_of

FLOAT = frozenset(["float32"])
"""A reader never sees float16, but for a cast: such models are widened first."""
INTEGERS = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
NUMBERS = FLOAT | INTEGERS
STORABLE = NUMBERS | {"bool", "float16", "float64"}
"""What kernels can move. Only constants have other dtypes, such as `int4`."""
MICROSOFT = "com.microsoft"
_REQUIRED: Any = object()


class Decline(Exception):
    """The reader does not understand this use of its operator. The message says why."""


class Reader(NamedTuple):
    read: Callable[..., Any]
    dtypes: Collection[str] | None
    folds: bool


READERS: dict[tuple[str, str], Reader] = {}
"""By domain and operator. `translation` imports the modules that fill it."""
_Read = TypeVar("_Read", bound=Callable[..., Any])


def reads(
    *op_types: str, domain: str = "", dtypes: Collection[str] | None = FLOAT, folds: bool = True
) -> Callable[[_Read], _Read]:
    """Register a reader. `dtypes` are those that its first input may have; None allows any.

    If all its inputs are constant and its result is not, ONNX Runtime computes the result once,
    unless `folds` is false.
    """

    def register(read: _Read) -> _Read:
        READERS.update({(domain, name): Reader(read, dtypes, folds) for name in op_types})
        return read

    return register


@dataclass
class Context:
    """What the readers of one model share."""

    opsets: dict[str, int]
    constraints: Constraints = field(default_factory=Constraints)
    elements: dict[Node, NDArray[Any]] = field(default_factory=dict)
    """The values of small tensors that follow from open sizes, as arrays of objects."""
    notes: dict[Node, Any] = field(default_factory=dict)
    """What one reader tells later ones about its result, such as that it is a padded image."""
    weight_scales: list[NDArray[Any]] = field(default_factory=list)
    """Those by which constants have been dequantised."""


class Operator:
    """One node of the ONNX graph, as its reader sees it."""

    def __init__(self, source: Any, context: Context, used: Collection[str]) -> None:
        self.source = source
        """The `onnx_ir.Node`."""
        self.type: str = source.op_type
        self.opset = context.opsets.get(source.domain, 1)
        self.context, self.constraints, self.notes = context, context.constraints, context.notes
        self.unread = set(source.attributes)
        self._used = used

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        """A number, a string, a list of them, or an array."""
        self.unread.discard(name)
        if (attribute := self.source.attributes.get(name)) is None:
            if default is _REQUIRED:
                raise Decline(f"it lacks the attribute {name}")
            return default
        if attribute.type == ir.AttributeType.TENSOR:
            return attribute.value.numpy()
        return list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value

    def ignore(self, *names: str) -> None:
        """These attributes make no difference to the result."""
        self.unread.difference_update(names)

    def expect(self, **defaults: Any) -> None:
        """Decline unless each of these attributes is absent or has the given value."""
        for name, default in defaults.items():
            if self.attribute(name, default) != default:
                raise Decline(f"its {name} is not {default}")

    def wants(self, output: int) -> bool:
        """Whether anything uses that output."""
        outputs = self.source.outputs
        return output < len(outputs) and outputs[output].name in self._used

    def constant(self, node: Node) -> NDArray[Any]:
        """Its values, which may be a view of a mapped file. Declines if they are computed."""
        if (array := constant_value(node)) is None:
            raise Decline("an input that must be constant is computed")
        return array

    def integers(self, node: Node) -> list[int]:
        return [int(value) for value in self.constant(node).ravel()]

    def sizes(self, node: Node) -> list[Size]:
        """Its elements, flattened. Declines unless they are constant or follow from open sizes."""
        if node not in self.context.elements:
            return [*self.integers(node)]
        elements = list(self.context.elements[node].ravel())
        if not all(isinstance(element, int | Expr) for element in elements):
            raise Decline("a size is not a whole number")
        return elements

    def require(self, left: Size, relation: Literal["==", "<="], right: Size, need: str) -> None:
        """Have the sizes checked before each run. `need` completes "the node ... needs"."""
        name = self.source.name or self.source.outputs[0].name
        self.constraints.require(
            left, relation, right, f"the {self.type} node {name!r} needs {need}"
        )

    def require_equal(self, a: Size, b: Size, need: str = "equal sides") -> None:
        for clamped, size in ((a, b), (b, a)):
            if (limit := limit_of(clamped, size)) is not None:
                self.require_within(size, limit)
                self.constraints.assume(clamped - size)
                return
        self.require(a, "==", b, need)

    def require_within(self, length: Size, limit: Size) -> None:
        need = f"{length} to be at most {limit}: the sequence is too long for the model"
        self.require(length, "<=", limit, need)

    def fit(self, node: Node, shape: Sequence[Size]) -> Node:
        """The node, with sides that are required to equal these and are then called so."""
        for axis, (side, wanted) in enumerate(zip(node.shape, shape, strict=True)):
            if side != wanted:
                self.require_equal(side, wanted)
                node = nodes.narrow(node, axis, 0, wanted)
        return node

    def reshape(self, node: Node, shape: Sequence[Size]) -> Node:
        """As `nodes.reshape`, with the requirement that it fits."""
        for side in shape:
            self.require(0, "<=", side, "sides that are not negative")
        self.require_equal(product(node.shape), product(shape), "a shape that fits its input")
        return nodes.reshape(node, shape)

    def align(self, *operands: Node, skip: int = 0) -> list[Node]:
        """The operands, with sides that are equal or 1, but for their last `skip` axes."""
        aligned = list(operands)
        for back in range(skip + 1, max(len(node.shape) for node in operands) + 1):
            sides = {
                at: node.shape[-back]
                for at, node in enumerate(operands)
                if len(node.shape) >= back and node.shape[-back] != 1
            }
            if len(set(sides.values())) < 2:
                continue
            # A slice of one element has a side such as min(n, 1), and is meant to be repeated.
            short = [at for at, side in sides.items() if side != 0 and sizes.at_most(side, 1)]
            long = [at for at in sides if at not in short]
            long.sort(key=lambda at: -nominal(product(operands[at].shape)))
            common, repeated = self._common_side([sides[at] for at in long] or [1])
            for at, side in sides.items():
                node, axis = aligned[at], len(aligned[at].shape) - back
                if at in short:
                    aligned[at] = self.fit(node, with_side(node.shape, axis, 1))
                else:
                    step = _repeating_step(side) if side in repeated else 1
                    aligned[at] = nodes.narrow(node, axis, 0, common, step)
        return aligned

    def _common_side(self, sides: list[Size]) -> tuple[Size, set[Size]]:
        """What they broadcast to, and those of them that may be 1 while it is not."""
        joined = self.constraints.joined
        free = [side for side in sides if is_symbol(side) or side in joined]
        fixed = [side for side in sides if isinstance(side, int)]
        if len(free) + len(fixed) < len(sides) or not all(fixed) or len(set(sides)) == 1:
            common = (fixed or sides)[0]
            for side in sides:
                self.require_equal(side, common)
            return common, set()
        if fixed:
            common = fixed[0]
            for side in fixed:
                self.require_equal(side, common)
        else:
            symbols = frozenset[Size]().union(*(joined.get(side, [side]) for side in free))
            common = 0
            for symbol in sorted(symbols, key=str):
                common = sizes.maximum(common, symbol)
            joined[common] = symbols
        for side in free:
            self.require((side - 1) * (side - common), "==", 0, f"{side} to be {common} or 1")
        return common, set(free) - {common}

    def apply(self, operation: str, *operands: Operand) -> Node:
        """As `nodes.apply`, for operands whose open sides may have different names."""
        aligned = iter(self.align(*(item for item in operands if isinstance(item, Node))))
        return nodes.apply(
            operation, *(next(aligned) if isinstance(item, Node) else item for item in operands)
        )

    def expand(self, node: Node, shape: Sequence[Size]) -> Node:
        """Broadcast it to exactly this shape."""
        if len(node.shape) > len(shape):
            raise Decline("an operand has too many axes")
        tail = shape[len(shape) - len(node.shape) :]
        for axis, (side, wanted) in enumerate(zip(node.shape, tail, strict=True)):
            if side != wanted and is_symbol(side) and (is_symbol(wanted) or type(wanted) is int):
                self.require((side - 1) * (side - wanted), "==", 0, f"{side} to be {wanted} or 1")
                node = nodes.narrow(node, axis, 0, wanted, _repeating_step(side))
        kept = [1 if side == 1 else wanted for side, wanted in zip(node.shape, tail, strict=True)]
        return nodes.broadcast(self.fit(node, kept), tuple(shape))

    def index(self, indices: Node, side: Size) -> Node:
        """A user's indices into an axis, made fit for `nodes.take`. One out of range raises."""
        indices = nodes.cast(indices, "int64")
        if indices.is_constant and indices.detail.size:
            low, high = int(indices.detail.min()), int(indices.detail.max())
            self.require(max(-low, high + 1), "<=", side, "an axis that holds its indices")
            if low >= 0:
                return indices
        return nodes.apply("index", indices, side)


def _repeating_step(side: Size) -> Size:
    return sizes.minimum(sizes.maximum(side - 1, 0), 1)


def constant_value(node: Node) -> NDArray[Any] | None:
    """The values of a constant, or of a constant that is repeated to a fixed shape."""
    if node.op == "broadcast" and node.inputs[0].is_constant and is_fixed(node.shape):
        return np.broadcast_to(node.inputs[0].detail, node.shape)
    return node.detail if node.is_constant else None


def is_fixed(shape: Sequence[Size]) -> bool:
    return all(isinstance(side, int) for side in shape)


def normal_axis(axis: int, rank: int) -> int:
    """The axis counted from the front."""
    if not -rank <= axis < rank:
        raise Decline(f"the axis {axis} is out of range")
    return axis % rank


def with_side(shape: Shape, axis: int, *sides: Size) -> Shape:
    """The shape with these sides in place of one."""
    return (*shape[:axis], *sides, *shape[axis + 1 :])


def along(vector: Node, axis: int, rank: int) -> Node:
    """A vector, shaped to broadcast along that axis."""
    return nodes.reshape(vector, (product(vector.shape), *[1] * (rank - 1 - axis)))


def filled(value: Any, shape: Sequence[Size], dtype: str = "float32") -> Node:
    return nodes.broadcast(nodes.constant(value, dtype), tuple(shape))


def dtype_name(data_type: int) -> str:
    """NumPy's name for one of ONNX's element types."""
    return str(ir.DataType(data_type).numpy().name)
