"""The XGBoost model that ranks unmeasured points."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.imports import hide_packages

# XGBoost imports these if they are installed, which takes a second and gains us nothing.
with hide_packages("sklearn", "pandas"):
    import xgboost

# The rounds and the first five parameters come from a study of trees alone on the recorded GPU
# spaces. Depth 5 seemed better than 3, and neither an ensemble nor a failure classifier helped.
_ROUNDS = 20
_PARAMETERS = {
    "max_depth": 5,
    "eta": 0.35,
    "subsample": 0.8,
    "colsample_bylevel": 0.6,
    "min_child_weight": 0,
    "max_bin": 64,
    "base_score": 0,
    "nthread": 1,  # Beside busy compilers, two threads fit four times slower than one.
    "verbosity": 0,
}


class CostModel:
    def __init__(
        self,
        rows: NDArray[Any],
        target: NDArray[Any],
        seed: int,
        weights: NDArray[Any] | None = None,
        **parameters: Any,
    ) -> None:
        """Fit a target that is centred on zero."""
        data = xgboost.DMatrix(rows, target, weight=weights, nthread=1)
        rounds = parameters.pop("rounds", _ROUNDS)
        self._booster = xgboost.train(_PARAMETERS | parameters | {"seed": seed}, data, rounds)

    def predict(self, rows: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self._booster.inplace_predict(rows, validate_features=False))
