"""Translates a constraint into C, for one config and any workload, with Python's arithmetic.

Whatever names no entry is evaluated here. The rest is computed in 128-bit integers, where the
compiler has them, or in doubles. A division by zero, or a result that does not fit, sets `failed`,
which makes the constraint false.
"""

import ast
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from aiotune.core.errors import InputError
from aiotune.space.expression import Expression
from aiotune.space.operations import FUNCTIONS, OPERATORS

_MAX_CHARACTERS = 1 << 20
_SIGNS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_BITWISE = {ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^"}
_FLOAT_SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*"}
_CHECKED: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "modulo",
    ast.Pow: "power",
    ast.LShift: "shift_left",
    ast.RShift: "shift_right",
}
_ROUNDINGS = {"int": "trunc", "floor": "floor", "ceil": "ceil", "round": "nearbyint"}

_TYPES = """\
#ifdef __SIZEOF_INT128__
__extension__ typedef __int128 aiotune_int;
typedef long long aiotune_half;
#define AIOTUNE_LARGEST 1.7e38
#else
typedef long long aiotune_int;
typedef int aiotune_half;
#define AIOTUNE_LARGEST 9.2e18
#endif
#define AIOTUNE_ARE_SMALL(a, b) ((a) == (aiotune_half)(a) && (b) == (aiotune_half)(b))
"""
_INTEGERS, _DOUBLES = "aiotune_int a, aiotune_int b", "double a, double b"
# Each function has its result type, its parameters and its body, and comes after those it calls.
_HELPERS = {
    "fail": ("aiotune_int", "", "*failed = 1;\nreturn 0;"),
    "number": ("aiotune_int", "int truth", "return truth;"),
    "add": (
        "aiotune_int",
        _INTEGERS,
        "return __builtin_add_overflow(a, b, &a) ? aiotune_fail(failed) : a;",
    ),
    "subtract": (
        "aiotune_int",
        _INTEGERS,
        "return __builtin_sub_overflow(a, b, &a) ? aiotune_fail(failed) : a;",
    ),
    "multiply": (
        "aiotune_int",
        _INTEGERS,
        "if (AIOTUNE_ARE_SMALL(a, b)) return a * b;\n"
        "return __builtin_fabs((double)a * (double)b) < AIOTUNE_LARGEST\n"
        "    ? a * b : aiotune_fail(failed);",
    ),
    "modulo": (
        "aiotune_int",
        _INTEGERS,
        "if (b == 0 || b == -1) return b ? 0 : aiotune_fail(failed);\n"
        "a = AIOTUNE_ARE_SMALL(a, b) ? (aiotune_half)a % (aiotune_half)b : a % b;\n"
        "return a != 0 && (a < 0) != (b < 0) ? a + b : a;",
    ),
    "floor_divide": (
        "aiotune_int",
        _INTEGERS,
        "aiotune_int q;\n"
        "if (b == 0 || b == -1) return b ? aiotune_subtract(failed, 0, a) : aiotune_fail(failed);\n"
        "q = AIOTUNE_ARE_SMALL(a, b) ? (aiotune_half)a / (aiotune_half)b : a / b;\n"
        "return q - (q * b != a && (a < 0) != (b < 0));",
    ),
    "power": (
        "aiotune_int",
        _INTEGERS,
        "aiotune_int result = b < 0 ? aiotune_fail(failed) : 1;\n"
        "for (; b > 0; b >>= 1) {\n"
        "    if (b & 1) result = aiotune_multiply(failed, result, a);\n"
        "    if (b > 1) a = aiotune_multiply(failed, a, a);\n"
        "}\n"
        "return result;",
    ),
    "shift_left": (
        "aiotune_int",
        _INTEGERS,
        "if (a == 0 && b >= 0) return 0;\n"
        "return aiotune_multiply(failed, a, aiotune_power(failed, 2, b));",
    ),
    "shift_right": (
        "aiotune_int",
        _INTEGERS,
        "const int last = 8 * sizeof a - 1;\n"
        "return b < 0 ? aiotune_fail(failed) : a >> (b < last ? (int)b : last);",
    ),
    "magnitude": (
        "aiotune_int",
        "aiotune_int a",
        "return a < 0 ? aiotune_subtract(failed, 0, a) : a;",
    ),
    "gcd": (
        "aiotune_int",
        _INTEGERS,
        "while (b != 0) {\n"
        "    const aiotune_int rest = aiotune_modulo(failed, a, b);\n"
        "    a = b;\n"
        "    b = rest;\n"
        "}\n"
        "return aiotune_magnitude(failed, a);",
    ),
    "min": ("aiotune_int", _INTEGERS, "return b < a ? b : a;"),
    "max": ("aiotune_int", _INTEGERS, "return b > a ? b : a;"),
    "whole": (
        "aiotune_int",
        "double a",
        "return __builtin_fabs(a) < AIOTUNE_LARGEST ? (aiotune_int)a : aiotune_fail(failed);",
    ),
    "divide": ("double", _DOUBLES, "return b != 0 ? a / b : (double)aiotune_fail(failed);"),
    "real_modulo": (
        "double",
        _DOUBLES,
        "a = b != 0 ? __builtin_fmod(a, b) : (double)aiotune_fail(failed);\n"
        "return a != 0 && (a < 0) != (b < 0) ? a + b : a;",
    ),
    "real_floor_divide": (
        "double",
        _DOUBLES,
        "a -= aiotune_real_modulo(failed, a, b);\n"
        "return __builtin_nearbyint(aiotune_divide(failed, a, b));",
    ),
    "real_power": (
        "double",
        _DOUBLES,
        "if ((a == 0 && b < 0) || (a < 0 && b != __builtin_floor(b)))\n"
        "    return (double)aiotune_fail(failed);\n"
        "return __builtin_pow(a, b);",
    ),
    "log2": (
        "double",
        "double a",
        "return a > 0 ? __builtin_log2(a) : (double)aiotune_fail(failed);",
    ),
    "sqrt": (
        "double",
        "double a",
        "return a >= 0 ? __builtin_sqrt(a) : (double)aiotune_fail(failed);",
    ),
}


