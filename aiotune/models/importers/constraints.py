"""What a model requires of its open sizes, and what follows from that."""

from typing import Literal

from aiotune.models.graph import sizes
from aiotune.models.graph.program import Requirement
from aiotune.models.graph.sizes import Call, Expr, Size


class Constraints:
    def __init__(self) -> None:
        self.requirements: list[Requirement] = []
        self.joined: dict[Size, frozenset[Size]] = {}
        """For the side that input symbols broadcast to, those symbols."""
        self._naturals: dict[Size, None] = {}
        """Sizes that are not negative once the requirements are met."""
        self._proofs: dict[Size, bool] = {}

    def require(self, left: Size, relation: Literal["==", "<="], right: Size, reason: str) -> None:
        """Raises ValueError if it holds at no size."""
        is_equality = relation == "=="
        if self.at_most(left, right) and (not is_equality or self.at_most(right, left)):
            return
        if sizes.at_most(right + 1, left) or (is_equality and sizes.at_most(left + 1, right)):
            raise ValueError(f"{reason}, but has {left} and {right}")
        self.requirements.append(Requirement(left, relation, right, reason))
        self.assume(right - left)
        if is_equality:
            self.assume(left - right)

    def assume(self, natural: Size) -> None:
        """Note a size that cannot be negative, though its form does not show that."""
        if isinstance(natural, Expr) and natural not in self._naturals:
            self._naturals[natural] = None
            self._proofs = {gap: True for gap, holds in self._proofs.items() if holds}

    def at_most(self, a: Size, b: Size) -> bool:
        """Whether `a <= b` can be shown wherever the requirements are met."""
        gap = b - a
        if isinstance(gap, int):
            return gap >= 0
        if gap not in self._proofs:
            names = set(sizes.symbols_of(gap))
            self._proofs[gap] = sizes.at_most(0, gap) or any(
                sizes.at_most(natural, gap)
                for natural in self._naturals
                if names.issuperset(sizes.symbols_of(natural))
            )
        return self._proofs[gap]

    def minimum(self, a: Size, b: Size) -> Size:
        return a if self.at_most(a, b) else b if self.at_most(b, a) else sizes.minimum(a, b)

    def maximum(self, a: Size, b: Size) -> Size:
        return b if self.at_most(a, b) else a if self.at_most(b, a) else sizes.maximum(a, b)

    def is_positive(self, size: Size) -> Size:
        """1 where it is above zero, and 0 elsewhere."""
        return 1 if self.at_most(1, size) else self.minimum(self.maximum(size, 0), 1)

    def checkpoint(self) -> tuple[int, int]:
        return len(self.requirements), len(self._naturals)

    def restore(self, checkpoint: tuple[int, int]) -> None:
        """Forget all that was required since then."""
        if checkpoint != self.checkpoint():
            del self.requirements[checkpoint[0] :]
            self._naturals = dict.fromkeys([*self._naturals][: checkpoint[1]])
            self._proofs = {}


def is_symbol(size: Size) -> bool:
    return isinstance(size, Expr) and str(size).isidentifier()


def limit_of(clamped: Size, size: Size) -> "Size | None":
    """The `n` for which `clamped` is `min(size, n)`, as a slice of a position table makes it."""
    if not isinstance(clamped, Expr):
        return None
    for monomial in clamped.terms:
        match monomial:
            case (Call("min", left, right),):
                rest = clamped - Expr({monomial: 1})
                for side, limit in ((left, right), (right, left)):
                    if side + rest == size:
                        return limit + rest
    return None
