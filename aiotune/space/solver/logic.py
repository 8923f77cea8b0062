"""Builds terms that are true or false, flattened so that a conjunction can be taken apart."""

from collections.abc import Iterable

from aiotune.space.solver.term import Term, constant

YES, NO = constant(True), constant(False)


def negation(term: Term) -> Term:
    if term.op == "constant":
        return constant(not term.payload)
    if term.op == "Not" and term.args[0].is_boolean:
        return term.args[0]
    if term.op in ("and", "or"):
        return (any_of if term.op == "and" else all_of)(map(negation, term.args))
    return Term("Not", [term])


def all_of(terms: Iterable[Term]) -> Term:
    return _joined("and", terms, decisive=False)


def any_of(terms: Iterable[Term]) -> Term:
    return _joined("or", terms, decisive=True)


def conjuncts(term: Term) -> tuple[Term, ...]:
    return term.args if term.op == "and" else () if term == YES else (term,)


def branch(test: Term, yes: Term, no: Term) -> Term:
    """Whether `yes if test else no` is true, with what both sides demand drawn to the front."""
    if no == NO:
        return all_of([test, yes])
    if yes == NO:
        return all_of([negation(test), no])
    shared = set(conjuncts(yes)) & set(conjuncts(no))
    common = [part for part in conjuncts(yes) if part in shared]
    yes, no = (all_of(part for part in conjuncts(side) if part not in shared) for side in (yes, no))
    return all_of([*common, any_of([negation(test), yes]), any_of([test, no])])


def _joined(op: str, terms: Iterable[Term], *, decisive: bool) -> Term:
    parts: dict[Term, None] = {}
    for term in terms:
        if term.op != "constant":
            parts.update(dict.fromkeys(term.args if term.op == op else [term]))
        elif bool(term.payload) is decisive:
            return constant(decisive)
    if not parts:
        return constant(not decisive)
    first, *others = parts
    return first if first.is_boolean and not others else Term(op, list(parts))
