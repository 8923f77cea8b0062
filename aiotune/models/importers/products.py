"""Readers of matrix products."""

import functools
import string

from aiotune.models.graph.nodes import (
    Node,
    Weighted,
    apply,
    broadcast_shapes,
    permute,
    reduce,
    reshape,
)
from aiotune.models.graph.sizes import Size, product
from aiotune.models.importers.reader import (
    FLOAT,
    Decline,
    Operator,
    constant_value,
    filled,
    reads,
    with_side,
)


@reads("MatMul")
def matmul(op: Operator, left: Node, right: Node) -> Node:
    """As `numpy.matmul`. With a constant matrix on the right, it is a dense layer."""
    if right.dtype not in FLOAT or not left.shape or not right.shape:
        raise Decline("its operands are not float matrices")
    rows = left.shape[-2:-1]
    columns = right.shape[-1:] if len(right.shape) > 1 else ()
    left = left if rows else reshape(left, (1, *left.shape))
    right = right if columns else reshape(right, (*right.shape, 1))
    if isinstance(right.shape[-2], int):
        left = op.fit(left, (*left.shape[:-1], right.shape[-2]))
    right = op.fit(right, with_side(right.shape, len(right.shape) - 2, left.shape[-1]))
    left, right = op.align(left, right, skip=2)
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape = (*batch, *rows, *columns)
    if left.shape[-1] == 0:
        return filled(0, shape)
    if (weights := constant_value(right)) is not None and product(right.shape[:-2]) == 1:
        detail = Weighted(weights.reshape(right.shape[-2:]))
        result = Node("dense", [left], (*left.shape[:-1], right.shape[-1]), detail)
    else:
        result = Node("matmul", [left, right], (*batch, left.shape[-2], right.shape[-1]))
    return reshape(result, shape)


@reads("Gemm")
def _gemm(op: Operator, a: Node, b: Node, c: Node | None = None) -> Node:
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise Decline("its operands are not matrices")
    alpha, beta = op.attribute("alpha", 1.0), op.attribute("beta", 1.0)
    a = a if alpha == 1 else apply("multiply", a, alpha)
    a = permute(a, (1, 0)) if op.attribute("transA", 0) else a
    b = permute(b, (1, 0)) if op.attribute("transB", 0) else b
    result = matmul(op, a, b)
    if c is None or beta == 0:
        return result
    return op.apply("add", result, c if beta == 1 else apply("multiply", c, beta))


_Term = tuple[Node, str]
"""An operand of Einsum, and a letter for each of its axes."""


@reads("Einsum")
def _einsum(op: Operator, *operands: Node) -> Node:
    inputs, output = _subscripts(op.attribute("equation"), [len(x.shape) for x in operands])
    term = operands[0], inputs[0]
    for at in range(1, len(operands)):
        needed = output + "".join(inputs[at + 1 :])
        term = _contract(op, term, (operands[at], inputs[at]), needed)
    return _arrange(_sum_unless(term, output), output)


def _subscripts(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The letters of the inputs and of the output, with new ones for the axes of an ellipsis."""
    given, arrow, output = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    spare = spare[: max(counts)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    inputs = [
        term.replace("...", spare[len(spare) - count :])
        for term, count in zip(terms, counts, strict=True)
    ]
    if [len(set(letters)) for letters in inputs] != ranks or [*map(len, inputs)] != ranks:
        raise Decline("it takes a diagonal")
    return inputs, output.replace("...", spare)


def _sum_unless(term: _Term, needed: str) -> _Term:
    node, letters = term
    kept = [axis for axis, letter in enumerate(letters) if letter in needed]
    total = reduce("sum", node, [axis for axis in range(len(letters)) if axis not in kept])
    return reshape(total, [node.shape[axis] for axis in kept]), "".join(letters[a] for a in kept)


def _arrange(term: _Term, order: str) -> Node:
    node, letters = term
    return node if letters == order else permute(node, [letters.index(c) for c in order])


def _contract(op: Operator, left: _Term, right: _Term, needed: str) -> _Term:
    left, right = _sum_unless(left, needed + right[1]), _sum_unless(right, needed + left[1])
    batch = "".join(c for c in left[1] if c in right[1] and c in needed)
    inner = "".join(c for c in left[1] if c in right[1] and c not in needed)
    rows = "".join(c for c in left[1] if c not in right[1])
    columns = "".join(c for c in right[1] if c not in left[1])
    a, b = _arrange(left, batch + rows + inner), _arrange(right, batch + inner + columns)

    def sides(term: _Term, letters: str) -> list[Size]:
        return [term[0].shape[term[1].index(letter)] for letter in letters]

    of_left, of_right = functools.partial(sides, left), functools.partial(sides, right)
    b = op.fit(b, [*of_right(batch), *of_left(inner), *of_right(columns)])
    terms = product(of_left(inner))
    a = reshape(a, (*of_left(batch), product(of_left(rows)), terms))
    b = reshape(b, (*of_right(batch), terms, product(of_right(columns))))
    result = matmul(op, a, b) if inner else op.apply("multiply", a, b)
    shape = (*result.shape[:-2], *of_left(rows), *of_right(columns))
    return reshape(result, shape), batch + rows + columns
