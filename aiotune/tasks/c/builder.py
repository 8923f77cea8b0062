"""Compiles a C or C++ candidate in a build worker, and writes a config as a header."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aiotune.core import machine
from aiotune.core.atomic import atomic_write
from aiotune.core.errors import InputError
from aiotune.core.excerpt import shorten
from aiotune.core.jsonvalue import Config
from aiotune.core.kernel_source import macros
from aiotune.core.trial import Status
from aiotune.tasks.c.call import CALL_SITE, entry_point, passed_by_value, type_flags
from aiotune.tasks.c.flags import expand_response_files, operands, without_outputs
from aiotune.tasks.c.system_headers import PREPROCESS_FLAGS, NameClash, find_clash
from aiotune.tasks.rival_builder import RivalBuilder

_MAX_DIAGNOSTICS = 2000  # Characters.
_ERROR_LINE = re.compile(r"\berror\b[^:]*:|undefined reference|cannot find", re.IGNORECASE)
# Without hidden symbols a kernel named `step` calls libc's, and candidates share C++ statics.
CODE_FLAGS = () if sys.platform == "win32" else ("-fPIC", "-fvisibility=hidden")
_LIBRARY = {"win32": "kernel.dll", "darwin": "kernel.dylib"}.get(sys.platform, "kernel.so")
# By default a library holds its own path, and on Windows the time, so that no two would be equal.
_LINK_FLAGS = {"darwin": ("-install_name", _LIBRARY)}.get(sys.platform, ())
_MINGW_FLAGS = ("-Wl,--no-insert-timestamp,--disable-auto-image-base",)


@dataclass(frozen=True)
class CBuilder:
    compiler: Sequence[str]
    flags: Sequence[str]
    function: str
    source: bytes
    """The text when tuning began, so that an edit meanwhile cannot mix two versions."""
    path: Path | None
    cplusplus: bool
    gcc: bool
    prelude: bytes = b""
    """The source's opening `#include` lines, if they are worth precompiling."""
    subfolder: str = ""
    """For the files that its builds share, if other builders work in the same folder."""
    unnamed: Sequence[str] = ()
    """The knobs that the user's code does not name. A system header may still read them."""
    _clashes: dict[Status, NameClash | None] = field(default_factory=dict, compare=False)
    """What this worker's latest good build, and its latest failed one, hid from system headers."""

    def open(self) -> None:
        """Builds share nothing but files, which the first build makes."""

    def build(
        self, config: Config, arg_types: Sequence[str], folder: str, other: str | None = None
    ) -> dict[str, Any]:
        """`other` is the library of a config that differs only in `unnamed` knobs."""
        os.makedirs(folder, exist_ok=True)
        # One path for all candidates, since debug information holds it and binaries are compared.
        unit = Path(folder).parent / self.subfolder / self._file_name
        if not unit.exists():
            unit.parent.mkdir(exist_ok=True)
            name = json.dumps(str(self.path or self._file_name), ensure_ascii=False)
            heading = os.fsencode(f"#line 1 {name}\n")
            # Windows refuses if another worker was quicker, and its compiler has the file open.
            with contextlib.suppress(PermissionError), atomic_write(unit) as temporary:
                temporary.write_bytes(heading + self.source + self._entry_point(arg_types))
        library = Path(folder, _LIBRARY)
        quoted = ["-iquote", str(self.path.parent)] if self.path else []
        try:
            if self.unnamed and self._reuse(other, config, [*quoted, str(unit)], library):
                return _built(library)
            types = self._type_flags(config, arg_types, [*quoted, str(unit)])
            sources = [*types, *quoted, *self._precompiled(unit.parent), str(unit)]
            command = self._command(config, sources, library)
            _, done = self._compile(command, config, [*quoted, str(unit)], unit.parent)
        except (OSError, ValueError) as error:
            return {"status": Status.BUILD_ERROR, "error": f"cannot run the compiler: {error}"}
        if done.returncode != 0 or not library.exists():
            output = done.stdout.decode(errors="replace").replace(folder, ".").replace("\r", "")
            return {"status": Status.BUILD_ERROR, "error": self._explain(output, done.returncode)}
        return _built(library) | {"read": self.unnamed if other else []}

    def _reuse(self, other: str | None, config: Config, sources: list[str], library: Path) -> bool:
        """Copy another library if its preprocessed source is the same, as ccache would."""
        if (done := self._parse(config, sources, "-E")).returncode != 0 or not done.stdout:
            return False
        stamp = f"{hashlib.sha256(done.stdout).hexdigest()}.preprocessed"
        library.with_name(stamp).touch()
        if other is None or not Path(other).with_name(stamp).exists():
            return False
        shutil.copy(other, library)
        return True

    def command_to_repeat(self, config: Config, arg_types: Sequence[str], folder: str) -> str:
        """A shell line that builds `config` from the user's own file, using files in `folder`."""
        unit = Path(folder, self._file_name)
        unit.write_bytes((b"" if self.path else self.source) + self._entry_point(arg_types))
        sources = ["-include", str(self.path), str(unit)] if self.path else [str(unit)]
        sources = [*self._type_flags(config, arg_types, sources), *sources]
        command = self._command(config, sources, Path(folder, _LIBRARY))
        clash = self._clashes.get(Status.BUILD_ERROR)  # There is no time to compile it again.
        return machine.shell_line(command + (clash.wrapper_flags(Path(folder)) if clash else []))

    def clash_that_breaks(self, config: Config, folder: str) -> NameClash | None:
        """The clash of names with system headers, if `config` does not compile for one."""
        unit = Path(folder, self._file_name)
        unit.write_bytes(self.source)
        sources = [*(["-iquote", str(self.path.parent)] if self.path else []), str(unit)]
        command = self._front_end(config, sources, "-fsyntax-only")
        return self._compile(command, config, sources, Path(folder))[0]

    def _compile(
        self, command: list[str], config: Config, sources: list[str], folder: Path
    ) -> tuple[NameClash | None, subprocess.CompletedProcess[bytes]]:
        """Run `command`, and if it fails, again with knobs hidden from system headers.

        Returns the attempt that worked, or else the one with the fewest errors.
        """
        attempts: dict[NameClash | None, subprocess.CompletedProcess[bytes]] = {}

        def choices() -> Iterator[NameClash | None]:
            yield self._clashes.get(Status.OK)
            if clash := self._name_clash(config, sources):
                yield clash
                yield clash.without_undeclared(attempts[clash].stdout)
            yield None

        for clash in (choice for choice in choices() if choice not in attempts):
            attempts[clash] = _run(command + (clash.wrapper_flags(folder) if clash else []))
            if attempts[clash].returncode <= 0:
                self._clashes[Status.OK] = clash
                return clash, attempts[clash]
        clash = min(attempts, key=lambda choice: attempts[choice].stdout.count(b"error:"))
        self._clashes[Status.BUILD_ERROR] = clash
        return clash, attempts[clash]

    def _name_clash(self, config: Config, sources: list[str]) -> NameClash | None:
        flags = expand_response_files([*self.compiler[1:], *self.flags])
        listed = os.environ.get("CPLUS_INCLUDE_PATH" if self.cplusplus else "C_INCLUDE_PATH", "")
        own = [*operands(flags, "-isystem|-idirafter"), *filter(None, listed.split(os.pathsep))]
        text = self._parse(config, sources, *PREPROCESS_FLAGS).stdout
        return find_clash(text, dict(macros(config)), own)

    def _parse(
        self, config: Config, sources: list[str], *mode: str
    ) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(self._front_end(config, sources, *mode), capture_output=True)

    def _front_end(self, config: Config, sources: list[str], *mode: str) -> list[str]:
        """The command for the compiler's first stages, which write no file."""
        flags = without_outputs(expand_response_files(self.flags))
        return [*self.compiler, *CODE_FLAGS, *_defines(config), *sources, *flags, *mode]

    @property
    def _file_name(self) -> str:
        return "source.cpp" if self.cplusplus else "source.c"

    def _precompiled(self, folder: Path) -> list[str]:
        """Parse heavy headers once a task. If a knob touches them, GCC falls back to their text."""
        if not self.prelude:
            return []
        header, partial = folder / "prelude.h", folder / "prelude.draft"
        with contextlib.suppress(FileExistsError):
            with header.open("xb") as file:  # One worker precompiles; the others carry on without.
                file.write(self.prelude)
            language = "c++-header" if self.cplusplus else "c-header"
            inputs = ["-c", "-x", language, str(header), "-o", str(partial)]
            flags = [flag for flag in self.flags if not flag.startswith(("-l", "-Wl,"))]
            if _run([*self.compiler, *CODE_FLAGS, *flags, *inputs]).returncode == 0:
                partial.replace(f"{header}.gch")
        return ["-include", str(header)] if os.path.exists(f"{header}.gch") else []

    def _command(self, config: Config, sources: list[str], library: Path) -> list[str]:
        windows = sys.platform == "win32"
        shared = ["-shared", *CODE_FLAGS, *(_MINGW_FLAGS if windows and self.gcc else _LINK_FLAGS)]
        ending = [*self.flags, *([] if windows else ["-lm"]), "-o", str(library)]
        return [*self.compiler, *shared, *_defines(config), *sources, *ending]

    def _entry_point(self, arg_types: Sequence[str]) -> bytes:
        return entry_point(self.function, arg_types, cplusplus=self.cplusplus)

    def _type_flags(
        self, config: Config, arg_types: Sequence[str], sources: list[str]
    ) -> list[str]:
        """A knob may choose a parameter's type, so the source is preprocessed for each config."""
        if self.cplusplus or not (indices := passed_by_value(arg_types)):
            return []
        text = self._parse(config, sources, "-E").stdout
        return type_flags(text.decode(errors="replace"), indices)

    def _explain(self, output: str, code: int) -> str:
        """The message for a failed build. An error in the generated call is put in plain words."""
        message = from_first_error(output) or shorten(output.strip(), _MAX_DIAGNOSTICS)
        if message.startswith(CALL_SITE):
            reason = message.partition("\n")[0].partition("error: ")[2]
            reason = reason.replace("aiotune_kernel", self.function)
            return (
                f"cannot call {self.function}: {reason}\nCheck that the source is complete, that "
                "function= names a function in it, and that args= match its parameters."
            )
        return message or f"the compiler made no library (status {code})"


