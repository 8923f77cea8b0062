"""Which knobs mattered in a task's trials. NumPy is imported only when it is needed."""

import math
from collections.abc import Sequence
from random import Random

from aiotune.core.jsonvalue import Config

_MIN_TRIALS = 8
_SAMPLE, _BEST = 300, 30  # The most trials that are fitted, at cubic cost; the best are kept.


def importance(configs: Sequence[Config], losses: Sequence[float | None]) -> dict[str, float]:
    """Each knob's share of the variation in the loss, its interactions included, largest first.

    A loss of None is a failure. The result is empty if the trials show no pattern.
    """
    known = [math.inf if loss is None or not math.isfinite(loss) else loss for loss in losses]
    if len(known) < _MIN_TRIALS or min(known) == max(known):
        return {}
    from aiotune.search.surrogate.sensitivity import total_effects  # Brings in NumPy.

    chosen = sorted(range(len(known)), key=known.__getitem__)
    if len(chosen) > _SAMPLE:
        chosen[_BEST:] = Random(0).sample(chosen[_BEST:], _SAMPLE - _BEST)
    names = list(dict.fromkeys(name for trial in chosen for name in configs[trial]))
    columns = [[configs[trial].get(name) for trial in chosen] for name in names]
    effects = total_effects(columns, [known[trial] for trial in chosen])
    if not (total := sum(effects)):
        return {}
    shares = zip(names, (effect / total for effect in effects), strict=True)
    return dict(sorted(shares, key=lambda share: -share[1]))
