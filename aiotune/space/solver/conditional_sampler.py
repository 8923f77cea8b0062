"""Guessing that follows the conditions, where blind guessing seldom gets every None right."""

from collections.abc import Mapping, Sequence
from random import Random

from aiotune.space.constraint import Activation, Constraint
from aiotune.space.knobs import Conditional, Knob

_TRIES = 40


class BranchGuesser:
    """Picks the knobs that conditions read, then tries the others within that branch.

    It stays in the branch, or one whose valid points are rare would never be drawn.
    """

    def __init__(self, knobs: Mapping[str, Knob], constraints: Sequence[Constraint]) -> None:
        self._knobs = knobs
        self._activations = [one for one in constraints if isinstance(one, Activation)]
        self._parents = {name for one in self._activations for name in one.parents}
        self._others = [one for one in constraints if not isinstance(one, Activation)]

    def guess(self, rng: Random) -> dict[str, int] | None:
        if not self._activations:
            return None
        positions = {name: self._active_position(name, rng) for name in self._knobs}
        values = {name: knob.value(positions[name]) for name, knob in self._knobs.items()}
        free = [name for name in self._knobs if name not in self._parents]
        for activation in self._activations:
            if not activation.holds(values):
                positions[activation.knob], values[activation.knob] = 0, None
                free = [name for name in free if name != activation.knob]
        for _ in range(_TRIES):
            if all(constraint.holds(values) for constraint in self._others):
                return positions
            for name in free:
                positions[name] = self._active_position(name, rng)
                values[name] = self._knobs[name].value(positions[name])
        return None

    def _active_position(self, name: str, rng: Random) -> int:
        knob = self._knobs[name]
        return rng.randrange(isinstance(knob, Conditional), knob.size)
