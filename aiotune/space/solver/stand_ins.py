"""Replaces the built-in functions that refuse symbols, in a copy of the function being traced."""

import builtins
import dis
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

from aiotune.space.solver.symbol import Path, Symbol, term_of
from aiotune.space.solver.symbol_lists import sort

_SYMBOLIC: dict[str, Callable[..., Any]] = {
    "int": int,
    "float": float,
    "gcd": math.gcd,
    "lcm": math.lcm,
    "log2": math.log2,
    "sqrt": math.sqrt,
    "min": min,
    "max": max,
}
_SET_OPERATORS = {"&", "|", "-", "^", "&=", "|=", "-=", "^="}


def with_stand_ins(
    function: Callable[..., Any], length: Callable[[Any], Any]
) -> Callable[..., Any]:
    """The user's function, its module and the real built-ins are left as they are."""
    if not isinstance(function, types.FunctionType):
        return function
    stand_ins = {name: _symbolic(name, real) for name, real in _SYMBOLIC.items()}
    by_identity: dict[int, Any] = {id(_SYMBOLIC[name]): one for name, one in stand_ins.items()}
    by_identity |= {id(len): length, id(sorted): sort}
    in_math = {name: one for name, one in stand_ins.items() if hasattr(math, name)}
    by_identity[id(math)] = types.SimpleNamespace(**vars(math) | in_math)
    names = _names(function.__code__)
    if names & {"isinstance", "dtype", "astype"}:
        del by_identity[id(int)], by_identity[id(float)]
    scope = dict(function.__globals__)
    for name in names:
        real = scope.get(name, vars(builtins).get(name))
        if id(real) in by_identity:
            scope[name] = by_identity[id(real)]
    copy = types.FunctionType(
        function.__code__, scope, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def can_tell_symbols(function: Callable[..., Any]) -> bool:
    """Whether the function asks what no symbol can answer as a number would."""
    code = getattr(function, "__code__", None)
    return code is not None and bool(_names(code) & {"type", "id"})


def only_counts_sets(function: Callable[..., Any]) -> bool:
    """Whether the function may take the `len` of a set, and does nothing else with one."""
    code = getattr(function, "__code__", None)
    if code is None or "len" not in (names := _names(code)) or names & (set(dir(set)) - {"add"}):
        return False
    steps = (step for inner in _codes(code) for step in dis.get_instructions(inner))
    return not any(step.opname == "CONTAINS_OP" or step.argrepr in _SET_OPERATORS for step in steps)


def _symbolic(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
    def stand_in(*args: Any, **keywords: Any) -> Any:
        if real in (min, max) and len(args) == 1 and not keywords:
            items = tuple(args[0])
            args = items if len(items) > 1 else (items,)
        paths: list[Path] = [arg.path for arg in args if type(arg) is Symbol]
        terms = [term for term in map(term_of, args) if term is not None]
        if paths and len(terms) == len(args) and not keywords:
            return paths[0].build(name, *terms)
        return real(*args, **keywords)

    return stand_in


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _codes(inner)


def _names(code: types.CodeType) -> set[str]:
    return {name for inner in _codes(code) for name in inner.co_names}
