"""Ways to split a problem into cases, each of which may be refuted where the whole cannot."""

from collections.abc import Iterator, Sequence

from aiotune.space.solver.domain import MAX_LISTED, Domain, Domains
from aiotune.space.solver.term import Term

Case = tuple[Domains, list[Term]]
"""Narrower domains, and more rules."""


def splits(domains: Domains, rules: Sequence[Term]) -> Iterator[list[Case]]:
    """Every valid point falls in some case of each list."""
    for rule in rules:
        if rule.op == "or":
            yield [({}, [alternative]) for alternative in rule.args]
    for key, domain in domains.items():
        if domain.count > MAX_LISTED:  # Odd and even, in a range.
            yield [({key: Domain(domain.codes[start::2])}, []) for start in (0, 1)]
