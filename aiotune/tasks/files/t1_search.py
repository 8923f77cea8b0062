"""Reads a T1 file's `Search` and `Budget`."""

import math
from random import Random
from typing import Any

from aiotune.engine.options import Options
from aiotune.space.space import Space
from aiotune.tasks.files.located_value import Entry, Table

_STRATEGIES = {
    "brute_force": "grid",
    "deterministic": "grid",
    "random": "random",
    "random_sample": "random",
    "genetic_algorithm": "ga",
    "simulated_annealing": "sa",
}
_BUDGETS = {
    "ConfigurationCount": "trials",
    "ConfigurationFraction": "fraction",
    "TuningDuration": "seconds",
}
_ATTRIBUTES = {"max_fevals": "trials", "time_limit": "seconds"}
_COUNTED, _DRAWN = 20_000, 2000


def read_search(top: Table, space: Space, notes: list[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    budgets: list[tuple[str, Entry]] = []
    if "Search" in top:
        search = top["Search"].table(["Name", "Attributes"], more=True)
        if (name := search["Name"].text()).lower() in _STRATEGIES:
            options["strategy"] = _STRATEGIES[name.lower()]
        else:
            notes.append(f"There is no strategy like {name!r}. So the default one is used.")
        for keys in (one.table() for one in search.items_of("Attributes")):
            if keys["Name"].text() in _ATTRIBUTES:
                budgets.append((_ATTRIBUTES[keys["Name"].text()], keys["Value"]))
    for one in top.items_of("Budget"):
        keys = one.table(["Type", "BudgetValue"], more=True)
        budgets.append((_BUDGETS[keys["Type"].choice(_BUDGETS)], keys["BudgetValue"]))
    valid = 0
    for kind, entry in budgets:
        amount = entry.count({}) if kind == "trials" else entry.number({})
        with entry.blame():
            if kind == "fraction":
                if not 0 < amount <= 1:
                    raise entry.wrong("above 0 and at most 1")
                valid = valid or _valid_configs(space)
                kind, amount = "trials", max(1, math.ceil(round(amount * valid, 6)))
            options[kind] = min(amount, options.get(kind, amount))
            Options(**options)
    return options


def _valid_configs(space: Space) -> int:
    """In a large space, an estimate."""
    if not space.constraints:
        return space.size
    if space.size <= _COUNTED:
        return sum(1 for _ in space)
    rng, knobs = Random(0), space.knobs.items()
    draws = ({name: one[rng.randrange(one.size)] for name, one in knobs} for _ in range(_DRAWN))
    return space.size * max(1, sum(draw in space for draw in draws)) // _DRAWN
