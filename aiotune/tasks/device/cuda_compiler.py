"""Compiles a CUDA candidate with NVRTC, which needs no GPU."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cuda import bindings
from cuda.bindings import nvrtc

from aiotune.core import machine
from aiotune.core.advice import advice
from aiotune.core.errors import AiotuneError
from aiotune.core.excerpt import shorten
from aiotune.core.imports import install_command
from aiotune.core.jsonvalue import Config
from aiotune.core.kernel_source import macros
from aiotune.core.textfile import decode_names
from aiotune.core.trial import Failure, Status
from aiotune.tasks.c.builder import from_first_error
from aiotune.tasks.c.system_headers import names_in
from aiotune.tasks.device import cuda_toolkit
from aiotune.tasks.device.backend import Artifact, Program, TranslationUnit
from aiotune.tasks.device.cuda_flags import nvrtc_options
from aiotune.tasks.device.cuda_headers import IMPLICIT, STAND_INS
from aiotune.tasks.device.device import Device
from aiotune.tasks.device.launch import Launch, invalid
from aiotune.tasks.device.parameters import Argument, Parameter, bind

BINDINGS_MAJOR = int(bindings.__version__.partition(".")[0])

_INTEGERS = ("char", "short", "int", "long", "long long")
_TYPES = [
    ("value", None, []),
    ("global", None, []),
    ("value", "int", ["signed char", *_INTEGERS]),
    ("value", "uint", ["bool", *(f"unsigned {word}" for word in _INTEGERS)]),
    ("value", "float", ["float", "double"]),
    ("global", "float32", ["float *", "const float *"]),
    ("global", "float64", ["double *", "const double *"]),
]
# A binary does not say of what types its parameters are. So the compiler is made to spell them, as
# numbers, in the mangled name of an empty kernel: each is 8 * its size + its index in `_TYPES`.
_SIGNATURE = """
#line 1 "(what aiotune adds)"
template <class aiotune_type> struct aiotune_kind {
    enum { aiotune_value = __is_enum(aiotune_type) ? 2 : 0 };
};
template <class aiotune_type> struct aiotune_kind<aiotune_type *> { enum { aiotune_value = 1 }; };
template <int... aiotune_numbers> struct aiotune_list {};
template <class... aiotune_types> __device__ aiotune_list<
    (aiotune_kind<aiotune_types>::aiotune_value + 8 * (int)sizeof(aiotune_types))...
> aiotune_spell(void (*)(aiotune_types...));
template <class aiotune_type> __global__ void aiotune_signature() {}
""" + "".join(
    f"template <> struct aiotune_kind<{name}> {{ enum {{ aiotune_value = {number} }}; }};\n"
    for number, (_, _, names) in enumerate(_TYPES)
    for name in names
)
_FIRST_WITH_CACHE = 12, 9  # The version of NVRTC that brought `--no-cache`.
_FIRST_WITH_HEADERS = 13, 3  # The version that brought `--use-bundled-headers`.
_ALL_ON_DEVICE = "--device-as-default-execution-space"
"""Without this, a helper function with no `__device__` is an error, as are those of `cuda.h`."""
_NAME_MAP = "__nv_name_map"  # The file that NVRTC's log names if a name to look up is not found.
_IMPLICIT_HEADER = "aiotune_implicit.h"
_MISSING_HEADER = re.compile(r'open source file "([^"]+)"')
_NVIDIAS_HEADER = re.compile(r"(crt|nv|cuda|cub|thrust)/.*|mma\.h|cuda_\w+\.h|cooperative_groups.*")
_UNDEFINED = re.compile(r'error: identifier "(\w+)" is undefined')
_FILE_WITH_ERROR = re.compile(r"^(.+)\(\d+\): (?:catastrophic )?error", re.MULTILINE)
_INCLUDE = re.compile(rb'[ \t]*#[ \t]*include[ \t]*[<"]([^>"]+)[>"]')
_BEYOND_LIMITS = re.compile(r"uses too much .*")


class NvrtcError(AiotuneError):
    """A source does not compile. The message is the compiler's log."""


