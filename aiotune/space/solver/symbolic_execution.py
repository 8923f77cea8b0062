"""Turns a Python function into a term by symbolic execution: one call with symbols for each path.

A path that cannot be followed ends in a plain call of the function, so its earlier tests are kept.
"""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, NoReturn

from aiotune.space.constraint import Call, Constraint
from aiotune.space.knobs import Permutation
from aiotune.space.solver.encoding import KnobEncoding, code_of
from aiotune.space.solver.symbolic_values import (
    Symbol,
    SymbolicPermutation,
    inspects_types,
    only_counts_sets,
    term_of,
    with_symbolic_builtins,
)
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


class SymbolicExecution:
    """Explores a function's paths into `term`. Where that fails, `opaque` calls the function."""

    def __init__(
        self,
        constraint: Constraint,
        call: Call,
        encodings: Mapping[str, KnobEncoding],
        opaque: Term,
    ) -> None:
        self._executor, self._opaque = PathExecutor(constraint, call, encodings), opaque
        self.term = opaque
        self.is_partial = False
        """Whether the function has more paths than `term` describes."""
        if inspects_types(call.function):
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
        self._function = with_symbolic_builtins(call.function, self._length)
        self._counts_sets = only_counts_sets(call.function)
        used = [encodings[name] for name in constraint.names]
        sizes = (encoding.knob.size for encoding in used if str in encoding.types)
        self._many_strings = math.prod(sizes) > _MAX_ENUMERATED
        self.steps = 0
        """The effort of the last run."""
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
            result = all_of([term_of(verdict) or constant(bool(verdict))])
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

    def build(self, op: str, *args: Term) -> Symbol:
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
        terms = [term_of(item) or self.abandon() for item in items]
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
