"""Chooses how a site's activation and weights become bytes, by the least squared error.

Each channel of an activation has a scale of its own, which is folded into the weights that read it,
as in SmoothQuant. The weights then get a scale for each column.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiotune.models.graph.nodes import Node
from aiotune.models.graph.sites import Site

Floats = NDArray[Any]

PER_ROW, CALIBRATED = "per row", "calibrated"
"""Whether an activation's range is found for each row at run time, or once, on samples."""
LEAST_STEP = 1e-30
"""That of a row of zeros."""

_KEPT_VALUES, _LEAST_KEPT_ROWS = 1 << 17, 128
_JUDGED_COLUMNS = 128
_SMOOTHING = (0, 0), (0.5, 0), (0.25, 0.25), (0.5, 0.5), (0.75, 0)
"""The powers of a channel's range, and of the inverse size of its weights, in its scale."""
_ROW_ZEROS = 128, 48, 12  # After GELU or ReLU, few codes are needed below zero.
_CLIPS = 1.0, 0.8, 0.6
_ROWS_TO_CLIP, _ROWS_TO_CENTRE = 512, 32
_WORTH_CENTRING = 0.7
"""The share of the noise that centring must get below, since a row of zeros is then not exact."""
_DEVIATIONS = 4.0  # A channel may go this far from its mean, even if no sample did.
_LEAST_SHARE = 1 / 64  # Of the widest channel, for one that was silent in the samples.


@dataclass(frozen=True, eq=False)
class Coding:
    """A value is `centre + scale * step * (code - zero)`. `step` is its row's, or else 1."""

    scale: Floats
    centre: Floats
    zero: int
    mean: Floats
    """The input at which the rounding of the weights is made up for."""

    @classmethod
    def uncalibrated(cls, site: Site, mode: str) -> "Coding":
        """It gives the same layers as any other, so tasks do not depend on the samples' values."""
        zeros = np.zeros(site.channels, np.float32)
        return cls(zeros + 1, zeros, _fixed_zero(site) if mode == CALIBRATED else 128, zeros)

    @property
    def row_factors(self) -> tuple[Floats, Floats]:
        """A row's step is the largest of its centred values, times either of these."""
        return 1 / (self.scale * (255 - self.zero)), -1 / (self.scale * self.zero)


class IntegerWeights(NamedTuple):
    codes: NDArray[np.int8]
    scale: Floats
    offset: Floats
    """Like the scale, it is for each column."""


