"""Holds a compiled model against ONNX Runtime, or else against its plain, unscheduled form."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.errors import AiotuneError
from aiotune.models.runtime.inputs import in_order, make_model_inputs
from aiotune.models.types import REAL_INPUTS_HINT, Tensor

_TOLERANCE = {"float16": 2e-2, "other": 1e-3}
_INTEGERS_THAT_MAY_DIFFER = 0.01  # An argmax between near equals may go either way.


Run = Callable[[dict[str, NDArray[Any]]], Sequence[NDArray[Any]]]


class Witness:
    """Inputs that suit a model, and what something other than our code makes of them."""

    def __init__(
        self,
        name: str,
        run: Run,
        tensors: Sequence[Tensor],
        index_bound: int | None,
        given: Mapping[str, Any] | None,
    ) -> None:
        self.name, wanted = name, {one.name: one for one in tensors}
        for positive in (False, True):
            made = given or make_model_inputs(tensors, index_bound, positive=positive)
            self.inputs = in_order(wanted, made)
            self._expected = run(dict(zip(wanted, self.inputs, strict=True)))
            if given or all(np.isfinite(output).all() for output in self._expected):
                break

    def distance(self, outputs: Sequence[NDArray[Any]], hint: str) -> float | None:
        """Relative to the largest value. None if there is nothing finite to compare."""
        if not any(np.isfinite(output).any() for output in self._expected):
            return None
        worst = 0.0
        for at, (got, wanted) in enumerate(zip(outputs, self._expected, strict=True)):
            distance, limit = _distance(got, wanted)
            if not distance <= limit:
                how = f"by {distance:.2g} of its largest value, above the limit of {limit:g}"
                if got.shape != wanted.shape:
                    how = f"in shape: {list(got.shape)}, not {list(wanted.shape)}"
                raise AiotuneError(
                    f"output {at} differs from that of {self.name} {how}. No library was written. "
                    f"{REAL_INPUTS_HINT}{hint} --no-check (check=False) writes it all the same."
                )
            worst = max(worst, distance)
        return worst


def _distance(got: NDArray[Any], wanted: NDArray[Any]) -> tuple[float, float]:
    """And its limit."""
    if got.shape != wanted.shape:
        return math.inf, 0.0
    differs = (got != wanted) & ~((got != got) & (wanted != wanted))
    if wanted.dtype.kind != "f" or not differs.any():
        return float(differs.sum() / max(differs.size, 1)), _INTEGERS_THAT_MAY_DIFFER
    largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-30))
    distance = float(np.abs(got[differs].astype(float) - wanted[differs]).max()) / largest
    return distance, _TOLERANCE.get(wanted.dtype.name, _TOLERANCE["other"])
