"""A version 1 library's file: a shared library, then weights, a JSON manifest and a trailer.

Only the files of aiotune 0.1 have weights there. Relax keeps its own constants inside the library.
"""

import itertools
import json
import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.errors import InputError
from aiotune.models.runtime.memory import aligned

VERSION = 1

_MAGIC = b"aiotune model"
_TRAILER = struct.Struct(f"<QQ{len(_MAGIC)}s")
"""The offsets of the weights and of the manifest, then the magic string."""
_ALIGNMENT = 16  # Each weight starts at a multiple of so many floats.


def append(library: Path, manifest: dict[str, Any]) -> None:
    text = json.dumps({"version": VERSION, "weights": [], **manifest})
    with library.open("ab") as file:
        file.write(text.encode() + _TRAILER.pack(file.tell(), file.tell(), _MAGIC))


def unpack(path: Path, library: Path) -> tuple[dict[str, Any], list[NDArray[Any]]]:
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
        shapes = manifest["weights"]
        sizes = [math.prod(shape) for shape in shapes]
        *offsets, total = 0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)
        if 4 * total != stop - start:
            raise ValueError("its weights are damaged")
        file.seek(0)
        library.write_bytes(file.read(start))
        floats = aligned([total], np.float32)
        file.readinto(floats.view("u1").data)
    places = zip(offsets, sizes, shapes, strict=True)
    return manifest, [floats[at : at + size].reshape(shape) for at, size, shape in places]