class Nvrtc:
    """NVRTC with one set of options. It adds what a source turns out to lack, and keeps that."""

    def __init__(self, options: Sequence[str]) -> None:
        self.folders = cuda_toolkit.header_folders(version()[0])
        # For its cache, NVRTC would start the driver in every build worker.
        cache = ["--no-cache"] if version() >= _FIRST_WITH_CACHE else []
        self._options = [*cache, _ALL_ON_DEVICE, f"--pre-include={_IMPLICIT_HEADER}", *options]
        self._options += [f"-I{folder}" for folder in self.folders]
        self._headers = {_IMPLICIT_HEADER: ""}
        self._can_unpack = version() >= _FIRST_WITH_HEADERS

    def compile(self, text: bytes, names: Sequence[str] = ()) -> tuple[bytes, list[str]]:
        """Returns the code, and the mangled form of each of `names`."""
        while True:
            try:
                return self._attempt(text, names)
            except NvrtcError as error:
                log = str(error)
            missing = _MISSING_HEADER.search(log)
            if self._supply_header(missing[1]) if missing else self._supply_names(log):
                continue
            if missing and _NVIDIAS_HEADER.fullmatch(missing[1]):
                fix = install_command("aiotune[cuda]")
                log = f"{log.rstrip()}\nTo install CUDA's headers, run: {fix}"
            raise NvrtcError(log)

    def _attempt(self, text: bytes, names: Sequence[str]) -> tuple[bytes, list[str]]:
        headers = [name.encode() for name in self._headers]
        bodies = [f"#pragma once\n{body}".encode() for body in self._headers.values()]
        options = [*map(os.fsencode, self._options)]
        program = _call(nvrtc.nvrtcCreateProgram, text, b"source.cu", len(headers), bodies, headers)
        try:
            for name in names:
                _call(nvrtc.nvrtcAddNameExpression, program, name.encode())
            if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
                log = _fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
                raise NvrtcError(log.rstrip(b"\0").decode(errors="replace"))
            mangled = [
                _call(nvrtc.nvrtcGetLoweredName, program, name.encode()).decode() for name in names
            ]
            # For a virtual architecture there is only PTX, which the driver finishes.
            code = _fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program)
            return code or _fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX, program), mangled
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    def _supply_header(self, header: str) -> bool:
        """Adds a header, if it can. Only missing ones are added, to hide none of the user's."""
        if header in STAND_INS.keys() - self._headers.keys():
            self._headers[header] = STAND_INS[header]
            return True
        if not self._can_unpack:
            return False
        self._can_unpack = False
        folder = machine.user_folder() / "nvrtc-{}.{}".format(*version())
        self.folders.append(str(folder))
        self._options.append(f"--use-bundled-headers={folder}")
        return True

    def _supply_names(self, log: str) -> bool:
        """Defines the missing names that nvcc would know, such as `uint`, if there are any."""
        before = self._headers[_IMPLICIT_HEADER]
        for name in _UNDEFINED.findall(log):
            if (text := IMPLICIT.get(name, "")) not in self._headers[_IMPLICIT_HEADER]:
                self._headers[_IMPLICIT_HEADER] += text
        return self._headers[_IMPLICIT_HEADER] != before


