"""The XGBoost model that ranks unmeasured points."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.search.seams import Features


@contextlib.contextmanager
def _hidden(*packages: str) -> Iterator[None]:
    unloaded = [name for name in packages if name not in sys.modules]
    modules: dict[str, Any] = sys.modules
    modules.update(dict.fromkeys(unloaded))
    try:
        yield
    finally:
        for name in unloaded:
            del modules[name]


# XGBoost imports these if they are installed, which takes a second and gains us nothing.
with _hidden("sklearn", "pandas"):
    import xgboost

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
    """Learns the rank of each loss, which is free of the losses' scale and of their outliers."""

    def __init__(self, features: Features, losses: Sequence[float], seed: int) -> None:
        """Fit. A failure has an infinite loss, so that the model steers clear of failures too."""
        target = _ranks(np.array(losses)) - 0.5

        def squared_error(scores: NDArray[Any], _: Any) -> tuple[NDArray[Any], NDArray[Any]]:
            error = _per_point(scores, features) - target
            if features.owners is None:
                return error, np.ones_like(error)
            # Every row of a point moves at once, so each takes only its share of the step.
            return error[features.owners], np.bincount(features.owners)[features.owners]

        self._booster = xgboost.train(
            _PARAMETERS | {"seed": seed},
            xgboost.DMatrix(features.rows, nthread=1),
            _ROUNDS,
            obj=squared_error,
        )

    def predict(self, features: Features) -> NDArray[Any]:
        """A score for each point. Less is better."""
        return _per_point(self._booster.inplace_predict(features.rows), features)


def _per_point(scores: NDArray[Any], features: Features) -> NDArray[Any]:
    return scores if features.owners is None else np.bincount(features.owners, weights=scores)


def _ranks(losses: NDArray[Any]) -> NDArray[Any]:
    """From 0 to 1. Equal losses share a rank."""
    ordered = np.sort(losses)
    both_ends = ordered.searchsorted(losses, "left") + ordered.searchsorted(losses, "right")
    return both_ends / (2 * len(losses))
