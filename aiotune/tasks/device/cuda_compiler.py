"""Compiles a CUDA candidate with NVRTC, which needs no GPU."""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from cuda import pathfinder
from cuda.bindings import nvrtc

from aiotune.core import machine
from aiotune.core.advice import advice
from aiotune.core.errors import InputError
from aiotune.core.excerpt import shorten
from aiotune.core.jsonvalue import Config
from aiotune.core.kernel_source import macros
from aiotune.core.trial import Failure, Status
from aiotune.tasks.c.builder import from_first_error
from aiotune.tasks.c.system_headers import names_in
from aiotune.tasks.device.backend import Artifact, Program, TranslationUnit
from aiotune.tasks.device.device import Device
from aiotune.tasks.device.launch import Launch, invalid
from aiotune.tasks.device.parameters import Argument, Parameter, bind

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
_ARCHITECTURE = re.compile(r"-arch\b|--gpu-architecture\b")
_MISSING_HEADER = re.compile(r'open source file "([^"]+)"')
_FILE_WITH_ERROR = re.compile(r"^(.+)\(\d+\): (?:catastrophic )?error", re.MULTILINE)
_INCLUDE = re.compile(rb'[ \t]*#[ \t]*include[ \t]*[<"]([^>"]+)[>"]')
_BEYOND_LIMITS = re.compile(r"uses too much .*")


class CudaCompiler:
    def __init__(self, unit: TranslationUnit, device: Device) -> None:
        self._unit = unit
        self._stand_ins: set[str] = set()
        target = [] if any(map(_ARCHITECTURE.match, unit.flags)) else [_target(device)]
        self._toolkit = toolkit = [*_toolkit_headers()]
        self._hidden: set[str] = set()
        """The knobs whose names the toolkit's headers use for something else."""
        folders = [f"-I{folder}" for folder in (unit.folder, *toolkit)]
        # For its cache, NVRTC would start the driver in every build worker.
        cache = ["--no-cache"] if version() >= _FIRST_WITH_CACHE else []
        words = [*cache, _ALL_ON_DEVICE, *target, *unit.flags, *folders]
        self._options = [*map(os.fsencode, words)]

    def compile(self, config: Config) -> Program:
        unit = self._unit
        signature = f"aiotune_signature<decltype(aiotune_spell({unit.function}))>"
        names = [unit.function, signature, *(f"&{name}" for name in unit.constants)]
        text = self._with_knobs_hidden(config).text_for(config) + _SIGNATURE.encode()
        headers = [name.encode() for name in sorted(self._stand_ins)]
        bodies = [_STAND_INS[name].encode() for name in sorted(self._stand_ins)]
        program = _call(nvrtc.nvrtcCreateProgram, text, b"source.cu", len(headers), bodies, headers)
        try:
            for name in names:
                _call(nvrtc.nvrtcAddNameExpression, program, name.encode())
            if nvrtc.nvrtcCompileProgram(program, len(self._options), self._options)[0]:
                log = _fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
                message = log.rstrip(b"\0").decode(errors="replace")
                if (missed := _MISSING_HEADER.search(message)) and self._supply_header(missed[1]):
                    return self.compile(config)
                if self._hide_knobs(message, config):
                    return self.compile(config)
                raise self._explain(message)
            entry, mangled, *symbols = (
                _call(nvrtc.nvrtcGetLoweredName, program, name.encode()).decode() for name in names
            )
            # For a virtual architecture there is only PTX, which the driver finishes.
            code = _fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program)
            code = code or _fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX, program)
        finally:
            nvrtc.nvrtcDestroyProgram(program)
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

    def _supply_header(self, header: str) -> bool:
        """Adds a header, if it can. Only missing ones are added, to hide none of the user's."""
        if header in _STAND_INS.keys() - self._stand_ins:
            self._stand_ins.add(header)
            return True
        if self._toolkit or version() < _FIRST_WITH_HEADERS:
            return False
        folder = machine.user_folder() / "nvrtc-{}.{}".format(*version())
        self._toolkit.append(str(folder))
        self._options.append(os.fsencode(f"--use-bundled-headers={folder}"))
        return True

    def _hide_knobs(self, log: str, config: Config) -> bool:
        """Hides the knobs that a failing header of the toolkit uses but does not test, if any."""
        files = {file for file in _FILE_WITH_ERROR.findall(log) if self._in_toolkit(file)}
        used, tested = names_in(files, {name.encode() for name, _ in macros(config)})
        new = {name.decode() for name in used - tested} - self._hidden
        self._hidden |= new
        return bool(new)

    def _in_toolkit(self, file: str) -> bool:
        return any(Path(file).is_relative_to(folder) for folder in self._toolkit)

    def _with_knobs_hidden(self, config: Config) -> TranslationUnit:
        """The source, with those knobs undefined around each `#include` of a toolkit's header."""
        if not (hidden := {name: text for name, text in macros(config) if name in self._hidden}):
            return self._unit
        before = "".join(f"#undef {name}\n" for name in hidden)
        after = "".join(f"#define {n} {' '.join(t.splitlines())}\n" for n, t in hidden.items())
        lines = self._unit.text.split(b"\n")
        for index, line in enumerate(lines):
            if (match := _INCLUDE.match(line)) and self._is_toolkit_header(os.fsdecode(match[1])):
                ending = os.fsencode(f"\n{after}#line {index + 1}\n")
                lines[index] = before.encode() + match[0] + ending + line[match.end() :]
        return dataclasses.replace(self._unit, text=b"\n".join(lines))

    def _is_toolkit_header(self, name: str) -> bool:
        is_own = os.path.isfile(os.path.join(self._unit.folder, name))
        return not is_own and any(Path(folder, name).is_file() for folder in self._toolkit)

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


