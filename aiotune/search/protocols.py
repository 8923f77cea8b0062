"""What a strategy needs of a space, and what the engine needs of a strategy."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from aiotune.core.jsonvalue import Config

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Point = Hashable
"""A space's own compact form of a config. Strategies only compare and store it. It may be 0."""


@dataclass(frozen=True)
class GPFeatures:
    """What the Gaussian process sees. Points that lie close together should have similar losses."""

    coordinates: "NDArray[np.float32]"
    axes: "NDArray[np.intp]"  # The axis of each coordinate. Those of one axis share a weight.
    weights: "NDArray[np.float64]"  # The prior ARD weight of each axis.
    pow2_count: "NDArray[np.float32]"  # How many of a point's values are powers of two, centred.
    unscaled: "NDArray[np.float32]"  # Further columns, whose range is not known beforehand.


@dataclass(frozen=True)
class Features:
    """What the models see of some points. `rows` has a row for each, for the trees."""

    rows: "NDArray[np.float32]"
    prior: "NDArray[np.float32] | None" = None
    """An analytic estimate of the log2 of each point's speed, which the model corrects."""
    gp: GPFeatures | None = None


class SearchSpace(Protocol):
    """A space as the search sees it: batched, and with valid points only.

    Nothing here assumes knobs, so a space of generated schedules fits as well.
    """

    def sample(self, n: int, rng: Random) -> Sequence[Point]:
        """Up to `n` random points, which may repeat."""

    def mutate(self, parents: Sequence[Any], rng: Random) -> Sequence[Point]:
        """Points a small step from any of `parents`."""

    def features(self, points: Sequence[Any]) -> Features: ...

    def walk(self) -> Iterator[Point]:
        """Every point once, lazily. A space that cannot be walked yields nothing."""

    def to_config(self, point: Any) -> Config: ...

    def to_point(self, config: Config) -> Point | None:
        """The config's point, or None if the config is not in this space."""


@runtime_checkable
class MultiTaskSpace(SearchSpace, Protocol):
    """A space whose features mean the same in every task, so that one model can serve them all.

    Validating one of its points is slow. So the search evolves unchecked points, and validates
    only those that it wants.
    """

    @property
    def work(self) -> float:
        """The task's operation count. Work over seconds is a speed that compares across tasks."""

    @property
    def initial_points(self) -> Sequence[Point]:
        """Points to try before any other, such as each algorithm's best estimate."""

    def sample_unchecked(self, n: int, rng: Random) -> Sequence[Point]: ...

    def mutate_unchecked(self, parents: Sequence[Any], n: int, rng: Random) -> Sequence[Point]: ...

    def validate(self, unchecked: Any) -> Point | None:
        """The valid point that this stands for, if any. Equal programs give equal points."""


Observation = tuple[Point, float | None]
"""A point and its loss, where less is better and None is a failure."""


@dataclass(frozen=True)
class Outcome:
    """All that a trial tells the search. What is not known is empty."""

    losses: tuple[float, ...]  # One for each objective. A trial over a limit may have them too.
    excesses: tuple[float, ...]  # One for each limit, which is broken where it is above zero.

    @staticmethod
    def of(loss: float | Sequence[float] | None, excesses: Sequence[float] = ()) -> "Outcome":
        losses = () if loss is None else loss if isinstance(loss, Sequence) else (loss,)
        if not all(map(math.isfinite, excesses)):
            return Outcome(Outcome.of(loss).losses if max(excesses) <= 0 else (), ())
        return Outcome(tuple(losses) if all(map(math.isfinite, losses)) else (), tuple(excesses))

    @property
    def is_over_limit(self) -> bool:
        return max(self.excesses, default=0) > 0

    @property
    def loss(self) -> float | None:
        """The first objective's, or None if the trial failed or broke a limit."""
        return self.losses[0] if self.losses and not self.is_over_limit else None


WarmStart = Sequence[Sequence[Observation]]
"""Hints: each similar task's observations, nearest first. They are never taken as results."""


class SearchStrategy(Protocol):
    def ask(self, n: int) -> list[Point]:
        """Up to `n` points never asked for or told. Fewer only when the space has no more."""

    def tell(self, observations: Sequence[Observation]) -> None:
        """Take results in any order, also for points that this strategy did not propose."""

    def exclude(self, points: Sequence[Point]) -> None:
        """Never propose these: they are being measured already."""


@runtime_checkable
class TradeOffStrategy(SearchStrategy, Protocol):
    """A strategy that can use more of a trial than one loss."""

    def tell_outcomes(self, outcomes: Sequence[tuple[Point, Outcome]]) -> None: ...
