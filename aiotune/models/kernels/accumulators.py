"""Long sums and maxima."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from aiotune.models.backend.builder import KernelBuilder, Register
from aiotune.models.backend.values import Value
from aiotune.models.graph.sizes import Size, ceil_div

_SHORT = 256


class Accumulators:
    """Several vectors that are each reduced by themselves. `op` is `sum` or `max`."""

    def __init__(self, code: KernelBuilder, op: str, count: int, lanes: int, dtype: str) -> None:
        self._code, self._is_sum = code, op == "sum"
        least = -math.inf if dtype == "float32" else np.iinfo(dtype).min
        self.identity = code.constant(0 if self._is_sum else least, lanes, dtype)
        self._registers = self._fresh(count)

    def combine(self, a: Value, b: Value) -> Any:
        return a + b if self._is_sum else self._code.most(a, b)

    def steps(self, count: Size) -> Iterator[Any]:
        """A loop. A long sum is made of short ones: a million terms in a row would lose 1%."""
        code = self._code
        if not self._is_sum or (isinstance(count, int) and count <= _SHORT):
            yield from code.loop(count)
            return
        whole, length = self._registers, math.isqrt(count) if isinstance(count, int) else _SHORT
        for block in code.loop(ceil_div(count, length)):
            self._registers = self._fresh(len(whole))
            yield from code.loop(block * length, code.least((block + 1) * length, count))
            parts, self._registers = self.values(), whole
            for which, part in enumerate(parts):
                self.take(which, part)

    def take(self, which: int, value: Value) -> None:
        register = self._registers[which]
        register.set(self.combine(register.get(), value))

    def values(self) -> list[Value]:
        return [register.get() for register in self._registers]

    def _fresh(self, count: int) -> list[Register]:
        return [self._code.register(self.identity) for _ in range(count)]
