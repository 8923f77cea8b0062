"""Features of schedules that mean the same in every kernel, worked out from the decisions alone.

TVM's own features need each candidate lowered, at 20 ms apiece. These take microseconds, so a
search can weigh hundreds of candidates for each one that it builds.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.models.tvm.sketch import AT_ROOT, INLINED, Choice, Sketch, Tile

Column = NDArray[Any] | float

_STEPS = ("CacheWrite", "CacheRead", "ReverseComputeAt", "RFactor", "ComputeInline", "Split")
_LEVELS = 6
_GENERAL = len(_STEPS) + 10
COLUMNS = _GENERAL + 4 * _LEVELS + 19
_CACHE_BYTES = (32 << 10, 512 << 10)


@dataclass(frozen=True)
class Machine:
    vector_bytes: int
    registers: int
    threads: int


@dataclass(frozen=True)
class Access:
    """How a block indexes one buffer."""

    shape: NDArray[Any]
    steps: NDArray[Any]
    """For each side of the buffer and each axis of the block, how far one step moves."""

    def footprint(self, tiles: NDArray[Any]) -> NDArray[Any]:
        """The elements touched by tiles of these sizes, a row of sizes for each point."""
        return np.asarray(np.minimum(1 + (tiles - 1) @ self.steps.T, self.shape).prod(axis=1))

    def stride(self, axis: int) -> float:
        later = np.cumprod([1.0, *self.shape[:0:-1]])[::-1]
        return float(later @ self.steps[:, axis]) if len(self.shape) else 0.0


@dataclass(frozen=True)
class Anchor:
    """The block that does a kernel's main sum."""

    name: str
    extents: NDArray[Any]
    reduces: NDArray[np.bool_]
    accesses: list[Access]
    """The output, then the inputs."""
    itemsize: int


def sketch_features(
    sketch: Sketch,
    points: NDArray[Any],
    anchor: Anchor | None,
    machine: Machine | None,
    work: float,
) -> tuple[NDArray[Any], NDArray[Any]]:
    """A row for each point of a sketch (NaN is "does not apply"), and a guess at its log2 speed."""
    pairs = [
        (one, points[:, span]) for one, span in zip(sketch.decisions, sketch.spans, strict=True)
    ]
    choices = [(one, values[:, 0]) for one, values in pairs if isinstance(one, Choice)]
    locations = [values for one, values in choices if one.is_location]
    unroll = next((v for one, v in choices if one.name.startswith("unroll")), np.zeros(len(points)))
    last_factors = [values[:, -1] for one, values in pairs[::-1] if isinstance(one, Tile)]
    columns: list[Column] = [float(sketch.steps[step]) for step in _STEPS]
    columns += [math.log2(work), unroll, float(sketch.fused_under)]
    columns += _padded(locations, 4) + _padded(last_factors, 2)
    columns.append(sum((values == INLINED for values in locations), np.zeros(len(points))))
    prior = np.zeros(len(points))
    if anchor is not None and (nest := _Nest.of(sketch, pairs, anchor)) is not None:
        columns += nest.footprints()
        if machine is not None:
            more, prior = nest.on_cpu(machine, unroll, locations[0] if locations else None)
            columns += more
    rows = np.full((len(points), COLUMNS), np.nan, np.float32)
    for at, column in enumerate(columns):
        rows[:, at] = column
    return rows, prior


