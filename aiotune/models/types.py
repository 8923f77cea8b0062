"""What the host knows of kernels and targets. Workers send these as JSON."""

from dataclasses import dataclass, replace
from typing import Any, Self

from aiotune.models.board import Board

UNSCHEDULED = {"sketch": None}
"""The config of a kernel as it was written, which every candidate is checked against."""

REAL_INPUTS_HINT = "If random inputs do not suit this model, give real ones: --inputs (inputs=)."

GENERATOR = 1
"""Raise this when a config would come to mean another schedule, so that records are not reused."""
TEMPLATES = 1
"""Raise this when a layer's config would come to mean other code."""


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    role: str = "in"
    """`in`, `weights`, `out` or `inout`."""

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        return replace(cls(**fields), shape=tuple(fields["shape"]))

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Kernel:
    """One TIR function, or one layer for the templates."""

    ir: str
    """As JSON."""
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
    default: dict[str, Any] | None = None
    """A layer's config, when it has no record. Only a layer has one."""
    footprint: int = 0
    """About how many bytes of weights its model reads, before it comes back to this layer's."""
    own: tuple[str, ...] = ()
    """The user's templates that fit it."""

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        return replace(cls(**fields), tensors=tuple(map(Tensor.of, fields["tensors"])))


@dataclass(frozen=True)
class Cpu:
    """What templates need to know of a CPU."""

    lanes: int
    """Floats in a vector."""
    registers: int
    """For vectors."""
    threads: int
    l1: int
    """Bytes of data in one core's cache."""
    l2: int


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
    cpu: Cpu | None = None
    board: Board | None = None
    """Where its candidates are timed, if not on this machine."""

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        return replace(cls(**fields), cpu=fields["cpu"] and Cpu(**fields["cpu"]))

    @property
    def is_gpu(self) -> bool:
        return bool(self.spec["kind"] != "llvm")
