"""Links a kernel as a library that TVM's RPC server can load and time."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from aiotune.models.backend.link import link_objects

if TYPE_CHECKING:
    from aiotune.models.backend.objects import KernelObject

_WRAPPER = Path(__file__).with_suffix(".c")


def link_for_board(kernel: "KernelObject", linker: Sequence[str], path: Path) -> None:
    link_objects([_WRAPPER, kernel.path], [*linker, "-O2", f"-DKERNEL={kernel.symbol}"], path)
