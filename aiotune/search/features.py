"""Turns points of a knob space into what the models see, by looking up each knob's table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.search.knob_columns import KnobColumns, Table, twos
from aiotune.search.knob_rules import KnobPoint
from aiotune.search.protocols import Features, GPFeatures
from aiotune.search.user_features import UserFeatures
from aiotune.space.knobs import Knob

MAX_TABULATED = 256

_MAX_PAIRED = 12
_MAX_DETAILED = 40
_USUAL_KNOBS = 7
_LARGEST = 1e37


class KnobFeatures:
    """Trees see each number, each product of two, and the power of two and odd part of those.

    Speed follows products (a tile's area against the registers) and divisibility (a width against
    the vector's), and a tree can express neither from the raw values.
    """

    def __init__(self, knobs: Sequence[Knob], extra: UserFeatures | None = None) -> None:
        self.extra = extra
        self.varied = [at for at, knob in enumerate(knobs) if knob.size > 1] or [0]
        """The knobs that have columns."""
        detailed = len(self.varied) <= _MAX_DETAILED
        self._columns = {at: KnobColumns(knobs[at], detailed=detailed) for at in self.varied}
        self._whole = {
            at: columns.table(range(knobs[at].size))
            for at, columns in self._columns.items()
            if knobs[at].size <= MAX_TABULATED
        }
        widths = [width for one in self._columns.values() for width in one.widths]
        self._axes = np.repeat(np.arange(len(widths)), np.array(widths, np.intp))
        weights = np.array([weight for one in self._columns.values() for weight in one.weights])
        self._weights = weights * min(1, _USUAL_KNOBS / len(self.varied))
        numbers = sum(one.table([0]).sizes.shape[1] for one in self._columns.values())
        self._pairs = np.triu_indices(min(numbers, _MAX_PAIRED), k=1)

    def table(self, at: int, positions: Sequence[int]) -> Table:
        """Rows for some positions of a large knob. A small knob's table always has them all."""
        return self._whole.get(at) or self._columns[at].table(positions)

    def of_points(self, points: Sequence[KnobPoint]) -> Features:
        tables, picks = [], np.empty((len(self.varied), len(points)), np.intp)
        by_knob = list(zip(*points, strict=True))
        for at, pick in zip(self.varied, picks, strict=True):
            positions = by_knob[at] if points else ()
            tables.append(self.table(at, positions))
            pick[:] = positions if at in self._whole else np.arange(len(points))
        return self.look_up(tables, picks, points)

    def look_up(
        self, tables: Sequence[Table], picks: NDArray[np.intp], points: Sequence[KnobPoint]
    ) -> Features:
        """`picks[k, p]` is the row of `tables[k]` that holds the value of `points[p]`."""

        def gather(name: str) -> list[NDArray[Any]]:
            pairs = zip(tables, picks, strict=True)
            return [getattr(table, name).take(pick, axis=0) for table, pick in pairs]

        sizes = np.concatenate(gather("sizes"), axis=1)
        first, second = self._pairs
        sizes = np.hstack([sizes, sizes[:, first] * sizes[:, second]]).clip(-_LARGEST, _LARGEST)
        even = twos(sizes)
        extra = self.extra.rows(points) if self.extra else np.empty((len(points), 0), np.float32)
        rows = np.hstack([extra, sizes, even, sizes / even, *gather("labels")], dtype=np.float32)
        places = np.concatenate(gather("places"), axis=1)
        pow2_count = np.sum(gather("pow2_count"), axis=0)
        geometry = GPFeatures(places, self._axes, self._weights, pow2_count, extra)
        return Features(rows, geometry=geometry)
