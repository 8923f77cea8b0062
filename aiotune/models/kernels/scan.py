"""Layers that carry a running total along an axis. Models use them on masks, so they are scalar."""

from collections.abc import Iterator

from aiotune.core.jsonvalue import Config
from aiotune.models.backend.builder import KernelBuilder
from aiotune.models.graph.layer import Layer
from aiotune.models.kernels.algorithm import Algorithm, KernelArgs
from aiotune.models.kernels.epilogue import row_start
from aiotune.models.types import Cpu

_CYCLES_PER_ELEMENT = 4.0


class _Scan(Algorithm):
    @classmethod
    def fits(cls, layer: Layer, cpu: Cpu) -> bool:
        return layer.kind == cls.name

    def configs(self) -> Iterator[Config]:
        yield {}

    def cycles(self, config: Config) -> float:
        return float(_CYCLES_PER_ELEMENT * max(self.sized.inputs[0].span, 1))


class CumulativeSum(_Scan):
    """Along the last axis."""

    name = "cumsum"

    def write(self, code: KernelBuilder, args: KernelArgs, config: Config) -> None:
        (given,), (rows, columns) = self.layer.inputs, self.layer.shape
        for row in code.stage(rows, 1):
            start = row_start(code, given, row)
            total = code.register(code.constant(0, 1, self.layer.output.dtype))
            for column in code.loop(columns):
                total.set(total.get() + args.inputs[0].load(start + column * given.strides[-1]))
                args.epilogue.output.store(row * columns + column, total.get())


class NonZero(_Scan):
    """The places of the true elements, as many as the output holds. Any others of it are 0."""

    name = "nonzero"

    def write(self, code: KernelBuilder, args: KernelArgs, config: Config) -> None:
        (given,), (room,), output = self.layer.inputs, self.layer.shape, args.epilogue.output
        for _ in code.stage(1):
            found = code.register(0)
            for at in code.loop(given.shape[0]):
                flag = args.inputs[0].load(given.offset + at * given.strides[0])
                for _ in code.when(flag & (found.get() < room)):
                    output.store(found.get(), code.value(at))
                    found.set(found.get() + 1)
            for at in code.loop(found.get(), room):
                output.store(at, code.value(0))
