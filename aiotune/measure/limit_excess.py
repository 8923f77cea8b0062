"""By how much a trial breaks each of its task's limits, which tells the search where they lie."""

import ast
import functools
import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from aiotune.core.trial import Trial
from aiotune.measure.scoring import OUTSIDE_LIMIT
from aiotune.space.expression import Expression, Formula

_TINY = 1e-300  # The excess of a strict limit whose sides are equal.


def excesses(limits: Sequence[Formula], trial: Trial) -> list[float]:
    """For each limit, the gap between its sides, above zero where it is broken. [] if unknown.

    A limit that is no plain comparison gives 1 or -1. None of the user's functions is called.
    """
    cause = (trial.error or "").partition("\n")[0]
    if trial.cost is None and not cause.startswith(OUTSIDE_LIMIT):
        return []
    values = trial.config | trial.metrics
    return [_excess(limit, values, cause == OUTSIDE_LIMIT + limit.label) for limit in limits]


def _excess(limit: Formula, values: Mapping[str, Any], is_cause: bool) -> float:
    if not isinstance(limit.source, Expression):
        return 1.0 if is_cause else -1.0
    values = {**limit.entries, **values}
    try:
        holds = limit.source(values)
        gaps = [float(low(values) - high(values)) for low, high in _sides(limit.source.text)]
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return 1.0 if is_cause else -1.0
    if not gaps or not all(map(math.isfinite, gaps)):
        return -1.0 if holds else 1.0
    return min(max(gaps), 0.0) if holds else max(*gaps, _TINY)


@functools.lru_cache(256)
def _sides(text: str) -> list[tuple[Expression, Expression]]:
    """Each pair of a side that must be lower and one that must be higher. [] for other forms."""
    tree = Expression(text).tree
    is_conjunction = isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And)
    pairs = []
    for part in tree.values if isinstance(tree, ast.BoolOp) and is_conjunction else [tree]:
        if not isinstance(part, ast.Compare):
            return []
        sides = [Expression(ast.unparse(side)) for side in (part.left, *part.comparators)]
        for sign, (left, right) in zip(part.ops, pairwise(sides), strict=True):
            if not isinstance(sign, ast.Lt | ast.LtE | ast.Gt | ast.GtE):
                return []
            pairs.append((left, right) if isinstance(sign, ast.Lt | ast.LtE) else (right, left))
    return pairs
