"""The strategies, by the names that users give."""

from collections.abc import Callable
from random import Random

from aiotune.search.guided import GuidedSearch
from aiotune.search.ordered import GridSearch, RandomSearch
from aiotune.search.seams import SearchSpace, Strategy

STRATEGIES: dict[str, Callable[[SearchSpace, Random], Strategy]] = {
    "xgb": GuidedSearch,
    "random": RandomSearch,
    "grid": GridSearch,
}
