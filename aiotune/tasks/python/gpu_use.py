"""Tells whether a `Function` uses PyTorch or may be on a GPU, without making its arguments.

The host must know before it reads records, since wall times cannot be ranked with device times.
"""

import re
import sys
from collections.abc import Sequence
from typing import Any

from aiotune.measure.arg_roles import InOut, Out, is_tensor
from aiotune.tasks.dependencies.value_walk import ValueWalk
from aiotune.tasks.fingerprint import survey
from aiotune.tasks.python import gpu_timer, jit
from aiotune.tasks.task import Args

_GPU_NAME = re.compile(rf"({'|'.join(gpu_timer.TORCH_GPUS)})(:\d*)?")


def may_be_on_gpu(args: Args) -> bool:
    """A function that makes arguments counts if it uses CuPy, or names a GPU to PyTorch."""
    if not callable(args):
        return gpu_timer.first_on_gpu(args) is not None
    reach = survey(args)[1]
    packages = jit.packages_of(reach)
    if "cupy" in packages or any(map(gpu_timer.is_on_gpu, reach.values)):
        return True
    if "torch" not in packages:
        return False
    # Code often names a GPU only to use it if there is one.
    torch = sys.modules.get("torch")
    if torch and any(value is torch for value in reach.values) and not _sees_gpu(torch):
        return False
    return any(map(_GPU_NAME.fullmatch, reach.dependencies.names | _strings_in(args)))


def uses_torch(args: Args, functions: Sequence[object]) -> bool:
    """Whether arguments hold a tensor or ask for one, or some code reaches PyTorch."""
    from aiotune.measure.check import flatten  # It imports NumPy.

    for part in () if callable(args) else flatten(args):
        held = part.array if isinstance(part, InOut) else part
        if is_tensor(held) or (isinstance(part, Out) and type(part.dtype).__module__ == "torch"):
            return True
    return "torch" in jit.packages_of(survey((args, *functions))[1])


def _sees_gpu(torch: Any) -> bool:
    """Counting devices makes no context on any."""
    backends = (getattr(torch, kind, None) for kind in gpu_timer.TORCH_GPUS)
    return any(backend.device_count() for backend in backends if backend is not None)


def _strings_in(value: object) -> set[str]:
    found: set[str] = set()

    def note(text: str) -> str:
        found.add(text)
        return text

    ValueWalk(note).add(value)
    return found
