"""Cells that must all differ."""

from collections.abc import Sequence

from aiotune.space.solver.domain import Domain
from aiotune.space.solver.span import Conflict, Span
from aiotune.space.solver.term import Term


def keep_apart(domains: Sequence[Domain]) -> list[Domain]:
    taken = [domain.span[0] for domain in domains if domain.count == 1]
    used = set(taken)
    if len(used) < len(taken):
        raise Conflict
    narrowed = [_without(domain, used) if domain.count > 1 else domain for domain in domains]
    # Any k cells need k codes among them. The smallest domains are the likeliest to fall short.
    reachable: set[int] = set()
    for cells, domain in enumerate(sorted(narrowed, key=lambda domain: domain.count), 1):
        if domain.count >= len(domains):
            break
        reachable.update(domain.codes)
        if len(reachable) < cells:
            raise Conflict
    return narrowed


def place(code: int, target: Span, items: Sequence[Domain]) -> list[Domain]:
    """A permutation's items, given where `code` stands among them."""
    lo, hi, _ = target
    return [
        item.without(code) if not lo <= at <= hi else item.among([code]) if lo == hi else item
        for at, item in enumerate(items)
    ]


def _without(domain: Domain, used: set[int]) -> Domain:
    if domain.count <= 4 * len(used):
        return domain if used.isdisjoint(domain.codes) else Domain(sorted(set(domain.codes) - used))
    for code in sorted(used):
        domain = domain.without(code)
    return domain


def merge_inequalities(rules: Sequence[Term]) -> list[Term]:
    """Turn `a != b`, `a != c`, `b != c` into one rule, which is quicker and can count."""
    unequal: dict[Term, dict[Term, None]] = {}
    others = []
    for rule in rules:
        sides = rule.args[0].args if rule.op == "Not" and rule.args[0].op == "Eq" else ()
        if sides and sides[0] != sides[1] and all(side.is_integer_cell for side in sides):
            for side, other in (sides, sides[::-1]):
                unequal.setdefault(side, {})[other] = None
        else:
            others.append(rule)
    for cell, rivals in unequal.items():
        while rivals:
            clique = [cell]
            for rival in rivals:
                if all(member in unequal[rival] for member in clique):
                    clique.append(rival)
            for member in clique:
                for other in clique:
                    unequal[member].pop(other, None)
            others.append(Term("distinct", clique))
    return others
