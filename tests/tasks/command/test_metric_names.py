"""Which metrics a pattern gives, and which of them is the cost."""

import sys

import aiotune as at

NAMED, UNNAMED = r"(?P<size>\d+) (?P<ms>\d+)", r"(\d+) (?P<ms>\d+)"
CASES = {
    "first": (NAMED, {}, 3, {"size": 3, "ms": 7}),
    "second": (NAMED, {"objective": "ms"}, 7, {"size": 3, "ms": 7}),
    "unnamed": (UNNAMED, {}, 3, {"cost": 3, "ms": 7}),
    "unnamed and unused": (UNNAMED, {"objective": "ms"}, 7, {"ms": 7}),
    "read": (UNNAMED, {"objective": "cost * ms"}, 21, {"cost": 3, "ms": 7}),
    "group": (r"(?P<size>\d+) (?P<cost>\d+)", {"objective": "cost"}, 7, {"size": 3, "cost": 7}),
    "own": (NAMED, {"metrics": {"cost": "size + ms"}}, 10, {"size": 3, "ms": 7, "cost": 10}),
}


async def test_there_is_a_metric_called_cost_only_if_the_user_made_or_uses_it():
    run = [sys.executable, "-S", "-c", "print({x}, 7)"]
    tasks = [
        at.Command(run, space={"x": [3]}, metric=pattern, noisy=False, name=name, **options)
        for name, (pattern, options, _, _) in CASES.items()
    ]
    for name, result in (await at.tune(tasks, strategy="grid")).items():
        del result.metrics["time"]
        assert (result.cost, result.metrics) == CASES[name][2:], name
