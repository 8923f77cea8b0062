"""Compares the close configs of each layer inside the whole model, and times the result.

Alone, a layer finds its input in its own core's cache, and pays nothing for what it evicts.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from aiotune.models.runtime.model import load
from aiotune.models.runtime.native import NativeModel
from aiotune.models.tuning.layer_variants import Choice
from aiotune.models.tuning.samples import Feed

Workload = Sequence[tuple[Feed, float]]
"""Inputs whose times, with these weights, add up to the mean latency."""
Candidates = Mapping[str, Sequence[Choice]]
"""For each layer's digest, equally many choices for its tasks. The first is the records' best."""

_CLEAR_GAIN = 0.985
"""A config must take less than this of the recorded winner's time, to replace it."""
_PICK_SECONDS, _RACE_SECONDS, _MEASURE_SECONDS = 1.2, 0.6, 0.25
_MAX_WARM_UP_SECONDS = 2.0
LEAST_ROUNDS, _MOST_ROUNDS = 3, 40
_SHORT_SECONDS = 0.01  # A longer run replaces what the caches hold, so it needs no warming up.


@dataclass(frozen=True)
class ModelTiming:
    latency: float
    in_layers: float  # The seconds of it that our kernels take.
    fallback_share: float


def whole_choices(candidates: Candidates) -> list[Choice]:
    """The nth has each layer's nth candidate."""
    return [
        {key: c for own in candidates.values() for key, c in own[at].items()}
        for at in range(max(map(len, candidates.values()), default=1))
    ]


def pick_by_layer(
    library: Path, candidates: Candidates, digests: Mapping[str, str], workload: Workload
) -> Choice:
    """`library` holds the `whole_choices`, and `digests` has the layer of each task's name."""
    model, count = NativeModel(library, None), len(whole_choices(candidates))
    times: dict[str, list[list[float]]] = {d: [[] for _ in range(count)] for d in candidates}
    for at in turns([runner(model, at, workload) for at in range(count)], _PICK_SECONDS):
        model.choose(at)
        totals: dict[str | None, float] = defaultdict(float)
        for feed, weight in workload:
            for name, seconds in model.profile(feed):
                totals[digests.get(name)] += weight * seconds
        for digest, series in times.items():
            series[at].append(totals[digest])
    picked: Choice = {}
    for digest, own in candidates.items():
        # A choice that is there twice counts once, or noise would give it two chances.
        series, distinct = times[digest], {own.index(choice) for choice in own}
        ratio, at = min((_relative(series[at], series[0]), at) for at in distinct)
        picked |= own[at if ratio < _CLEAR_GAIN else 0]
    return picked


def race(entries: Sequence[tuple[Path, int]], workload: Workload) -> int:
    """Which of these choices of libraries is fastest. The first wins a tie."""
    models = {library: NativeModel(library, None) for library in dict(entries)}
    runners = [runner(models[library], at, workload) for library, at in entries]
    times: list[list[float]] = [[] for _ in entries]
    for at in turns(runners, _RACE_SECONDS):
        times[at].append(runners[at]())
    ratio, best = min((_relative(series, times[0]), at) for at, series in enumerate(times))
    return best if ratio < _CLEAR_GAIN else 0


def measure(library: Path, workload: Workload, tasks: Mapping[str, str]) -> ModelTiming:
    """Time it as a user calls it. A step whose name is not among `tasks` is ONNX Runtime's."""
    model, end = load(library), time.perf_counter() + _MEASURE_SECONDS
    samples: list[tuple[float, float, float]] = []
    while not samples or (time.perf_counter() < end and len(samples) < _MOST_ROUNDS):
        steps = [(name, weight * s) for feed, weight in workload for name, s in model.profile(feed)]
        in_layers = sum(seconds for name, seconds in steps if name in tasks)
        in_steps = sum(seconds for _, seconds in steps)
        # What a call adds to its steps is small, so in a long one noise would hide it.
        latency = _seconds(model, workload) if in_steps < _SHORT_SECONDS else in_steps
        samples.append((latency, in_layers, 1 - in_layers / in_steps if in_steps else 0.0))
        if len(samples) == 1 and in_steps < _MAX_WARM_UP_SECONDS:
            end = time.perf_counter() + _MEASURE_SECONDS
    # The first run maps the weights' pages.
    return ModelTiming(*map(statistics.median, zip(*samples[1:] or samples, strict=True)))


def runner(model: NativeModel, choice: int, workload: Workload) -> Callable[[], float]:
    def run() -> float:
        model.choose(choice)
        return _seconds(model.run, workload)

    return run


def _seconds(call: Callable[[Feed], object], workload: Workload) -> float:
    total = 0.0
    for feed, weight in workload:
        start = time.perf_counter()
        call(feed)
        total += weight * (time.perf_counter() - start)
    return total


def turns(runners: Sequence[Callable[[], float]], seconds: float) -> Iterator[int]:
    """Each in turn, with its pages mapped, and the caches as its own last run would leave them."""
    end = time.perf_counter() + seconds
    is_short = min(run() for run in runners) < _SHORT_SECONDS
    for number in range(_MOST_ROUNDS):
        if number >= LEAST_ROUNDS and time.perf_counter() > end:
            return
        for at, run in enumerate(runners):
            if is_short:
                run()
            yield at


def _relative(times: Sequence[float], to: Sequence[float]) -> float:
    """Round by round, so that the machine's drift cancels."""
    pairs = zip(times, to, strict=True)
    return statistics.median(mine / other if other else 1.0 for mine, other in pairs)
