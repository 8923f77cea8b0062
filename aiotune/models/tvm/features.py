"""Features of schedules that mean the same in every kernel, worked out from the decisions alone.

TVM's own features need each candidate lowered, at 20 ms apiece. These take microseconds, so a
search can weigh hundreds of candidates for each one that it builds. The analytic estimate of
speed has constants chosen by hand. It is only a prior, which the shared cost model corrects.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.models.tvm.sketch import AT_ROOT, INLINED, ChoiceDecision, Sketch, TileDecision

Column = NDArray[Any] | float

_STEPS = ("CacheWrite", "CacheRead", "ReverseComputeAt", "RFactor", "ComputeInline", "Split")
_LEVELS = 6  # Levels of tiles that get columns: those of `SSRSRS`, TVM's tiling for a CPU.
_GENERAL = len(_STEPS) + 10  # Columns that every sketch has.
COLUMNS = _GENERAL + 4 * _LEVELS + 19  # Then those of `footprints`, and of `on_cpu`.
_CACHE_BYTES = (32 << 10, 512 << 10)  # The assumed sizes of L1 and L2,
_FILL_BYTES = (64, 16)  # and the bytes that reach each in one cycle.
_INLINED_PENALTY = 1.5  # In log2 speed, for a producer that is inlined into the main block.
_LONG_BODY, _LONG_BODY_PENALTY = 400, 0.5  # The same for an unrolled body of this many vectors.


@dataclass(frozen=True)
class CpuResources:
    vector_bytes: int
    registers: int
    threads: int


@dataclass(frozen=True)
class BufferAccess:
    """How a block indexes one buffer."""

    shape: NDArray[Any]
    steps: NDArray[Any]
    """For each dimension of the buffer and each axis of the block, how far one step moves."""

    def footprint(self, tiles: NDArray[Any]) -> NDArray[Any]:
        """The elements touched by tiles of these sizes, a row of sizes for each point."""
        return np.asarray(np.minimum(1 + (tiles - 1) @ self.steps.T, self.shape).prod(axis=1))

    def stride(self, axis: int) -> float:
        later = np.cumprod([1.0, *self.shape[:0:-1]])[::-1]
        return float(later @ self.steps[:, axis]) if len(self.shape) else 0.0


@dataclass(frozen=True)
class AnchorBlock:
    """The block that does a kernel's main reduction."""

    name: str
    extents: NDArray[Any]
    reduces: NDArray[np.bool_]
    accesses: list[BufferAccess]
    """The output, then the inputs."""
    itemsize: int


def sketch_features(
    sketch: Sketch,
    points: NDArray[Any],
    anchor: AnchorBlock | None,
    cpu: CpuResources | None,
    work: float,
) -> tuple[NDArray[Any], NDArray[Any]]:
    """A row for each point of a sketch (NaN is "does not apply"), and its estimated log2 speed."""
    decisions = zip(sketch.decisions, sketch.spans, strict=True)
    pairs = [(decision, points[:, span]) for decision, span in decisions]
    choices = [(d, values[:, 0]) for d, values in pairs if isinstance(d, ChoiceDecision)]
    locations = [values for choice, values in choices if choice.is_location]
    unrolls = (values for choice, values in choices if choice.name.startswith("unroll"))
    unroll = next(unrolls, np.zeros(len(points)))
    last_factors = [values[:, -1] for d, values in pairs[::-1] if isinstance(d, TileDecision)]
    columns: list[Column] = [float(sketch.steps[step]) for step in _STEPS]
    columns += [math.log2(work), unroll, float(sketch.fused_under)]
    columns += _padded(locations, 4) + _padded(last_factors, 2)
    columns.append(sum((values == INLINED for values in locations), np.zeros(len(points))))
    prior = np.zeros(len(points))
    if anchor is not None and (nest := _LoopNest.of(sketch, pairs, anchor)) is not None:
        columns += nest.footprints()
        if cpu is not None:
            more, prior = nest.on_cpu(cpu, unroll, locations[0] if locations else None)
            columns += more
    rows = np.full((len(points), COLUMNS), np.nan, np.float32)
    for index, column in enumerate(columns):
        rows[:, index] = column
    return rows, prior


