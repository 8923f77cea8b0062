"""`Timing`: the options that decide how candidates are timed."""

from dataclasses import dataclass

from aiotune.core.errors import require_amount, require_count


@dataclass(frozen=True, kw_only=True)
class Timing:
    """How a candidate is sampled. Its cost is the median of its samples."""

    number: int | None = None
    """Calls per sample. By default, as many as fill `min_repeat_ms`."""
    repeat: int | None = None
    """Samples per candidate. By default 1 to 7: the closer to the best, the more."""
    min_repeat_ms: float | None = None
    """The least time a sample takes; it raises `number`. By default 0.5, or 0 with `number`."""
    cooldown_ms: float = 0.0
    """A pause before each sample."""
    flush_cache: bool = False
    """Evict the CPU's caches before each call, untimed."""

    def __post_init__(self) -> None:
        if self.number is not None:
            require_count("number", self.number, 1)
        if self.repeat is not None:
            require_count("repeat", self.repeat, 1)
        if self.min_repeat_ms is not None:
            require_amount("min_repeat_ms", self.min_repeat_ms, zero=True)
        require_amount("cooldown_ms", self.cooldown_ms, zero=True)
