"""Long sums and maxima."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from aiotune.models.templates.algorithm import ceil_div

if TYPE_CHECKING:
    from aiotune.models.codegen.code import Code, Register

_SHORT = 256


class Totals:
    """Several vectors that are each reduced by themselves."""

    def __init__(self, code: "Code", count: int, lanes: int, *, summing: bool) -> None:
        self._code, self._lanes, self._summing = code, lanes, summing
        self.op = "add" if summing else "maximum"
        self._registers = self._fresh(count)

    def steps(self, count: int) -> Iterator[Any]:
        """A loop. A long sum is made of short ones: a million terms in a row would lose 1%."""
        code = self._code
        if count <= _SHORT or not self._summing:
            yield from code.loop(count)
            return
        whole, length = self._registers, math.isqrt(count)
        for block in code.loop(ceil_div(count, length)):
            self._registers = self._fresh(len(whole))
            yield from code.loop(block * length, code.least((block + 1) * length, count))
            parts, self._registers = self.values(), whole
            for which, part in enumerate(parts):
                self.take(which, part)

    def take(self, which: int, value: Any) -> None:
        register = self._registers[which]
        register.set(self._code.apply(self.op, [register.get(), value], self._lanes))

    def values(self) -> list[Any]:
        return [register.get() for register in self._registers]

    def _fresh(self, count: int) -> list["Register"]:
        nothing = self._code.constant(0.0 if self._summing else -math.inf, self._lanes)
        return [self._code.register(nothing) for _ in range(count)]
