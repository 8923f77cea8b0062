"""A user's samples of real inputs: dicts of arrays, or a folder of .npz files."""

import os
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from aiotune.core.errors import InputError, missing_file

Feed = dict[str, Any]
"""Arrays by input name."""


@dataclass(frozen=True, eq=False)
class Sample:
    name: str  # For errors: its file, or its place in the list.
    source: Path | Feed  # A file is read when it is needed, so that many can be given.

    def feed(self) -> Feed:
        return read_arrays(self.source) if isinstance(self.source, Path) else self.source


def as_samples(given: Any) -> list[Sample]:
    """`given` is a list of feeds, the path of a folder of .npz files or of one, or None."""
    if given is None:
        return []
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        if not path.exists():
            raise missing_file(path)
        files = sorted(path.glob("*.npz")) if path.is_dir() else [path]
        if not files:
            raise InputError(
                f"There is no .npz file in {path}. Write one for each sample, with "
                "numpy.savez(file, name=array)."
            )
        return [Sample(f"the sample {file}", file.absolute()) for file in files]
    if isinstance(given, Mapping) or not isinstance(given, Iterable):
        raise InputError(
            "samples is a list of dicts of arrays by input name, or a folder of .npz files, not "
            f"a {type(given).__name__}."
        )
    if not (samples := [as_sample(f"samples[{at}]", feed) for at, feed in enumerate(given)]):
        raise InputError("samples is empty. Give at least one, or leave it out.")
    return samples


def as_sample(name: str, given: Any) -> Sample:
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise InputError(f"{name} is a dict of arrays by input name, not a {type(given).__name__}.")
    try:
        return Sample(name, {key: np.asarray(value, order="C") for key, value in given.items()})
    except (ValueError, TypeError, RuntimeError) as error:  # PyTorch raises the last two.
        raise InputError(f"{name} holds something that is no array: {error}") from None


def read_arrays(path: Path) -> Feed:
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
