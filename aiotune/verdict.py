"""What the race between a task's finalists showed."""

from dataclasses import dataclass

from aiotune.jsonvalue import Config


@dataclass(frozen=True)
class Verdict:
    interval: tuple[float, float]
    """A 95% confidence interval of the winner's cost."""
    tied: list[Config]
    """The finalists that could not be told from the winner."""
    default_cost: float | None
    speedup_interval: tuple[float, float] | None
    drift: float | None
    among: str
    """A digest of the working configs that the finalists were chosen from."""
    led: Config
    """The best config of the search. A run that knew of a better one has the last word."""
