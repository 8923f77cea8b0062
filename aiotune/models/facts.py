"""What the host knows of kernels and targets. Workers send these as JSON."""

from dataclasses import dataclass, replace
from typing import Any, Self

UNSCHEDULED = {"sketch": None}
"""The config of a kernel as it was written, which every candidate is checked against."""

REAL_INPUTS_HINT = "If random inputs do not suit this model, give real ones: --inputs (inputs=)."

GENERATOR = 1
"""Raise this when a config would come to mean another schedule, so that records are not reused."""


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    role: str = "in"
    """`in`, `out` or `inout`."""

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        return replace(cls(**fields), shape=tuple(fields["shape"]))

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Kernel:
    """One TIR function."""

    ir: str
    digest: str
    """Of its structure, so the same in any model that has this kernel."""
    operators: str
    family: str
    tensors: tuple[Tensor, ...]
    flops: float
    terms: int
    """How many terms each element of its main sum has."""
    index_bound: int | None
    """If it looks things up by its integers: the size of the shortest axis that they index."""
    calls: int = 1

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        return replace(cls(**fields), tensors=tuple(map(Tensor.of, fields["tensors"])))


@dataclass(frozen=True)
class Target:
    """What code is generated for."""

    spec: dict[str, Any]
    """As `tvm.target.Target` takes it."""
    label: str
    threads: int
    obstacle: str | None
    """Why its code cannot run on this machine, or None if it can."""
    gpu_name: str | None = None

    @property
    def is_gpu(self) -> bool:
        return bool(self.spec["kind"] != "llvm")
