"""Domain filtering for one rule, by forward-backward propagation (HC4-revise).

`evaluate_interval` goes up the term and stores each node's interval. `DomainFilter` goes back down,
and drops from each domain the codes that would make the rule false.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from aiotune.space.solver.domain import Domain, Domains
from aiotune.space.solver.interval import (
    BACKWARD,
    EITHER,
    FALSE,
    FORWARD,
    REAL,
    TRUE,
    Conflict,
    Interval,
    common_factor,
    hull,
    integers,
    intersect,
    interval_of,
    overlap,
    truth,
)
from aiotune.space.solver.term import BOOLEAN, COMPARISONS, Term

_MAX_ENUMERATED_UNORDERED = 256


def evaluate_interval(term: Term, domains: Domains) -> Interval | None:
    """The interval of a term, or None if unknown. It is also stored in each node, for filtering."""
    op = term.op
    if op == "constant":
        return term.interval
    interval: Interval | None
    if op == "variable":
        var = term.payload
        interval = domains[var.key].interval
        if var.decode is not None:
            if interval[2] == 0:
                interval = interval_of(var.decode(interval[0]))
            elif var.ordered:
                interval = var.decode(interval[0]), var.decode(interval[1]), REAL
            else:
                interval = None
        term.interval = interval
        return interval
    if op == "index_of":
        code, *items = term.args
        indices = [at for at, item in enumerate(items) if code.payload in domains[item.payload.key]]
        term.interval = integers(indices[0], indices[-1]) if indices else FALSE
        return term.interval
    intervals = [] if op == "call" else [evaluate_interval(arg, domains) for arg in term.args]
    if op in FORWARD:
        try:
            interval = None if None in intervals else FORWARD[op](*intervals)
        except (OverflowError, TypeError):  # A TypeError is the wrong count of arguments.
            interval = None
    else:
        interval = _logical_interval(op, intervals)
    if interval is None or interval[2] == REAL:
        interval = _exact_interval(term, domains) or interval or (EITHER if op in BOOLEAN else None)
    term.interval = interval
    return interval


class DomainFilter:
    """One backward pass. It collects the narrower domains in `changes`, or raises `Conflict`."""

    def __init__(self, domains: Domains, max_enumerated: int) -> None:
        self._domains, self._max_enumerated = domains, max_enumerated
        self.changes: Domains = {}
        self.work = 0

    def require(self, term: Term, wanted: bool) -> None:
        """Filter so that the term can have the truth value `wanted`."""
        if (known := truth(term.interval)) != EITHER:
            if known[0] != wanted:
                raise Conflict
        elif term.op == "Not":
            self.require(term.args[0], not wanted)
        elif term.op == ("and" if wanted else "or"):
            for part in term.args:
                self.require(part, wanted)
        elif term.op in ("and", "or"):
            self._require_any(term.args, wanted)
        elif term.op == "distinct" and wanted:
            keys = [arg.payload.key for arg in term.args]
            self._set_all(keys, _filter_all_different([*map(self._domain, keys)]))
        elif term.op in COMPARISONS and all(arg.interval for arg in term.args):
            self._compare(term, wanted)
        elif term.op in BOOLEAN or term.interval is None:
            self._enumerate(term, lambda value: bool(value) is wanted)
        elif wanted:
            self._exclude(term, 0)
        else:
            self._restrict(term, FALSE)

    def _require_any(self, parts: Sequence[Term], wanted: bool) -> None:
        """Constructive disjunction: a variable keeps what at least one alternative leaves it."""
        before = self.changes
        joined: Domains | None = None
        for part in parts:
            self.changes = dict(before)
            try:
                self.require(part, wanted)
            except Conflict:
                continue
            changed = {key: new for key, new in self.changes.items() if new is not before.get(key)}
            if joined is not None:
                changed = {key: changed[key].union(joined[key]) for key in changed if key in joined}
            if not (joined := changed):
                break
        self.changes = before
        if joined is None:
            raise Conflict
        for key, domain in joined.items():
            self._set(key, self._domain(key).intersection(domain))

    def _compare(self, term: Term, wanted: bool) -> None:
        first, second = term.args
        left, right = first.interval, second.interval
        assert left and right
        if term.op == "Eq" and wanted:
            self._restrict(first, right)
            self._restrict(second, left)
        elif term.op == "Eq":
            if right[0] == right[1]:
                self._exclude(first, right[0])
            elif left[0] == left[1]:
                self._exclude(second, left[0])
        else:
            if not wanted:
                first, second, left, right = second, first, right, left
            gap = (term.op == "Lt") == wanted and REAL not in (left[2], right[2])
            self._restrict(first, (-math.inf, right[1] - 1 if gap else right[1], REAL))
            self._restrict(second, (left[0] + 1 if gap else left[0], math.inf, REAL))

    def _restrict(self, term: Term, target: Interval) -> None:
        """Filter so that the term's value can lie in `target`."""
        if term.interval is None or (target := intersect(term.interval, target)) == term.interval:
            return
        if term.op == "variable":
            var, domain = term.payload, self._domain(term.payload.key)
            self._set(var.key, var.within(domain, target))
        elif term.op in BOOLEAN:
            self.require(term, bool(target[0]))
        elif term.op == "if":
            test, yes, no = term.args
            for wanted, taken, other in ((True, yes, no), (False, no, yes)):
                other_misses = other.interval and not overlap(other.interval, target)
                if truth(test.interval) == (wanted, wanted, 0) or other_misses:
                    self.require(test, wanted)
                    self._restrict(taken, target)
        elif term.op in BACKWARD:
            self._restrict_operands(term, target)
        elif term.op == "index_of":
            self._restrict_index(term, target[0], target[1])
        elif term.op == "clear_lowest_bit" and target == FALSE:
            key = term.args[0].payload.key
            self._set(key, self._domain(key).with_one_bit_at_most())
        else:
            self._enumerate(term, lambda value: target[0] <= value <= target[1])

    def _restrict_index(self, term: Term, lo: int, hi: int) -> None:
        """Filter a permutation's items, so that the index of one code can lie from `lo` to `hi`."""
        code, keys = term.args[0].payload, [item.payload.key for item in term.args[1:]]
        items = map(self._domain, keys)
        narrowed = [item if lo <= at <= hi else item.without(code) for at, item in enumerate(items)]
        if lo == hi:
            narrowed[lo] = narrowed[lo].among([code])
        self._set_all(keys, narrowed)

    def _restrict_operands(self, term: Term, target: Interval) -> None:
        intervals = [arg.interval for arg in term.args if arg.interval]
        if len(intervals) < len(term.args):
            return
        try:
            targets = BACKWARD[term.op](target, *intervals)
        except OverflowError:
            return
        for arg, interval, narrower in zip(term.args, intervals, targets, strict=True):
            if narrower != interval:
                self._restrict(arg, narrower)
        if target[2] == 0 and term.op == "Mult":
            self._require_divisor_of(term, abs(target[0]))
        elif target[2] == 0 and term.op == "Mod" and intervals[0][2] == 0:
            self._require_divisor_of(term.args[1], abs(intervals[0][0] - target[0]))

    def _require_divisor_of(self, term: Term, n: int) -> None:
        if n == 0 or term.interval is None or term.interval[2] == REAL:
            return
        if term.interval == FALSE or n % common_factor(term.interval):
            raise Conflict
        if term.interval[2] and term.is_integer_variable:
            self.work += n.bit_length()
            self._set(term.payload.key, self._domain(term.payload.key).dividing(n))
        elif term.interval[2] and term.op == "Mult":
            for own, other in (term.args, term.args[::-1]):
                self._require_divisor_of(own, n // common_factor(other.interval or FALSE))

    def _exclude(self, term: Term, value: Any) -> None:
        assert term.interval is not None
        lo, hi, step = term.interval
        if term.is_integer_variable and isinstance(value, int):
            self._set(term.payload.key, self._domain(term.payload.key).without(value))
        elif step > 0 and value in (lo, hi):
            self._restrict(term, (lo + step, hi, step) if value == lo else (lo, hi - step, step))
        else:
            self._enumerate(term, lambda other: other != value)

    def _enumerate(self, term: Term, accepts: Callable[[Any], bool]) -> None:
        """The last resort: try each code of the term's only unfixed variable, if it has few."""
        domains = {key: self._domain(key) for key in term.variables}
        unfixed = [key for key, domain in domains.items() if domain.count > 1]
        if len(unfixed) > 1 or not domains:
            return
        key = unfixed[0] if unfixed else next(iter(domains))
        limit = 0 if term.variables[key].ordered else _MAX_ENUMERATED_UNORDERED
        if domains[key].count > max(limit, self._max_enumerated):
            return
        codes = {key: domain.interval[0] for key, domain in domains.items()}
        evaluate = term.evaluate

        def passes(code: int) -> bool:
            codes[key] = code
            try:
                return accepts(evaluate(codes))
            except Exception as error:  # Kept, so that the real test gets to report it.
                return not isinstance(error, ZeroDivisionError)

        self.work += domains[key].count * (1 + term.size // 4)
        self._set(key, domains[key].where(passes))

    def _domain(self, key: str) -> Domain:
        return self.changes.get(key) or self._domains[key]

    def _set_all(self, keys: Sequence[str], domains: Sequence[Domain]) -> None:
        for key, domain in zip(keys, domains, strict=True):
            self._set(key, domain)

    def _set(self, key: str, domain: Domain) -> None:
        if domain is not self._domain(key):
            self.changes[key] = domain
            self.work += 2 if isinstance(domain.codes, range) else 2 + domain.count // 16


def _logical_interval(op: str, intervals: list[Interval | None]) -> Interval | None:
    if op == "Not":
        lo, hi, step = truth(intervals[0])
        return 1 - hi, 1 - lo, step
    if op in ("and", "or"):
        truths = [truth(interval) for interval in intervals]
        decisive = FALSE if op == "and" else TRUE
        return decisive if decisive in truths else EITHER if EITHER in truths else truths[0]
    if op == "if":
        test = truth(intervals[0])
        sides = intervals[1:] if test == EITHER else [intervals[1 if test == TRUE else 2]]
        known = [side for side in sides if side]
        return functools.reduce(hull, known) if len(known) == len(sides) else None
    return None


def _exact_interval(term: Term, domains: Domains) -> Interval | None:
    """The term's single value, if all its variables are fixed."""
    codes = {}
    for key in term.variables:
        codes[key], _, step = domains[key].interval
        if step:
            return None
    try:
        return interval_of(term.evaluate(codes))
    except Exception:  # Another branch may make this one moot. If not, the real test reports it.
        return None


def _filter_all_different(domains: Sequence[Domain]) -> list[Domain]:
    taken = [domain.interval[0] for domain in domains if domain.count == 1]
    used = set(taken)
    if len(used) < len(taken):
        raise Conflict
    narrowed = [_without(domain, used) if domain.count > 1 else domain for domain in domains]
    # Hall's condition: any k variables need k codes. The smallest domains fall short soonest.
    reachable: set[int] = set()
    for needed, domain in enumerate(sorted(narrowed, key=lambda domain: domain.count), 1):
        if domain.count >= len(domains):
            break
        reachable.update(domain.codes)
        if len(reachable) < needed:
            raise Conflict
    return narrowed


def _without(domain: Domain, used: set[int]) -> Domain:
    if domain.count <= 4 * len(used):
        return domain if used.isdisjoint(domain.codes) else Domain(sorted(set(domain.codes) - used))
    for code in sorted(used):
        domain = domain.without(code)
    return domain
