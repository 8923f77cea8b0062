"""Turns a Python function into a term by symbolic execution: one call with symbols for each path.

A path that cannot be followed ends in a plain call of the function, so its earlier tests are kept.
"""

import builtins
import contextlib
import dis
import itertools
import math
import numbers
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, NoReturn

from aiotune.space.constraint import Call, Constraint
from aiotune.space.knobs import Permutation
from aiotune.space.solver.encoding import KnobEncoding, code_of
from aiotune.space.solver.term import (
    FALSE_TERM,
    Term,
    TermTooLarge,
    all_of,
    apply,
    conjuncts,
    constant,
    if_then_else,
    negation,
)

_EXPLORATION_STEPS = 16_000  # For all paths together. A step builds one term.
_STEPS_PER_PATH = 4000
_MAX_DISJUNCTION_SIZE = 150  # A function with a larger one is solved a path at a time instead.
_MAX_CONJUNCT_SIZE = 40  # It then keeps only the conjuncts that are smaller than this.
_SPOT_CHECKS = 24

_STEPS_PER_RUN = 20
_STEPS_PER_VALUE = 4
_MAX_STEPS_PER_RUN = 4000
_MAX_DECISIONS = 500
_MAX_ENUMERATED = 32  # The most values of one variable that concretising forks on.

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


class SymbolicExecution:
    """Explores a function's paths into `term`. Where that fails, `opaque` calls the function."""

    def __init__(self, executor: "PathExecutor", opaque: Term) -> None:
        self._executor, self._opaque = executor, opaque
        self.term = opaque
        self.is_partial = False  # Whether the function has more paths than `term` describes.
        if executor.inspects_types:
            return
        term = self._explore()
        if self.is_partial or any(
            part.size > _MAX_DISJUNCTION_SIZE and part.op == "or" for part in conjuncts(term)
        ):
            self.is_partial = True
            small = [part for part in conjuncts(term) if part.size < _MAX_CONJUNCT_SIZE]
            term = all_of([*small, opaque])
        if _agree(term, opaque):
            self.term = term

    def random_path(self, rng: Random) -> list[Term]:
        """The condition of one path that does not return False, or [] if none is found soon."""
        executor, steps = self._executor, 0
        prefix: list[bool] = []
        # Tests made in a loop are alike, and often only nearly all or none of them can be true.
        chance_of_true = rng.choice((0.5, 0.5, 0.03, 0.97))
        while steps < _STEPS_PER_PATH:
            result = executor.run(prefix, lambda: rng.random() < chance_of_true)
            if result != FALSE_TERM:
                decisions = executor.path_condition.items()
                tests = [test if outcome else negation(test) for test, outcome in decisions]
                return [*tests, *conjuncts(result)] if result else tests
            steps += executor.steps
            taken = list(executor.path_condition.values())
            prefix = [*taken[:-1], not taken[-1]] if len(taken) > len(prefix) else []
        return []

    def _explore(self) -> Term:
        """Builds the execution tree breadth first, then folds it into one term."""
        nodes, steps = [_TreeNode(self._opaque)], 0
        waiting: deque[list[bool]] = deque([[]])
        while waiting and steps < _EXPLORATION_STEPS:
            prefix = waiting.popleft()
            result = self._executor.run(prefix, lambda: True)
            steps += self._executor.steps
            node = nodes[0]
            taken: list[bool] = []
            for test, outcome in self._executor.path_condition.items():
                if not node.children:
                    node.term = test
                    node.children = {side: _TreeNode(self._opaque) for side in (True, False)}
                    nodes += node.children.values()
                    waiting.append([*taken, False])
                if node.term != test:  # The function does not do the same thing each time.
                    return self._opaque
                node = node.children[outcome]
                taken.append(outcome)
            if result and not node.children:
                node.term = result
        self.is_partial = bool(waiting)
        for node in reversed(nodes):  # Each was made before those that follow it.
            if node.children:
                yes, no = node.children[True], node.children[False]
                try:
                    node.term = if_then_else(node.term, yes.term, no.term)
                except TermTooLarge:
                    node.term, self.is_partial = self._opaque, True
        return nodes[0].term


