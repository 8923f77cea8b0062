"""What the host knows of kernels and targets. Workers send these as JSON."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from aiotune.core.errors import InputError

if TYPE_CHECKING:
    from aiotune.models.kernels.template import Template
    from aiotune.models.tuning.samples import Sample

UNSCHEDULED = {"sketch": None}
"""The config of a kernel as it was written, which every candidate is checked against."""

REAL_INPUTS_HINT = "If random inputs do not suit this model, give real ones: --samples (samples=)."

GENERATOR = 1
"""Raise this when a config would come to mean another schedule, so that records are not reused."""
TEMPLATES = 1
"""Raise this when a layer's config would come to mean other code."""

_DEFAULT_TRACKER_PORT = 9190
_ADDRESS = re.compile(r"([\w.-]+)(?::([0-9]{1,5}))?", re.ASCII)


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[Any, ...]  # An open size is its text, such as "batch".
    dtype: str
    role: str = "in"  # Or `weights`, `out` or `inout`.

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        return replace(cls(**fields), shape=tuple(fields["shape"]))

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Kernel:
    """One TIR function, or one layer for the templates."""

    ir: str  # The function or the layer, as JSON.
    digest: str  # A hash of its structure, so the same in any model that has this kernel.
    operators: str
    family: str
    tensors: tuple[Tensor, ...]
    flops: float
    terms: int  # The length of its main reduction.
    index_bound: int | None  # If it uses integer inputs as indices: the shortest axis they index.
    calls: float = 1  # In an average inference.
    default: dict[str, Any] | None = None  # The config used without a record. Only layers have one.
    footprint: int = 0  # About how many bytes of weights its model reads between calls of it.
    own: tuple[str, ...] = ()  # The names of the user's templates that fit it.
    sizes: dict[str, int] = field(default_factory=dict)  # Those at which an open layer is tuned.
    precision: str = "float32"

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        return replace(cls(**fields), tensors=tuple(map(Tensor.of, fields["tensors"])))

    @property
    def key(self) -> str:
        return task_key(self.digest, self.sizes)

    def name(self, inputs: int) -> str:
        """The operators, first inputs and output, as in `conv3x3_add_relu 56x56x64>28x28x128`."""
        shapes = [_sides(tensor) for tensor in self.tensors if tensor.role == "in"]
        return f"{self.operators} {','.join(shapes[:inputs])}>{_sides(self.tensors[-1])}"


def task_key(digest: str, sizes: Mapping[str, int]) -> str:
    """What tells a model's tasks apart, as an open layer has one for each of a few sizes."""
    return " ".join([digest, *map(str, sizes.values())])


def _sides(tensor: Tensor) -> str:
    sides = tensor.shape[1:] if tensor.shape[:1] == (1,) else tensor.shape
    return "x".join(map(str, sides)) or "1"


@dataclass(frozen=True)
class ModelSettings:
    """The options of `extract_tasks` and `compile_model`, once they have been validated."""

    path: str
    shapes: Mapping[str, list[int]]
    samples: Sequence["Sample"]
    target: str | Mapping[str, Any] | None
    threads: int
    layout: str | None
    templates: Sequence["Template"] | None  # None if every kernel is to get a generated space.
    winograd: bool
    standalone: bool
    skip_padding: bool
    precision: str
    max_error: float


AMX = "amx-int8"
"""A feature of a CPU that is never part of a target's spec, since only one algorithm uses it."""
AMX_REQUEST = 158, 0x1023, 18
"""The system call by which a process on Linux asks for AMX: `arch_prctl`, with its arguments."""


@dataclass(frozen=True)
class Cpu:
    """What templates need to know of a CPU."""

    lanes: int  # How many floats a vector holds.
    registers: int  # How many vector registers there are.
    threads: int
    l1: int  # Bytes in one core's L1 data cache. `l2` is the same for L2.
    l2: int
    features: tuple[str, ...] = ()  # LLVM's names of its instruction sets, such as `avx512vnni`.


@dataclass(frozen=True)
class Board:
    """A board or a phone, behind TVM's RPC tracker at `host` and `port`."""

    host: str
    port: int
    key: str  # The name under which its server has registered.
    compiler: str | None  # The cross-compiler that links for it.

    @classmethod
    def of(cls, tracker: Any, key: Any, compiler: str | None) -> Self | None:
        if tracker is None and key is None:
            if compiler is not None:
                raise InputError("Candidates are cross-compiled only for a board: give --rpc-key.")
            return None
        if tracker is None or key is None:
            raise InputError("Give both --rpc-tracker and --rpc-key (rpc_tracker= and rpc_key=).")
        match = _ADDRESS.fullmatch(tracker.strip()) if isinstance(tracker, str) else None
        if match is None or not 0 < int(match[2] or _DEFAULT_TRACKER_PORT) < 65536:
            raise InputError(f"The tracker is written as HOST:PORT, not {tracker!r}.")
        if not isinstance(key, str) or not re.fullmatch(r"[^\s:]+", key):
            raise InputError(f"An RPC key is one word with no colon, not {key!r}.")
        return cls(match[1], int(match[2] or _DEFAULT_TRACKER_PORT), key, compiler)

    @property
    def name(self) -> str:
        return f"{self.key}, over RPC"

    @property
    def tracker(self) -> str:
        return f"the RPC tracker at {self.host}:{self.port}"


@dataclass(frozen=True)
class Target:
    """The CPU or GPU that code is generated for."""

    spec: dict[str, Any]  # The argument of `tvm.target.Target`.
    label: str
    threads: int
    unsupported_reason: str | None  # Why its code cannot run on this machine, if so.
    gpu_name: str | None = None
    cpu: Cpu | None = None
    board: Board | None = None  # Where its candidates are timed, if not on this machine.

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        cpu = fields["cpu"] and Cpu(**fields["cpu"])
        return replace(cls(**fields), cpu=cpu and replace(cpu, features=tuple(cpu.features)))

    @property
    def is_gpu(self) -> bool:
        return bool(self.spec["kind"] != "llvm")
