"""The span of each part of a term, from the domains of its cells."""

import functools

from aiotune.space.solver.domain import Domains
from aiotune.space.solver.forward import FORWARD
from aiotune.space.solver.span import (
    EITHER,
    FALSE,
    REAL,
    TRUE,
    Span,
    hull,
    integers,
    span_of,
    truth,
)
from aiotune.space.solver.term import BOOLEAN, Term


def measure(term: Term, domains: Domains) -> Span | None:
    """Also leaves each part's span in it, for narrowing to read on the way back down."""
    op = term.op
    if op == "constant":
        return term.span
    span: Span | None
    if op == "cell":
        cell = term.payload
        span = domains[cell.key].span
        if cell.decode is not None:
            if span[2] == 0:
                span = span_of(cell.decode(span[0]))
            else:
                span = (cell.decode(span[0]), cell.decode(span[1]), REAL) if cell.ordered else None
        term.span = span
        return span
    if op == "place":
        code, *items = term.args
        places = [at for at, item in enumerate(items) if code.payload in domains[item.payload.key]]
        term.span = integers(places[0], places[-1]) if places else FALSE
        return term.span
    spans = [] if op == "call" else [measure(arg, domains) for arg in term.args]
    if op in FORWARD:
        try:
            span = None if None in spans else FORWARD[op](*spans)
        except (OverflowError, TypeError):  # A TypeError is the wrong count of arguments.
            span = None
    else:
        span = _logical(op, spans)
    if span is None or span[2] == REAL:
        span = _exact(term, domains) or span or (EITHER if op in BOOLEAN else None)
    term.span = span
    return span


def _logical(op: str, spans: list[Span | None]) -> Span | None:
    if op == "Not":
        lo, hi, step = truth(spans[0])
        return 1 - hi, 1 - lo, step
    if op in ("and", "or"):
        truths = [truth(span) for span in spans]
        decisive = FALSE if op == "and" else TRUE
        return decisive if decisive in truths else EITHER if EITHER in truths else truths[0]
    if op == "if":
        test = truth(spans[0])
        sides = spans[1:] if test == EITHER else [spans[1 if test == TRUE else 2]]
        known = [side for side in sides if side]
        return functools.reduce(hull, known) if len(known) == len(sides) else None
    return None


def _exact(term: Term, domains: Domains) -> Span | None:
    codes = {}
    for key in term.cells:
        codes[key], _, step = domains[key].span
        if step:
            return None
    try:
        return span_of(term.evaluate(codes))
    except Exception:  # Another branch may make this one moot. If not, the real test reports it.
        return None
