"""The weights of a dense layer in 2, 4 or 8 bits, with a scale for each block of a column.

`Weighted.weights` is then uint8 [block, byte, column]. A block's bytes are its codes, the first in
the lowest bits; its scale; and its zero point, if it has its own. A weight is
(code - zero) * scale.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class BlockFormat:
    """Its fields are the layer's options."""

    bits: int
    block: int
    """How many weights share a scale: a power of two, and at least 16."""
    scale_dtype: str = "float32"
    zero_dtype: str = ""
    """`uint8` or `float32`. With neither, every zero point is the middle of the codes' range."""
    int8_activations: bool = False
    """Whether each block of a row of the input is first rounded to -127..127, by its own scale."""

    @classmethod
    def of(cls, options: tuple[tuple[str, Any], ...]) -> Self:
        return cls(**dict(options))

    @property
    def options(self) -> tuple[tuple[str, Any], ...]:
        return tuple(dataclasses.asdict(self).items())

    @property
    def code_bytes(self) -> int:
        return self.block * self.bits // 8

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    def join(self, codes: Array, scales: Array, zeros: Array | None) -> Array:
        """From packed codes [column, block, byte], and scales and zero points [column, block]."""
        fields = [scales.astype(self.scale_dtype)]
        fields += [] if zeros is None else [zeros.astype(self.zero_dtype)]
        as_bytes = [np.ascontiguousarray(field)[..., None].view(np.uint8) for field in fields]
        return np.concatenate([codes, *as_bytes], -1).transpose(1, 2, 0)

    def split(self, weights: Array) -> tuple[Array, Array, Array | None]:
        """What `join` was given."""
        blocks = np.ascontiguousarray(weights.transpose(2, 0, 1))
        ends = self.code_bytes, self.code_bytes + np.dtype(self.scale_dtype).itemsize
        codes, scales, zeros = np.split(blocks, ends, -1)
        own_zeros = zeros.view(self.zero_dtype)[..., 0] if self.zero_dtype else None
        return codes, scales.view(self.scale_dtype)[..., 0], own_zeros


def unpack_codes(packed: Array, bits: int) -> Array:
    """Each byte along the last axis becomes its codes."""
    fields = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(fields, -1).reshape(*packed.shape[:-1], -1)


def pack_codes(codes: Array, bits: int) -> Array:
    each = 8 // bits
    return np.asarray(sum(codes[..., at::each] << at * bits for at in range(each)), np.uint8)
