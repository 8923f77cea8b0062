"""Stand-ins for the headers that kernels include, and that NVRTC lacks.

C's functions are built into the compiler, so only its types and limits have to be spelt out. C++'s
library is NVIDIA's libcu++, under the usual names.
"""

import math
import re
import sys

_WIDTHS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_SUFFIXES = {8: "", 16: "", 32: "U", 64: "ULL"}
_MATH_FUNCTIONS = (
    "abs acos asin atan atan2 cbrt ceil copysign cos cosh erf exp exp2 expm1 fabs floor fma fmax "
    "fmin fmod hypot isfinite isinf isnan log log10 log1p log2 pow round sin sinh sqrt tan tanh"
)
_STDINT_TYPES = {
    f"{prefix}int{speed}{bits}_t": f"{sign} {word}"
    for prefix, sign in (("", "signed"), ("u", "unsigned"))
    for speed in ("", "_least", "_fast")
    for bits, word in _WIDTHS.items()
}
_STDINT_TYPES |= {f"{u}int{use}_t": f"{u}int64_t" for u in ("", "u") for use in ("ptr", "max")}
# On Windows their width depends on libcu++'s version, so they are defined only where they are used.
_UNSETTLED = ("int_fast16_t", "uint_fast16_t") if sys.platform == "win32" else ()
_FAST_16 = {name: _STDINT_TYPES.pop(name) for name in _UNSETTLED}
_CPLUSPLUS = "array bit complex functional limits numeric tuple type_traits utility"
# NVRTC has the device's side of these built in.
_CUDA_HEADERS = "cuda.h cuda_runtime.h cuda_runtime_api.h device_launch_parameters.h"
_DEFINED = re.compile(r"^#define (\w+)|^typedef .* (\w+);", re.MULTILINE)


def _define(**macros: object) -> str:
    return "".join(f"#ifndef {name}\n#define {name} {x}\n#endif\n" for name, x in macros.items())


def _typedef(**types: str) -> str:
    return "".join(f"typedef {kind} {name};\n" for name, kind in types.items())


def _range(signed: str, unsigned: str, bits: int) -> str:
    most = f"{2 ** (bits - 1) - 1}{_SUFFIXES[bits].removeprefix('U')}"
    limits = {f"{signed}_MAX": most, f"{signed}_MIN": f"(-{most} - 1)"}
    return _define(**limits, **{f"{unsigned}_MAX": f"{2**bits - 1}{_SUFFIXES[bits]}"})


def _in_std(*names: str) -> str:
    return f"namespace std {{ {' '.join(f'using ::{name};' for name in names)} }}\n"


_SYS_TYPES = _typedef(ushort="unsigned short", uint="unsigned int", ulong="unsigned long")
_C_HEADERS = {
    **dict.fromkeys(("assert", "stdbool", "stdio", "stdlib", "string"), ""),
    "stddef": _in_std("size_t", "ptrdiff_t"),
    "stdint": _typedef(**_STDINT_TYPES)
    + _in_std(*_STDINT_TYPES)
    + "".join(_range(f"INT{bits}", f"UINT{bits}", bits) for bits in _WIDTHS)
    + _range("INTPTR", "UINTPTR", 64)
    + _range("INTMAX", "UINTMAX", 64)
    + _range("PTRDIFF", "SIZE", 64),
    "limits": _define(CHAR_BIT=8)
    + _range("SCHAR", "UCHAR", 8)
    + _range("SHRT", "USHRT", 16)
    + _range("INT", "UINT", 32)
    + _range("LLONG", "ULLONG", 64)
    + _define(ULONG_MAX="(~0UL)", LONG_MAX="((long)(~0UL >> 1))", LONG_MIN="(-LONG_MAX - 1)"),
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
STAND_INS = {
    **{
        spelling: text
        for name, text in _C_HEADERS.items()
        for spelling in (f"{name}.h", f"c{name}")
    },
    **{
        name: f"#include <cuda/std/{name}>\nnamespace std {{ using namespace ::cuda::std; }}\n"
        for name in _CPLUSPLUS.split()
    },
    **dict.fromkeys([*_CUDA_HEADERS.split(), "initializer_list"], ""),
    "sys/types.h": _SYS_TYPES,
}
"""The text of each header, by the name that a source includes it by."""

IMPLICIT = {
    macro or kind: text
    for text in (
        _SYS_TYPES,
        _typedef(**_FAST_16),
        *(_C_HEADERS[name] for name in ("stdint", "limits", "math")),
    )
    for macro, kind in _DEFINED.findall(text)
}
"""nvcc includes parts of the C library unasked. For each name from those, the text to define it."""
