"""A program's sizes as a list of operations that the runtime evaluates, and checks on them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from aiotune.core.errors import InputError
from aiotune.models.graph import sizes
from aiotune.models.graph.program import Program
from aiotune.models.graph.sizes import Expr, Size

_CONSTANT, _AXIS, _COUNT, _ADD, _MULTIPLY, _DIVIDE, _MIN, _MAX = range(8)
_CALLS = {"//": _DIVIDE, "min": _MIN, "max": _MAX}
_INT64_MAX = 2**63 - 1


class Check(NamedTuple):
    left: int
    right: int
    is_equality: bool
    reason: str
    inputs: list[int]


class SizeNodes:
    """A node is known by its index. Equal nodes are made once, and those that read inputs first."""

    def __init__(self, program: Program) -> None:
        self.nodes: list[tuple[int, int, int]] = []
        self.inputs: list[frozenset[int]] = []
        """For each node, the inputs that it depends on."""
        self._indices: dict[tuple[int, int, int], int] = {}
        self._natural: list[bool] = []  # Whether each node is sure not to be negative.
        self._checks: dict[tuple[int, int, bool], Check] = {}
        self._known: dict[Size, int] = {}
        self._symbols: dict[str, int] = {}
        self._bind_symbols(program)
        for need in program.requirements:
            self._check(self.of(need.left), self.of(need.right), need.relation == "==", need.reason)

    @property
    def checks(self) -> list[Check]:
        return list(self._checks.values())

    def of(self, size: Size, symbols: Mapping[str, int] | None = None) -> int:
        """The node of a size. `symbols` has the nodes of its symbols, if not the model's."""
        if not isinstance(size, Expr):
            return self._node(_CONSTANT, max(-_INT64_MAX, min(int(size), _INT64_MAX)), 0)
        if symbols is None:
            if size not in self._known:
                self._known[size] = self.of(size, self._symbols)
            return self._known[size]
        total = self.of(0)
        for monomial, factor in size.terms.items():
            term = self.of(1)
            for atom in monomial:
                if isinstance(atom, str):
                    if atom not in symbols:
                        raise InputError(f"No input's shape gives the size {atom!r}.")
                    node = symbols[atom]
                else:
                    sides = self.of(atom.left, symbols), self.of(atom.right, symbols)
                    node = self._node(_CALLS[atom.op], *sides)
                term = self.multiply(term, node)
            total = self._add(total, self.multiply(term, self.of(factor)))
        return total

    def multiply(self, left: int, right: int) -> int:
        unit = self.of(1)
        return (
            right if left == unit else left if right == unit else self._node(_MULTIPLY, left, right)
        )

    def require_natural(self, node: int, what: str) -> int:
        """Kernels trust their sizes, so any that might be negative is checked."""
        if not self._natural[node]:
            self._check(self.of(0), node, False, f"it would make a size of {what} negative")
        return node

    def _add(self, left: int, right: int) -> int:
        return right if left == self.of(0) else self._node(_ADD, left, right)

    def _node(self, op: int, left: int, right: int) -> int:
        if (key := (op, left, right)) not in self._indices:
            self._indices[key] = len(self.nodes)
            self.nodes.append(key)
            if op == _CONSTANT:
                inputs, natural = frozenset[int](), left >= 0
            elif op in (_AXIS, _COUNT):
                inputs, natural = frozenset([left]), True
            else:
                inputs, sides = self.inputs[left] | self.inputs[right], (left, right)
                signs = [self._natural[side] for side in sides]
                natural = signs[0] if op == _DIVIDE else any(signs) if op == _MAX else all(signs)
            self.inputs.append(inputs)
            self._natural.append(natural)
        return self._indices[key]

    def _check(self, left: int, right: int, is_equality: bool, reason: str) -> None:
        if left != right:
            inputs = sorted(self.inputs[left] | self.inputs[right])
            check = Check(left, right, is_equality, reason, inputs)
            self._checks.setdefault((left, right, is_equality), check)

    def _bind_symbols(self, program: Program) -> None:
        """A symbol is the first axis that it names, or else is solved from one that holds it."""
        ports = [port for port, _ in program.inputs]
        axes = [
            (self._node(_AXIS, index, axis), side, f"axis {axis} of {port.name!r}")
            for index, port in enumerate(ports)
            for axis, side in enumerate(port.shape or ())
            if isinstance(side, Expr)
        ]
        positions = {port.name: index for index, port in enumerate(ports)}
        for name, counted in program.counts.items():
            self._symbols[name] = self._node(_COUNT, positions[counted], 0)
        for node, side, _ in axes:
            if str(side).isidentifier():
                self._symbols.setdefault(str(side), node)
        while any(self._solve(side, node) for node, side, _ in axes):
            pass
        first_axes = {node: axis for node, _, axis in axes}
        for node, side, axis in axes:
            wanted = self.of(side)
            if wanted in first_axes:
                reason = f"{first_axes[wanted]} and {axis} are both {side}, and must be equal"
            else:
                reason = f"{axis} must be {side}"
            self._check(wanted, node, True, reason)

    def _solve(self, side: Any, node: int) -> bool:
        """Bind the one unknown symbol of an axis, if the axis is linear in it."""
        unknown = [name for name in sizes.symbols_of(side) if name not in self._symbols]
        if len(unknown) != 1:
            return False
        rest = sizes.substitute(side, {unknown[0]: 0})
        scale = sizes.exact_quotient(side - rest, sizes.symbol(unknown[0]))
        if scale is None or unknown[0] in sizes.symbols_of(scale):
            return False
        solved = self._node(_DIVIDE, self._add(self.of(-rest), node), self.of(scale))
        self._symbols[unknown[0]] = self._node(_MAX, solved, self.of(0))
        return True
