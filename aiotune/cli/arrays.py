"""Named arrays, in NumPy's .npz files."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from aiotune.core.atomic import atomic_write
from aiotune.core.errors import InputError, missing_file


def read_arrays(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise missing_file(path)
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as saved:
            return dict(saved)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, MemoryError):
        raise InputError(
            f"{path} is not an .npz file of numeric arrays, or is cut short. Write one with "
            "numpy.savez(file, name=array)."
        ) from None


def write_arrays(path: Path, outputs: dict[str, Any]) -> None:
    """Not `savez`, which would add a suffix and take some names for its own arguments."""
    try:
        with atomic_write(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
