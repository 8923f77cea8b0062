"""Exact sums of products of bytes, with the best instructions that a CPU has.

Each 32-bit lane of an operand is a word that holds `kr` terms. No sum ever saturates, so every CPU
gives the same integers.
"""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from aiotune.models.backend.builder import KernelBuilder, Memory
from aiotune.models.backend.values import Value
from aiotune.models.graph.layer import Layer
from aiotune.models.graph.quantised import MAX_TERMS
from aiotune.models.kernels.microkernel import Arithmetic
from aiotune.models.types import Cpu

_LEAST_LANES = 4


class IntegerArithmetic(Arithmetic):
    """`multiply_add` takes the unsigned operand first."""

    kr = 4
    input_dtype, word_dtype, sum_dtype = "uint8", "int32", "int32"
    offset: ClassVar[int] = 0
    """What is subtracted from each unsigned byte before the instruction can take it."""

    def convert(self, code: KernelBuilder, values: Value) -> Value:
        """Unsigned bytes, as the instruction takes them."""
        return code.cast(values ^ self.offset if self.offset else values, self.input_dtype)

    def words(self, weights: NDArray[Any]) -> NDArray[Any]:
        """From [..., term, column] to [..., word, column]. Zeros fill the last word."""
        *outer, terms, columns = weights.shape
        padded = np.pad(weights, [*[(0, 0)] * len(outer), (0, -terms % self.kr), (0, 0)])
        fields = padded.reshape(*outer, -1, self.kr, columns).swapaxes(-1, -2)
        return np.ascontiguousarray(fields).view(self.word_dtype)[..., 0]

    def factor(self, row: Memory, at: Any, lanes: int) -> Value:
        return row.seen_as("int32").load(at, lanes, 0)

    def multiply_add(self, code: KernelBuilder, factor: Value, weights: Value, total: Value) -> Any:
        if total.lanes >= _LEAST_LANES:
            return self.dot(code, factor, weights, total)
        repeated = [lane % total.lanes for lane in range(_LEAST_LANES)]
        wide = (code.shuffle([value], repeated) for value in (factor, weights, total))
        return code.shuffle([self.dot(code, *wide)], range(total.lanes))

    def dot(self, code: KernelBuilder, unsigned: Value, signed: Value, total: Value) -> Any:
        raise NotImplementedError


class Vnni(IntegerArithmetic):
    """vpdpbusd, of AVX-512 VNNI or AVX-VNNI."""

    def dot(self, code: KernelBuilder, unsigned: Value, signed: Value, total: Value) -> Any:
        operands = (code.reinterpret(value, "int8") for value in (unsigned, signed))
        name = f"x86.avx512.vpdpbusd.{32 * total.lanes}"
        return code.call(name, "int32", total.lanes, total, *operands)


class NeonDot(IntegerArithmetic):
    """sdot, which takes only signed bytes."""

    offset = 128

    def dot(self, code: KernelBuilder, unsigned: Value, signed: Value, total: Value) -> Any:
        operands = (code.reinterpret(value, "int8") for value in (signed, unsigned))
        return code.call("aarch64.neon.sdot", "int32", total.lanes, total, *operands)


class BoundedPairs(IntegerArithmetic):
    """vpmaddubsw, then vpmaddwd. The caller knows that any two products sum to an int16."""

    cycles, spare_registers = 1.15, 2

    def dot(self, code: KernelBuilder, unsigned: Value, signed: Value, total: Value) -> Any:
        lanes = total.lanes
        name = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
        operands = (code.reinterpret(value, "int8") for value in (unsigned, signed))
        pairs = code.call(f"x86.{name[lanes]}", "int16", 2 * lanes, *operands)
        return total + _pmaddwd(code, pairs, code.constant(1, 2 * lanes, "int16"))


class Widened(IntegerArithmetic):
    """Pairs of int16, on any CPU. Weights that are bytes are widened as they are loaded."""

    kr, cycles, spare_registers = 2, 2.0, 1
    input_dtype = word_dtype = "int16"

    def weights(self, code: KernelBuilder, panel: Memory, at: Any, lanes: int) -> Value:
        if self.word_dtype == "int32":
            return panel.load(at, lanes)
        narrow = panel.seen_as("int8").load(2 * at, 2 * lanes)
        return code.reinterpret(code.cast(narrow, "int16"), "int32")

    def dot(self, code: KernelBuilder, unsigned: Value, signed: Value, total: Value) -> Any:
        a, b = (code.cast(code.reinterpret(each, "int16"), "int32") for each in (unsigned, signed))
        products = a * b
        even, odd = (code.shuffle([products], range(at, products.lanes, 2)) for at in (0, 1))
        return total + (even + odd)


class WidenedX86(Widened):
    """vpmaddwd."""

    cycles = 0.75

    def dot(self, code: KernelBuilder, unsigned: Value, signed: Value, total: Value) -> Any:
        operands = (code.reinterpret(value, "int16") for value in (unsigned, signed))
        return total + _pmaddwd(code, *operands)


def _pmaddwd(code: KernelBuilder, a: Value, b: Value) -> Value:
    name = {8: "sse2.pmadd.wd", 16: "avx2.pmadd.wd", 32: "avx512.pmaddw.d.512"}[a.lanes]
    return code.call(f"x86.{name}", "int32", a.lanes // 2, a, b)


def integer_arithmetic(cpu: Cpu, *, bounded_pairs: bool = False) -> IntegerArithmetic:
    features = set(cpu.features)
    if "dotprod" in features:
        return NeonDot()
    if {16: "avx512bw", 8: "avx2", 4: "ssse3"}[cpu.lanes] not in features:
        return Widened()
    if {"avx512vnni", "avx512vl"} <= features or ("avxvnni" in features and cpu.lanes == 8):
        return Vnni()
    return BoundedPairs() if bounded_pairs else WidenedX86()


def arithmetic_of(layer: Layer, cpu: Cpu) -> IntegerArithmetic:
    return integer_arithmetic(cpu, bounded_pairs=dict(layer.options).get("bounded_pairs", False))


def is_int8(layer: Layer) -> bool:
    """Whether it is a dense layer or a convolution of bytes, whose sums fit in int32."""
    if layer.weight_dtype != "int8" or layer.inputs[0].dtype != "uint8":
        return False
    return bool(layer.terms <= MAX_TERMS)
