"""Reading and writing users' text and JSON files: gzipped or not, and in any usual encoding."""

import contextlib
import functools
import gzip
import io
import json
import locale
import math
import os
import re
import sys
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, cast

from aiotune.core.atomic import atomic_write, provisional_folder
from aiotune.core.errors import InputError, missing_file

MAX_BYTES = 512 << 20
MAX_DEPTH = 64
MAX_COMPRESSION_RATIO = 250
"""How many times its size a gzipped file may unpack to. Logs reach about 50, and bombs 1,000."""
_HARMLESS_BYTES = 16 << 20  # Up to this unpacked size, any ratio is accepted.
_CHUNK_BYTES = 1 << 20
_UNICODE = ("utf_16", "utf_8")
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")


def encoding_of(data: bytes | bytearray, codecs: Sequence[str] = (*_UNICODE, "cp1252")) -> str:
    """The codec of a user's file: UTF-16 with a BOM, UTF-8, or else cp1252, as Excel saves.

    Only `codecs` are considered, and the last of them is taken for data that none decodes.
    """
    from charset_normalizer import from_bytes  # Here, since it takes 25 ms to import.

    # Code and tables are not prose, so only what decodes counts, and not what looks like language.
    match = from_bytes(
        data,
        cp_isolation=list(codecs),
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    return (codecs[-1] if match is None else match.encoding).replace("utf_8", "utf_8_sig")


def source_code(data: bytes) -> bytes:
    """Source for a compiler: UTF-8 with no BOM. cp1252 stays, as string literals hold its bytes."""
    encoding = encoding_of(data)
    return data.removeprefix(BOM_UTF8) if encoding == "cp1252" else data.decode(encoding).encode()


def decode_names(data: bytes) -> str:
    """Source or a compiler's output, as text in which the names of files can be looked up.

    On Windows a compiler has them in UTF-8 or in the system's code page, and `fsdecode` is strict.
    """
    if sys.platform != "win32" or data.isascii():
        return os.fsdecode(data)
    return data.decode(encoding_of(data, ("utf_8", locale.getencoding())), "replace")


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """The whole text, with every line ending in LF. `max_bytes` limits its unpacked size."""
    with _open_bytes(path, max_bytes) as file:
        data = bytearray()  # A pipe or a device states no size.
        while len(data) <= max_bytes and (chunk := file.read(_CHUNK_BYTES)):
            data += chunk
    if len(data) > max_bytes:
        raise _too_large(path, max_bytes)
    return data.decode(encoding_of(data), "replace").replace("\r\n", "\n").replace("\r", "\n")


@contextlib.contextmanager
def open_text(path: Path, max_bytes: int) -> Iterator[IO[str]]:
    """Open a UTF-8 or UTF-16 file, to be read a line at a time."""
    with (
        _open_bytes(path, max_bytes) as file,
        io.TextIOWrapper(file, _encoding_by_bom(file.peek(2)[:2]), errors="replace") as text,
    ):
        yield text


@functools.cache  # A folder may hold thousands of files of records.
def _encoding_by_bom(start: bytes) -> str:
    """The start of a file shows a BOM, but cannot tell cp1252 from a cut UTF-8 character."""
    return encoding_of(start, _UNICODE)


def write_text(path: Path, pieces: Iterable[str]) -> None:
    """Write a file atomically in UTF-8, and gzip it if its name ends in `.gz`."""
    folder = Path(os.path.realpath(path)).parent
    try:
        with provisional_folder(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as temporary, open(temporary, "wb") as raw:
                # gzip keeps a name to unpack to, which must not be the temporary one.
                zipped = path.suffix == ".gz"
                binary = gzip.GzipFile(path.name, "wb", fileobj=raw) if zipped else raw
                with io.TextIOWrapper(binary, "utf-8", "backslashreplace", newline="") as file:
                    file.writelines(pieces)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def parse_json(text: str, path: Path | str) -> Any:
    """Parse JSON that may have comments and trailing commas. An error names the file and line."""
    try:
        try:
            document = json.loads(text)
        except json.JSONDecodeError:
            document = json.loads(as_strict_json(text))
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise InputError(
            f"{path}, line {error.lineno}: it is not valid JSON. {cause} at column {error.colno}."
        ) from None
    except RecursionError:
        raise too_deep(path) from None
    except ValueError:
        raise InputError(f"{path} holds a number of thousands of digits.") from None
    require_shallow(document, path)
    return document


def as_strict_json(text: str) -> str:
    """Remove comments and trailing commas from JSON. Everything else stays on its line."""
    text = _COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
    return _TRAILING_COMMA.sub(lambda found: found[1] or " ", text)


def require_shallow(document: Any, path: Path | str) -> None:
    """Refuse a parsed document that is nested more than `MAX_DEPTH` deep."""
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        containers = [
            value.values() if type(value) is dict else value
            for value in level
            if type(value) is dict or type(value) is list
        ]
        if not containers:
            return
        level = [item for container in containers for item in container]
    raise too_deep(path)


def too_deep(path: Path | str) -> InputError:
    return InputError(f"{path} is nested more than {MAX_DEPTH} deep.")


@contextlib.contextmanager
def _open_bytes(path: Path, max_bytes: int) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as raw:
            size = path.stat().st_size
            if size > max_bytes:
                raise _too_large(path, max_bytes)
            if raw.peek(2)[:2] != b"\x1f\x8b":
                yield raw
                return
            with gzip.GzipFile(fileobj=raw) as unpacked:
                _check_size(path, unpacked, raw, max_bytes)
                yield cast(io.BufferedReader, unpacked)
    except FileNotFoundError:
        raise missing_file(path) from None
    except (OSError, EOFError, zlib.error) as error:
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise InputError(f"Cannot read {path}: {cause}.") from None


def _check_size(path: Path, unpacked: gzip.GzipFile, raw: IO[bytes], max_bytes: int) -> None:
    """Unpack the whole file once and discard it, since the size that it states can be false."""
    while unpacked.read(_CHUNK_BYTES):
        if unpacked.tell() > max_bytes:
            raise _too_large(path, max_bytes)
        if unpacked.tell() > max(_HARMLESS_BYTES, MAX_COMPRESSION_RATIO * raw.tell()):
            raise InputError(f"{path} unpacks to more than {MAX_COMPRESSION_RATIO} times its size.")
    unpacked.seek(0)


def _too_large(path: Path, max_bytes: int) -> InputError:
    return InputError(f"{path} holds more than {max_bytes >> 20:,} MB.")
