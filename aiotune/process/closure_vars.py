"""The globals and closure variables that a function uses, and so takes with it when pickled."""

import contextlib
import dis
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of every function, class and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def globals_of(function: FunctionType) -> dict[str, Any]:
    return {
        instruction.argval: function.__globals__[instruction.argval]
        for code in codes_in(function.__code__)
        for instruction in dis.get_instructions(code)
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        and instruction.argval in function.__globals__
    }


def closure_of(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not yet assigned.
            variables[name] = cell.cell_contents
    return variables
