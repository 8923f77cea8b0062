"""Follows the machine's speed through a search, by timing the leader again now and then."""

from aiotune.jsonvalue import Config, canonical

_NOTABLE = 1.25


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

    @property
    def ratio(self) -> float | None:
        """The slowest that the machine has been, over the fastest."""
        return self._highest / self._lowest if self._looks else None

    @property
    def is_notable(self) -> bool:
        return (self.ratio or 1) >= _NOTABLE

    def observe(self, config: Config, cost: float) -> None:
        """Time the old witness just before a new one, and the level carries over."""
        if cost <= 0:  # A noisy objective's, which has no ratio.
            return
        if canonical(config) == canonical(self.witness):
            self._looks += 1
            self.level = cost / self._usual
            self._lowest = min(self._lowest, self.level)
            self._highest = max(self._highest, self.level)
        else:
            self.witness, self._usual = config, cost / self.level
        self.latest = cost
