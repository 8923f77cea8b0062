"""Other tuners' searches, with their default settings, in forms that the benchmarks can drive."""

import contextlib
import math
import queue
import random
import threading

import numpy as np


class Spent(Exception):
    pass


def grey_wolf(knobs, restrictions, cost, trials, seed):
    """Kernel Tuner's best strategy, until it has asked `cost` about so many distinct configs."""
    from kernel_tuner.searchspace import Searchspace
    from kernel_tuner.strategies import gen_adaptive_tabu_greywolf as wolf

    seen = {}

    def evaluate(point, *_, **__):
        if (point := tuple(point)) not in seen:
            if len(seen) == trials:
                raise Spent
            seen[point] = cost(dict(zip(knobs, point, strict=True)))
        return 1e20 if seen[point] is None else seen[point] * 1e3  # Its temperature is in ms.

    random.seed(seed)
    np.random.seed(seed)
    # A new one each time, since its cache of neighbours would carry good points from run to run.
    space = Searchspace(
        {name: list(values) for name, values in knobs.items()}, restrictions, math.inf
    )
    settings = [default for _, default in wolf._options.values()]
    with contextlib.suppress(Spent):
        wolf.AdaptiveTabuGreyWolf(space, evaluate, *settings, False).run()
    return list(seen.values())


class GreyWolf:
    """The same as an ask/tell strategy. It has one config under way at a time."""

    def __init__(self, knobs, restrictions, trials, seed):
        self._asked, self._told = queue.Queue(), queue.Queue()
        self._waiting = False

        def cost(config):
            self._asked.put([config])
            return self._told.get()

        def search():
            try:
                grey_wolf(knobs, restrictions, cost, trials, seed)
            finally:
                self._asked.put([])

        threading.Thread(target=search, daemon=True).start()

    def ask(self, n):
        if self._waiting:
            return []
        self._waiting = True
        return self._asked.get()

    def tell(self, trials):
        self._waiting = False
        self._told.put(trials[0].cost)


class Tpe:
    """Optuna's default sampler. It is told that a failure, or an invalid config, costs infinity."""

    def __init__(self, knobs, seed):
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._knobs = knobs
        self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
        self._open = []

    def ask(self, n):
        trial = self._study.ask()
        config = {
            name: values[trial.suggest_int(name, 0, len(values) - 1)]
            for name, values in self._knobs.items()
        }
        self._open.append((config, trial))
        return [config]

    def tell(self, trials):
        for told in trials:
            at = [config for config, _ in self._open].index(told.config)
            self._study.tell(self._open.pop(at)[1], told.cost or math.inf)