class Statistics:
    """The range of each channel of a site's activation, and some of its rows."""

    def __init__(self, site: Site, samples: int) -> None:
        self._axis, channels = site.axis, site.channels
        self._quota = math.ceil(max(_KEPT_VALUES // channels, _LEAST_KEPT_ROWS) / samples)
        self._random = np.random.default_rng(0)
        self.low = np.full(channels, np.inf, np.float32)
        self.high = -self.low
        self.kept: list[Floats] = []

    def add(self, activation: Floats) -> None:
        rows = np.moveaxis(activation, self._axis, -1).reshape(-1, len(self.low))
        if len(rows):
            self.low = np.minimum(self.low, rows.min(0))
            self.high = np.maximum(self.high, rows.max(0))
            self.kept.append(rows[self._random.permutation(len(rows))[: self._quota]])

    @property
    def is_usable(self) -> bool:
        """Whether the activation was seen, was finite, and was not always zero."""
        return bool(0 < np.maximum(-self.low, self.high).max() < np.inf)


def choose_coding(site: Site, mode: str, statistics: Statistics) -> Coding:
    rows = np.concatenate(statistics.kept)
    noise = _Noise(site, rows, mode)
    with np.errstate(all="ignore"):
        candidates = _candidates(site, mode, statistics, rows, noise.weight_sizes)
        return min(candidates, key=noise.of)


def quantise_weights(layer: Node, coding: Coding) -> IntegerWeights:
    weights = layer.detail.weights
    taps = tuple(range(weights.ndim - 2))
    scaled = weights * _by_input(coding.scale, layer)
    scale = np.abs(scaled).max((*taps, -2)) / 127
    scale[scale < np.finfo(np.float32).tiny] = 1
    scaled /= scale
    rounded = np.rint(scaled)
    offset = np.zeros(len(scale))
    if coding.centre.any():
        offset += (weights.sum(taps) * _by_input(coding.centre, layer)).sum(0, float)
    if (mean := (coding.mean - coding.centre) / coding.scale).any():
        offset += ((scaled - rounded).sum(taps) * _by_input(mean, layer)).sum(0, float) * scale
    return IntegerWeights(rounded.astype(np.int8), scale, offset)


def _fixed_zero(site: Site) -> int:
    """A convolution's padding holds it, so it is part of the layer, and cannot follow the data."""
    return 128 if site.ceiling is None else 0


def _candidates(
    site: Site, mode: str, statistics: Statistics, rows: Floats, weight_sizes: Floats
) -> Iterator[Coding]:
    mean, spread = rows.mean(0), _DEVIATIONS * rows.std(0, float).astype(np.float32)
    low, high = statistics.low, statistics.high
    if mode == CALIBRATED:
        low, high = np.minimum(low, mean - spread), np.maximum(high, mean + spread)
    zero, ceiling, centres = _fixed_zero(site), site.ceiling, [np.zeros_like(mean)]
    if len(rows) >= _ROWS_TO_CENTRE and (mode == PER_ROW or (zero and not site.is_padded)):
        centres.append(mean if mode == PER_ROW else (low + high) / 2)
    clips = _CLIPS if len(rows) >= _ROWS_TO_CLIP and not site.is_dense else _CLIPS[:1]
    for centre, (of_range, of_weights) in itertools.product(centres, _SMOOTHING):
        reach = np.maximum(high - centre, centre - low)
        shape = _relative(reach) ** of_range / _relative(weight_sizes) ** of_weights
        if mode == PER_ROW:
            yield from (Coding(shape / shape.min(), centre, at, centre) for at in _ROW_ZEROS)
            continue
        for clip in clips:
            scale = shape * max((reach / shape).max() * clip / (255 - zero), LEAST_STEP)
            # The last code then does the work of the clamp before it, as of ReLU6.
            scale = scale if ceiling is None else np.minimum(scale, ceiling / 255)
            yield Coding(scale, centre, zero, mean)


def _relative(sizes: Floats) -> Floats:
    return np.maximum(sizes / (sizes.max() or 1), _LEAST_SHARE)


def _by_input(values: Floats, layer: Node) -> Floats:
    """A value for each input channel, shaped to broadcast to the layer's weights."""
    groups, columns = layer.detail.groups, layer.detail.weights.shape[-1]
    grouped = values.reshape(groups, -1).T
    return grouped if groups == 1 else np.repeat(grouped, columns // groups, axis=1)


class _Noise:
    """The squared error that a coding adds to a site's results, if roundings are independent."""

    def __init__(self, site: Site, rows: Floats, mode: str) -> None:
        self._rows, self._mode = rows, mode
        self._energy = np.zeros(site.channels)
        self._peaks: list[tuple[Node, slice, Floats, float]] = []
        for layer in site.layers:
            inputs, columns = layer.detail.weights.shape[-2:]
            weights = layer.detail.weights.reshape(-1, inputs, columns)
            squares = np.einsum("tic,tic->ic", weights, weights)
            self._energy += squares.reshape(inputs, layer.detail.groups, -1).sum(2).T.ravel()
            stride = max(columns // _JUDGED_COLUMNS, 1) if layer.detail.groups == 1 else 1
            judged = slice(None, None, stride)
            peaks = np.abs(weights[..., judged]).max(0)
            self._peaks.append((layer, judged, peaks, len(weights) * columns / peaks.shape[1]))
        self.weight_sizes = np.sqrt(self._energy).astype(np.float32)
        """For each input channel."""

    def of(self, coding: Coding) -> float:
        centred = self._rows - coding.centre
        steps = centred / coding.scale
        if self._mode == PER_ROW:
            above, below = steps.max(1) / (255 - coding.zero), -steps.min(1) / coding.zero
            squares = np.square(np.maximum(above, below), dtype=float).mean() / 12
        else:
            clipped = steps - steps.clip(-coding.zero, 255 - coding.zero)
            squares = _mean_squares(clipped) + (steps != 0).mean(0) / 12
        total = float((squares * np.square(coding.scale, dtype=float) * self._energy).sum())
        swing = _mean_squares(steps - (coding.mean - coding.centre) / coding.scale)
        for layer, judged, peaks, count in self._peaks:
            step = (peaks * _by_input(coding.scale, layer)[:, judged]).max(0).astype(float) / 127
            total += count * (step**2 / 12 * _by_input(swing, layer)[:, judged].sum(0)).sum()
        total /= _WORTH_CENTRING if coding.centre.any() else 1
        return total if math.isfinite(total) else math.inf


def _mean_squares(rows: Floats) -> Floats:
    squares: Floats = np.einsum("rc,rc->c", rows, rows)
    return squares / len(rows)
