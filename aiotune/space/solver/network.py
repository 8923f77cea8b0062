"""A component's variables and rules, and constraint propagation among them."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from aiotune.space.constraint import Constraint
from aiotune.space.solver.domain import MAX_LISTED, Domain, Domains
from aiotune.space.solver.filtering import DomainFilter, evaluate_interval
from aiotune.space.solver.interval import Conflict
from aiotune.space.solver.linear import LinearSystem
from aiotune.space.solver.lowering import Lowering
from aiotune.space.solver.term import Term

QUICK, THOROUGH = 64, 2048
"""Two levels of effort: how many codes of a variable are enumerated, where nothing else filters."""

_REVISIONS_PER_RULE = 12  # Bounds propagation, which may converge very slowly.
_ROOT_PASSES = 4
_CASE_WORK = 10_000  # What presolving may spend on case splits.

_Case = tuple[Domains, list[Term]]
"""One case of a case split: narrower domains, and more rules."""


class ConstraintNetwork:
    def __init__(
        self, names: Iterable[str], constraints: Sequence[Constraint], lowering: Lowering
    ) -> None:
        self.encodings = {name: lowering.encodings[name] for name in names}
        self.constraints, self.lowering = constraints, lowering
        rules = [rule for encoding in self.encodings.values() for rule in encoding.rules]
        rules += [rule for constraint in constraints for rule in lowering.rules(constraint)]
        self._rules = _merge_disequalities(list(dict.fromkeys(rules)))
        variables = [var for encoding in self.encodings.values() for var in encoding.variables]
        domains = {var.key: var.domain for var in variables}
        self.readers: dict[str, list[Term]] = {key: [] for key in domains}
        for rule in self._rules:
            for key in rule.variables:
                self.readers[key].append(rule)
        self.size = sum(rule.size for rule in self._rules)
        self.has_calls = any(map(_has_call, self._rules))
        """Whether some function can only be called, and not reasoned about."""
        self.work = 0  # The effort so far, in steps of about a microsecond. Every run has the same.
        self.root = domains if self._presolve(domains) else None
        """The domains before any choice is made. None if there is no valid point."""

    def assuming(self, rules: Sequence[Term]) -> "ConstraintNetwork":
        """A copy that keeps only the points at which some more rules hold."""
        assert self.root is not None
        narrower = copy.copy(self)
        rules = [rule for rule in dict.fromkeys(rules) if rule not in self._rules]
        narrower._rules = [*self._rules, *rules]
        narrower.readers = {
            key: readers + [rule for rule in rules if key in rule.variables]
            for key, readers in self.readers.items()
        }
        narrower.root = root = dict(self.root)
        if not narrower.propagate(root, self.root):
            narrower.root = None
        return narrower

    def propagate(
        self, domains: Domains, changed: Iterable[str], max_enumerated: int = QUICK
    ) -> bool:
        """Narrow `domains` in place. False if no valid point is left."""
        rules = [rule for key in changed for rule in self.readers[key]]
        try:
            if not self._run_to_fixpoint(domains, rules, max_enumerated) and max_enumerated > QUICK:
                self._check_linear(domains)
        except Conflict:
            return False
        return True

    def positions(self, domains: Domains) -> dict[str, int] | None:
        """The point that fully fixed domains stand for, if the user's constraints pass it."""
        codes = {key: domain.interval[0] for key, domain in domains.items()}
        self.work += 2 * len(codes) + self.size // 8
        positions, values = {}, {}
        for name, encoding in self.encodings.items():
            if (position := encoding.position(codes)) is None:
                return None
            positions[name], values[name] = position, encoding.knob.value(position)
        return positions if all(test.holds(values) for test in self.constraints) else None

    def _presolve(self, domains: Domains) -> bool:
        """Propagate at the root, and try to refute it case by case. False if it has no point."""
        try:
            for _ in range(_ROOT_PASSES):
                if self._run_to_fixpoint(domains, self._rules, THOROUGH):
                    break
            self._check_linear(domains)
        except Conflict:
            return False
        limit = self.work + _CASE_WORK
        for cases in _case_splits(domains, self._rules):
            if self.work > limit:
                break
            if not any(self.work > limit or self._may_hold(domains, *case) for case in cases):
                return False
        return True

    def _may_hold(self, domains: Domains, narrower: Domains, assumed: list[Term]) -> bool:
        domains = domains | narrower
        try:
            self._run_to_fixpoint(domains, [*assumed, *self._rules], QUICK)
            self._check_linear(domains, assumed)
        except Conflict:
            return False
        return True

    def _run_to_fixpoint(
        self, domains: Domains, rules: Iterable[Term], max_enumerated: int
    ) -> bool:
        """Revise rules from a queue, as AC-3 does. False if the effort ran out first."""
        waiting = {id(rule): rule for rule in rules}
        queue = deque(waiting.values())
        for _ in range(_REVISIONS_PER_RULE * len(self._rules)):
            if not queue:
                break
            rule = queue.popleft()
            del waiting[id(rule)]
            domain_filter = DomainFilter(domains, max_enumerated)
            try:
                evaluate_interval(rule, domains)
                domain_filter.require(rule, True)
            finally:
                self.work += 3 + rule.size + domain_filter.work
            domains |= domain_filter.changes
            for key, domain in domain_filter.changes.items():
                for reader in self.readers[key]:
                    # A rule gains from a second look only when it has just fixed a variable.
                    if id(reader) not in waiting and (reader is not rule or domain.count == 1):
                        waiting[id(reader)] = reader
                        queue.append(reader)
        return not queue

    def _check_linear(self, domains: Domains, assumed: Sequence[Term] = ()) -> None:
        rules = [*self._rules, *assumed]
        for rule in rules:
            evaluate_interval(rule, domains)
        system = LinearSystem(rules)
        try:
            system.refute()
        finally:
            self.work += 2 * self.size + system.work


def _has_call(term: Term) -> bool:
    return term.op == "call" or any(map(_has_call, term.args))


def _merge_disequalities(rules: Sequence[Term]) -> list[Term]:
    """Turn `a != b`, `a != c`, `b != c` into one all-different, which is quicker and can count."""
    unequal: dict[Term, dict[Term, None]] = {}
    others = []
    for rule in rules:
        sides = rule.args[0].args if rule.op == "Not" and rule.args[0].op == "Eq" else ()
        if sides and sides[0] != sides[1] and all(side.is_integer_variable for side in sides):
            for side, other in (sides, sides[::-1]):
                unequal.setdefault(side, {})[other] = None
        else:
            others.append(rule)
    for var, neighbours in unequal.items():
        while neighbours:
            clique = [var]
            for neighbour in neighbours:
                if all(member in unequal[neighbour] for member in clique):
                    clique.append(neighbour)
            for member in clique:
                for other in clique:
                    unequal[member].pop(other, None)
            others.append(Term("distinct", clique))
    return others


def _case_splits(domains: Domains, rules: Sequence[Term]) -> Iterator[list[_Case]]:
    """Lists of cases that cover every valid point. Each may be refuted where the whole cannot."""
    for rule in rules:
        if rule.op == "or":
            yield [({}, [alternative]) for alternative in rule.args]
    for key, domain in domains.items():
        if domain.count > MAX_LISTED:  # Odd and even, in a range.
            yield [({key: Domain(domain.codes[start::2])}, []) for start in (0, 1)]
