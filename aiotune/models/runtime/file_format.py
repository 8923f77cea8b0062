"""A compiled model's file, version 2. Each section is a whole number of 64-bit words.

    code       the shared library: the kernels and the C runtime
    weights    arrays, each aligned to 64 bytes
    program    the tables of c/program.h
    directory  a magic string, the version, the program's offset, and a checksum of each section
    manifest   JSON, for Python alone
    trailer    the offsets of the weights and of the manifest, then a magic string

Version 1 has the same trailer and a manifest too, so each version can tell that a file is newer.
c/file.c reads the same format.
"""

import json
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from aiotune.core.errors import InputError
from aiotune.models.runtime.memory import ALIGNMENT

VERSION = 2

_MAGIC, _DIRECTORY_MAGIC = b"aiotune model", b"sections"
_TRAILER = struct.Struct(f"<QQ{len(_MAGIC)}s")
_DIRECTORY = struct.Struct(f"<{len(_DIRECTORY_MAGIC)}s6Q")
_WORD = 8
_CHUNK = 256 << 10  # Bytes that stay in a cache while they are summed or compared.
_SAMPLES = 256
_CUT = "it is cut short, stripped, or of another kind"


def checksum(data: Any, first_word: int = 0) -> int:
    """The sum of `(2i + 1) * (w ^ w >> 32)` over the words `w`, modulo 2**64.

    Each term is a bijection of its word, so a change within one word always shows. The sums of a
    section's parts add up to its own, and C computes it as fast as memory delivers.
    """
    words, total = np.frombuffer(data, "<u8"), 0
    count = _CHUNK // _WORD
    odd = np.arange(1, 2 * min(count, len(words)), 2, dtype=np.uint64)
    for start in range(0, len(words), count):
        part = words[start : start + count]
        mixed = part >> np.uint64(32)
        mixed ^= part
        total += int(mixed.dot(odd[: len(part)])) + 2 * (first_word + start) * int(mixed.sum())
    return total % 2**64


class Writer:
    """Appends the sections to a linked library. Call `add_array` for each array, then `finish`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        code = file.read()
        padding = bytes(-len(code) % ALIGNMENT)
        file.write(padding)
        self._code_checksum = checksum(code + padding)
        self._weights_start = file.tell()
        self._weights_size = self._weights_checksum = 0
        self._similar: dict[tuple[int, bytes], list[int]] = {}

    def add_array(self, array: NDArray[Any]) -> int:
        """Its offset among the weights. Equal bytes are stored once."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        sample = data[:: len(data) // _SAMPLES | 1].tobytes()
        similar = self._similar.setdefault((len(data), sample), [])
        for offset in similar:
            if self._holds(offset, data):
                return offset
        similar.append(self._weights_size)
        self._file.seek(0, os.SEEK_END)
        whole = len(data) - len(data) % ALIGNMENT
        for part in data[:whole].data, data[whole:].tobytes() + bytes(-len(data) % ALIGNMENT):
            self._file.write(part)
            self._weights_checksum += checksum(part, self._weights_size // _WORD)
            self._weights_size += len(part)
        return similar[-1]

    def finish(self, program: bytes, manifest: dict[str, Any]) -> None:
        program_start = self._file.seek(0, os.SEEK_END)
        program += bytes(-len(program) % _WORD)
        text = json.dumps({"version": VERSION, **manifest}).encode()
        text += b" " * (-(len(text) + _TRAILER.size) % _WORD)
        manifest_start = program_start + len(program) + _DIRECTORY.size
        end = text + _TRAILER.pack(self._weights_start, manifest_start, _MAGIC)
        sums = self._code_checksum, self._weights_checksum % 2**64, checksum(program), checksum(end)
        directory = _DIRECTORY.pack(_DIRECTORY_MAGIC, VERSION, program_start, *sums)
        self._file.write(program + directory + end)

    def _holds(self, offset: int, data: NDArray[Any]) -> bool:
        self._file.seek(self._weights_start + offset)
        parts = (data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK))
        return all(self._file.read(len(part)) == part.tobytes() for part in parts)


@dataclass(frozen=True)
class Contents:
    manifest: dict[str, Any]
    code: bytes
    """It has been verified. It is empty in a file of version 1."""


def not_a_library(path: Path, reason: str) -> InputError:
    return InputError(
        f"{path} is not a library that `aiotune compile` made for this machine: {reason}"
    )


def read(file: BinaryIO, path: Path) -> Contents:
    """Read and verify what must be trusted before the code is loaded. C verifies the rest."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - _TRAILER.size, 0))
    weights, manifest_start, magic = _TRAILER.unpack(file.read().rjust(_TRAILER.size))
    if magic != _MAGIC or not weights <= manifest_start <= size - _TRAILER.size:
        raise not_a_library(path, _CUT)
    file.seek(max(manifest_start - _DIRECTORY.size, 0))
    magic, version, _, code_sum, _, _, end_sum = _DIRECTORY.unpack(
        file.read(_DIRECTORY.size).rjust(_DIRECTORY.size)
    )
    file.seek(manifest_start)
    end = file.read()
    is_current = magic == _DIRECTORY_MAGIC and version == VERSION
    if is_current and (len(end) % _WORD or checksum(end) != end_sum):
        raise not_a_library(path, "its manifest is damaged")
    try:
        manifest = json.loads(end[: -_TRAILER.size])
        is_newer = manifest["version"] > VERSION
    except (ValueError, LookupError, TypeError):
        raise not_a_library(path, "its manifest is damaged") from None
    if is_newer:
        raise InputError(f"{path} was compiled by a newer aiotune. Upgrade aiotune.")
    if manifest["version"] == 1:
        return Contents(manifest, b"")
    if not is_current:
        raise not_a_library(path, "its directory is damaged")
    file.seek(0)
    if checksum(code := file.read(weights)) != code_sum:
        raise not_a_library(path, "its code is damaged")
    return Contents(manifest, code)
