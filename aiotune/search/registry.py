"""The strategies, by the names that users give."""

from collections.abc import Callable
from random import Random

from aiotune.search.protocols import SearchSpace, SearchStrategy, WarmStart
from aiotune.search.strategies.annealing import AnnealingSearch
from aiotune.search.strategies.bayesian import BayesianSearch
from aiotune.search.strategies.descent import DescentSearch
from aiotune.search.strategies.genetic import GeneticSearch
from aiotune.search.strategies.random_grid import GridSearch, RandomSearch

STRATEGIES: dict[str, Callable[[SearchSpace, Random, WarmStart], SearchStrategy]] = {
    "xgb": BayesianSearch,
    "random": RandomSearch,
    "grid": GridSearch,
    "ga": GeneticSearch,
    "sa": AnnealingSearch,
    "descent": DescentSearch,
}
