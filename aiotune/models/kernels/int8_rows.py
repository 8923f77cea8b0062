"""Where an int8 GEMM finds its rows: in the input itself, or in a copy that it makes first.

An instruction takes several terms at once, so a row's last word may reach past its terms. The
weights are 0 there, and a copy has room after its end. An input is read in place only if no word
does so.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from aiotune.models.backend.builder import KernelBuilder, Memory
from aiotune.models.graph.layer import Layer
from aiotune.models.graph.sizes import ceil_div, maximum, product
from aiotune.models.graph.strides import Strided, merge
from aiotune.models.kernels.conv_igemm import window_corners, window_of
from aiotune.models.kernels.epilogue import row_start
from aiotune.models.kernels.int8_instructions import IntegerArithmetic

_ROOM = 256
"""Elements after a copy: more than any row's last words reach past it."""
_CHUNK = 1 << 14
"""Elements of a copy that are worth a thread's while."""
_FEW_CHANNELS = 4


def rows_for(layer: Layer, arithmetic: IntegerArithmetic, *, evenly_spaced: bool) -> "MatrixRows":
    window = layer.window
    is_matrix = window is None or (window.size == (1, 1) and not any(window.before + window.after))
    return (MatrixRows if is_matrix else ImageRows)(layer, arithmetic, evenly_spaced)


