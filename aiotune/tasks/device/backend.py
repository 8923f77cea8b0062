"""What OpenCL and CUDA each implement: a `Compiler` for build workers, a `Driver` for run workers.

A compiler turns a `TranslationUnit` into a `Program`, and binds that to one workload's sizes and
arguments. The `Artifact` that results passes to a driver as a file.
"""

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from aiotune.core.jsonvalue import Config
from aiotune.core.kernel_source import macros
from aiotune.tasks.device.launch import Launch
from aiotune.tasks.device.parameters import Argument, Binding, Parameter

Bytes = NDArray[np.uint8]
Memory = Any
"""A driver's own handle for an allocation on the device."""
Launcher = Callable[[], Any]
"""Queues one call of a kernel."""
_UNROLL = re.compile(
    rb"^[ \t]*#[ \t]*pragma[ \t]+unroll[ \t]+(\w+)(?=[ \t]*(?:$|/[/*]))", re.MULTILINE
)


@dataclass(frozen=True)
class TranslationUnit:
    """A task's source, as it was when tuning began, and how to compile it."""

    text: bytes
    path: Path | None
    function: str
    flags: Sequence[str]
    constants: Mapping[str, int | None]
    """Names in CUDA's constant memory, each with its index in args if its data is there."""

    @property
    def folder(self) -> str:
        """Where its headers are looked for."""
        return str(self.path.parent) if self.path else os.getcwd()

    def text_for(self, config: Config) -> bytes:
        """Knobs are defined here and not by -D, as drivers split their options at spaces."""
        defined = [
            f"#define {name} {' '.join(text.splitlines())}\n" for name, text in macros(config)
        ]
        name = json.dumps(str(self.path or "source"), ensure_ascii=False)
        text = _UNROLL.sub(lambda pragma: _unroll(pragma, config), self.text)
        return os.fsencode(f"{''.join(defined)}#line 1 {name}\n") + text + b"\n"


@dataclass(frozen=True)
class Program:
    """A compiled kernel."""

    code: bytes
    entry: str
    parameters: Sequence[Parameter]
    options: Sequence[str] | None = None
    """The build options, if `code` is no binary but source that the driver has in its cache."""
    symbols: dict[str, str] = field(default_factory=dict)
    """The names of constants in the binary, by their names in the source."""
    max_threads: int | None = None
    shared: int = 0
    """The bytes of shared memory that it declares, if the compiler says."""
    block: Sequence[int] = ()
    """The size of block that it requires, if any."""

    def bound(self, launch: Launch, bindings: Sequence[Binding]) -> "Artifact":
        fields: dict[str, Any] = {**vars(self), "launch": launch, "bindings": bindings}
        return Artifact(**fields)


@dataclass(frozen=True, kw_only=True)
class Artifact(Program):
    """A compiled kernel, with the sizes and the arguments that it is launched with."""

    launch: Launch
    bindings: Sequence[Binding]

    def save(self, path: Path) -> str:
        """Writes a line of JSON, then the code. The digest returned covers the launch too."""
        fields = dataclasses.asdict(self)
        del fields["code"]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content := json.dumps(fields).encode() + b"\n" + self.code)
        return hashlib.sha256(content).hexdigest()

    @classmethod
    def read(cls, path: str) -> "Artifact":
        heading, _, code = Path(path).read_bytes().partition(b"\n")
        fields = json.loads(heading)
        fields["parameters"] = [Parameter(**parameter) for parameter in fields["parameters"]]
        return cls(code=code, **fields | {"launch": Launch(**fields["launch"])})


class Compiler(Protocol):
    def compile(self, config: Config) -> Program:
        """Raises a `Failure` if the kernel does not compile."""

    def can_rebind(self, artifact: Artifact, launch: Launch) -> bool:
        """Whether an artifact's code will do for another launch."""

    def bind(self, program: Program, launch: Launch, arguments: Sequence[Argument]) -> Artifact:
        """Raises a `Failure` if the kernel does not fit the launch or the arguments."""

    def precompile(self, arguments: Sequence[Argument]) -> bool:
        """Finish the latest build, if the device `compiles_at_launch`. Returns whether it ended."""


class Driver(Protocol):
    """One device, and one queue on it that works in order. Any method may raise `DeviceFault`."""

    def allocate(self, size: int) -> Memory: ...

    def view(self, memory: Memory, offset: int, size: int) -> Memory:
        """A part of `memory`, to give to a kernel."""

    def write(self, memory: Memory, offset: int, data: Bytes) -> None:
        """Returns once `data` may change."""

    def read(self, memory: Memory, offset: int, into: Bytes) -> None:
        """Returns once `into` is filled."""

    def copy(self, memory: Memory, offset: int, source: Memory, size: int) -> None: ...

    def clear(self, memory: Memory, size: int) -> None: ...

    def load(
        self, artifact: Artifact, arrays: Mapping[int, Memory], constants: Mapping[str, Bytes]
    ) -> Launcher: ...

    def time(self, launch: Launcher, calls: int, before_each: Callable[[], None] | None) -> float:
        """The seconds that the calls take by the device's own clock, once they have ended."""


def _unroll(pragma: re.Match[bytes], config: Config) -> bytes:
    """Expands `#pragma unroll KNOB`, as not every compiler does. For 0, the pragma is dropped."""
    factor = config.get(pragma[1].decode())
    if type(factor) is not int:
        return pragma[0]
    return b"#pragma unroll %d" % factor if factor else b""