@dataclass(frozen=True)
class Term:
    """A C expression of a number. Any other value is known already, or is a list of values."""

    code: str
    is_float: bool = False
    condition: str = ""
    """A plainer way to test it, if there is one."""

    def __post_init__(self) -> None:
        if len(self.code) > _MAX_CHARACTERS:
            raise _Untranslatable("it would be too long")


class _Untranslatable(Exception):
    """The message says why."""


_FAILURE = Term("aiotune_fail(failed)")


def constraint_code(text: str, values: Mapping[str, Any]) -> str:
    """A C condition. `values` has each knob, and each entry as a `Term` unless it is fixed."""
    try:
        return _truth(_translate(Expression(text).tree, values))
    except _Untranslatable as error:
        raise InputError(f"the constraint {text!r} cannot be written in C: {error}.") from None


def helpers_for(code: str) -> str:
    """The types and functions that conditions need."""
    functions = []
    for name, (result, parameters, body) in reversed(_HELPERS.items()):
        if f"aiotune_{name}(" in code:
            code += body
            listed = ", ".join(filter(None, ["int *failed", parameters]))
            body = body if "failed" in body else f"(void)failed;\n{body}"
            indented = body.replace("\n", "\n    ")
            functions.append(
                f"static inline {result} aiotune_{name}({listed}) {{\n    {indented}\n}}\n"
            )
    return "\n".join([_TYPES, *reversed(functions)])


def literal(number: float) -> str:
    """A number of up to 64 bits, in C."""
    if isinstance(number, float):
        return (
            repr(number) if math.isfinite(number) else f"({number > 0 or -1:d} * __builtin_inf())"
        )
    return f"{number:d}LL" if number > -(2**63) else f"({number + 1:d}LL - 1)"


