"""A group's cells and rules, and the propagation among them."""

import copy
from collections import deque
from collections.abc import Iterable, Sequence

from aiotune.space.constraint import Constraint
from aiotune.space.solver.cases import splits
from aiotune.space.solver.domain import Domains
from aiotune.space.solver.exclusion import merge_inequalities
from aiotune.space.solver.linear import LinearSystem
from aiotune.space.solver.lowering import Translation
from aiotune.space.solver.measuring import measure
from aiotune.space.solver.narrowing import Narrowing
from aiotune.space.solver.span import Conflict
from aiotune.space.solver.term import Term

QUICK, THOROUGH = 64, 2048
"""How many values of a cell are tried one by one, where nothing else can narrow it."""

_REVISIONS_PER_RULE = 12
_ROOT_PASSES = 4
_CASE_WORK = 10_000


class Network:
    def __init__(
        self, names: Iterable[str], constraints: Sequence[Constraint], translation: Translation
    ) -> None:
        self.layouts = {name: translation.layouts[name] for name in names}
        self._constraints = constraints
        rules = [rule for layout in self.layouts.values() for rule in layout.rules]
        rules += [rule for constraint in constraints for rule in translation.rules(constraint)]
        self._rules = merge_inequalities(list(dict.fromkeys(rules)))
        domains = {cell.key: cell.domain for one in self.layouts.values() for cell in one.cells}
        self.readers: dict[str, list[Term]] = {key: [] for key in domains}
        for rule in self._rules:
            for key in rule.cells:
                self.readers[key].append(rule)
        self.size = sum(rule.size for rule in self._rules)
        self.has_calls = any(map(_has_call, self._rules))
        """Whether some function can only be called, and not reasoned about."""
        self.work = 0
        """The effort so far, in steps of about a microsecond. It is the same in every run."""
        self.root = domains if self._prepare(domains) else None
        """What is left before any choice is made. None if that is nothing."""

    def assuming(self, rules: Sequence[Term]) -> "Network":
        """A copy that keeps only the points at which some more rules hold."""
        assert self.root is not None
        narrower = copy.copy(self)
        rules = [rule for rule in dict.fromkeys(rules) if rule not in self._rules]
        narrower._rules = [*self._rules, *rules]
        narrower.readers = {
            key: readers + [rule for rule in rules if key in rule.cells]
            for key, readers in self.readers.items()
        }
        narrower.root = root = dict(self.root)
        if not narrower.propagate(root, self.root):
            narrower.root = None
        return narrower

    def propagate(self, domains: Domains, changed: Iterable[str], sift_limit: int = QUICK) -> bool:
        """Narrow `domains` in place. False if no valid point is left."""
        rules = [rule for key in changed for rule in self.readers[key]]
        try:
            if not self._settle(domains, rules, sift_limit) and sift_limit > QUICK:
                self._refute(domains)
        except Conflict:
            return False
        return True

    def positions(self, domains: Domains) -> dict[str, int] | None:
        """The point that domains of one code each stand for, if the real constraints pass it."""
        codes = {key: domain.span[0] for key, domain in domains.items()}
        self.work += 2 * len(codes) + self.size // 8
        positions, values = {}, {}
        for name, layout in self.layouts.items():
            if (position := layout.position(codes)) is None:
                return None
            positions[name], values[name] = position, layout.knob.value(position)
        return positions if all(one.holds(values) for one in self._constraints) else None

    def _prepare(self, domains: Domains) -> bool:
        try:
            for _ in range(_ROOT_PASSES):
                if self._settle(domains, self._rules, THOROUGH):
                    break
            self._refute(domains)
        except Conflict:
            return False
        limit = self.work + _CASE_WORK
        for cases in splits(domains, self._rules):
            if self.work > limit:
                break
            if not any(self.work > limit or self._survives(domains, *case) for case in cases):
                return False
        return True

    def _survives(self, domains: Domains, narrower: Domains, assumed: list[Term]) -> bool:
        domains = domains | narrower
        try:
            self._settle(domains, [*assumed, *self._rules], QUICK)
            self._refute(domains, assumed)
        except Conflict:
            return False
        return True

    def _settle(self, domains: Domains, rules: Iterable[Term], sift_limit: int) -> bool:
        """False if rules were still narrowing each other's cells when the effort ran out."""
        waiting = {id(rule): rule for rule in rules}
        queue = deque(waiting.values())
        for _ in range(_REVISIONS_PER_RULE * len(self._rules)):
            if not queue:
                break
            rule = queue.popleft()
            del waiting[id(rule)]
            narrowing = Narrowing(domains, sift_limit)
            try:
                measure(rule, domains)
                narrowing.require(rule, True)
            finally:
                self.work += 3 + rule.size + narrowing.work
            domains |= narrowing.changes
            for key, domain in narrowing.changes.items():
                for reader in self.readers[key]:
                    # A rule gains from a second look only when it has just fixed a cell.
                    if id(reader) not in waiting and (reader is not rule or domain.count == 1):
                        waiting[id(reader)] = reader
                        queue.append(reader)
        return not queue

    def _refute(self, domains: Domains, assumed: Sequence[Term] = ()) -> None:
        rules = [*self._rules, *assumed]
        for rule in rules:
            measure(rule, domains)
        system = LinearSystem(rules)
        try:
            system.refute()
        finally:
            self.work += 2 * self.size + system.work


def _has_call(term: Term) -> bool:
    return term.op == "call" or any(map(_has_call, term.args))
