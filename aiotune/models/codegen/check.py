"""Holds a compiled model against the same model with no rewriting and no schedules."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.errors import AiotuneError
from aiotune.models.facts import REAL_INPUTS_HINT, Tensor
from aiotune.models.inputs import in_order, make_model_inputs
from aiotune.models.runtime import Machine

_TOLERANCE = {"float16": 2e-2, "other": 1e-3}
_INTEGERS_THAT_MAY_DIFFER = 0.01  # An argmax between near equals may go either way.


class Witness:
    """Inputs that suit a model, and what its plain form makes of them."""

    def __init__(
        self,
        plain: Machine,
        tensors: Sequence[Tensor],
        index_bound: int | None,
        given: Mapping[str, Any] | None,
    ) -> None:
        for positive in (False, True):
            made = given or make_model_inputs(tensors, index_bound, positive=positive)
            self.inputs = in_order({one.name: one for one in tensors}, made)
            self._expected = plain.run(self.inputs, 1)
            if given or all(np.isfinite(output).all() for output in self._expected):
                break

    def distance(self, outputs: Sequence[NDArray[Any]], hint: str) -> float | None:
        """Relative to the largest value. None if there is nothing finite to compare."""
        if not any(np.isfinite(output).any() for output in self._expected):
            return None
        pairs = enumerate(zip(outputs, self._expected, strict=True))
        return max(_distance(at, got, wanted, hint) for at, (got, wanted) in pairs)


def _distance(at: int, got: NDArray[Any], wanted: NDArray[Any], hint: str) -> float:
    differs = (got != wanted) & ~((got != got) & (wanted != wanted))
    if not differs.any():
        return 0.0
    distance, limit = float(differs.mean()), _INTEGERS_THAT_MAY_DIFFER
    if wanted.dtype.kind == "f":
        largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-30))
        distance = float(np.abs(got[differs].astype(float) - wanted[differs]).max()) / largest
        limit = _TOLERANCE.get(wanted.dtype.name, _TOLERANCE["other"])
    if not distance <= limit:
        raise AiotuneError(
            f"output {at} differs from the untuned model's by {distance:.2g} of its largest value, "
            f"above the limit of {limit:g}. No library was written. {REAL_INPUTS_HINT}{hint}"
        )
    return distance
