"""Text files as people save them: gzipped or not, in UTF-8 or UTF-16, with any line endings."""

import codecs
import contextlib
import gzip
import io
import json
import os
import re
import secrets
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, cast

from aiotune.errors import InputError, missing_file

MAX_BYTES = 512 << 20
MAX_DEPTH = 64
MAX_SWELLING = 250
"""How many times its size a gzipped file may unpack to. Logs reach about 50, and bombs 1,000."""

_CHUNK, _HARMLESS_BYTES = 1 << 20, 16 << 20
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")


def read_text(path: Path, most: int = MAX_BYTES) -> str:
    """The whole text, with lines that end in a line feed. `most` limits its bytes, unpacked."""
    with _open_bytes(path, most) as file:
        encoding = _encoding(file)
        data = bytearray()  # A pipe or a device states no size.
        while len(data) <= most and (chunk := file.read(_CHUNK)):
            data += chunk
    if len(data) > most:
        raise _too_large(path, most)
    try:
        text = data.decode(encoding, "replace" if encoding == "utf-16" else "strict")
    except UnicodeDecodeError:  # As Excel saves it.
        marked = data.startswith(codecs.BOM_UTF8)
        text = data.decode(encoding if marked else "cp1252", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextlib.contextmanager
def open_text(path: Path, most: int) -> Iterator[IO[str]]:
    """For a file that is read a line at a time."""
    with (
        _open_bytes(path, most) as file,
        io.TextIOWrapper(file, _encoding(file), errors="replace") as text,
    ):
        yield text


def write_text(path: Path, pieces: Iterable[str]) -> None:
    """All or nothing, in UTF-8, and gzipped if the name says so."""
    if path.exists() and not path.is_file():  # Such as /dev/stdout, which no rename may replace.
        draft = target = path
    else:
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".{secrets.token_hex(6)}.draft")
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "wb") as raw:
            # gzip keeps a name to unpack to, which must not be the draft's.
            binary = gzip.GzipFile(path.name, "wb", fileobj=raw) if path.suffix == ".gz" else raw
            with io.TextIOWrapper(binary, "utf-8", "backslashreplace", newline="") as file:
                file.writelines(pieces)
        if draft != target:
            os.replace(draft, target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        if draft != target:
            with contextlib.suppress(OSError):
                draft.unlink()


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


def _encoding(file: io.BufferedReader) -> str:
    wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return "utf-16" if wide else "utf-8-sig"
