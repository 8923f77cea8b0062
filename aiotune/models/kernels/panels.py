"""Covers an axis of any length with whole vectors.

The last vector starts early and overlaps the one before, so a few values are computed twice. That
needs no masks and no second version of a kernel.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from aiotune.models.templates.algorithm import ceil_div
from aiotune.models.types import Cpu

if TYPE_CHECKING:
    from aiotune.models.codegen.code import Code


@dataclass(frozen=True)
class Columns:
    count: int
    lanes: int
    vectors: int
    """In a panel: the columns that are worked on together."""

    @classmethod
    def of(cls, count: int, cpu: Cpu, vectors: int = 1) -> Self:
        return cls(count, min(cpu.lanes, 1 << count.bit_length() - 1), vectors)

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def panels(self) -> int:
        return ceil_div(self.count, self.width)

    def start(self, code: "Code", panel: Any, vector: Any = 0) -> Any:
        start = panel * self.width + vector * self.lanes
        if self.count % self.width == 0:
            return code.let(start)
        return code.least(start, self.count - self.lanes)

    def pack(self, matrix: NDArray[Any]) -> NDArray[Any]:
        """From [..., column] to [panel, ..., column of the panel]."""
        packed = np.empty((self.panels, *matrix.shape[:-1], self.width), np.float32)
        for panel, out in enumerate(packed):
            starts = panel * self.width + self.lanes * np.arange(self.vectors)
            if starts[-1] + self.lanes <= self.count:
                out[...] = matrix[..., starts[0] : starts[0] + self.width]
            else:
                starts = np.minimum(starts, self.count - self.lanes)
                out[...] = matrix[..., np.add.outer(starts, np.arange(self.lanes)).ravel()]
        return packed