def version() -> tuple[int, int]:
    major, minor = nvrtc.nvrtcVersion()[1:]
    return major, minor


def _target(device: Device) -> str:
    """A binary runs on later GPUs of its own generation, and PTX on any later one."""
    usable = [arch for arch in _call(nvrtc.nvrtcGetSupportedArchs) if arch <= device.architecture]
    if not usable:
        raise InputError(
            f"NVRTC {version()[0]} no longer compiles for {device.name}, of compute capability "
            f"{device.architecture / 10}."
        )
    real = max(usable) // 10 == device.architecture // 10
    return f"--gpu-architecture={'sm' if real else 'compute'}_{max(usable)}"


def _toolkit_headers() -> Iterator[str]:
    """The folders with `cuda_fp16.h` and the like, in NVIDIA's wheels or in a toolkit."""
    for library in ("cudart", "nvcc", "cccl"):
        with contextlib.suppress(AttributeError, RuntimeError):  # An older pathfinder raises these.
            if folder := pathfinder.find_nvidia_header_directory(library):
                yield folder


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


# Stand-ins for the standard headers that kernels include, since NVRTC has none. Their functions
# are built into the compiler, so only types and limits have to be spelt out.
_WIDTHS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_SUFFIXES = {8: "", 16: "", 32: "U", 64: "ULL"}
_MATH_FUNCTIONS = (
    "abs acos asin atan atan2 cbrt ceil copysign cos cosh erf exp exp2 expm1 fabs floor fma fmax "
    "fmin fmod hypot isfinite isinf isnan log log10 log1p log2 pow round sin sinh sqrt tan tanh"
)
_STDINT_TYPES = {f"int{bits}_t": f"signed {word}" for bits, word in _WIDTHS.items()}
_STDINT_TYPES |= {f"uint{bits}_t": f"unsigned {word}" for bits, word in _WIDTHS.items()}


def _define(**macros: object) -> str:
    return "".join(f"#ifndef {name}\n#define {name} {x}\n#endif\n" for name, x in macros.items())


def _range(signed: str, unsigned: str, bits: int) -> str:
    most = f"{2 ** (bits - 1) - 1}{_SUFFIXES[bits].removeprefix('U')}"
    limits = {f"{signed}_MAX": most, f"{signed}_MIN": f"(-{most} - 1)"}
    return _define(**limits, **{f"{unsigned}_MAX": f"{2**bits - 1}{_SUFFIXES[bits]}"})


def _in_std(*names: str) -> str:
    return f"namespace std {{ {' '.join(f'using ::{name};' for name in names)} }}\n"


_C_HEADERS = {
    **dict.fromkeys(("assert", "stdbool", "stdio", "stdlib", "string"), ""),
    "stddef": _in_std("size_t", "ptrdiff_t"),
    "stdint": "".join(f"typedef {kind} {name};\n" for name, kind in _STDINT_TYPES.items())
    + "typedef int64_t intptr_t;\ntypedef uint64_t uintptr_t;\n"
    + _in_std(*_STDINT_TYPES, "intptr_t", "uintptr_t")
    + "".join(_range(f"INT{bits}", f"UINT{bits}", bits) for bits in _WIDTHS),
    "limits": _define(CHAR_BIT=8)
    + _range("SCHAR", "UCHAR", 8)
    + _range("SHRT", "USHRT", 16)
    + _range("INT", "UINT", 32)
    + _range("LLONG", "ULLONG", 64),
    "float": _define(
        FLT_MAX=f"{(2 - 2**-23) * 2**127!r}f",
        FLT_MIN=f"{2**-126!r}f",
        FLT_EPSILON=f"{2**-23!r}f",
        DBL_MAX=(2 - 2**-52) * 2**1023,
        DBL_MIN=2**-1022,
        DBL_EPSILON=2**-52,
    ),
    "math": _in_std(*_MATH_FUNCTIONS.split())
    + _define(
        INFINITY="__int_as_float(0x7f800000)",
        NAN="__int_as_float(0x7fffffff)",
        M_PI=math.pi,
        M_E=math.e,
        M_SQRT2=math.sqrt(2),
    ),
}
_STAND_INS = {
    spelling: f"#pragma once\n{text}"
    for name, text in _C_HEADERS.items()
    for spelling in (f"{name}.h", f"c{name}")
}
