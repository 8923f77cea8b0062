"""Stand-ins for the standard headers that kernels include, since NVRTC has none.

Their functions are built into the compiler, so only types and limits have to be spelt out.
"""

import math

_WIDTHS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_SUFFIXES = {8: "", 16: "", 32: "U", 64: "ULL"}
_FUNCTIONS = (
    "abs acos asin atan atan2 cbrt ceil copysign cos cosh erf exp exp2 expm1 fabs floor fma fmax "
    "fmin fmod hypot isfinite isinf isnan log log10 log1p log2 pow round sin sinh sqrt tan tanh"
)
_INTEGERS = {
    **{f"int{bits}_t": f"signed {word}" for bits, word in _WIDTHS.items()},
    **{f"uint{bits}_t": f"unsigned {word}" for bits, word in _WIDTHS.items()},
}


def _define(**macros: object) -> str:
    return "".join(f"#ifndef {name}\n#define {name} {x}\n#endif\n" for name, x in macros.items())


def _range(signed: str, unsigned: str, bits: int) -> str:
    most = f"{2 ** (bits - 1) - 1}{_SUFFIXES[bits][1:]}"
    limits = {f"{signed}_MAX": most, f"{signed}_MIN": f"(-{most} - 1)"}
    return _define(**limits, **{f"{unsigned}_MAX": f"{2**bits - 1}{_SUFFIXES[bits]}"})


def _in_std(*names: str) -> str:
    return f"namespace std {{ {' '.join(f'using ::{name};' for name in names)} }}\n"


_C = {
    **dict.fromkeys(("assert", "stdbool", "stdio", "stdlib", "string"), ""),
    "stddef": _in_std("size_t", "ptrdiff_t"),
    "stdint": "".join(f"typedef {kind} {name};\n" for name, kind in _INTEGERS.items())
    + "typedef int64_t intptr_t;\ntypedef uint64_t uintptr_t;\n"
    + _in_std(*_INTEGERS, "intptr_t", "uintptr_t")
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
    "math": _in_std(*_FUNCTIONS.split())
    + _define(
        INFINITY="__int_as_float(0x7f800000)",
        NAN="__int_as_float(0x7fffffff)",
        M_PI=math.pi,
        M_E=math.e,
        M_SQRT2=math.sqrt(2),
    ),
}
STAND_INS = {
    spelling: f"#pragma once\n{text}"
    for name, text in _C.items()
    for spelling in (f"{name}.h", f"c{name}")
}