def _translate(node: ast.expr, values: Mapping[str, Any]) -> Any:
    def inner(child: ast.expr | None) -> Any:
        return None if child is None else _translate(child, values)

    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=name) if name in values:
            return values[name]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [*map(inner, items)]
        case ast.Set(elts=items):
            return _call("set", [[*map(inner, items)]])
        case ast.Slice():
            return slice(inner(node.lower), inner(node.upper), inner(node.step))
        case ast.Subscript():
            return _subscript(inner(node.value), inner(node.slice))
        case ast.UnaryOp():
            return _unary(type(node.op), inner(node.operand))
        case ast.BinOp():
            return _binary(type(node.op), inner(node.left), inner(node.right))
        case ast.BoolOp():
            return _boolean(
                isinstance(node.op, ast.Or),
                [functools.partial(inner, part) for part in node.values],
            )
        case ast.Compare():
            sides = [node.left, *node.comparators]

            def test(at: int) -> Any:
                return _compare(type(node.ops[at]), inner(sides[at]), inner(sides[at + 1]))

            return _boolean(False, [functools.partial(test, at) for at in range(len(node.ops))])
        case ast.IfExp():
            if not isinstance(condition := inner(node.test), Term):
                return inner(node.body if condition else node.orelse)
            return _choice(condition, inner(node.body), inner(node.orelse))
        case ast.Call(func=ast.Name(id=name)):
            return _call(name, [*map(inner, node.args)])
    raise _Untranslatable(f"`{ast.unparse(node)}` is neither a knob nor an entry")


