"""Follows the machine's speed through a search, by timing the leader again now and then."""

import math
import statistics
from collections import deque
from collections.abc import Sequence

from aiotune.core.jsonvalue import Config, canonical

_NOTABLE = 1.25
_SURE = 5
"""A change counts if it is this many times the spread within one look."""


class Drift:
    """A leader's first cost is likely a lucky one, so only its later timings are compared."""

    def __init__(self) -> None:
        self.level = 1.0
        """How slow the machine was last seen to be, against when it was first looked at."""
        self.witness: Config | None = None
        """The config that `level` is read from."""
        self.latest: float | None = None
        """The witness's cost at the latest look."""
        self._usual = 1.0
        self._lowest = self._highest = 1.0
        self._looks = 0
        self._spreads: deque[float] = deque(maxlen=16)

    @property
    def ratio(self) -> float | None:
        """The slowest that the machine has been, over the fastest."""
        return self._highest / self._lowest if self._looks else None

    @property
    def is_notable(self) -> bool:
        return (self.ratio or 1) >= _NOTABLE

    def observe(self, config: Config, costs: Sequence[float]) -> None:
        """Time the old witness just before a new one, and the level carries over."""
        if (cost := min(costs)) <= 0:  # The least, as a hiccup is not drift. Below 0 has no ratio.
            return
        self._spreads.append(math.log(statistics.median(costs) / cost))
        if canonical(config) != canonical(self.witness):
            self.witness, self._usual = config, cost / self.level
        else:
            self._looks += 1
            if abs(math.log(cost / self._usual / self.level)) > _SURE * statistics.fmean(
                self._spreads
            ):
                self.level = cost / self._usual
                self._lowest = min(self._lowest, self.level)
                self._highest = max(self._highest, self.level)
        self.latest = cost
