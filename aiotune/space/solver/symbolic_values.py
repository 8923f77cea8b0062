"""What a function sees under symbolic execution: symbols, lists of them, and built-ins for both."""

import builtins
import dis
import itertools
import math
import numbers
import types
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from aiotune.space.solver.encoding import code_of
from aiotune.space.solver.term import Term, apply, constant

if TYPE_CHECKING:
    from aiotune.space.solver.symbolic_execution import PathExecutor

_ZERO = constant(0)

_REPLACED: dict[str, Callable[..., Any]] = {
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


def _binary(op: str, *, reflected: bool = False) -> Callable[["Symbol", Any], Any]:
    def method(self: "Symbol", other: Any) -> Any:
        term, executor = self.term, self.executor
        is_label = type(other) is str and term.op == "variable" and not term.payload.ordered
        if (operand := constant(other) if is_label else term_of(other)) is None:
            is_plain = other is None or type(other) in (str, list, tuple)
            return NotImplemented if is_plain else executor.abandon()
        left, right = (operand, term) if reflected else (term, operand)
        if op in ("Div", "FloorDiv", "Mod") and not executor.decide(apply("NotEq", right, _ZERO)):
            raise ZeroDivisionError
        if op == "Pow" and executor.decide(apply("Lt", right, _ZERO)):
            executor.abandon()
        return executor.build(op, left, right)

    return method


def _binary_pair(op: str) -> tuple[Callable[["Symbol", Any], Any], ...]:
    return _binary(op), _binary(op, reflected=True)


def _unary(op: str) -> Callable[["Symbol"], Any]:
    return lambda self: self.executor.build(op, self.term)


def _concretizing(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *more: function(self.executor.concretize(self.term), *more)


class Symbol:
    """A symbolic number or string. Arithmetic builds a term; other uses make the executor fork."""

    def __init__(self, term: Term, executor: "PathExecutor") -> None:
        self.term, self.executor = term, executor

    __add__, __radd__ = _binary_pair("Add")
    __sub__, __rsub__ = _binary_pair("Sub")
    __mul__, __rmul__ = _binary_pair("Mult")
    __truediv__, __rtruediv__ = _binary_pair("Div")
    __floordiv__, __rfloordiv__ = _binary_pair("FloorDiv")
    __mod__, __rmod__ = _binary_pair("Mod")
    __pow__, __rpow__ = _binary_pair("Pow")
    __lshift__, __rlshift__ = _binary_pair("LShift")
    __rshift__, __rrshift__ = _binary_pair("RShift")
    __and__, __rand__ = _binary_pair("BitAnd")
    __or__, __ror__ = _binary_pair("BitOr")
    __xor__, __rxor__ = _binary_pair("BitXor")
    __lt__, __gt__ = _binary_pair("Lt")
    __le__, __ge__ = _binary_pair("LtE")
    __neg__, __pos__, __invert__, __abs__ = map(_unary, ("USub", "UAdd", "Invert", "abs"))
    __ceil__, __floor__, __trunc__ = map(_unary, ("ceil", "floor", "int"))
    __int__, __float__, __format__ = _concretizing(int), _concretizing(float), _concretizing(format)
    __index__ = _concretizing(lambda value: value.__index__())

    def __eq__(self, other: object) -> Any:
        return _binary("Eq")(self, other)

    def __ne__(self, other: object) -> Any:
        return _binary("NotEq")(self, other)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None:
            return self.executor.build("round", self.term)
        return round(self.executor.concretize(self.term), digits)

    def is_integer(self) -> Any:
        return self == self.executor.build("floor", self.term)

    def __bool__(self) -> bool:
        return self.executor.decide(self.term)

    def __hash__(self) -> int:
        return self.executor.hash_of(self.term)

    def __repr__(self) -> str:
        return repr(self.executor.concretize(self.term))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Libraries probe for their own protocols.
            raise AttributeError(name)
        return getattr(self.executor.concretize(self.term), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The concrete value's type, which `isinstance` falls back on."""
        return type(self.executor.concretize(self.term))


def term_of(value: Any) -> Term | None:
    """The term of a symbol, an integer or a float. None for anything else."""
    if type(value) is Symbol:
        return value.term
    if type(value) in (bool, int, float):
        return constant(value)
    if isinstance(value, float):
        return constant(float(value))
    return constant(int(value)) if isinstance(value, numbers.Integral) else None


class SymbolicPermutation(list[Any]):
    """A permutation's items. `index` gives one term, where a list would fork on each item."""

    def __init__(self, items: Iterable[Any]) -> None:
        super().__init__(items)
        self._given = list(self)

    def index(self, item: Any, *bounds: Any) -> Any:
        is_intact = _same_items(self, self._given) and all(type(part) is Symbol for part in self)
        if bounds or type(item) not in (int, str) or not is_intact:
            return super().index(item, *bounds)
        variables = [symbol.term.payload for symbol in self]
        codes = [code for code in variables[0].domain.codes if variables[0].value(code) == item]
        if len(codes) != 1:
            return super().index(item)
        return self[0].executor.build("index_of", constant(codes[0]), *map(code_of, variables))


class _SymbolicSorted(list[Any]):
    """The result of `sorted(xs)`. Comparing it with `xs` tests only adjacent items."""

    def __init__(self, symbols: list[Symbol]) -> None:
        executor, whole = symbols[0].executor, Term("sorted", [item.term for item in symbols])
        super().__init__(executor.build("item", whole, constant(at)) for at in range(len(symbols)))
        self._symbols, self._given = symbols, list(self)

    def __eq__(self, other: object) -> bool:
        if _same_items(self, self._given) and _same_items(other, self._symbols):
            return all(left <= right for left, right in itertools.pairwise(self._symbols))
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _same_items(items: object, original: list[Any]) -> bool:
    return isinstance(items, list) and [*map(id, items)] == [*map(id, original)]


def _symbolic_sorted(items: Iterable[Any], **keywords: Any) -> list[Any]:
    """Replaces `sorted`, which would fork once for each order of the items."""
    items = list(items)
    if keywords or len(items) < 4 or any(type(item) is not Symbol for item in items):
        return sorted(items, **keywords)
    return _SymbolicSorted(items)


def with_symbolic_builtins(
    function: Callable[..., Any], length: Callable[[Any], Any]
) -> Callable[..., Any]:
    """A copy of the function whose built-ins accept symbols. The original is left as it is."""
    if not isinstance(function, types.FunctionType):
        return function
    versions = {name: _symbolic_version(name, real) for name, real in _REPLACED.items()}
    by_identity: dict[int, Any] = {id(_REPLACED[name]): new for name, new in versions.items()}
    by_identity |= {id(len): length, id(sorted): _symbolic_sorted}
    in_math = {name: new for name, new in versions.items() if hasattr(math, name)}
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


def inspects_types(function: Callable[..., Any]) -> bool:
    """Whether the function uses `type` or `id`, which tell a symbol from a number."""
    code = getattr(function, "__code__", None)
    return code is not None and bool(_names(code) & {"type", "id"})


def only_counts_sets(function: Callable[..., Any]) -> bool:
    """Whether the function may take the `len` of a set, and does nothing else with one."""
    code = getattr(function, "__code__", None)
    if code is None or "len" not in (names := _names(code)) or names & (set(dir(set)) - {"add"}):
        return False
    steps = (step for inner in _nested_code(code) for step in dis.get_instructions(inner))
    return not any(step.opname == "CONTAINS_OP" or step.argrepr in _SET_OPERATORS for step in steps)


def _symbolic_version(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
    def symbolic(*args: Any, **keywords: Any) -> Any:
        if real in (min, max) and len(args) == 1 and not keywords:
            items = tuple(args[0])
            args = items if len(items) > 1 else (items,)
        executors = [arg.executor for arg in args if type(arg) is Symbol]
        terms = [term for term in map(term_of, args) if term is not None]
        if executors and len(terms) == len(args) and not keywords:
            return executors[0].build(name, *terms)
        return real(*args, **keywords)

    return symbolic


def _nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _nested_code(inner)


def _names(code: types.CodeType) -> set[str]:
    return {name for inner in _nested_code(code) for name in inner.co_names}
