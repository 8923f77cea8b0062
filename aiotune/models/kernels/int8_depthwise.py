"""A depthwise convolution of uint8 by int8.

The lines of a window are interleaved into words, so one instruction takes a column of taps.
"""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from aiotune.core.jsonvalue import Config
from aiotune.models.backend.builder import KernelBuilder, Memory, Register
from aiotune.models.backend.values import Value
from aiotune.models.graph.layer import Layer
from aiotune.models.graph.sizes import Sizes, ceil_div
from aiotune.models.kernels.algorithm import KernelArgs
from aiotune.models.kernels.conv_igemm import window_of
from aiotune.models.kernels.int8_instructions import arithmetic_of, is_int8
from aiotune.models.kernels.sliding_window import LineTile, SlidingWindow
from aiotune.models.types import Cpu


class Int8Depthwise(SlidingWindow):
    name = "int8_depthwise"

    def __init__(self, layer: Layer, cpu: Cpu, sizes: Sizes) -> None:
        super().__init__(layer, cpu, sizes)
        self._arithmetic = arithmetic_of(layer, cpu)
        self.packed_dtype = self._arithmetic.word_dtype

    @classmethod
    def fits(cls, layer: Layer, cpu: Cpu) -> bool:
        return is_int8(layer) and layer.is_depthwise

    def pack(self, config: Config, weights: NDArray[Any]) -> NDArray[Any]:
        words = self._arithmetic.words(weights[:, :, 0].swapaxes(0, 1))
        return self.channels.pack(words.swapaxes(0, 1))

    def window_cycles(self, pixels: int) -> float:
        window, arithmetic = window_of(self.layer), self._arithmetic
        height, width = window.size
        columns = min(pixels * width, (pixels - 1) * window.strides[1] + width)
        products = max(pixels, 4) * width * arithmetic.cycles + 2 * width
        return float(ceil_div(height, arithmetic.kr) * products + columns * height / 2)

    def sums_of(
        self, code: KernelBuilder, args: KernelArgs, tile: LineTile, vector: Any
    ) -> list[Register]:
        """A line in the padding is read from the nearest real one, with its weights set to 0."""
        window, arithmetic, lanes = window_of(self.layer), self._arithmetic, self.channels.lanes
        _, height, width, depth = self.layer.inputs[0].shape
        image, y = code.divide(tile.line, self.layer.shape[1])
        top = y * window.strides[0] - window.before[0]
        ys = [top + tap * window.dilation[0] for tap in range(window.size[0])]
        groups = [ys[at : at + arithmetic.kr] for at in range(0, len(ys), arithmetic.kr)]
        first = tile.left * window.strides[1] - window.before[1]
        start = (image * height * width + first) * depth + self.channels.start(code, vector)
        padding = self._repeated(code, self.layer.pad_value)
        weights, base = self._weights(code, args.weights, vector, groups)
        sums = [code.register(base) for _ in range(tile.pixels)]
        for group, taps in zip(groups, weights, strict=True):
            nearest = [code.most(code.least(at, height - 1), 0) for at in group]
            lines = [args.inputs[0].at(start + at * (width * depth)) for at in nearest]
            for across, pairs in sorted(self.users(None, tile.pixels).items()):
                words = code.register(padding)
                inside = code.within(first + across, width) if tile.is_checked else True
                inside = code.both(code.both(across in tile.users, inside), code.within(0, height))
                for _ in code.when(inside):
                    words.set(self._words(code, [at.load(across * depth, lanes) for at in lines]))
                for pixel, tap in pairs:
                    total = sums[pixel].get()
                    sums[pixel].set(arithmetic.multiply_add(code, words.get(), taps[tap], total))
        return sums

    def _weights(
        self, code: KernelBuilder, packed: Memory, vector: Any, groups: Sequence[Sequence[Any]]
    ) -> tuple[list[list[Value]], Value]:
        """Each group of lines' weights; and what the padded lines and the offset add to a sum."""
        window, arithmetic, lanes = window_of(self.layer), self._arithmetic, self.channels.lanes
        height, bits = self.layer.inputs[0].shape[1], 32 // arithmetic.kr
        base = lost = code.constant(0, lanes, "int32")
        weights: list[list[Value]] = []
        for number, group in enumerate(groups):
            outside = code.constant(0, 1, "int32")
            for field, y in enumerate(group):
                mask = code.constant(2**bits - 1, 1, "int32") << field * bits
                outside = code.select(code.within(y, height), outside, outside | mask)
            weights.append([])
            for x in range(window.size[1]):
                at = ((vector * len(groups) + number) * window.size[1] + x) * lanes
                tap = arithmetic.weights(code, packed, at, lanes)
                if arithmetic.offset:
                    lost = arithmetic.multiply_add(code, self._repeated(code, 0), tap, lost)
                if window.before[0] or window.after[0]:
                    padding = self._repeated(code, self.layer.pad_value)
                    base = arithmetic.multiply_add(code, padding, tap & outside, base)
                    tap &= outside ^ -1
                weights[-1].append(tap)
        return weights, base - lost

    def _repeated(self, code: KernelBuilder, byte: int) -> Value:
        return self._words(code, [code.constant(byte, self.channels.lanes, "uint8")])

    def _words(self, code: KernelBuilder, lines: Sequence[Value]) -> Value:
        """The last line also fills any spare field, where the weights are 0."""
        lanes, fields = self.channels.lanes, range(self._arithmetic.kr)
        places = [min(at, len(lines) - 1) * lanes + lane for lane in range(lanes) for at in fields]
        mixed = self._arithmetic.convert(code, code.shuffle(lines, places))
        return code.reinterpret(mixed, "int32")
