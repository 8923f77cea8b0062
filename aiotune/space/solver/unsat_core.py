"""The messages for a space with no valid point. They name an unsat core: constraints that clash."""

import time
from collections.abc import Callable, Sequence

from aiotune.space.constraint import Constraint

SatCheck = Callable[[Sequence[Constraint], float], bool | None]
"""Whether some constraints can all hold. None if the seconds given did not tell."""

_SECONDS = 0.5
_SECONDS_PER_CHECK = 0.12
_MAX_NAMED = 12
_ADVICE = (
    "If there is one, narrow the knobs, write the constraint as an expression, or use split() or "
    "divisors(), whose values are valid by construction."
)


def proven_empty(constraints: Sequence[Constraint], check: SatCheck) -> str:
    core = _shrink_core(constraints, check, lambda verdict: verdict is False)
    what = "satisfies" if len(core) == 1 else "satisfies, all at once,"
    return f"The space is unsatisfiable: no config {what} {_labels(core)}."


def seemingly_empty(constraints: Sequence[Constraint], check: SatCheck, seconds: float) -> str:
    core = _shrink_core(constraints, check, lambda verdict: not verdict)
    return (
        f"The space looks unsatisfiable: a search of {seconds:.2g} s found no config that "
        f"satisfies {_labels(core)}. {_ADVICE}"
    )


def no_more_found(constraints: Sequence[Constraint], seconds: float) -> str:
    return (
        f"The space looks exhausted: a search of {seconds:.2g} s found no new config that "
        f"satisfies {_labels(constraints)}. {_ADVICE}"
    )


def _shrink_core(
    constraints: Sequence[Constraint], check: SatCheck, still_empty: Callable[[bool | None], bool]
) -> list[Constraint]:
    """Deletion-based minimisation: drop chunks that the conflict does not need, halves first."""
    deadline = time.monotonic() + _SECONDS
    core = list(constraints)
    chunks = [core[: len(core) // 2], core[len(core) // 2 :]]
    while chunks and time.monotonic() < deadline:
        chunk = chunks.pop()
        rest = [constraint for constraint in core if constraint not in chunk]
        if chunk and rest and still_empty(check(rest, _SECONDS_PER_CHECK)):
            core = rest
        elif len(chunk) > 1:
            chunks += [chunk[: len(chunk) // 2], chunk[len(chunk) // 2 :]]
    return core


def _labels(constraints: Sequence[Constraint]) -> str:
    labels = [constraint.label for constraint in constraints[:_MAX_NAMED]]
    if len(constraints) > _MAX_NAMED:
        labels.append(f"{len(constraints) - _MAX_NAMED} more")
    return " and ".join(labels)
