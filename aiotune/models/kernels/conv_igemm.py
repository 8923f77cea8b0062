"""Convolutions as implicit GEMMs, whose rows are the output's pixels. No patch is copied out."""

from typing import Any

import numpy as np

from aiotune.core.jsonvalue import Config
from aiotune.models.backend.builder import KernelBuilder, Memory
from aiotune.models.graph.layer import Layer, Window
from aiotune.models.graph.strides import Strided
from aiotune.models.kernels.epilogue import row_start
from aiotune.models.kernels.gemm import FindRow, Gemm, Row, Terms
from aiotune.models.kernels.panels import Panels
from aiotune.models.types import Cpu

_FEW_CHANNELS = 8


class ConvIgemm(Gemm):
    """A tap that falls in the padding is pointed at a row of zeros."""

    name = "direct"

    @classmethod
    def fits(cls, layer: Layer, cpu: Cpu) -> bool:
        return is_float_conv(layer) and not layer.is_depthwise and has_fixed_channel_stride(layer)

    @property
    def terms(self) -> Terms:
        assert self.layer.weights is not None
        height, width, channels, _ = self.layer.weights
        return Terms(height * width, channels, self.layer.inputs[0].strides[-1])

    def rows_of(self, code: KernelBuilder, data: Memory) -> FindRow:
        image, window = self.layer.inputs[0], window_of(self.layer)
        corners, stride = window_corners(self.layer, image), self.terms.stride
        padded = any(window.before + window.after)
        zeros = self.padding(code) if padded else data

        def find(pixel: Any) -> Row:
            corner = row_start(code, corners, pixel)
            line, x = code.divide(pixel, self.layer.shape[2])
            _, y = code.divide(line, self.layer.shape[1])

            def row(tap: Any, channel: Any) -> Memory:
                start, inside = corner + channel * stride, True
                places = zip((y, x), code.divide(tap, window.size[1]), strict=True)
                for axis, (at, within) in enumerate(places):
                    shift = within * window.dilation[axis] - window.before[axis]
                    start += shift * image.strides[1 + axis]
                    if window.before[axis] or window.after[axis]:
                        seen = at * window.strides[axis] + shift
                        inside = code.both(inside, code.within(seen, image.shape[1 + axis]))
                return data.at_if(inside, start, zeros)

            return row

        return find

    def padding(self, code: KernelBuilder) -> Memory:
        """What a tap in the padding reads."""
        count, dtype = self.terms.length * self.terms.stride + 1, self.layer.inputs[0].dtype
        return code.table(np.full(count, self.layer.pad_value, dtype))


class Stem(Gemm):
    """With few channels, one tap is too short a run. So the image is first copied, padded and with
    its channels last, after which each line of a window is one run."""

    name = "stem"

    @classmethod
    def fits(cls, layer: Layer, cpu: Cpu) -> bool:
        if not is_float_conv(layer) or layer.groups > 1:
            return False
        channels, gap = layer.inputs[0].shape[-1], window_of(layer).dilation[1]
        return bool(channels <= _FEW_CHANNELS and gap == 1)

    @property
    def terms(self) -> Terms:
        assert self.layer.weights is not None
        height, width, channels, _ = self.layer.weights
        return Terms(height, width * channels, 1)

    def cycles(self, config: Config) -> float:
        image = self.sized.inputs[0]
        return super().cycles(config) + self.shared(image.span / 2, image.shape[1])

    def rows_of(self, code: KernelBuilder, data: Memory) -> FindRow:
        layout, copy = self._copy(code, data)
        corners = window_corners(self.layer, layout)
        down = window_of(self.layer).dilation[0] * layout.strides[1]

        def find(pixel: Any) -> Row:
            corner = row_start(code, corners, pixel)
            return lambda tap, channel: copy.at(corner + tap * down + channel)

        return find

    def _copy(self, code: KernelBuilder, data: Memory) -> tuple[Strided, Memory]:
        image, window = self.layer.inputs[0], window_of(self.layer)
        batch, height, width, channels = image.shape
        tall = height + window.before[0] + window.after[0]
        wide = width + window.before[1] + window.after[1]
        layout = Strided.packed((batch, tall, wide, channels))
        copy, pixels = code.shared(layout.span), Panels.of(width, self.cpu)
        whole = Panels.of(wide * channels, self.cpu)
        for line in code.stage(batch * tall):
            start = line * whole.columns
            for vector in code.loop(whole.count):
                at, zero = whole.start(code, vector), code.constant(0.0, whole.lanes)
                copy.store(start + at, zero, whole.mask(code, at))
            number, y = code.divide(line, tall)
            y -= window.before[0]
            source = image.offset + number * image.strides[0] + y * image.strides[1]
            for _ in code.when(code.within(y, height)):
                for vector in code.loop(pixels.count):
                    x = pixels.start(code, vector)
                    first, mask = source + x * image.strides[2], pixels.mask(code, x)
                    planes = [
                        data.load(
                            first + at * image.strides[3], pixels.lanes, image.strides[2], mask
                        )
                        for at in range(channels)
                    ]
                    values = Panels(width * channels, pixels.lanes, 1)
                    for at, mixed in enumerate(code.interleave(planes)):
                        to = x * channels + at * pixels.lanes
                        copy.store(
                            start + window.before[1] * channels + to, mixed, values.mask(code, to)
                        )
        return layout, copy


def is_float_conv(layer: Layer) -> bool:
    return layer.kind == "conv2d" and layer.weight_dtype == "float32"


def has_fixed_channel_stride(layer: Layer) -> bool:
    return isinstance(layer.inputs[0].strides[-1], int)


def window_of(layer: Layer) -> Window:
    assert layer.window is not None
    return layer.window


def window_corners(layer: Layer, image: Strided) -> Strided:
    """Where each output pixel's window would start, were there no padding."""
    down, across = window_of(layer).strides
    strides = image.strides[0], image.strides[1] * down, image.strides[2] * across, 0
    return Strided(layer.shape, strides, image.offset)
