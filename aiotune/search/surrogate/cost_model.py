"""The XGBoost model that ranks unmeasured points."""

from collections.abc import Callable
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
_MULTI_TASK_PARAMETERS = {"rounds": 40, "eta": 0.2, "min_child_weight": 1}
_OFFSET_SHRINKAGE = 1.0  # Pseudo-observations that draw each task's offset towards 0.


class CostModel:
    def __init__(
        self,
        rows: NDArray[Any],
        target: NDArray[Any],
        seed: int,
        weights: NDArray[Any] | None = None,
        gradient: Callable[[NDArray[Any]], NDArray[Any]] | None = None,
        **parameters: Any,
    ) -> None:
        """Fit a target that is centred on zero.

        `gradient` maps the errors of the trees so far to those that the next should correct.
        """
        data = xgboost.DMatrix(rows, target, weight=weights, nthread=1)
        rounds = parameters.pop("rounds", _ROUNDS)
        hessian = np.ones(len(target)) if weights is None else weights

        def objective(predicted: NDArray[Any], _: Any) -> tuple[NDArray[Any], NDArray[Any]]:
            assert gradient is not None
            return hessian * gradient(predicted - target), hessian

        parameters = _PARAMETERS | parameters | {"seed": seed}
        self._booster = xgboost.train(parameters, data, rounds, obj=objective if gradient else None)

    def predict(self, rows: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self._booster.inplace_predict(rows, validate_features=False))


class MultiTaskTrees(CostModel):
    """Trees over the results of several tasks, such as layers or the workloads of a kernel.

    Only the order within a task matters. So each task has an offset (a random effect), which is
    estimated anew before each tree, and which predictions leave out.
    """

    def __init__(
        self,
        tasks: NDArray[Any],
        rows: NDArray[Any],
        target: NDArray[Any],
        seed: int,
        weights: NDArray[Any] | None = None,
    ) -> None:
        shares = np.ones(len(target)) if weights is None else weights
        totals = np.bincount(tasks, shares) + _OFFSET_SHRINKAGE

        def less_offsets(errors: NDArray[Any]) -> NDArray[Any]:
            return np.asarray(errors - (np.bincount(tasks, shares * errors) / totals)[tasks])

        centred = target - np.average(target, weights=shares)
        super().__init__(rows, centred, seed, weights, less_offsets, **_MULTI_TASK_PARAMETERS)
