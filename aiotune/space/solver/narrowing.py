"""Drops from the cells' domains what would make a measured term miss its goal."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from aiotune.space.solver.backward import BACKWARD
from aiotune.space.solver.domain import Domain, Domains
from aiotune.space.solver.exclusion import keep_apart, place
from aiotune.space.solver.span import (
    EITHER,
    FALSE,
    REAL,
    Conflict,
    Span,
    common_factor,
    meet,
    overlap,
    truth,
)
from aiotune.space.solver.term import BOOLEAN, COMPARISONS, Term

_SIFTED_TABLE = 256


class Narrowing:
    """Collects the narrower domains in `changes`, or raises `Conflict`."""

    def __init__(self, domains: Domains, sift_limit: int) -> None:
        self._domains, self._sift_limit = domains, sift_limit
        self.changes: Domains = {}
        self.work = 0

    def require(self, term: Term, wanted: bool) -> None:
        if (known := truth(term.span)) != EITHER:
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
            self._set_all(keys, keep_apart([*map(self._domain, keys)]))
        elif (
            term.op in COMPARISONS and (left := term.args[0].span) and (right := term.args[1].span)
        ):
            self._compare(term, wanted, left, right)
        elif term.op in BOOLEAN or term.span is None:
            self._sift(term, lambda value: bool(value) is wanted)
        elif wanted:
            self._exclude(term, 0)
        else:
            self._confine(term, FALSE)

    def _require_any(self, parts: Sequence[Term], wanted: bool) -> None:
        """A cell keeps what at least one of the alternatives leaves to it."""
        before = self.changes
        joined: Domains | None = None
        for part in parts:
            self.changes = dict(before)
            try:
                self.require(part, wanted)
            except Conflict:
                continue
            changed = {key: one for key, one in self.changes.items() if one is not before.get(key)}
            if joined is not None:
                changed = {
                    key: one.joined(joined[key]) for key, one in changed.items() if key in joined
                }
            if not (joined := changed):
                break
        self.changes = before
        if joined is None:
            raise Conflict
        for key, domain in joined.items():
            self._set(key, self._domain(key).shared_with(domain))

    def _compare(self, term: Term, wanted: bool, left: Span, right: Span) -> None:
        first, second = term.args
        if term.op == "Eq" and wanted:
            self._confine(first, right)
            self._confine(second, left)
        elif term.op == "Eq":
            if right[0] == right[1]:
                self._exclude(first, right[0])
            elif left[0] == left[1]:
                self._exclude(second, left[0])
        else:
            if not wanted:
                first, second, left, right = second, first, right, left
            gap = (term.op == "Lt") == wanted and REAL not in (left[2], right[2])
            self._confine(first, (-math.inf, right[1] - 1 if gap else right[1], REAL))
            self._confine(second, (left[0] + 1 if gap else left[0], math.inf, REAL))

    def _confine(self, term: Term, target: Span) -> None:
        if term.span is None or (target := meet(term.span, target)) == term.span:
            return
        if term.op == "cell":
            cell, domain = term.payload, self._domain(term.payload.key)
            self._set(cell.key, cell.within(domain, target))
        elif term.op in BOOLEAN:
            self.require(term, bool(target[0]))
        elif term.op == "if":
            test, yes, no = term.args
            for wanted, taken, other in ((True, yes, no), (False, no, yes)):
                if truth(test.span) == (wanted, wanted, 0) or (
                    other.span and not overlap(other.span, target)
                ):
                    self.require(test, wanted)
                    self._confine(taken, target)
        elif term.op in BACKWARD:
            self._confine_operands(term, target)
        elif term.op == "place":
            keys = [item.payload.key for item in term.args[1:]]
            self._set_all(keys, place(term.args[0].payload, target, [*map(self._domain, keys)]))
        elif term.op == "clear_lowest_bit" and target == FALSE:
            key = term.args[0].payload.key
            self._set(key, self._domain(key).with_one_bit_at_most())
        else:
            self._sift(term, lambda value: target[0] <= value <= target[1])

    def _confine_operands(self, term: Term, target: Span) -> None:
        spans = [arg.span for arg in term.args if arg.span]
        if len(spans) < len(term.args):
            return
        try:
            targets = BACKWARD[term.op](target, *spans)
        except OverflowError:
            return
        for arg, span, narrower in zip(term.args, spans, targets, strict=True):
            if narrower != span:
                self._confine(arg, narrower)
        if target[2] == 0 and term.op == "Mult":
            self._divides(term, abs(target[0]))
        elif target[2] == 0 and term.op == "Mod" and spans[0][2] == 0:
            self._divides(term.args[1], abs(spans[0][0] - target[0]))

    def _divides(self, term: Term, n: int) -> None:
        if n == 0 or term.span is None or term.span[2] == REAL:
            return
        if term.span == FALSE or n % common_factor(term.span):
            raise Conflict
        if term.span[2] and term.is_integer_cell:
            self.work += n.bit_length()
            self._set(term.payload.key, self._domain(term.payload.key).dividing(n))
        elif term.span[2] and term.op == "Mult":
            for own, other in (term.args, term.args[::-1]):
                self._divides(own, n // common_factor(other.span or FALSE))

    def _exclude(self, term: Term, value: Any) -> None:
        assert term.span is not None
        lo, hi, step = term.span
        if term.is_integer_cell and isinstance(value, int):
            self._set(term.payload.key, self._domain(term.payload.key).without(value))
        elif step > 0 and value in (lo, hi):
            self._confine(term, (lo + step, hi, step) if value == lo else (lo, hi - step, step))
        else:
            self._sift(term, lambda other: other != value)

    def _sift(self, term: Term, accepts: Callable[[Any], bool]) -> None:
        """Try each value of the term's last open cell, if it has few."""
        domains = {key: self._domain(key) for key in term.cells}
        open_keys = [key for key, domain in domains.items() if domain.count > 1]
        if len(open_keys) > 1 or not domains:
            return
        key = open_keys[0] if open_keys else next(iter(domains))
        if domains[key].count > max(
            self._sift_limit, _SIFTED_TABLE * (not term.cells[key].ordered)
        ):
            return
        codes, evaluate = {key: domain.span[0] for key, domain in domains.items()}, term.evaluate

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
