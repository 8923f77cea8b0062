"""The strategies, by the names that users give."""

from random import Random
from typing import Protocol

from aiotune.search.annealing import AnnealingSearch
from aiotune.search.descent import DescentSearch
from aiotune.search.genetic import GeneticSearch
from aiotune.search.guided import GuidedSearch
from aiotune.search.ordered import GridSearch, RandomSearch
from aiotune.search.seams import Hints, SearchSpace, Strategy


class StrategyFactory(Protocol):
    def __call__(self, space: SearchSpace, rng: Random, hints: Hints = ()) -> Strategy: ...


STRATEGIES: dict[str, StrategyFactory] = {
    "xgb": GuidedSearch,
    "random": RandomSearch,
    "grid": GridSearch,
    "ga": GeneticSearch,
    "sa": AnnealingSearch,
    "descent": DescentSearch,
}
