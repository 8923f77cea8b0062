"""Prints the front of a task with several objectives, as a table."""

from collections.abc import Iterator, Sequence
from decimal import ROUND_CEILING, Context

from aiotune.cli.console import Line
from aiotune.core.jsonvalue import show
from aiotune.core.trial import Trial
from aiotune.records.record import TaskKey
from aiotune.ui import text
from aiotune.ui.view_model import objective_text

_MOST_ROWS = 20
_LONGEST_CONFIG = 160


def front_lines(key: TaskKey, front: Sequence[Trial], label: str) -> Iterator[Line]:
    """A headline, then the points in order of the first objective. Of many, an even sample."""
    aims = (f"{name} ({direction})" for name, direction in key.objectives.items())
    yield [
        (f"{label}: ", "bold"),
        (f"a front of {text.count(len(front), 'config')}", "bold green"),
        (f", for {', '.join(aims)}", ""),
    ]
    count = min(len(front), _MOST_ROWS)
    shown = [front[round(row * (len(front) - 1) / max(count - 1, 1))] for row in range(count)]
    rows = [[objective_text(key, name, trial) for name in key.objectives] for trial in shown]
    widths = [max(map(len, column)) for column in zip(key.objectives, *rows, strict=True)]

    def cells(row: Sequence[str]) -> str:
        return "".join(f"  {cell:>{width}}" for cell, width in zip(row, widths, strict=True))

    yield [(cells([*key.objectives]), "bold")]
    for row, trial in zip(rows, shown, strict=True):
        config = show(trial.config)
        config = config if len(config) <= _LONGEST_CONFIG else f"{config[:_LONGEST_CONFIG]}..."
        is_default = trial.config == key.default
        yield [(cells(row), ""), (f"  {config}", "cyan"), (" (the default)" * is_default, "dim")]
    if more := len(front) - count:
        yield [(f"  and {more:,} more between these, which --json lists", "dim")]


def example_condition(key: TaskKey, front: Sequence[Trial]) -> str:
    """A `where` that picks a point from the middle of the front."""
    name, direction = [*key.objectives.items()][1]
    sign, middle = -1 if direction == "max" else 1, len(front) // 2
    loss = sorted(key.losses(trial)[1] for trial in front)[middle]
    # The bound is rounded outwards, so that the point meets it.
    rounded = Context(prec=3, rounding=ROUND_CEILING).create_decimal(repr(loss))
    return f"{name} {'>=' if sign < 0 else '<='} {sign * float(rounded):g}"
