"""Clamps, rounds and narrows floats to bytes, with rounding conversions and saturating packs."""

from typing import Any

import numpy as np

from aiotune.models.backend.builder import KernelBuilder
from aiotune.models.backend.values import Value

_PACKS = {
    4: ("sse3", "sse2.packssdw.128", "sse2.pack{}swb.128"),
    8: ("avx2", "avx2.packssdw", "avx2.pack{}swb"),
    16: ("avx512bw", "avx512.packssdw.512", "avx512.pack{}swb.512"),
}
_ROUNDER = 1.5 * 2**23  # Leaves a small float, rounded to even, in the last bits of a sum.


def to_bytes(code: KernelBuilder, x: Value, low: float, high: float, dtype: str) -> Value:
    """`low` and `high` are whole numbers that the dtype holds. NaN gives `low`."""
    lanes = code.cpu.lanes
    feature, pack_words, pack_bytes = _PACKS[lanes]
    if feature not in code.cpu.features or x.lanes not in (lanes, 2 * lanes, 4 * lanes):
        clamped = code.least(code.most(low, x), high)
        return code.cast(code.reinterpret(clamped + _ROUNDER, "int32"), dtype)
    # The conversion gives the least int32 for NaN and on overflow, and the packs saturate that.
    clamped = code.least(x if low == np.iinfo(dtype).min else code.most(low, x), high)
    starts = range(0, x.lanes, lanes)
    parts = [_round(code, code.shuffle([clamped], range(at, at + lanes))) for at in starts]
    a, b, c, d = parts * (4 // len(parts))
    words = [code.call(f"x86.{pack_words}", "int16", 2 * lanes, *pair) for pair in ((a, b), (c, d))]
    name = pack_bytes.format("u" if dtype == "uint8" else "s")
    mixed = code.reinterpret(code.call(f"x86.{name}", dtype, 4 * lanes, *words), "int32")
    # Each 128 bits hold four bytes of each part.
    places = [4 * at + part for part in range(len(parts)) for at in range(lanes // 4)]
    return code.reinterpret(code.shuffle([mixed], places), dtype)


def _round(code: KernelBuilder, x: Value) -> Value:
    if x.lanes == 16:
        rest = code.constant(0, 16, "int32"), "i16 -1", "i32 4"  # No mask, and the usual rounding.
        return code.call("x86.avx512.mask.cvtps2dq.512", "int32", 16, x, *rest)
    name = "x86.avx.cvt.ps2dq.256" if x.lanes == 8 else "x86.sse2.cvtps2dq"
    return code.call(name, "int32", x.lanes, x)


def fused_multiply_add(code: KernelBuilder, a: Any, b: Any, c: Any) -> Value:
    """Rounded once also on an x86 CPU with no FMA, so that all CPUs requantise alike."""
    if "fma" in code.cpu.features or code.cpu.registers > 16:
        return code.fma(a, b, c)
    a, b, c = (code.cast(value, "float64") for value in (a, b, c))
    return code.cast(a * b + c, "float32")
