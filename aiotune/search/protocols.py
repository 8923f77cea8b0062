"""What a strategy needs of a space, and what the engine needs of a strategy."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from aiotune.core.jsonvalue import Config

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Point = Hashable
"""A space's own compact form of a config. Strategies only compare and store points."""


@dataclass(frozen=True)
class GPFeatures:
    """Where each point lies, such that points close together should have like losses."""

    places: "NDArray[np.float32]"
    axes: "NDArray[np.intp]"
    """The axis of each column of `places`. The columns of one axis share a weight."""
    weights: "NDArray[np.float64]"
    """A first guess at how much each axis matters."""
    pow2_count: "NDArray[np.float32]"
    """How many of each point's values are powers of two, less the usual count."""
    unscaled: "NDArray[np.float32]"
    """Further columns, whose range is not known beforehand."""


@dataclass(frozen=True)
class Features:
    """What the cost model sees: a row for each point."""

    rows: "NDArray[np.float32]"
    prior: "NDArray[np.float32] | None" = None
    """A guess at the log2 of each point's speed, which the model corrects."""
    geometry: GPFeatures | None = None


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
        """None if the config is not of this space."""


@runtime_checkable
class MultiTaskSpace(SearchSpace, Protocol):
    """A space whose features mean the same in every task, so that one model can serve them all.

    Proving one of its points valid is slow. So the search breeds drafts, and settles only those
    that it wants.
    """

    @property
    def work(self) -> float:
        """The size of the job. Work over seconds is a speed that tasks can compare."""

    @property
    def initial_points(self) -> Sequence[Point]:
        """Points to try before any other, such as each algorithm's likeliest."""

    def draft(self, n: int, rng: Random) -> Sequence[Point]: ...

    def mutate_unchecked(self, parents: Sequence[Any], n: int, rng: Random) -> Sequence[Point]: ...

    def settle(self, draft: Any) -> Point | None:
        """The valid point that a draft stands for, if any. Drafts of one program give one point."""


Observation = tuple[Point, float | None]
"""A point and its loss, where less is better and None is a failure."""

WarmStart = Sequence[Sequence[Observation]]
"""Outcomes of like tasks, the most alike first. They guide a search, but are not its results."""


class SearchStrategy(Protocol):
    def ask(self, n: int) -> list[Point]:
        """Up to `n` points never asked for or told. Fewer only when the space has no more."""

    def tell(self, outcomes: Sequence[Observation]) -> None:
        """Take results in any order, also for points that this strategy did not propose."""

    def exclude(self, points: Sequence[Point]) -> None:
        """Never propose these: someone is measuring them."""
