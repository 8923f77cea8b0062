"""The entry point that is added to a C or C++ source, and how it passes each type of argument.

The call is compiled with the kernel, so the compiler checks the count of arguments, converts
scalars, and finds static and C++ functions. The volatile pointer keeps it from being inlined.

A struct or complex number is read as its parameter's own type. C++ deduces that type. C cannot name
it, so there it is taken from the preprocessed declaration and defined as a macro.
"""

import ctypes
import re
from collections.abc import Sequence

CALL_SITE = "(the call that aiotune adds)"
_C_TYPES = {"int64": "__INT64_TYPE__", "uint64": "__UINT64_TYPE__", "float64": "double"}
_TOKEN = re.compile(r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|^\s*#.*|\w+|\S""", re.MULTILINE)
_NOT_A_TYPE = {"const", "volatile", "register", "struct", "union", "__attribute__"}

_ENTRY = """
#line 1 "{site}"
#ifdef __cplusplus
struct aiotune_pointer {{
    void *aiotune_address;
    template <class aiotune_type> operator aiotune_type *() const {{
        return static_cast<aiotune_type *>(aiotune_address);
    }}
}};
static aiotune_pointer aiotune_cast(void *aiotune_address) {{
    aiotune_pointer aiotune_result = {{aiotune_address}};
    return aiotune_result;
}}
{converters}
extern "C"
#else
#pragma GCC diagnostic error "-Wint-conversion"
#define aiotune_cast(aiotune_address) aiotune_address
#endif
#ifdef _WIN32
__declspec(dllexport)
#else
__attribute__((visibility("default")))
#endif
void aiotune_call(void **, long);
void aiotune_call(void **aiotune_args, long aiotune_calls) {{
#ifdef __cplusplus
    auto volatile aiotune_kernel = &{function};
#else
    __typeof__(&{function}) volatile aiotune_kernel = &{function};
    {assertions}
#endif
#if defined _WIN32 && defined __x86_64__ /* MinGW's code uses the x87, whose mode Windows leaves. */
    unsigned short aiotune_modes[2] = {{0, 0x37f}};
    __asm__ volatile("fnstcw %0; fldcw %1" : "=m"(aiotune_modes[0]) : "m"(aiotune_modes[1]));
#endif
    (void)aiotune_cast(aiotune_args);
    while (aiotune_calls--) aiotune_kernel({arguments});
#if defined _WIN32 && defined __x86_64__
    __asm__ volatile("fldcw %0" : : "m"(aiotune_modes[0]));
#endif
}}
"""

_CONVERTER = """struct aiotune_value_{index} {{
    void **aiotune_args;
    template <class aiotune_type> operator aiotune_type() const {{
        static_assert({condition});
        return {value};
    }}
}};
"""


def entry_point(function: str, arg_types: Sequence[str], *, cplusplus: bool) -> bytes:
    arguments, converters, assertions = [], [], []
    for i, arg_type in enumerate(arg_types):
        if arg_type == "pointer":
            arguments.append(f"aiotune_cast(aiotune_args[{i}])")
        elif arg_type == "null":
            arguments.append("nullptr" if cplusplus else "(void *)0")
        elif arg_type in _C_TYPES:
            arguments.append(f"*({_C_TYPES[arg_type]} *)aiotune_args[{i}]")
        elif cplusplus:
            condition, value = _by_value(i, arg_type, "aiotune_type")
            converters.append(_CONVERTER.format(index=i, condition=condition, value=value))
            arguments.append(f"aiotune_value_{i}{{aiotune_args}}")
        else:
            condition, value = _by_value(i, arg_type, f"aiotune_type_{i}")
            assertions.append(f"__extension__ _Static_assert({condition});")
            arguments.append(value)
    return _ENTRY.format(
        site=CALL_SITE,
        function=function,
        converters="".join(converters),
        assertions=" ".join(assertions),
        arguments=", ".join(arguments),
    ).encode()


def passed_by_value(arg_types: Sequence[str]) -> list[int]:
    """The indices of structs and complex numbers."""
    return [i for i, name in enumerate(arg_types) if name.startswith(("struct", "complex"))]


def type_flags(preprocessed: str, indices: Sequence[int]) -> list[str]:
    """Define the types of those parameters. One that is not found fails its assertion."""
    types = dict(enumerate(map(_type_of, _parameters(_TOKEN.findall(preprocessed)))))
    return [f"-Daiotune_type_{i}={types.get(i) or 'int'}" for i in indices]


def _by_value(index: int, arg_type: str, name: str) -> tuple[str, str]:
    """The arguments of a static assertion about the type `name`, and the value as that type."""
    size, address = f"sizeof({name})", f"aiotune_args[{index}]"
    # The classes from 0 to 8 are those of integers, pointers and real numbers.
    is_compound = f"(unsigned)__builtin_classify_type(*({name} *)0) > 8"
    if arg_type == "complex":
        # On Windows, MinGW's long double is wider than NumPy's.
        widest = 2 * ctypes.sizeof(ctypes.c_longdouble)
        fits = f"({size} == 8 || {size} == 16 || {size} == {widest})"
        problem = "a complex number, but its parameter is not a complex type that NumPy has"
        address = f"(void *)((char *){address} + {size})"  # See `packed` in c/arguments.py.
    else:
        count = arg_type.removeprefix("struct")
        fits = f"{size} == {count}"
        problem = (
            f"a struct of {count} bytes, but its parameter is not. For the padding of C, give the "
            "dtype align=True. For a pointer, pass an array"
        )
    return f'{is_compound} && {fits}, "args[{index}] is {problem}"', f"*({name} *){address}"


def _parameters(tokens: list[str]) -> list[list[str]]:
    """The words of each parameter in the kernel's last declaration, less those in brackets."""
    if "aiotune_kernel" not in tokens:
        return []
    function = tokens[tokens.index("aiotune_kernel") + 3]  # After `= &`. It may have been a macro.
    found: list[list[str]] = []
    depth, is_inside = 0, False
    for previous, token in zip(["", *tokens], tokens, strict=False):
        if token in ("(", "[", "{"):
            if not depth and (previous, token) == (function, "("):
                found, is_inside = [[]], True
            depth += 1
        elif token in (")", "]", "}"):
            depth -= 1
            is_inside &= depth > 0
        elif is_inside and depth == 1 and token == ",":
            found.append([])
        elif is_inside and depth == 1 and "#" not in token:
            found[-1].append(token)
    return found


def _type_of(parameter: list[str]) -> str:
    """A declaration without its name, if it has one."""
    words = [word for word in parameter if word not in ("register", "__attribute__")]
    named = [place for place, word in enumerate(words) if word not in _NOT_A_TYPE]
    if len(named) > 1 and words[named[-1]] not in ("_Complex", "float", "double", "*"):
        del words[named[-1]]
    return " ".join(words)
