"""Compiles a CUDA candidate with NVRTC, which needs no GPU."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cuda import pathfinder
from cuda.bindings import nvrtc

from aiotune.core import machine
from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Failure, Status
from aiotune.tasks.c.builder import from_first_error
from aiotune.tasks.device.artifact import Artifact
from aiotune.tasks.device.builder import TranslationUnit
from aiotune.tasks.device.cuda_headers import STAND_INS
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
# numbers, in the name of an empty kernel: a place in `_TYPES`, and a size.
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
_FIRST_WITH_CACHE, _FIRST_WITH_HEADERS = (12, 9), (13, 3)
_ALL_ON_DEVICE = "--device-as-default-execution-space"
"""Or a helper with no `__device__` is an error, as are those of `cuda.h`."""
_NAMES = "__nv_name_map"
_ARCHITECTURE = re.compile(r"-arch\b|--gpu-architecture\b")
_MISSING_HEADER = re.compile(r'open source file "([^"]+)"')
_BEYOND_LIMITS = re.compile(r"uses too much .*")


class Compiler:
    def __init__(self, unit: TranslationUnit, device: Device) -> None:
        self._unit = unit
        self._stand_ins: set[str] = set()
        target = [] if any(map(_ARCHITECTURE.match, unit.flags)) else [_target(device)]
        toolkit = [*_toolkit_headers()]
        self._has_toolkit = bool(toolkit)
        folders = [f"-I{folder}" for folder in (unit.folder, *toolkit)]
        # For its cache, NVRTC would start the driver in every build worker.
        cache = ["--no-cache"] if version() >= _FIRST_WITH_CACHE else []
        words = [*cache, _ALL_ON_DEVICE, *target, *unit.flags, *folders]
        self._options = [*map(os.fsencode, words)]

    def compile(self, config: Config, launch: Launch, arguments: Sequence[Argument]) -> Artifact:
        unit = self._unit
        signature = f"aiotune_signature<decltype(aiotune_spell({unit.function}))>"
        names = [unit.function, signature, *(f"&{name}" for name in unit.constants)]
        text = unit.text_for(config) + _SIGNATURE.encode()
        program = _call(nvrtc.nvrtcCreateProgram, text, b"source.cu", *self._headers())
        try:
            for name in names:
                _call(nvrtc.nvrtcAddNameExpression, program, name.encode())
            if nvrtc.nvrtcCompileProgram(program, len(self._options), self._options)[0]:
                log = _fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
                said = log.rstrip(b"\0").decode(errors="replace")
                if (missed := _MISSING_HEADER.search(said)) and self._supply(missed[1]):
                    return self.compile(config, launch, arguments)
                raise self._explain(said)
            entry, spelt, *symbols = (
                _call(nvrtc.nvrtcGetLoweredName, program, name.encode()).decode() for name in names
            )
            # For a virtual architecture there is only PTX, which the driver finishes.
            code = _fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program)
            code = code or _fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX, program)
        finally:
            nvrtc.nvrtcDestroyProgram(program)
        parameters = [_parameter(int(number)) for number in re.findall(r"Li(\d+)E", spelt)]
        optional = [at for at in unit.constants.values() if at is not None]
        bindings = bind(unit.function, parameters, arguments, (), optional)
        return Artifact(
            code, entry, launch, bindings, None, dict(zip(unit.constants, symbols, strict=True))
        )

    def _supply(self, header: str) -> bool:
        """Whether to try again. It waits until one is missed, so as to hide none of the user's."""
        if header in STAND_INS.keys() - self._stand_ins:
            self._stand_ins.add(header)
            return True
        if self._has_toolkit or version() < _FIRST_WITH_HEADERS:
            return False
        self._has_toolkit = True
        folder = machine.user_folder() / "nvrtc-{}.{}".format(*version())
        self._options.append(os.fsencode(f"--use-bundled-headers={folder}"))
        return True

    def _headers(self) -> tuple[int, list[bytes], list[bytes]]:
        names = sorted(self._stand_ins)
        return len(names), [STAND_INS[one].encode() for one in names], [*map(str.encode, names)]

    def _explain(self, log: str) -> Failure:
        said = from_first_error(log) or log.strip()[:2000]
        headline = said.partition("\n")[0]
        if beyond := _BEYOND_LIMITS.search(headline):
            return invalid(f"the kernel {beyond[0]}")
        if headline.startswith(_NAMES):
            said = (
                f"cannot find the kernel or a constant: {headline.partition('error: ')[2]}\nCheck "
                "that function= names one __global__ function, and constant_memory= its variables."
            )
        return Failure(Status.BUILD_ERROR, said)


def version() -> tuple[int, int]:
    major, minor = nvrtc.nvrtcVersion()[1:]
    return major, minor


def _target(device: Device) -> str:
    """A binary runs on later GPUs of its own generation, and PTX on any later one."""
    usable = [one for one in _call(nvrtc.nvrtcGetSupportedArchs) if one <= device.architecture]
    if not usable:
        raise InputError(
            f"NVRTC {version()[0]} no longer compiles for {device.name}, of compute capability "
            f"{device.architecture / 10}."
        )
    real = max(usable) // 10 == device.architecture // 10
    return f"--gpu-architecture={'sm' if real else 'compute'}_{max(usable)}"


def _toolkit_headers() -> Iterator[str]:
    """For `cuda_fp16.h` and the like, from NVIDIA's wheels or from a toolkit."""
    for library in ("cudart", "nvcc", "cccl"):
        with contextlib.suppress(AttributeError, RuntimeError):  # By an older pathfinder.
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
