"""Covers an axis of any length with whole vectors.

Along a fixed axis the last vector starts early and overlaps the one before, so a few values are
computed twice, and no mask is needed. An open axis may be shorter than a vector, so it is masked.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from aiotune.models.backend.builder import KernelBuilder
from aiotune.models.backend.values import Value
from aiotune.models.graph.sizes import Size, ceil_div
from aiotune.models.types import Cpu


@dataclass(frozen=True)
class Panels:
    columns: Any
    lanes: int
    vectors: int
    """In a panel: the columns that are worked on together."""

    @classmethod
    def of(cls, columns: Size, cpu: Cpu, vectors: int = 1) -> Self:
        if not isinstance(columns, int):
            return cls(columns, cpu.lanes, vectors)
        return cls(columns, min(cpu.lanes, 1 << max(columns.bit_length() - 1, 0)), vectors)

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def count(self) -> Any:
        return ceil_div(self.columns, self.width)

    def start(self, code: KernelBuilder, panel: Any, vector: Any = 0) -> Any:
        start = panel * self.width + vector * self.lanes
        if not isinstance(self.columns, int) or self.columns % self.width == 0:
            return start
        return code.least(start, self.columns - self.lanes)

    def mask(self, code: KernelBuilder, start: Any) -> Value | None:
        """The lanes of the vector at `start` that are inside the axis, unless all must be."""
        if isinstance(self.columns, int):
            return None
        return code.first_lanes(self.columns - start, self.lanes)

    def pack(self, matrix: NDArray[Any]) -> NDArray[Any]:
        """From [..., column] to [panel, ..., column of the panel]."""
        packed = np.empty((self.count, *matrix.shape[:-1], self.width), matrix.dtype)
        for panel, out in enumerate(packed):
            starts = panel * self.width + self.lanes * np.arange(self.vectors)
            if starts[-1] + self.lanes <= self.columns:
                out[...] = matrix[..., starts[0] : starts[0] + self.width]
            else:
                starts = np.minimum(starts, self.columns - self.lanes)
                out[...] = matrix[..., np.add.outer(starts, np.arange(self.lanes)).ravel()]
        return packed
