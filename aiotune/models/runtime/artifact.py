"""A compiled model's file: a shared library, then its weights, a JSON manifest and a trailer.

Weights inside the library would pass through LLVM and the linker, and be held twice when loaded.
"""

import json
import struct
from pathlib import Path
from typing import Any

from aiotune.core.errors import InputError
from aiotune.models.runtime.arena import Arena

VERSION = 1

_MAGIC = b"aiotune model"
_TRAILER = struct.Struct(f"<QQ{len(_MAGIC)}s")
"""The offsets of the weights and of the manifest, then the magic string."""


def append(library: Path, weights: Arena, manifest: dict[str, Any]) -> None:
    shapes = [array.shape for array in weights.arrays]
    manifest = {"version": VERSION, "weights": shapes, **manifest}
    with library.open("ab") as file:
        start = file.tell()
        file.write(weights.whole.data)
        trailer = _TRAILER.pack(start, file.tell(), _MAGIC)
        file.write(json.dumps(manifest).encode() + trailer)


def unpack(path: Path, library: Path) -> tuple[dict[str, Any], Arena]:
    """Copy the code out to `library`, and give the manifest and the weights."""
    with path.open("rb") as file:
        end = max(file.seek(0, 2) - _TRAILER.size, 0)
        file.seek(end)
        start, stop, magic = _TRAILER.unpack(file.read().rjust(_TRAILER.size))
        if magic != _MAGIC or not start <= stop <= end:
            raise ValueError("it is cut short, stripped, or of another kind")
        file.seek(stop)
        manifest = json.loads(file.read(end - stop))
        if manifest["version"] > VERSION:
            raise InputError(f"{path} was compiled by a newer aiotune. Upgrade aiotune.")
        weights = Arena([tuple(shape) for shape in manifest["weights"]])
        if weights.whole.nbytes != stop - start:
            raise ValueError("its weights are damaged")
        file.seek(0)
        library.write_bytes(file.read(start))
        file.readinto(weights.whole.view("u1").data)
    return manifest, weights
