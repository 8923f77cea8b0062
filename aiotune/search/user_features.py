"""The columns that a user's own function adds for the models."""

import functools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, show
from aiotune.search.knob_rules import KnobPoint

_REMEMBERED = 2**14
_LARGEST = 1e30


class UserFeatures:
    """Calls the function on valid configs only, and holds it to the shape of its first answer."""

    def __init__(
        self, function: Callable[[Config], Any], to_config: Callable[[KnobPoint], Config]
    ) -> None:
        self._function = function
        self._to_config = to_config
        self._keys: list[Any] | None = None
        self._row = functools.lru_cache(maxsize=_REMEMBERED)(self._call)

    def rows(self, points: Sequence[KnobPoint]) -> NDArray[np.float32]:
        rows = np.array([self._row(point) for point in points], np.float32)
        return rows.reshape(len(points), len(self._keys or ()))

    def _call(self, point: KnobPoint) -> list[float]:
        try:
            return self._checked(self._function(self._to_config(point)))
        except Exception as error:
            raise InputError(
                f"The features function failed at {show(self._to_config(point))}: "
                f"{type(error).__name__}: {error}"
            ) from error

    def _checked(self, answer: Any) -> list[float]:
        if isinstance(answer, str | bytes | Set) or not isinstance(answer, Iterable):
            raise TypeError(f"it returned {answer!r:.80}, not a list or a dict of numbers")
        named = dict(answer if isinstance(answer, Mapping) else enumerate(answer))
        if self._keys is None:
            self._keys = list(named)
        if named.keys() != set(self._keys):
            raise ValueError(
                f"it returned the features {list(named)}, but {self._keys} for another config"
            )
        for key, value in named.items():
            if not _is_number(value) or not abs(value) < math.inf:
                raise ValueError(f"feature {key!r} is {value!r:.80}, not a finite number")
        return [float(max(-_LARGEST, min(named[key], _LARGEST))) for key in self._keys]


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_)