class PathExecutor:
    """Calls the function with symbols, and decides each branch that depends on one."""

    def __init__(
        self, constraint: Constraint, call: Call, encodings: Mapping[str, KnobEncoding]
    ) -> None:
        self._constraint, self._call, self._encodings = constraint, call, encodings
        self._function = _with_symbolic_builtins(call.function, self._length)
        code = getattr(call.function, "__code__", None)
        self._counts_sets = code is not None and _only_counts_sets(code)
        self.inspects_types = code is not None and bool(_names(code) & {"type", "id"})
        """Whether the function uses `type` or `id`, which tell a symbol from a number."""
        used = [encodings[name] for name in constraint.names]
        sizes = (encoding.knob.size for encoding in used if str in encoding.types)
        self._many_strings = math.prod(sizes) > _MAX_ENUMERATED
        self.steps = 0  # The effort of the last run.
        self.path_condition: dict[Term, bool] = {}
        """The tests that the last run met, in order, with the outcome that it took for each."""

    def run(self, prefix: Sequence[bool], choose: Callable[[], bool]) -> Term | None:
        """A term for the truth of one path's result, or None if the path cannot be followed.

        The first branches go as `prefix` says, and the rest as `choose` does.
        """
        self._prefix, self._choose, self._abandoned = prefix, choose, False
        self._hashed: set[Term] = set()
        self.path_condition, self.steps = {}, _STEPS_PER_RUN
        try:
            config = {name: self._argument(name) for name in self._constraint.names}
            if (verdict := self._call.pass_to(self._function, config)) is None:
                return None
            result = all_of([_term_of(verdict) or constant(bool(verdict))])
        except ZeroDivisionError:
            result = FALSE_TERM
        except (_PathAbandoned, Exception):  # The real call reports an error, if it is a real one.
            return None
        return None if self._abandoned or self._hashed else result

    def _argument(self, name: str) -> Any:
        encoding = self._encodings[name]
        if name not in self._constraint.guards and not self.decide(encoding.active):
            return None
        if isinstance(encoding.inner, Permutation):
            return SymbolicPermutation(self._item(item, encoding) for item in encoding.value.args)
        if encoding.value.op == "list":
            return [self._item(item, encoding) for item in encoding.value.args]
        if encoding.width:
            indices = map(constant, range(encoding.width))
            return [self.build("item", encoding.value, index) for index in indices]
        return self._item(encoding.value, encoding)

    def _item(self, term: Term, encoding: KnobEncoding) -> Any:
        """A symbol, but a real value for a non-number, as `flag is True` cannot be observed."""
        if encoding.types <= {int, float} or (encoding.types == {str} and self._many_strings):
            return Symbol(term, self)
        return self.concretize(term)

    def build(self, op: str, *args: Term) -> "Symbol":
        self.steps += 1
        if self.steps > _MAX_STEPS_PER_RUN:
            self.abandon()
        try:
            return Symbol(apply(op, *args), self)
        except TermTooLarge:
            self.abandon()

    def decide(self, test: Term) -> bool:
        if test.op == "constant":
            return bool(test.payload)
        if test not in self.path_condition:
            depth = len(self.path_condition)
            if self._abandoned or self._hashed or depth >= _MAX_DECISIONS:
                self.abandon()
            replayed = depth < len(self._prefix)
            self.path_condition[test] = self._prefix[depth] if replayed else self._choose()
        return self.path_condition[test]

    def concretize(self, term: Term) -> Any:
        """A real value for the term, by forking on its variables, if they have few codes."""
        if any(var.domain.count > _MAX_ENUMERATED for var in term.variables.values()):
            self.abandon()
        codes = {}
        for key, var in term.variables.items():
            *others, codes[key] = var.domain.codes
            self.steps += _STEPS_PER_VALUE
            for code in others:
                if self.decide(self.build("Eq", code_of(var), constant(code)).term):
                    codes[key] = code
                    break
        return term.evaluate(codes)

    def hash_of(self, term: Term) -> int:
        if not self._counts_sets:
            return hash(self.concretize(term))
        # The set now keeps equal values apart. That is harmless only if `len` takes it next.
        self._hashed.add(term)
        return hash(term)

    def abandon(self) -> NoReturn:
        self._abandoned = True
        raise _PathAbandoned

    def _length(self, items: Any) -> Any:
        if type(items) not in (set, frozenset) or all(type(item) is not Symbol for item in items):
            return len(items)
        terms = [_term_of(item) or self.abandon() for item in items]
        self._hashed.difference_update(terms)
        terms.sort(key=lambda term: list(term.variables))
        return self.build("len", Term("set", [Term("list", terms)]))


@dataclass
class _TreeNode:
    """A node of the execution tree: a test with a child for each outcome, or a path's result."""

    term: Term
    children: dict[bool, "_TreeNode"] = field(default_factory=dict)


def _agree(term: Term, opaque: Term) -> bool:
    """Spot-checks a term, for a function that treats symbols unlike numbers and leaves no sign."""
    rng = Random(0)
    domains = {key: var.domain for key, var in opaque.variables.items()}
    for _ in range(_SPOT_CHECKS):
        codes = {key: domain.codes[rng.randrange(domain.count)] for key, domain in domains.items()}
        with contextlib.suppress(Exception):
            if bool(term.evaluate(codes)) != opaque.evaluate(codes):
                return False
    return True


class _PathAbandoned(BaseException):
    """The path cannot be followed. This is no `Exception`, which the function might catch."""


# What the function sees: symbols, lists of them, and built-ins for both.


def _binary(op: str, *, reflected: bool = False) -> Callable[["Symbol", Any], Any]:
    def method(self: "Symbol", other: Any) -> Any:
        term, executor = self.term, self.executor
        is_label = type(other) is str and term.op == "variable" and not term.payload.ordered
        if (operand := constant(other) if is_label else _term_of(other)) is None:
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

    def __init__(self, term: Term, executor: PathExecutor) -> None:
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
    __eq__, __ne__ = _binary("Eq"), _binary("NotEq")
    __neg__, __pos__, __invert__, __abs__ = map(_unary, ("USub", "UAdd", "Invert", "abs"))
    __ceil__, __floor__, __trunc__ = map(_unary, ("ceil", "floor", "int"))
    __int__, __float__, __format__ = _concretizing(int), _concretizing(float), _concretizing(format)
    __index__ = _concretizing(lambda value: value.__index__())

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


def _term_of(value: Any) -> Term | None:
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


def _with_symbolic_builtins(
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


def _only_counts_sets(code: types.CodeType) -> bool:
    """Whether the function may take the `len` of a set, and does nothing else with one."""
    if "len" not in (names := _names(code)) or names & (set(dir(set)) - {"add"}):
        return False
    steps = (step for inner in _nested_code(code) for step in dis.get_instructions(inner))
    return not any(step.opname == "CONTAINS_OP" or step.argrepr in _SET_OPERATORS for step in steps)


def _symbolic_version(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
    def symbolic(*args: Any, **keywords: Any) -> Any:
        if real in (min, max) and len(args) == 1 and not keywords:
            items = tuple(args[0])
            args = items if len(items) > 1 else (items,)
        executors = [arg.executor for arg in args if type(arg) is Symbol]
        terms = [term for term in map(_term_of, args) if term is not None]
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
