"""All the ways there are to compute one layer."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.jsonvalue import Config
from aiotune.models.layers.layer import Layer
from aiotune.models.templates.algorithm import Algorithm
from aiotune.models.templates.batched import Batched
from aiotune.models.templates.concat import Concat
from aiotune.models.templates.dense import Dense
from aiotune.models.templates.depthwise import Depthwise
from aiotune.models.templates.direct import Direct, Stem
from aiotune.models.templates.own import OwnAlgorithm
from aiotune.models.templates.pooling import AveragePool, Columnwise, MaxPool
from aiotune.models.templates.rows import Rows
from aiotune.models.templates.template import Template
from aiotune.models.templates.winograd import Winograd2, Winograd4
from aiotune.models.types import Cpu

_WINOGRAD: list[type[Algorithm]] = [Winograd2, Winograd4]
_EXACT: list[type[Algorithm]] = [Direct, Stem, Depthwise, Dense, Batched]
_EXACT += [MaxPool, AveragePool, Columnwise, Rows, Concat]

BUILT_IN = frozenset(kind.name for kind in _EXACT + _WINOGRAD)
WINOGRAD = frozenset(kind.name for kind in _WINOGRAD)


@dataclass(frozen=True)
class Catalogue:
    """A config is an `algorithm`'s name, and that one's knobs."""

    layer: Layer
    cpu: Cpu
    winograd: bool = True
    own: Sequence[Template] = ()

    @functools.cached_property
    def algorithms(self) -> dict[str, Algorithm | OwnAlgorithm]:
        kinds = _EXACT + _WINOGRAD * self.winograd
        found: list[Algorithm | OwnAlgorithm] = [
            kind(self.layer, self.cpu) for kind in kinds if kind.fits(self.layer)
        ]
        own = (OwnAlgorithm.of(template, self.layer, self.cpu) for template in self.own)
        return {one.name: one for one in [*found, *filter(None, own)]}

    def estimates(self) -> list[tuple[float | None, Config]]:
        """Every config, with its cycles. Nothing is known of a user's."""
        return [
            (one.cycles(config), {"algorithm": name} | config)
            for name, one in self.algorithms.items()
            for config in one.configs()
        ]

    def default(self) -> Config:
        known = [(cycles, config) for cycles, config in self.estimates() if cycles is not None]
        return min(known, key=lambda pair: pair[0])[1]

    def packing(self, config: Config) -> object:
        return config["algorithm"], self.algorithms[config["algorithm"]].packing(config)

    def pack(self, config: Config, weights: NDArray[Any]) -> NDArray[np.float32]:
        packed = self.algorithms[config["algorithm"]].pack(config, weights)
        return np.ascontiguousarray(packed, np.float32)
