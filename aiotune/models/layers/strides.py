"""How an array lies in memory. A transpose, a slice and most reshapes only change this."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Strided:
    shape: Shape
    strides: Shape
    """In elements. 0 along an axis that is repeated, or of length 1."""
    offset: int = 0

    @classmethod
    def packed(cls, shape: Sequence[int], order: Sequence[int] | None = None) -> Self:
        """With no gaps. `order` lists the axes from the outermost to the innermost."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = step if shape[axis] > 1 else 0
            step *= shape[axis]
        return cls(tuple(shape), tuple(strides))

    @property
    def span(self) -> int:
        """How many elements its memory must have."""
        pairs = zip(self.shape, self.strides, strict=True)
        return self.offset + sum((side - 1) * stride for side, stride in pairs) + 1

    @property
    def order(self) -> Shape:
        """The axes by falling stride. Those of length 1 come first."""
        axes = range(len(self.shape))
        return tuple(sorted(axes, key=lambda axis: -(self.strides[axis] or math.inf)))

    @property
    def is_packed(self) -> bool:
        return self == self.packed(self.shape)

    def permuted(self, axes: Sequence[int]) -> Self:
        shape, strides = (tuple(one[axis] for axis in axes) for one in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def broadcast(self, shape: Shape) -> Self:
        strides = (0,) * (len(shape) - len(self.shape)) + self.strides
        return replace(self, shape=shape, strides=strides)

    def sliced(self, axis: int, kept: range) -> Self:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(kept), strides[axis] * kept.step * (len(kept) > 1)
        offset = self.offset + kept.start * self.strides[axis]
        return type(self)(tuple(shape), tuple(strides), offset)

    def reshaped(self, shape: Shape) -> Self | None:
        """None if that takes a copy."""
        strides = [0] * len(shape)
        for old, new in _matching_axes(self.shape, shape):
            part = self.permuted(old)
            _, (merged,) = merge(part.shape, [part.strides])
            if len(merged) > 1:
                return None
            step = merged[0]
            for axis in reversed(new):
                strides[axis], step = step, step * shape[axis]
        return replace(self, shape=shape, strides=tuple(strides))

    def order_for_reshape(self, shape: Shape) -> Shape:
        """The order nearest to its own in which a copy could be reshaped."""
        groups = [old for old, _ in _matching_axes(self.shape, shape)]
        groups.sort(key=lambda axes: -min(self.strides[axis] or math.inf for axis in axes))
        ones = [axis for axis, side in enumerate(self.shape) if side == 1]
        return (*ones, *(axis for group in groups for axis in group))


def merge(shape: Shape, strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """The same walk over several arrays, in as few axes as will do, but at least one."""
    sides: list[int] = []
    steps: list[Shape] = []
    for side, step in zip(shape, zip(*strides, strict=True), strict=True):
        if side == 1:
            continue
        if steps and steps[-1] == tuple(side * one for one in step):
            side *= sides.pop()
            steps.pop()
        sides.append(side)
        steps.append(step)
    return tuple(sides or [1]), list(zip(*steps or [(0,) * len(strides)], strict=True))


def _matching_axes(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold as many elements on both sides."""
    left, right = ([axis for axis, side in enumerate(one) if side > 1] for one in (old, new))
    while left:
        here, there = [left.pop(0)], [right.pop(0)]
        while gap := math.prod(old[at] for at in here) - math.prod(new[at] for at in there):
            if gap < 0:
                here.append(left.pop(0))
            else:
                there.append(right.pop(0))
        yield here, there