def compiler_folder(builder: CBuilder | RivalBuilder) -> str:
    """Where its compiler is, and so on Windows the libraries that its builds need."""
    first = next(iter(builder.builders.values())) if isinstance(builder, RivalBuilder) else builder
    return str(os.path.dirname(first.compiler[0]))


def _built(library: Path) -> dict[str, Any]:
    digest = hashlib.sha256(library.read_bytes()).hexdigest()
    return {"status": Status.OK, "artifact": str(library), "digest": digest}


def from_first_error(output: str) -> str | None:
    """A compiler's first error and what followed it, if it names one."""
    lines = output.strip().splitlines()
    first = next((i for i, line in enumerate(lines) if _ERROR_LINE.search(line)), None)
    return None if first is None else shorten("\n".join(lines[first:]), _MAX_DIAGNOSTICS)


def _run(command: list[str]) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def _defines(config: Config) -> list[str]:
    return [f"-D{name}={text}" for name, text in macros(config)]


def c_header(
    task: str, config: Config, clash: NameClash | None = None, *, cplusplus: bool = False
) -> str:
    """With a `clash`, the system headers are included before the macros that would break them."""
    # No include guard: an equal definition may repeat, and two configs in one file should clash.
    title = "".join(char if char.isalnum() or char in " _-.,:<>()=" else "_" for char in task)
    lines = [f"/* {title}, as tuned by aiotune. */"]
    hidden: list[str] = []
    for knob, value in config.items():
        for name, text in macros({knob: value}):
            if not name.isidentifier() or not text.isprintable() or text.rstrip().endswith("\\"):
                raise InputError(f"{task}: {knob}={value!r} cannot be written as a #define.")
            part = hidden if clash and name in clash.macros else lines
            part.append(f"#define {name} {text}".rstrip())
    if clash:
        includes = [*clash.settings, *(f"#include <{name}>" for name in clash.headers)]
        lines.append("/* These headers use the names below, so they must come first. */")
        lines += ["#ifdef __cplusplus", *includes, "#endif"] if cplusplus else includes
    return "\n".join([*lines, *hidden, ""])