class _LoopNest:
    """The main block's loops, as levels of tiles from the innermost out."""

    def __init__(self, anchor: AnchorBlock, levels: list[NDArray[Any]], tiling: str) -> None:
        self._anchor = anchor
        self._levels = levels
        self._tiling = tiling
        self._sizes = np.cumprod(levels, axis=0)
        self._accesses = anchor.accesses[:3]

    @classmethod
    def of(cls, sketch: Sketch, pairs: list[Any], anchor: AnchorBlock) -> "_LoopNest | None":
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
        self, cpu: CpuResources, unroll: NDArray[Any], location: NDArray[Any] | None
    ) -> tuple[list[Column], NDArray[Any]]:
        """Treat the innermost tile as a GEMM micro-kernel, and estimate its cycles per step."""
        if self._tiling != "SSRSRS":
            return [], np.zeros(len(unroll))
        anchor, inner = self._anchor, self._levels[0]
        spatial = np.flatnonzero(~anchor.reduces)
        vector_axis = int(max(spatial[anchor.extents[spatial] > 1], default=spatial[-1]))
        strides = [access.stride(vector_axis) for access in self._accesses[1:]]
        lanes = cpu.vector_bytes / anchor.itemsize
        width, tile = inner[:, vector_axis], inner.prod(axis=1)
        vectors = np.ceil(width / lanes)
        rows = tile / width
        accumulators = rows * vectors
        loads = np.zeros(len(unroll))
        for access, stride in zip(self._accesses[1:], strides, strict=True):
            across = access.footprint(np.where(np.arange(inner.shape[1]) == vector_axis, 1, inner))
            loads += across * (1 if stride == 0 else np.minimum(vectors * stride**2, width))
        depth = self._levels[1].prod(axis=1)
        in_registers = (accumulators <= cpu.registers - 3) & ((rows <= unroll) | (rows == 1))
        # Two multiply-adds and two loads a cycle, and four cycles before a sum can be used again.
        cycles = np.maximum(np.maximum(accumulators, loads) / 2, 4)
        # Accumulators in registers are loaded and stored once a tile, and spilled ones each step.
        cycles += np.where(in_registers, (2 * accumulators + 6) / depth, 1.5 * accumulators)
        streamed = [self._bytes_per_term(capacity) for capacity in _CACHE_BYTES]
        cycles += tile * (streamed[0] / _FILL_BYTES[0] + streamed[1] / _FILL_BYTES[1])
        jobs = (self._levels[5] * self._levels[4]).prod(axis=1)
        balance = jobs / (np.ceil(jobs / cpu.threads) * cpu.threads)
        recomputed = self._producer_runs(location)
        speed = tile / cycles * balance
        speed = 1 / (1 / speed + recomputed)
        inlined = np.zeros(len(unroll)) if location is None else location == INLINED
        body = self._unrolled_body(unroll, vector_axis)
        prior = np.log2(speed) - _INLINED_PENALTY * inlined
        prior -= _LONG_BODY_PENALTY * (body * vectors > _LONG_BODY)
        outer_axes = spatial[spatial < vector_axis]
        before = inner[:, outer_axes[-1]] if len(outer_axes) else np.nan
        lane_use = width / (vectors * lanes)
        columns: list[Column] = [width, lane_use, before, rows, accumulators, loads / accumulators]
        columns += [in_registers, jobs, balance, recomputed, body, *streamed, *_padded(strides, 2)]
        columns += [float(anchor.extents[vector_axis]), self._levels[2][:, vector_axis]]
        return [*columns, self._levels[1][:, -1], prior], prior

    def _bytes_per_term(self, capacity: int) -> NDArray[Any]:
        """The traffic into a cache, if the largest level that fits is loaded whole each time."""
        traffic = None
        for sizes in self._sizes:
            elements = sum(access.footprint(sizes) for access in self._accesses)
            touched = elements * self._anchor.itemsize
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
        """How many elements of a padded input are computed for each term of the reduction."""
        if location is None or len(self._accesses) < 2:
            return np.zeros(len(self._levels[0]))
        under = np.tile(self._anchor.extents, (len(location), 1))
        for index, (level, axis) in enumerate(self._loops()):
            if index > location.max():
                break
            under[:, axis] /= np.where(index <= location, self._levels[level][:, axis], 1)
        made = self._accesses[1].footprint(under) / under.prod(axis=1)
        return np.where(location >= AT_ROOT, made, 0)

    def _unrolled_body(self, unroll: NDArray[Any], vector_axis: int) -> NDArray[Any]:
        """How many statements unrolling produces, which affects the build's time as well."""
        body, going = np.ones(len(unroll)), np.ones(len(unroll), bool)
        for level, axis in self._loops()[::-1]:
            if (level, axis) != (0, vector_axis):
                grown = body * self._levels[level][:, axis]
                going &= grown <= np.maximum(unroll, 1)
                body = np.where(going, grown, body)
        return body


def _padded(columns: list[Any], length: int) -> list[Column]:
    return [*columns, *[math.nan] * length][:length]
