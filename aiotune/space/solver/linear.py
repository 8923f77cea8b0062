"""Proves that integer comparisons contradict each other, however wide their domains are.

Filtering alone would take a billion rounds over `a < b` and `b < a`. Here each comparison is a
linear form, with an unknown (an atom) for each part that is not linear. Equalities are solved over
the integers, and inequalities are combined by Fourier-Motzkin elimination.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable

from aiotune.space.solver.interval import EITHER, FALSE, REAL, Conflict, truth
from aiotune.space.solver.term import COMPARISONS, Term

LinearForm = dict[int, int]
"""The coefficient of each unknown. Unknown 0 is the number 1."""

_MAX_WORK = 30_000


class LinearSystem:
    def __init__(self, evaluated_rules: Iterable[Term]) -> None:
        self._zero: list[LinearForm] = []
        self._not_zero: list[LinearForm] = []
        self._not_negative: list[LinearForm] = []
        self._atoms: dict[Hashable, LinearForm] = {}
        self.work = 0
        for rule in evaluated_rules:
            self._assume(rule, True)

    def refute(self) -> None:
        """Raise `Conflict` if a bounded effort shows that there is no solution."""
        while self._zero and self.work < _MAX_WORK:
            self._solve(self._zero.pop())
        if not all(self._not_zero):
            raise Conflict
        rows = self._not_negative
        while (rows := _tightest(rows)) and self.work < _MAX_WORK:
            rows = self._eliminate(rows)

    def _assume(self, term: Term, wanted: bool) -> None:
        if term.op == "Not":
            self._assume(term.args[0], not wanted)
        elif term.op in ("and", "or"):
            allowed = EITHER, (wanted, wanted, 0)
            possible = [part for part in term.args if truth(part.interval) in allowed]
            if (term.op == "and") == wanted or len(possible) == 1:
                for part in possible:
                    self._assume(part, wanted)
        elif term.op == "distinct" and wanted and len(term.args) == 2:
            self._not_zero.append(self._difference(term))
        elif term.op in COMPARISONS and all(map(_is_integer, term.args)):
            excess = self._difference(term)
            if term.op == "Eq":
                (self._zero if wanted else self._not_zero).append(excess)
                if wanted and _is_positive_multiple(*term.args):
                    self._not_negative.append(_plus({}, self._difference(term.args[0]), -1))
            else:
                gap = int((term.op == "Lt") == wanted)
                self._not_negative.append(_plus({0: -gap}, excess, 1 if wanted else -1))

    def _difference(self, term: Term) -> LinearForm:
        return _plus(self._form(term.args[1]), self._form(term.args[0]), -1)

    def _form(self, term: Term) -> LinearForm:
        lo, hi, step = term.interval or FALSE
        if step == 0:
            return {0: lo}
        args = term.args if all(map(_is_integer, term.args)) else ()
        fixed = [arg.interval[0] if arg.interval and not arg.interval[2] else None for arg in args]
        match term.op, fixed:
            case "Add" | "sum" | "USub", [_, *_]:
                total: LinearForm = {}
                for arg in args:
                    total = _plus(total, self._form(arg), -1 if term.op == "USub" else 1)
                return total
            case "Mult", [int(scale), None] | [None, int(scale)]:
                return _plus({}, self._form(args[fixed.index(None)]), scale)
        key = frozenset(Counter(_factors(term)).items())
        if key not in self._atoms:
            unknown = len(self._atoms) + 1
            self._atoms[key] = atom = {0: lo, unknown: step}
            self._not_negative += [{unknown: 1}, {0: (hi - lo) // step, unknown: -1}]
            if term.op in ("Mod", "FloorDiv") and args and (divisor := fixed[1] or 0) > 0:
                self._relate(term, atom, divisor)
        return self._atoms[key]

    def _relate(self, term: Term, atom: LinearForm, divisor: int) -> None:
        """Tie a remainder or a quotient to its dividend."""
        dividend = self._form(term.args[0])
        if term.op == "Mod":
            self._atoms[term, "quotient"] = quotient = {len(self._atoms) + 1: 1}
            self._zero.append(_plus(_plus(dividend, atom, -1), quotient, -divisor))
        else:
            remainder = _plus(dividend, atom, -divisor)
            self._not_negative += [remainder, _plus({0: divisor - 1}, remainder, -1)]

    def _solve(self, equation: LinearForm) -> None:
        """Eliminate an unknown, or else shrink the coefficients as Euclid's algorithm does."""
        unknowns = [unknown for unknown in equation if unknown]
        shared = math.gcd(*(equation[unknown] for unknown in unknowns))
        if math.gcd(shared, equation.get(0, 0)) != shared:
            raise Conflict
        if not unknowns:
            return
        pivot = min(unknowns, key=lambda unknown: abs(equation[unknown]))
        shift = {unknown: factor // equation[pivot] for unknown, factor in equation.items()}
        if abs(equation[pivot]) != shared:
            del shift[pivot]
            self._zero.append(equation)
        for rows in (self._zero, self._not_zero, self._not_negative):
            self.work += len(rows) // 4
            for at, row in enumerate(rows):
                if pivot in row:
                    rows[at] = _plus(row, shift, -row[pivot])
                    self.work += len(rows[at])

    def _eliminate(self, rows: list[LinearForm]) -> list[LinearForm]:
        """One Fourier-Motzkin step, on the unknown that makes the fewest new rows."""
        signs = Counter((key, factor > 0) for row in rows for key, factor in row.items() if key)
        pivot, _ = min(signs, key=lambda sign: signs[sign] * signs[sign[0], not sign[1]])
        lower = [row for row in rows if row.get(pivot, 0) > 0]
        upper = [row for row in rows if row.get(pivot, 0) < 0]
        self.work += signs.total() // 2 + len(lower) * sum(map(len, upper))
        if self.work >= _MAX_WORK:
            return []
        pairs = [_plus(_plus({}, a, -b[pivot]), b, a[pivot]) for a in lower for b in upper]
        return [row for row in rows if pivot not in row] + pairs


def _tightest(rows: list[LinearForm]) -> list[LinearForm]:
    """Each row in lowest terms, and of parallel rows only the strictest."""
    offsets: dict[tuple[tuple[int, int], ...], int] = {}
    for row in rows:
        if shared := math.gcd(*(factor for unknown, factor in row.items() if unknown)):
            slope = tuple(sorted((key, factor // shared) for key, factor in row.items() if key))
            offset = row.get(0, 0) // shared
            offsets[slope] = min(offset, offsets.get(slope, offset))
        elif row.get(0, 0) < 0:
            raise Conflict
    return [{0: offset, **dict(slope)} for slope, offset in offsets.items()]


def _plus(form: LinearForm, other: LinearForm, times: int) -> LinearForm:
    total = form | {key: form.get(key, 0) + times * factor for key, factor in other.items()}
    return {key: factor for key, factor in total.items() if factor}


def _is_integer(term: Term) -> bool:
    return term.interval is not None and term.interval[2] != REAL


def _is_positive_multiple(left: Term, right: Term) -> bool:
    """Whether `left == right` reads `n % divisor == 0`, so that the divisor is at most `n`."""
    positive = all(_is_integer(arg) and arg.interval and arg.interval[0] > 0 for arg in left.args)
    return left.op == "Mod" and right.interval == FALSE and positive


def _factors(term: Term) -> list[Term]:
    return [leaf for arg in term.args for leaf in _factors(arg)] if term.op == "Mult" else [term]
