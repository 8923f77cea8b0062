"""Which task gets the next trial."""

from collections.abc import Callable, Sequence

from aiotune.engine.ledger import Ledger

_FIRST_TRIES = 3
_FLOOR = 0.2
"""No task gets less than this part of an even share of the trials, as any estimate may be wrong."""
_RECENT_WEIGHT = 0.2


def round_robin(waiting: Sequence[Ledger], everyone: Sequence[Ledger]) -> Ledger:
    return min(waiting, key=lambda ledger: ledger.started)


def by_gain(waiting: Sequence[Ledger], everyone: Sequence[Ledger]) -> Ledger:
    """First a working config for every task; then the largest weight x expected gain a second."""
    even = sum(ledger.started for ledger in waiting) / len(waiting)
    needy = [
        ledger
        for ledger in waiting
        if ledger.best is None
        and ledger.started < (1 if ledger.pending else max(_FIRST_TRIES, even))
    ] or [ledger for ledger in waiting if ledger.started < _FLOOR * even]
    working = [ledger for ledger in waiting if ledger.best is not None]
    if needy or not working:
        return min(needy or waiting, key=lambda ledger: (ledger.started, -_size(ledger)))
    fastest: dict[str, float] = {}
    for ledger in everyone:
        fastest[ledger.task.family] = max(fastest.get(ledger.task.family, 0), _speed(ledger))
    return max(working, key=lambda one: one.task.weight * _gain(one, fastest[one.task.family]))


def _gain(ledger: Ledger, fastest_of_family: float) -> float:
    """A blend of the task's recent gain a second, and a hope that fades as its time is spent."""
    (then, cost_then), (now, cost) = ledger.recent[0], ledger.recent[-1]
    promised = len(ledger.pending) * now / len(ledger.trials)
    recent = abs(cost_then - cost) / (now - then + promised) if now > then else 0.0
    hope = abs(cost) / (now + promised + (now - ledger.seconds_at_best))
    if 0 < 2 * _speed(ledger) < fastest_of_family:
        hope *= 2
    return _RECENT_WEIGHT * recent + (1 - _RECENT_WEIGHT) * hope


def _speed(ledger: Ledger) -> float:
    cost = ledger.best_cost()
    return ledger.task.flops / cost if ledger.task.timed and ledger.task.flops and cost else 0.0


def _size(ledger: Ledger) -> float:
    return ledger.task.weight * (ledger.task.flops or 1)


SHARINGS: dict[str, Callable[[Sequence[Ledger], Sequence[Ledger]], Ledger]] = {
    "gain": by_gain,
    "round-robin": round_robin,
}
