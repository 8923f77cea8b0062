"""The search worker's object: a strategy for each task of one run, or for each group of them."""

from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import TYPE_CHECKING, Any

from aiotune.core.jsonvalue import Config
from aiotune.search.knob_space import KnobSpace
from aiotune.search.protocols import (
    MultiTaskSpace,
    Outcome,
    SearchSpace,
    SearchStrategy,
    TradeOffStrategy,
)
from aiotune.search.registry import STRATEGIES, trade_off_search
from aiotune.search.warm_start import HintedConfigs, adapt_hints

if TYPE_CHECKING:
    from aiotune.search.joint.search import JointSearch
    from aiotune.search.strategies.evolutionary import SharedModel


class SearchWorker:
    """Translates the host's configs to the strategies' points. The host can rebuild its state."""

    def __init__(self, spaces: Mapping[str, Callable[[], SearchSpace]], seed: int) -> None:
        self._spaces = spaces
        self._seed = seed
        self._shared: dict[type, SharedModel] = {}  # Each kind of space has its own features.
        self._searches: dict[str, tuple[SearchSpace, SearchStrategy]] = {}
        self._groups: dict[str, JointSearch] = {}

    def start(
        self,
        task: str,
        strategy: str,
        pending: Sequence[Config],
        hints: HintedConfigs = (),
        trade_offs: bool = False,
    ) -> None:
        """Begin a task's search afresh. `pending` are being measured, and have no result yet.

        `trade_offs` tells that the task has several objectives, or limits.
        """
        space = self._spaces[task]()
        warm_start = adapt_hints(space, hints, Random(f"{self._seed} hints"))
        search: SearchStrategy
        if strategy == "xgb" and isinstance(space, MultiTaskSpace):
            # Brings in NumPy.
            from aiotune.search.strategies.evolutionary import EvolutionarySearch, SharedModel

            if type(space) not in self._shared:
                self._shared[type(space)] = SharedModel(self._seed)
            shared = self._shared[type(space)]
            search = EvolutionarySearch(space, Random(f"{self._seed} {task}"), shared, warm_start)
        elif trade_offs and isinstance(space, KnobSpace):
            search = trade_off_search(strategy, space, Random(self._seed), warm_start)
        else:
            search = STRATEGIES[strategy](space, Random(self._seed), warm_start)
        search.exclude([point for point in map(space.to_point, pending) if point is not None])
        self._searches[task] = space, search

    def exchange(self, task: str, results: Sequence[Sequence[Any]], wanted: int) -> list[Config]:
        """Tell some results, then ask for `wanted` more configs.

        A result is a config, and the arguments of `Outcome.of`.
        """
        space, search = self._searches[task]
        placed = [(space.to_point(config), Outcome.of(*rest)) for config, *rest in results]
        outcomes = [(point, outcome) for point, outcome in placed if point is not None]
        if isinstance(search, TradeOffStrategy):
            search.tell_outcomes(outcomes)
        else:
            search.tell([(point, outcome.loss) for point, outcome in outcomes])
        return [space.to_config(point) for point in search.ask(wanted)]

    def start_group(self, name: str, members: Sequence[Mapping[str, Any]]) -> None:
        """Begin the joint search of a group afresh.

        Each member has the `id` of its space, and its `workload`, `weight`, `pending` and `hints`.
        One whose `id` is None is not tuned, and has its recorded trials as `hints[0]`.
        """
        from aiotune.search.joint.search import JointSearch  # Brings in NumPy.

        self._groups[name] = JointSearch(members, self._spaces, self._seed)

    def exchange_group(
        self,
        name: str,
        results: Sequence[tuple[int, Config, float | None, float | None]],
        closed: Sequence[int],
        wanted: int,
        progress: float | None,
    ) -> list[tuple[int, Config]]:
        """Tell some results, then ask for `wanted` more pairs of a member's index and a config.

        A result has an index, a config, its loss, and its seconds if seconds are the budget.
        `closed` are members that want no more trials. `progress` is the share of the budget spent.
        """
        search = self._groups[name]
        for result in results:
            search.tell(*result)
        search.close(closed)
        return search.ask(wanted, progress or 0.0)