@dataclass(frozen=True)
class MatrixRows:
    """Those of a dense layer, or of a 1 x 1 convolution with no padding."""

    layer: Layer
    arithmetic: IntegerArithmetic
    evenly_spaced: bool
    """Whether the rows must all be one `pitch` apart."""

    @property
    def taps(self) -> int:
        return 1

    @property
    def run(self) -> int:
        """How many of a row's terms lie side by side."""
        return int(self.layer.terms // self.taps)

    @property
    def channels(self) -> int:
        return int(self.layer.inputs[0].shape[-1])

    @property
    def is_copied(self) -> bool:
        source, arithmetic = self._source, self.arithmetic
        is_usable = arithmetic.input_dtype == source.dtype and not arithmetic.offset
        is_usable &= source.strides[-1] == 1 and self.run % arithmetic.kr == 0
        is_uneven = len(merge(source.shape[:-1], [source.strides[:-1]])[0]) > 1
        return not is_usable or (self.evenly_spaced and is_uneven)

    @property
    def starts(self) -> Strided:
        """Where the row of each output begins."""
        return Strided.packed(self._source.shape) if self.is_copied else self._source

    @property
    def pitch(self) -> Any:
        return merge(self.starts.shape[:-1], [self.starts.strides[:-1]])[1][0][0]

    @property
    def count(self) -> Any:
        """How many evenly spaced rows hold those of all the outputs."""
        return product(self.layer.shape[:-1])

    @property
    def copied(self) -> Any:
        """How many elements."""
        return self.count * self.channels if self.is_copied else 0

    def output_of(self, code: KernelBuilder, row: Any) -> Iterator[Any]:
        """The number of the output that an evenly spaced row gives, if it gives one."""
        yield row

    def tap_start(self, code: KernelBuilder, tap: Any) -> Any:
        return 0

    def prepare(self, code: KernelBuilder, data: Memory) -> Memory:
        """The memory that holds the rows, once any stage that this adds has run."""
        if not self.is_copied:
            return data
        copy, source = self._allocate(code), self._source
        for row in code.stage(self.count, self._chunks):
            goal, given = copy.at(row * self.channels), data.at(row_start(code, source, row))
            self._copy_run(code, goal, given, self.channels, source.strides[-1])
        return copy

    @property
    def _source(self) -> Strided:
        image = self.layer.inputs[0]
        if self.layer.window is None:
            return image
        corners = window_corners(self.layer, image)
        shape, strides = (
            (*corners.shape[:3], self.channels),
            corners.strides[:3] + image.strides[3:],
        )
        return dataclasses.replace(image, shape=shape, strides=strides)

    @property
    def _chunks(self) -> Any:
        return maximum(self.copied // _CHUNK, 1)

    def _allocate(self, code: KernelBuilder) -> Memory:
        return code.shared(self.copied + _ROOM, self.arithmetic.input_dtype)

    def _copy_run(
        self, code: KernelBuilder, goal: Memory, given: Memory, count: Any, stride: Any = 1
    ) -> None:
        for at, lanes in _cover(code, count, code.cpu.lanes * (4 if stride == 1 else 1)):
            goal.store(at, self.arithmetic.convert(code, given.load(at * stride, lanes, stride)))


class ImageRows(MatrixRows):
    """Those of any other convolution, in a padded copy of the image.

    The lines are dealt out to as many planes as the vertical stride, so the windows of all lines
    are evenly spaced, with a few between the lines that give no output. The padding after a line
    overlaps that before the next.
    """

    @property
    def taps(self) -> int:
        height, width = window_of(self.layer).size
        return int(height if self._joins_taps else height * width)

    @property
    def is_copied(self) -> bool:
        return True

    @property
    def starts(self) -> Strided:
        return Strided(self.layer.shape, (self._tall * self._line, self._line, self.pitch, 0))

    @property
    def pitch(self) -> Any:
        return window_of(self.layer).strides[1] * self.channels

    @property
    def count(self) -> Any:
        batch, height, width, _ = self.layer.shape
        return ((batch - 1) * self._tall + height - 1) * self._wide + width

    @property
    def copied(self) -> Any:
        return self._lines * self._line

    def output_of(self, code: KernelBuilder, row: Any) -> Iterator[Any]:
        batch, height, width, _ = self.layer.shape
        line, x = code.divide(row, self._wide)
        image, y = (0, line) if batch == 1 else code.divide(line, self._tall)
        for _ in code.when(code.both(code.within(x, width), batch == 1 or code.within(y, height))):
            yield (image * height + y) * width + x

    def tap_start(self, code: KernelBuilder, tap: Any) -> Any:
        window = window_of(self.layer)
        y, x = code.divide(tap, 1 if self._joins_taps else window.size[1])
        line, plane = code.divide(y * window.dilation[0], window.strides[0])
        line += plane * (self.layer.shape[0] * self._tall)
        return line * self._line + x * (window.dilation[1] * self.channels)

    def prepare(self, code: KernelBuilder, data: Memory) -> Memory:
        image, window, copy = self.layer.inputs[0], window_of(self.layer), self._allocate(code)
        batch, height, width, channels = image.shape
        left = window.before[1] * channels
        for number in code.stage(self._lines, self._chunks):
            rest, line = code.divide(number, self._tall)
            plane, which = code.divide(rest, batch)
            y, goal = line * window.strides[0] + plane - window.before[0], number * self._line
            inside = code.both(code.within(y, height), code.within(plane, window.strides[0]))
            for _ in code.when(code.negate(inside)):
                self._pad(code, copy.at(goal), self._line)
            for _ in code.when(inside):
                given = data.at(image.offset + which * image.strides[0] + y * image.strides[1])
                right = left + width * channels
                self._pad(code, copy.at(goal), left)
                self._copy_line(code, copy.at(goal + left), given)
                self._pad(code, copy.at(goal + right), self._line - right)
        return copy

    @property
    def _joins_taps(self) -> bool:
        """Whether each line of a window is one run."""
        return self.layer.groups == 1 and window_of(self.layer).dilation[1] == 1

    @property
    def _wide(self) -> Any:
        """The windows that start in a line."""
        window = window_of(self.layer)
        padded = self.layer.inputs[0].shape[2] + max(window.before[1], window.after[1])
        return maximum(ceil_div(padded, window.strides[1]), self.layer.shape[2])

    @property
    def _tall(self) -> Any:
        """The lines of an image in a plane."""
        window = window_of(self.layer)
        return self.layer.shape[1] + (window.size[0] - 1) * window.dilation[0] // window.strides[0]

    @property
    def _line(self) -> Any:
        return self._wide * self.pitch

    @property
    def _lines(self) -> Any:
        """The last is there for the padding after the one before."""
        return window_of(self.layer).strides[0] * self.layer.shape[0] * self._tall + 1

    def _pad(self, code: KernelBuilder, goal: Memory, count: Any) -> None:
        for at, lanes in _cover(code, count, 4 * code.cpu.lanes):
            value = code.constant(self.layer.pad_value, lanes, "uint8")
            goal.store(at, self.arithmetic.convert(code, value))

    def _copy_line(self, code: KernelBuilder, goal: Memory, given: Memory) -> None:
        image = self.layer.inputs[0]
        (width, channels), (across, deep) = image.shape[2:], image.strides[2:]
        if across == channels and (deep == 1 or channels == 1):
            self._copy_run(code, goal, given, width * channels)
        elif channels <= _FEW_CHANNELS:
            for x, lanes in _cover(code, width, 16):
                planes = [
                    given.load(x * across + at * deep, lanes, across) for at in range(channels)
                ]
                for at, mixed in enumerate(code.interleave(planes)):
                    goal.store(x * channels + at * lanes, self.arithmetic.convert(code, mixed))
        else:
            for x in code.loop(width):
                self._copy_run(code, goal.at(x * channels), given.at(x * across), channels, deep)


def _cover(code: KernelBuilder, count: Any, lanes: int) -> Iterator[tuple[Any, int]]:
    """The start and lanes of vectors that cover a range, with no masks: few CPUs mask bytes.

    The last vector overlaps the one before. An open range that is shorter goes by elements.
    """
    if isinstance(count, int):
        lanes = min(lanes, 1 << max(count.bit_length() - 1, 0))
    fills_one = isinstance(count, int) or code.compare("le", lanes, count)
    for _ in code.when(fills_one):
        for vector in code.loop(ceil_div(count, lanes)):
            yield code.least(vector * lanes, count - lanes), lanes
    for _ in code.when(code.negate(fills_one)):
        for at in code.loop(count):
            yield at, 1
