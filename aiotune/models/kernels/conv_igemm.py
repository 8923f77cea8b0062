"""Convolutions as products whose rows are the output's pixels. No patch is ever copied out."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aiotune.core.jsonvalue import Config
from aiotune.models.layers.layer import Layer, Window
from aiotune.models.layers.strides import Strided
from aiotune.models.templates.columns import Columns
from aiotune.models.templates.epilogue import row_start
from aiotune.models.templates.product import Product, Row, Terms

if TYPE_CHECKING:
    from aiotune.models.codegen.code import Code, Memory

_FEW_CHANNELS = 8


class Direct(Product):
    """A tap that falls in the padding is pointed at a row of zeros."""

    name = "direct"

    @classmethod
    def fits(cls, layer: Layer) -> bool:
        return layer.kind == "conv2d" and not layer.is_depthwise

    @property
    def terms(self) -> Terms:
        assert self.layer.weights is not None
        height, width, channels, _ = self.layer.weights
        return Terms(height * width, channels, self.layer.inputs[0].strides[-1])

    def rows_of(self, code: "Code", data: "Memory") -> Callable[[Any], Row]:
        image, window = self.layer.inputs[0], window_of(self.layer)
        corners, stride = _corners(self.layer, image), self.terms.stride
        padded = any(window.before + window.after)
        zeros = code.zeros(self.terms.length * stride + 1, self.cpu.lanes) if padded else data

        def find(pixel: Any) -> Row:
            corner = row_start(code, corners, pixel)
            line, x = code.divide(pixel, self.layer.shape[2])
            _, y = code.divide(line, self.layer.shape[1])

            def row(tap: Any, channel: Any) -> "Memory":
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


class Stem(Product):
    """With few channels, one tap is too short a run. So the image is first copied, padded and with
    its channels last, after which each line of a window is one run."""

    name = "stem"

    @classmethod
    def fits(cls, layer: Layer) -> bool:
        if layer.kind != "conv2d" or layer.groups > 1:
            return False
        return layer.inputs[0].shape[-1] <= _FEW_CHANNELS and window_of(layer).dilation[1] == 1

    @property
    def terms(self) -> Terms:
        assert self.layer.weights is not None
        height, width, channels, _ = self.layer.weights
        return Terms(height, width * channels, 1)

    def cycles(self, config: Config) -> float:
        image = self.layer.inputs[0]
        return super().cycles(config) + self.shared(image.span / 2, image.shape[1])

    def rows_of(self, code: "Code", data: "Memory") -> Callable[[Any], Row]:
        layout, copy = self._copy(code, data)
        corners = _corners(self.layer, layout)
        down = window_of(self.layer).dilation[0] * layout.strides[1]

        def find(pixel: Any) -> Row:
            corner = row_start(code, corners, pixel)
            return lambda tap, channel: copy.at(corner + tap * down + channel)

        return find

    def _copy(self, code: "Code", data: "Memory") -> tuple[Strided, "Memory"]:
        image, window = self.layer.inputs[0], window_of(self.layer)
        batch, height, width, channels = image.shape
        tall = height + window.before[0] + window.after[0]
        wide = width + window.before[1] + window.after[1]
        layout = Strided.packed((batch, tall, wide, channels))
        copy = code.scratch(layout.span)
        whole, pixels = Columns.of(wide * channels, self.cpu), Columns.of(width, self.cpu)
        for line in code.loop(batch * tall, parallel=True):
            start = code.let(line * whole.count)
            for vector in code.loop(whole.panels):
                zero = code.constant(0.0, whole.lanes)
                copy.store(start + whole.start(code, vector), zero, whole.lanes)
            number, y = code.divide(line, tall)
            y = code.let(y - window.before[0])
            source = code.let(image.offset + number * image.strides[0] + y * image.strides[1])
            for _ in code.when(code.within(y, height)):
                for vector in code.loop(pixels.panels):
                    x = pixels.start(code, vector)
                    first = source + x * image.strides[2]
                    planes = [
                        data.load(first + at * image.strides[3], pixels.lanes, image.strides[2])
                        for at in range(channels)
                    ]
                    to = start + (x + window.before[1]) * channels
                    for at, mixed in enumerate(code.interleave(planes, pixels.lanes)):
                        copy.store(to + at * pixels.lanes, mixed, pixels.lanes)
        return layout, copy


def window_of(layer: Layer) -> Window:
    assert layer.window is not None
    return layer.window


def _corners(layer: Layer, image: Strided) -> Strided:
    """Where each output pixel's window would start, were there no padding."""
    down, across = window_of(layer).strides
    strides = image.strides[0], image.strides[1] * down, image.strides[2] * across, 0
    return Strided(layer.shape, strides, image.offset)