class CudaCompiler:
    def __init__(self, unit: TranslationUnit, device: Device) -> None:
        self._unit = unit
        options = nvrtc_options(unit.flags, device, architectures())
        self._nvrtc = Nvrtc([*options, f"-I{unit.folder}"])
        self._hidden: set[str] = set()
        """The knobs whose names the toolkit's headers use for something else."""

    def compile(self, config: Config) -> Program:
        unit = self._unit
        signature = f"aiotune_signature<decltype(aiotune_spell({unit.function}))>"
        names = [unit.function, signature, *(f"&{name}" for name in unit.constants)]
        text = self._with_knobs_hidden(config).text_for(config) + _SIGNATURE.encode()
        try:
            code, (entry, mangled, *symbols) = self._nvrtc.compile(text, names)
        except NvrtcError as error:
            if self._hide_knobs(str(error), config):
                return self.compile(config)
            raise self._explain(str(error)) from None
        parameters = [_parameter(int(number)) for number in re.findall(r"Li(\d+)E", mangled)]
        by_name = dict(zip(unit.constants, symbols, strict=True))
        return Program(code, entry, parameters, symbols=by_name)

    def can_rebind(self, artifact: Artifact, launch: Launch) -> bool:
        return True

    def bind(self, program: Program, launch: Launch, arguments: Sequence[Argument]) -> Artifact:
        unit = self._unit
        optional = [index for index in unit.constants.values() if index is not None]
        bindings = bind(unit.function, program.parameters, arguments, (), optional)
        return program.bound(launch, bindings)

    def precompile(self, arguments: Sequence[Argument]) -> bool:
        return True  # No CUDA device `compiles_at_launch`.

    def _hide_knobs(self, log: str, config: Config) -> bool:
        """Hides the knobs that a failing header of the toolkit uses but does not test, if any."""
        files = {file for file in _FILE_WITH_ERROR.findall(log) if self._in_toolkit(file)}
        used, tested = names_in(files, {name.encode() for name, _ in macros(config)})
        new = {name.decode() for name in used - tested} - self._hidden
        self._hidden |= new
        return bool(new)

    def _in_toolkit(self, file: str) -> bool:
        return any(Path(file).is_relative_to(folder) for folder in self._nvrtc.folders)

    def _with_knobs_hidden(self, config: Config) -> TranslationUnit:
        """The source, with those knobs undefined around each `#include` of a toolkit's header."""
        if not (hidden := {name: text for name, text in macros(config) if name in self._hidden}):
            return self._unit
        before = "".join(f"#undef {name}\n" for name in hidden)
        after = "".join(f"#define {n} {' '.join(t.splitlines())}\n" for n, t in hidden.items())
        lines = self._unit.text.split(b"\n")
        for index, line in enumerate(lines):
            if (match := _INCLUDE.match(line)) and self._is_toolkit_header(decode_names(match[1])):
                ending = os.fsencode(f"\n{after}#line {index + 1}\n")
                lines[index] = before.encode() + match[0] + ending + line[match.end() :]
        return dataclasses.replace(self._unit, text=b"\n".join(lines))

    def _is_toolkit_header(self, name: str) -> bool:
        is_own = os.path.isfile(os.path.join(self._unit.folder, name))
        return not is_own and any(Path(folder, name).is_file() for folder in self._nvrtc.folders)

    def _explain(self, log: str) -> Failure:
        message = from_first_error(log) or shorten(log.strip())
        headline = message.partition("\n")[0]
        if beyond := _BEYOND_LIMITS.search(headline):
            return invalid(f"the kernel {beyond[0]}")
        if headline.startswith(_NAME_MAP):
            function = advice("function=", "function=", "KernelName")
            constants = advice("constant_memory=", "constant_memory=", "each Symbol")
            message = (
                f"cannot find the kernel or a constant: {headline.partition('error: ')[2]}\nCheck "
                f"that {function} names one __global__ function, and {constants} its variables."
            )
        return Failure(Status.BUILD_ERROR, message)


@functools.cache
def version() -> tuple[int, int]:
    """Loads the NVRTC that goes with the bindings, of which PyTorch pins the version."""
    cuda_toolkit.load_from_wheel("nvrtc", BINDINGS_MAJOR)
    major, minor = nvrtc.nvrtcVersion()[1:]
    return major, minor


def architectures() -> list[int]:
    """The architectures that NVRTC compiles for, as in 86."""
    version()
    return list(_call(nvrtc.nvrtcGetSupportedArchs))


def _parameter(number: int) -> Parameter:
    size, (kind, dtype, _) = number // 8, _TYPES[number % 8]
    return Parameter(kind, f"{dtype}{8 * size}" if dtype and kind == "value" else dtype, size)


def _fetch(measure: Callable[..., Any], get: Callable[..., Any], program: Any) -> bytes:
    content = bytearray(_call(measure, program))
    if content:
        _call(get, program, content)
    return bytes(content)


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    result, *values = function(*arguments)
    if result != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise Failure(Status.BUILD_ERROR, f"{function.__name__} gave {result.name}")
    return values[0] if values else None
