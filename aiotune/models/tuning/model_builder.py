"""Writes a lowered model's library, with the configs that are fastest in the whole model."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from aiotune.core import machine
from aiotune.core.errors import InputError
from aiotune.models.tuning import end_to_end_selection as selection
from aiotune.models.tuning.check_inputs import made_up
from aiotune.models.tuning.layer_variants import Choice
from aiotune.models.tuning.lowered_model import LoweredModel
from aiotune.models.tuning.ranked_trials import RankedTrials
from aiotune.models.tuning.samples import Sample
from aiotune.models.tuning.size_clusters import cluster

_MAX_COMPARING_SECONDS = 6.0
_MAX_TIMED_INPUTS = 3
_SHARE_OF_MEMORY, _MAX_REPACKED_BYTES = 0.02, 1 << 28
"""Above either, weights are too large to hold in a second packing for the comparison's sake."""


def workload_of(
    lowered: LoweredModel, index_bounds: Mapping[str, int], given: Sample | None
) -> selection.Workload:
    """A few inputs that stand for the traffic."""
    work = [lowered.work(sizes) for sizes, _ in lowered.traffic]
    totals = [share * each for (_, share), each in zip(lowered.traffic, work, strict=True)]
    samples = {tuple(sorted(sizes.items())): s for s, sizes in lowered.samples.items()}
    if given is not None:
        samples.setdefault(tuple(sorted(lowered.input_sizes.of_sample(given).items())), given)
    workload = []
    for medoid, members in cluster([[int(w)] for w in work], totals, _MAX_TIMED_INPUTS).items():
        sizes = lowered.traffic[medoid][0]
        sample = samples.get(tuple(sorted(sizes.items())))
        if sample is None and not lowered.input_sizes.are_numbers:
            continue
        feed = sample.feed() if sample else made_up(lowered.input_sizes, sizes, index_bounds)
        workload.append((feed, sum(totals[at] for at in members) / work[medoid]))
    return workload


class ModelBuilder:
    def __init__(
        self,
        lowered: LoweredModel,
        recorded: Mapping[str, RankedTrials],
        names: Mapping[str, str],
        linker: Sequence[str],
        source: str | None,
        output: Path,
    ) -> None:
        """`recorded` and `names` are by `Kernel.key`."""
        self._lowered, self._recorded, self._names = lowered, recorded, names
        self._linker, self._source = linker, source
        # On Windows and macOS a library holds its own name, which programs then look for.
        self._paths = (output.parent / str(number) / output.name for number in itertools.count())
        self._candidates = self._rivals()
        self._wholes = selection.whole_choices(self._candidates)
        self.choice = self._wholes[0]
        self.library = self._write(self._wholes)
        """Until `select` is called, it also holds the configs that are to be compared."""

    @property
    def has_rivals(self) -> bool:
        return len(self._wholes) > 1

    def select(self, workload: selection.Workload) -> None:
        """Pick each layer's config, then race that choice against the records' and the defaults,
        since what is best for each layer may still be worse for all."""
        rivals, digests = self.library, self._lowered.digests_by_name
        picked = self.choice
        with contextlib.suppress(InputError):  # Made-up inputs may not suit the model.
            picked = selection.pick_by_layer(rivals, self._candidates, digests, workload)
        self.library = self._write([picked])
        others = [at for at in (0, len(self._wholes) - 1) if self._wholes[at] != picked]
        if picked != self.choice and (
            best := selection.race([(self.library, 0), *((rivals, at) for at in others)], workload)
        ):
            picked = self._wholes[others[best - 1]]
            self.library.unlink()
            self.library = self._write([picked])
        rivals.unlink()
        self.choice = picked

    def _rivals(self) -> dict[str, list[Choice]]:
        """Each layer's close choices, as many as there is time and memory to compare. If there is
        a comparison, the defaults are in it, as every layer's last."""
        lowered, layers = self._lowered, self._lowered.layers
        close = {digest: layer.candidates(self._recorded) for digest, layer in layers.items()}
        is_borrowed = any(found.borrowed for found in self._recorded.values())
        count = min(max(map(len, close.values()), default=1), self._most_choices() - 1)
        if count < (1 if is_borrowed else 2):
            return {digest: own[:1] for digest, own in close.items()}
        can_repack = lowered.weight_bytes < min(
            _SHARE_OF_MEMORY * machine.usable_memory(), _MAX_REPACKED_BYTES
        )
        rivals = {}
        for digest, (best, *others) in close.items():
            layer = layers[digest]
            choices = [*[best, *others, *[best] * count][:count], layer.defaults()]
            rivals[digest] = [
                choice if can_repack or layer.packing(choice) == layer.packing(best) else best
                for choice in choices
            ]
        return rivals

    def _most_choices(self) -> int:
        if self._lowered.target.unsupported_reason is not None:
            return 1
        seconds = sum(
            self._lowered.kernels[key].calls * (found.trials[0].cost or 0)
            for key, found in self._recorded.items()
        )
        runs = (selection.LEAST_ROUNDS + 1) * min(len(self._lowered.traffic), _MAX_TIMED_INPUTS)
        return int(_MAX_COMPARING_SECONDS / max(seconds * runs, 1e-3))

    def _write(self, choices: Sequence[Choice]) -> Path:
        (path := next(self._paths)).parent.mkdir()
        self._lowered.write(path, choices, self._linker, self._names, self._source)
        return path
