"""Which trials are raced, and how long that would take."""

import heapq
from collections.abc import Iterator
from itertools import chain

from aiotune.engine.ledger import Ledger
from aiotune.race.race import LEAST_ROUNDS, MAX_FINALISTS, MAX_SAMPLES
from aiotune.runners.runner import Runner
from aiotune.trial import Trial

_SLOWEST_FINALIST = 2.2
"""In times the best. One hiccup in a short series can double a good config's cost."""
_SAMPLES_PER_FINALIST = 10


def choose(ledger: Ledger, runner: Runner, seconds: float) -> list[Trial]:
    """As many as `seconds` can do justice to, with the default last. None if it is too short."""
    ranked = list(_ranked(ledger))
    for count in range(len(ranked), 0, -1):
        entrants = _with_default(ledger, ranked[:count])
        each = _SAMPLES_PER_FINALIST if count > 2 else LEAST_ROUNDS + 1
        sampling = each * sum(map(ledger.sample_seconds, ranked[:count]))
        sampling += (LEAST_ROUNDS + 1) * sum(map(ledger.sample_seconds, entrants[count:]))
        start = runner.seconds_to_start(ledger.plan, [one.config for one in entrants])
        if start + sampling <= seconds and count >= min(len(ranked), 2):
            return entrants
    return []


def seconds_needed(ledger: Ledger, runner: Runner) -> tuple[float, float]:
    """For the smallest race that says anything, and for the largest."""
    assert ledger.best is not None
    start = runner.seconds_to_start(ledger.plan, [])
    sample = ledger.sample_seconds(ledger.best)
    default = 0.0 if ledger.default is None else ledger.sample_seconds(ledger.default)
    least = start + (LEAST_ROUNDS + 2) * (2 * sample + default)
    return least, least + start + 1.5 * MAX_SAMPLES * sample


def _ranked(ledger: Ledger) -> Iterator[Trial]:
    """By turns: the best as measured, and the best once the machine's drift is allowed for."""
    if ledger.best is None:
        return
    # A twin was never timed: it has the binary, and so the cost, of a trial that was.
    timed = [one for one in ledger.working() if one.samples or one is ledger.best]
    orders = []
    for cost in (ledger.loss, ledger.levelled_loss):
        top = heapq.nsmallest(MAX_FINALISTS, timed, key=cost)  # type: ignore[arg-type]
        if ledger.task.timed:
            top = [one for one in top if cost(one) <= _SLOWEST_FINALIST * cost(top[0])]  # type: ignore[operator]
        orders.append(top)
    turns = sorted(chain(*map(enumerate, orders)), key=lambda pair: pair[0])
    reigning = [one for one in timed if ledger.verdict and one.config == ledger.leader_config]
    distinct = {id(one): one for one in [*reigning, *(trial for _, trial in turns)]}
    yield from list(distinct.values())[:MAX_FINALISTS]


def _with_default(ledger: Ledger, finalists: list[Trial]) -> list[Trial]:
    default = ledger.default
    if default is None or default.cost is None or any(one is default for one in finalists):
        return finalists
    return [*finalists, default]