def _is_known(value: Any) -> bool:
    if isinstance(value, slice):
        value = [value.start, value.stop, value.step]
    if isinstance(value, list | dict):
        return all(map(_is_known, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, Term)


def _evaluated(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return _FAILURE


def _term(value: Any) -> Term:
    if isinstance(value, Term):
        return value
    if isinstance(value, float):
        return Term(f"({literal(value)})", True)
    if not isinstance(value, int):
        raise _Untranslatable(f"an entry is combined with a {type(value).__name__}")
    if -(2**63) <= value < 2**63:
        return Term(f"(aiotune_int){literal(value)}")
    high, low = divmod(value, 2**62)
    return _helper("add", _helper("multiply", high, 2**62), low)


def _real(value: Any) -> str:
    return f"(double){_term(value).code}"


def _truth(value: Any) -> str:
    if not isinstance(value, Term):
        return str(int(bool(value)))
    return value.condition or f"({value.code} != 0)"


def _flag(condition: str) -> Term:
    """As a number it goes through a function, or compilers would warn of its narrow range."""
    return Term(f"aiotune_number(failed, {condition})", condition=f"({condition})")


def _helper(name: str, *arguments: Any) -> Term:
    result, parameters, _ = _HELPERS[name]
    takes_doubles = parameters.startswith("double")
    codes = [_real(value) if takes_doubles else _term(value).code for value in arguments]
    return Term(f"aiotune_{name}(failed, {', '.join(codes)})", result == "double")


def _builtin(name: str, *arguments: Any) -> Term:
    return Term(f"__builtin_{name}({', '.join(map(_real, arguments))})", True)


def _choice(condition: Term, yes: Any, no: Any) -> Term:
    yes, no = _term(yes), _term(no)
    is_float = yes.is_float or no.is_float
    codes = (_real(yes), _real(no)) if is_float else (yes.code, no.code)
    return Term(f"({_truth(condition)} ? {codes[0]} : {codes[1]})", is_float)


def _boolean(is_or: bool, parts: Sequence[Callable[[], Any]]) -> Any:
    """Like Python's, it gives an operand, and evaluates no more of them than it must."""
    first = parts[0]()
    if len(parts) == 1 or (not isinstance(first, Term) and bool(first) is is_or):
        return first
    rest = _boolean(is_or, parts[1:])
    if not isinstance(first, Term):
        return rest
    rest = rest if isinstance(rest, Term | int | float) else bool(rest)
    value = _choice(first, first, rest) if is_or else _choice(first, rest, 0)
    return replace(value, condition=f"({_truth(first)} {'||' if is_or else '&&'} {_truth(rest)})")


def _subscript(items: Any, index: Any) -> Any:
    if isinstance(items, Term):
        return _FAILURE
    if _is_known(index):
        return _evaluated(lambda: items[index])
    if not isinstance(index, Term) or not isinstance(items, list):
        raise _Untranslatable("an entry can only be the index of a list")
    result = _FAILURE
    for at in range(-len(items), len(items)):
        result = _choice(_term(_compare(ast.Eq, index, at)), items[at], result)
    return result


def _unary(sign: type[ast.AST], value: Any) -> Any:
    if not isinstance(value, Term):
        return _evaluated(OPERATORS[sign], value)
    if sign is ast.Not:
        return _flag(f"!{_truth(value)}")
    if sign is ast.UAdd:
        return value
    return _binary(ast.Sub, 0, value) if sign is ast.USub else _binary(ast.BitXor, value, -1)


def _binary(sign: type[ast.AST], left: Any, right: Any) -> Any:
    if not isinstance(left, Term) and not isinstance(right, Term):
        return _evaluated(OPERATORS[sign], left, right)
    if sign is ast.Div:
        return _helper("divide", left, right)
    is_float = _term(left).is_float or _term(right).is_float
    if not is_float and not (sign is ast.Pow and isinstance(right, int) and right < 0):
        if sign in _BITWISE:
            return Term(f"({_term(left).code} {_BITWISE[sign]} {_term(right).code})")
        return _helper(_CHECKED[sign], left, right)
    if sign in _FLOAT_SIGNS:
        return Term(f"({_real(left)} {_FLOAT_SIGNS[sign]} {_real(right)})", True)
    name = f"real_{_CHECKED.get(sign)}"
    return _helper(name, left, right) if name in _HELPERS else _FAILURE


def _compare(sign: type[ast.AST], left: Any, right: Any) -> Any:
    if _is_known(left) and _is_known(right):
        return _evaluated(OPERATORS[sign], left, right)
    if _FAILURE in (left, right):
        return _FAILURE
    opposites = {ast.NotIn: ast.In, ast.NotEq: ast.Eq, ast.IsNot: ast.Is}
    if sign in opposites:
        return _unary(ast.Not, _compare(opposites[sign], left, right))
    if sign is ast.In and isinstance(right, list):
        return _call("any", [[_compare(ast.Eq, left, item) for item in right]])
    if sign is ast.Eq and isinstance(left, list) and isinstance(right, list):
        pairs = zip(left, right, strict=False)
        return len(left) == len(right) and _call("all", [[_compare(sign, *pair) for pair in pairs]])
    are_numbers = all(isinstance(side, Term | int | float) for side in (left, right))
    if not are_numbers and sign in (ast.Eq, ast.Is):
        return False
    if sign not in _SIGNS:
        raise _Untranslatable("an entry is compared by `is`, or looked for in what is no list")
    left, right = _term(left), _term(right)
    if left.is_float or right.is_float:
        return _flag(f"{_real(left)} {_SIGNS[sign]} {_real(right)}")
    return _flag(f"{left.code} {_SIGNS[sign]} {right.code}")


def _call(name: str, arguments: list[Any]) -> Any:
    if _is_known(arguments) or (name == "len" and not isinstance(arguments[0], Term)):
        return _evaluated(FUNCTIONS[name], *arguments)
    first = arguments[0]
    items = first if isinstance(first, list) else arguments
    match name:
        case "any" | "all":
            return _flag((" || " if name == "any" else " && ").join(map(_truth, items)))
        case "sum" | "prod":
            fold = functools.partial(_binary, ast.Add if name == "sum" else ast.Mult)
            return functools.reduce(fold, [*items, *arguments[1:]])
        case "min" | "max" if any(_term(item).is_float for item in items):
            return functools.reduce(functools.partial(_builtin, f"f{name}"), items)
        case "min" | "max" | "gcd":
            return functools.reduce(functools.partial(_helper, name), items)
        case "pow":
            return _binary(ast.Pow, first, arguments[-1])
        case "abs":
            return _builtin("fabs", first) if _term(first).is_float else _helper("magnitude", first)
        case "float":
            return Term(_real(first), True)
        case "log2" | "sqrt":
            return _helper(name, first)
        case _ if name in _ROUNDINGS:
            is_float = _term(first).is_float
            return _helper("whole", _builtin(_ROUNDINGS[name], first)) if is_float else first
    raise _Untranslatable(f"{name}() is given an entry")
