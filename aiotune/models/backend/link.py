"""Compiles the C runtime, and links it with kernels. `linker` is the command of a C compiler."""

import contextlib
import functools
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from aiotune.core.errors import InputError
from aiotune.core.excerpt import shorten
from aiotune.models.backend import object_cache

if TYPE_CHECKING:
    from aiotune.models.backend.objects import KernelObject

RUNTIME_SOURCES = Path(__file__).parent.parent / "runtime" / "c"

_COMPILE = ["-std=gnu11", "-O2"]
_POSIX_CODE = ["-fPIC", "-fvisibility=hidden", "-pthread"]
# Two libraries in one program may have kernels of one name, and each must call its own.
_ELF_LINK = ["-fPIC", "-Wl,-Bsymbolic-functions,-z,noexecstack,-z,defs"]
# The DLL needs none of MinGW's own, and equal code gives equal bytes.
_MINGW_LINK = ["-static", "-s", "-Wl,--no-insert-timestamp,--disable-auto-image-base"]


def link_objects(objects: Sequence[Path], linker: Sequence[str], path: Path) -> None:
    _link(objects, linker, path)


def link_kernel(kernel: "KernelObject", linker: Sequence[str], path: Path) -> None:
    """Write a library that holds one kernel alone, for `KernelCall`."""
    link_objects([kernel.path], linker, path)


def link_model(kernels: Sequence["KernelObject"], linker: Sequence[str], path: Path) -> str:
    """Link the runtime with a table of these kernels. Returns what identifies that table."""
    runtime, symbols = runtime_object(linker), [kernel.symbol for kernel in kernels]
    identity = hashlib.sha256(" ".join([runtime.name, *symbols]).encode()).hexdigest()
    table = "".join(f"void {symbol}(void);\n" for symbol in symbols)
    table += f"static void (*const kernels[])(void) = {{{', '.join([*symbols, '0'])}}};\n"
    is_posix = system_of(linker) != "windows"
    table += '__attribute__((visibility("hidden")))\n' if is_posix else ""
    table += f'const void *const aio_own_code[] = {{"{identity}", kernels}};\n'
    objects = dict.fromkeys([runtime, *(kernel.path for kernel in kernels)])
    _link([*objects], linker, path, table, ["-pthread", "-ldl"] if is_posix else [])
    return identity


def runtime_object(linker: Sequence[str]) -> Path:
    """The C runtime, compiled for the baseline CPU of this compiler's target."""
    # A name in quotes would be looked for in the working folder first, among the user's files.
    unit = "".join(f"#include <{file.name}>\n" for file in sorted(RUNTIME_SOURCES.glob("*.c")))
    flags = _COMPILE if system_of(linker) == "windows" else [*_COMPILE, *_POSIX_CODE]
    flags = [*flags, f"-I{RUNTIME_SOURCES}", "-c", "-x", "c", "-"]
    return _cached("object", linker, lambda path: _run(linker, [*flags, "-o", str(path)], unit))


def runtime_library(linker: Sequence[str]) -> Path:
    """The C runtime as a library with no kernels, for `KernelCall`."""
    return _cached("library", linker, lambda path: link_model([], linker, path))


def _cached(kind: str, linker: Sequence[str], build: Callable[[Path], object]) -> Path:
    digest = hashlib.sha256(repr([kind, *linker]).encode())
    # This file holds the flags, and the code that is generated around the sources.
    for file in [Path(__file__), *sorted(RUNTIME_SOURCES.glob("*.[ch]"))]:
        digest.update(file.read_bytes())
    if program := shutil.which(linker[0]):
        status = os.stat(program)
        digest.update(repr([program, status.st_size, status.st_mtime_ns]).encode())
    key = f"runtime_{kind}_{digest.hexdigest()[:32]}"
    if found := object_cache.find(key):
        return found
    with tempfile.TemporaryDirectory() as folder:
        build(built := Path(folder, "runtime.so"))
        return object_cache.store(key, built.read_bytes())


def system_of(linker: Sequence[str]) -> str:
    """What the compiler builds for: `windows`, `macos`, or `elf` for every other system."""
    triple = _triple_of(tuple(linker))
    if re.search("mingw|windows", triple):
        return "windows"
    return "macos" if re.search("darwin|macos", triple) else "elf"


@functools.cache
def _triple_of(linker: tuple[str, ...]) -> str:
    return _run(linker, ["-dumpmachine"], "")


def _link(
    files: Sequence[Path],
    linker: Sequence[str],
    path: Path,
    source: str = "",
    libraries: Sequence[str] = (),
) -> None:
    """On Windows and macOS, a program that links the library looks for it by `path`'s name."""
    macos = ["-install_name", f"@rpath/{path.name}"]
    flags = {"elf": _ELF_LINK, "windows": _MINGW_LINK, "macos": macos}[system_of(linker)]
    flags = ["-shared", *flags, *(["-x", "c", "-", "-x", "none"] if source else [])]
    with _named_for_a_command(files) as (names, folder):
        words = [*flags, *names, *libraries, "-lm", "-o", str(path.absolute())]
        _run(linker, words, source, folder)


@contextlib.contextmanager
def _named_for_a_command(files: Sequence[Path]) -> Iterator[tuple[list[str], str | None]]:
    """The files' names, and the folder to run in.

    On Windows a command has at most 32,767 characters, and compilers disagree on the encoding of a
    response file. So there the files are copied, and get short names.
    """
    if os.name != "nt":
        yield [*map(str, files)], None
        return
    with tempfile.TemporaryDirectory() as folder:
        names = [f"{index}{file.suffix}" for index, file in enumerate(files)]
        for file, name in zip(files, names, strict=True):
            shutil.copyfile(file, Path(folder, name))
        yield names, folder


def _run(
    linker: Sequence[str], arguments: Sequence[str], source: str, folder: str | None = None
) -> str:
    try:
        done = subprocess.run(
            [*linker, *arguments],
            input=source,
            capture_output=True,
            text=True,
            errors="replace",
            cwd=folder,
        )
    except OSError as error:
        raise InputError(f"Cannot run {shlex.join(linker)}: {error.strerror}.") from None
    if done.returncode != 0:
        raise InputError(
            f"{shlex.join(linker)} cannot link it. For another architecture, give a "
            f"cross-compiler (--cross-compiler, or compiler=).\n{shorten(done.stderr, 1000)}"
        )
    return done.stdout
