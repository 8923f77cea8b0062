"""The strategies, by the names that users give."""

from random import Random
from typing import Protocol

from aiotune.search.protocols import SearchSpace, SearchStrategy, WarmStart
from aiotune.search.strategies.annealing import AnnealingSearch
from aiotune.search.strategies.bayesian import BayesianSearch
from aiotune.search.strategies.descent import DescentSearch
from aiotune.search.strategies.genetic import GeneticSearch
from aiotune.search.strategies.random_grid import GridSearch, RandomSearch


class StrategyFactory(Protocol):
    def __call__(
        self, space: SearchSpace, rng: Random, hints: WarmStart = ()
    ) -> SearchStrategy: ...


STRATEGIES: dict[str, StrategyFactory] = {
    "xgb": BayesianSearch,
    "random": RandomSearch,
    "grid": GridSearch,
    "ga": GeneticSearch,
    "sa": AnnealingSearch,
    "descent": DescentSearch,
}
