"""The strategies, by the names that users give."""

from collections.abc import Callable
from random import Random

from aiotune.search.knob_space import KnobSpace
from aiotune.search.protocols import SearchSpace, SearchStrategy, WarmStart
from aiotune.search.strategies.annealing import AnnealingSearch
from aiotune.search.strategies.base import BaseStrategy
from aiotune.search.strategies.bayesian import BayesianSearch
from aiotune.search.strategies.descent import DescentSearch
from aiotune.search.strategies.gaussian import GaussianSearch
from aiotune.search.strategies.genetic import GeneticSearch
from aiotune.search.strategies.limited import LimitedSearch
from aiotune.search.strategies.random_grid import GridSearch, RandomSearch
from aiotune.search.strategies.scalarised import ScalarisedSearch


def guided_search(space: SearchSpace, rng: Random, hints: WarmStart = ()) -> BaseStrategy:
    """The form of `xgb` that suits a space, for one objective and no limit."""
    if isinstance(space, KnobSpace) and space.continuous:
        return GaussianSearch(space, rng, hints)
    return BayesianSearch(space, rng, hints)


STRATEGIES: dict[str, Callable[[SearchSpace, Random, WarmStart], SearchStrategy]] = {
    "xgb": guided_search,
    "random": RandomSearch,
    "grid": GridSearch,
    "ga": GeneticSearch,
    "sa": AnnealingSearch,
    "descent": DescentSearch,
}


def trade_off_search(
    strategy: str, space: KnobSpace, rng: Random, hints: WarmStart = ()
) -> SearchStrategy:
    """The form of a strategy for a task with several objectives or with limits."""
    if strategy == "xgb":
        return (GaussianSearch if space.continuous else LimitedSearch)(space, rng, hints)
    make = STRATEGIES[strategy]
    if strategy in ("random", "grid"):
        return make(space, rng, hints)
    return ScalarisedSearch(make, space, rng, hints)