class _Nest:
    """The main block's loops, as levels of tiles from the innermost out."""

    def __init__(self, anchor: Anchor, levels: list[NDArray[Any]], tiling: str) -> None:
        self._anchor = anchor
        self._levels = levels
        self._tiling = tiling
        self._sizes = np.cumprod(levels, axis=0)
        self._accesses = anchor.accesses[:3]

    @classmethod
    def of(cls, sketch: Sketch, pairs: list[Any], anchor: Anchor) -> "_Nest | None":
        tiles = pairs[sketch.first_tile :][: len(anchor.extents)]
        expected = [
            (extent, sketch.tiling.count("R" if reduces else "S"))
            for extent, reduces in zip(anchor.extents, anchor.reduces, strict=True)
        ]
        if [(getattr(tile, "extent", None), tile.width) for tile, _ in tiles] != expected:
            return None
        levels = []
        for depth, kind in enumerate(sketch.tiling):
            part = sketch.tiling[:depth].count(kind)
            level = np.ones((len(tiles[0][1]), len(tiles)))
            for axis in np.flatnonzero(anchor.reduces == (kind == "R")):
                level[:, axis] = tiles[axis][1][:, part]
            levels.append(level)
        return cls(anchor, levels[::-1], sketch.tiling)

    def footprints(self) -> list[Column]:
        """For each level: its trip count, and how much of each buffer it touches."""
        columns: list[Column] = []
        for level, sizes in list(zip(self._levels, self._sizes, strict=True))[:_LEVELS]:
            touched = [access.footprint(sizes) for access in self._accesses]
            columns += [level.prod(axis=1), *_padded(touched, 3)]
        return _padded(columns, 4 * _LEVELS)

    def on_cpu(
        self, machine: Machine, unroll: NDArray[Any], location: NDArray[Any] | None
    ) -> tuple[list[Column], NDArray[Any]]:
        """Treats the innermost tile as a block of registers, and counts its cycles per step."""
        if self._tiling != "SSRSRS":
            return [], np.zeros(len(unroll))
        anchor, inner = self._anchor, self._levels[0]
        spatial = np.flatnonzero(~anchor.reduces)
        along = int(max(spatial[anchor.extents[spatial] > 1], default=spatial[-1]))
        strides = [access.stride(along) for access in self._accesses[1:]]
        lanes = machine.vector_bytes / anchor.itemsize
        width, tile = inner[:, along], inner.prod(axis=1)
        vectors = np.ceil(width / lanes)
        rows = tile / width
        sums = rows * vectors
        loads = np.zeros(len(unroll))
        for access, stride in zip(self._accesses[1:], strides, strict=True):
            across = access.footprint(np.where(np.arange(inner.shape[1]) == along, 1, inner))
            loads += across * (1 if stride == 0 else np.minimum(vectors * stride**2, width))
        depth = self._levels[1].prod(axis=1)
        in_registers = (sums <= machine.registers - 3) & ((rows <= unroll) | (rows == 1))
        # Two multiply-adds and two loads a cycle, and four cycles before a sum can be used again.
        cycles = np.maximum(np.maximum(sums, loads) / 2, 4)
        cycles += np.where(in_registers, (2 * sums + 6) / depth, 1.5 * sums)
        streamed = [self._bytes_per_term(capacity) for capacity in _CACHE_BYTES]
        cycles += tile * (streamed[0] / 64 + streamed[1] / 16)
        jobs = (self._levels[5] * self._levels[4]).prod(axis=1)
        balance = jobs / (np.ceil(jobs / machine.threads) * machine.threads)
        redone = self._producer_runs(location)
        speed = tile / cycles * balance
        speed = 1 / (1 / speed + redone)
        inlined = np.zeros(len(unroll)) if location is None else location == INLINED
        body = self._unrolled_body(unroll, along)
        prior = np.log2(speed) - 1.5 * inlined - 0.5 * (body * vectors > 400)
        before = inner[:, spatial[spatial < along][-1]] if (spatial < along).any() else np.nan
        columns: list[Column] = [width, width / (vectors * lanes), before, rows, sums, loads / sums]
        columns += [in_registers, jobs, balance, redone, body, *streamed, *_padded(strides, 2)]
        columns += [float(anchor.extents[along]), self._levels[2][:, along], self._levels[1][:, -1]]
        return [*columns, prior], prior

    def _bytes_per_term(self, capacity: int) -> NDArray[Any]:
        """The traffic into a cache, if the largest level that fits is loaded whole each time."""
        traffic = None
        for sizes in self._sizes:
            touched = (
                sum(access.footprint(sizes) for access in self._accesses) * self._anchor.itemsize
            )
            here = touched / sizes.prod(axis=1)
            traffic = here if traffic is None else np.where(touched <= capacity, here, traffic)
        return np.asarray(traffic)

    def _loops(self) -> list[tuple[int, int]]:
        """Each loop's level and axis, outermost first."""
        return [
            (len(self._tiling) - 1 - depth, int(axis))
            for depth, kind in enumerate(self._tiling)
            for axis in np.flatnonzero(self._anchor.reduces == (kind == "R"))
        ]

    def _producer_runs(self, location: NDArray[Any] | None) -> NDArray[Any]:
        """Elements of a padded input that are made, per term of the sum."""
        if location is None or len(self._accesses) < 2:
            return np.zeros(len(self._levels[0]))
        under = np.tile(self._anchor.extents, (len(location), 1))
        for at, (level, axis) in enumerate(self._loops()):
            if at > location.max():
                break
            under[:, axis] /= np.where(at <= location, self._levels[level][:, axis], 1)
        made = self._accesses[1].footprint(under) / under.prod(axis=1)
        return np.where(location >= AT_ROOT, made, 0)

    def _unrolled_body(self, unroll: NDArray[Any], along: int) -> NDArray[Any]:
        """How many statements TVM writes out. It bears on the time to build as well."""
        body, going = np.ones(len(unroll)), np.ones(len(unroll), bool)
        for level, axis in self._loops()[::-1]:
            if (level, axis) != (0, along):
                grown = body * self._levels[level][:, axis]
                going &= grown <= np.maximum(unroll, 1)
                body = np.where(going, grown, body)
        return body


def _padded(columns: list[Any], length: int) -> list[Column]:
    return [*columns, *[math.nan] * length][:length]
