"""Finds the constraints that leave a space without a valid point, and says so."""

import time
from collections.abc import Callable, Sequence

from aiotune.space.constraint import Constraint

Probe = Callable[[Sequence[Constraint], float], bool | None]
"""Whether some constraints can all hold. None if the seconds given did not tell."""

_SECONDS = 0.5
_SECONDS_PER_PROBE = 0.12
_MOST_NAMED = 12
_ADVICE = (
    "If there is one, narrow the knobs, write the constraint as an expression, or use split() or "
    "divisors(), whose values are valid by construction."
)


def proven_empty(constraints: Sequence[Constraint], probe: Probe) -> str:
    culprits = _without_bystanders(constraints, probe, lambda verdict: verdict is False)
    what = "satisfies" if len(culprits) == 1 else "satisfies, all at once,"
    return f"The space is unsatisfiable: no config {what} {_labels(culprits)}."


def seemingly_empty(constraints: Sequence[Constraint], probe: Probe, seconds: float) -> str:
    suspects = _without_bystanders(constraints, probe, lambda verdict: not verdict)
    return (
        f"The space looks unsatisfiable: a search of {seconds:.2g} s found no config that "
        f"satisfies {_labels(suspects)}. {_ADVICE}"
    )


def no_more_found(constraints: Sequence[Constraint], seconds: float) -> str:
    return (
        f"The space looks exhausted: a search of {seconds:.2g} s found no new config that "
        f"satisfies {_labels(constraints)}. {_ADVICE}"
    )


def _without_bystanders(
    constraints: Sequence[Constraint], probe: Probe, still_empty: Callable[[bool | None], bool]
) -> list[Constraint]:
    """Drop the constraints that the trouble survives without: half at a time, then ever fewer."""
    deadline = time.monotonic() + _SECONDS
    culprits = list(constraints)
    stretches = [culprits[: len(culprits) // 2], culprits[len(culprits) // 2 :]]
    while stretches and time.monotonic() < deadline:
        stretch = stretches.pop()
        rest = [culprit for culprit in culprits if culprit not in stretch]
        if stretch and rest and still_empty(probe(rest, _SECONDS_PER_PROBE)):
            culprits = rest
        elif len(stretch) > 1:
            stretches += [stretch[: len(stretch) // 2], stretch[len(stretch) // 2 :]]
    return culprits


def _labels(constraints: Sequence[Constraint]) -> str:
    labels = [constraint.label for constraint in constraints[:_MOST_NAMED]]
    if len(constraints) > _MOST_NAMED:
        labels.append(f"{len(constraints) - _MOST_NAMED} more")
    return " and ".join(labels)
