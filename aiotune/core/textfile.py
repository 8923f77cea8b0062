"""Text files as people save them: gzipped or not, in UTF-8 or UTF-16, with any line endings."""

import contextlib
import gzip
import io
import json
import math
import re
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, cast

from aiotune.core.atomic import atomic_write
from aiotune.core.errors import InputError, missing_file

MAX_BYTES = 512 << 20
MAX_DEPTH = 64
MAX_SWELLING = 250
"""How many times its size a gzipped file may unpack to. Logs reach about 50, and bombs 1,000."""

_CHUNK, _HARMLESS_BYTES = 1 << 20, 16 << 20
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")


def encoding_of(data: bytes | bytearray) -> str:
    """The codec of a user's file: UTF-16 with a BOM, UTF-8, or else cp1252, as Excel saves."""
    from charset_normalizer import from_bytes  # Here, since it takes 25 ms to import.

    # Code and tables are not prose, so only what decodes counts, and not what looks like language.
    match = from_bytes(
        data,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    return "cp1252" if match is None else match.encoding.replace("utf_8", "utf_8_sig")


def source_code(data: bytes) -> bytes:
    """Source for a compiler: UTF-8 with no BOM. cp1252 stays, as string literals hold its bytes."""
    encoding = encoding_of(data)
    return data.removeprefix(BOM_UTF8) if encoding == "cp1252" else data.decode(encoding).encode()


def read_text(path: Path, most: int = MAX_BYTES) -> str:
    """The whole text, with lines that end in a line feed. `most` limits its bytes, unpacked."""
    with _open_bytes(path, most) as file:
        data = bytearray()  # A pipe or a device states no size.
        while len(data) <= most and (chunk := file.read(_CHUNK)):
            data += chunk
    if len(data) > most:
        raise _too_large(path, most)
    return data.decode(encoding_of(data), "replace").replace("\r\n", "\n").replace("\r", "\n")


@contextlib.contextmanager
def open_text(path: Path, most: int) -> Iterator[IO[str]]:
    """Open a file to be read a line at a time. Its first bytes decide its encoding."""
    with (
        _open_bytes(path, most) as file,
        io.TextIOWrapper(file, encoding_of(file.peek(4)[:4]), errors="replace") as text,
    ):
        yield text


def write_text(path: Path, pieces: Iterable[str]) -> None:
    """All or nothing, in UTF-8, and gzipped if the name says so."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as temporary, open(temporary, "wb") as raw:
            # gzip keeps a name to unpack to, which must not be the temporary one.
            binary = gzip.GzipFile(path.name, "wb", fileobj=raw) if path.suffix == ".gz" else raw
            with io.TextIOWrapper(binary, "utf-8", "backslashreplace", newline="") as file:
                file.writelines(pieces)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def parse_json(text: str, path: Path | str) -> Any:
    """JSON that may have comments and trailing commas. An error names `path` and the line."""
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
    """Without comments and trailing commas. Everything else stays on its line."""
    text = _COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
    return _LAST_COMMA.sub(lambda found: found[1] or " ", text)


def require_shallow(document: Any, path: Path | str) -> None:
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        lists = [one.values() if type(one) is dict else one for one in level if _nests(one)]
        if not lists:
            return
        level = [item for one in lists for item in one]
    raise too_deep(path)


def too_deep(path: Path | str) -> InputError:
    return InputError(f"{path} is nested more than {MAX_DEPTH} deep.")


def _nests(value: Any) -> bool:
    return type(value) is dict or type(value) is list


@contextlib.contextmanager
def _open_bytes(path: Path, most: int) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as raw:
            size = path.stat().st_size
            if size > most:
                raise _too_large(path, most)
            if raw.peek(2)[:2] != b"\x1f\x8b":
                yield raw
                return
            with gzip.GzipFile(fileobj=raw) as unpacked:
                _measure(path, unpacked, raw, most)
                yield cast(io.BufferedReader, unpacked)
    except FileNotFoundError:
        raise missing_file(path) from None
    except (OSError, EOFError, zlib.error) as error:
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise InputError(f"Cannot read {path}: {cause}.") from None


def _measure(path: Path, unpacked: gzip.GzipFile, raw: IO[bytes], most: int) -> None:
    """Unpacks it into nothing first, since the size that it states can be a lie."""
    while unpacked.read(_CHUNK):
        if unpacked.tell() > most:
            raise _too_large(path, most)
        if unpacked.tell() > max(_HARMLESS_BYTES, MAX_SWELLING * raw.tell()):
            raise InputError(f"{path} unpacks to more than {MAX_SWELLING} times its size.")
    unpacked.seek(0)


def _too_large(path: Path, most: int) -> InputError:
    return InputError(f"{path} holds more than {most >> 20:,} MB.")
