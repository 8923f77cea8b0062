"""How an array lies in memory. A transpose, a slice and most reshapes only change this."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from aiotune.models.graph.sizes import Size, nominal, product

Shape = tuple[Any, ...]
"""Of `Size`s. They are all `int`s in a model of fixed shape, and in what a `Template` is given."""

POSITION = "position"
"""The dtype of an array that needs no memory: each element is its own offset, as an int64."""


@dataclass(frozen=True)
class Strided:
    shape: Shape
    strides: Shape
    """In elements, and never negative. 0 along an axis that is repeated, or of length 1."""
    offset: Any = 0
    dtype: str = "float32"

    @classmethod
    def packed(
        cls, shape: Sequence[Size], order: Sequence[int] | None = None, dtype: str = "float32"
    ) -> Self:
        """With no gaps. `order` lists the axes from the outermost to the innermost."""
        strides: list[Size] = [0] * len(shape)
        step: Size = 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = step if shape[axis] != 1 else 0
            step *= shape[axis]
        return cls(tuple(shape), tuple(strides), 0, dtype)

    @property
    def span(self) -> Any:
        """How many elements its memory must have, unless it is empty."""
        pairs = zip(self.shape, self.strides, strict=True)
        return self.offset + sum((side - 1) * stride for side, stride in pairs) + 1

    @property
    def order(self) -> tuple[int, ...]:
        """The axes by falling stride. Those of length 1 come first."""
        axes = range(len(self.shape))
        return tuple(sorted(axes, key=lambda axis: -(nominal(self.strides[axis]) or math.inf)))

    @property
    def is_packed(self) -> bool:
        return self == self.packed(self.shape, dtype=self.dtype)

    def map_sizes(self, change: Callable[[Size], Size]) -> Self:
        shape, strides = tuple(map(change, self.shape)), tuple(map(change, self.strides))
        return replace(self, shape=shape, strides=strides, offset=change(self.offset))

    def permuted(self, axes: Sequence[int]) -> Self:
        shape, strides = (tuple(old[axis] for axis in axes) for old in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def broadcast(self, shape: Shape) -> Self:
        strides = (0,) * (len(shape) - len(self.shape)) + self.strides
        return replace(self, shape=shape, strides=strides)

    def sliced(self, axis: int, start: Size, length: Size, step: Size = 1) -> Self:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step * (length != 1)
        offset = self.offset + start * self.strides[axis]
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def reshaped(self, shape: Shape) -> Self | None:
        """None if that takes a copy."""
        if shape == self.shape:
            return self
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

    def order_for_reshape(self, shape: Shape) -> tuple[int, ...]:
        """The order nearest to its own in which a copy could be reshaped."""
        groups = [old for old, _ in _matching_axes(self.shape, shape) if old]
        if all(self.strides[axis] for group in groups for axis in group):
            groups.sort(key=lambda axes: -min(nominal(self.strides[axis]) for axis in axes))
        ones = [axis for axis, side in enumerate(self.shape) if side == 1]
        return (*ones, *(axis for group in groups for axis in group))


def merge(shape: Shape, strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """The same walk over several arrays, in as few axes as will do, but at least one."""
    sides: list[Size] = []
    steps: list[Shape] = []
    for side, step in zip(shape, zip(*strides, strict=True), strict=True):
        if side == 1:
            continue
        if steps and steps[-1] == tuple(side * stride for stride in step):
            side *= sides.pop()
            steps.pop()
        sides.append(side)
        steps.append(step)
    return tuple(sides or [1]), list(zip(*steps or [(0,) * len(strides)], strict=True))


def _matching_axes(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold as many elements on both sides."""
    left, right = ([axis for axis, side in enumerate(shape) if side != 1] for shape in (old, new))
    while left or right:
        here: list[int] = []
        there: list[int] = []
        gap: Size = 0
        while (left or right) and (gap or not (here or there)):
            if left and (not right or not here or (there and nominal(gap) <= 0)):
                here.append(left.pop(0))
            else:
                there.append(right.pop(0))
            gap = product(old[axis] for axis in here) - product(new[axis] for axis in there)
        yield here, there
