"""The time that each site's layers take in a whole model, with the quantising of their input."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aiotune.models.graph.calibration import PER_ROW
from aiotune.models.graph.nodes import Node
from aiotune.models.graph.program import FallbackCall, LayerCall
from aiotune.models.graph.quantiser import Mix, Quantiser
from aiotune.models.graph.sites import Site
from aiotune.models.runtime.native import NativeModel
from aiotune.models.tuning.end_to_end_selection import Workload, runner, turns
from aiotune.models.tuning.layer_variants import SECONDS_PER_CYCLE, Choice
from aiotune.models.tuning.lowered_model import LoweredModel
from aiotune.models.tuning.ranked_trials import RankedTrials

_PROFILE_SECONDS = 1.5


@dataclass(frozen=True)
class Build:
    mix: Mix
    lowered: LoweredModel
    choice: Choice
    recorded: Mapping[str, RankedTrials]
    path: Path


@dataclass(frozen=True)
class SiteTimes:
    total: float
    of_layers: Mapping[Node, float]
    of_row_scales: Mapping[Site, float]
    """The part of that which a calibrated scale would save."""


def profile_calls(builds: Sequence[Build], workload: Workload) -> list[list[float]] | None:
    """The seconds of each call of each program; or None if the workload leaves some out."""
    models = [NativeModel(build.path, None) for build in builds]
    least = [np.full((len(workload), len(b.lowered.program.calls)), np.inf) for b in builds]
    for at in turns([runner(model, 0, workload) for model in models], _PROFILE_SECONDS):
        profiles = [[seconds for _, seconds in models[at].profile(feed)] for feed, _ in workload]
        if {*map(len, profiles)} != {least[at].shape[1]}:
            return None
        least[at] = np.minimum(least[at], profiles)  # Another process can only add to a time.
    weights = [weight for _, weight in workload]
    return [_pooled(build, weights @ own) for build, own in zip(builds, least, strict=True)]


def _pooled(build: Build, seconds: Sequence[float]) -> list[float]:
    """Like calls get their median, so that noise does not treat them differently."""
    keys = [
        (call.layer, *call.sizes.values()) if isinstance(call, LayerCall) else call
        for call in build.lowered.program.calls
    ]
    alike: dict[object, list[float]] = defaultdict(list)
    for key, spent in zip(keys, seconds, strict=True):
        alike[key].append(float(spent))
    return [statistics.median(alike[key]) for key in keys]


def estimate_calls(build: Build) -> list[float]:
    """From the records, or else from estimates, scaled to agree with such records as there are."""
    lowered, recorded = build.lowered, build.recorded
    tasks = [(digest, sized) for digest, own in lowered.layers.items() for sized in own.tuned]
    cycles = {sized.key: sized.cycles(build.choice[sized.key]) for _, sized in tasks}
    costs = {key: recorded[key].cost(build.choice[key]) for key in cycles.keys() & recorded.keys()}
    ratios = [cost / cycles[key] for key, cost in costs.items() if cost]
    scale = statistics.median(ratios or [SECONDS_PER_CYCLE])
    seconds: dict[str, float] = defaultdict(float)
    for digest, sized in tasks:
        seconds[digest] += sized.weight * (costs.get(sized.key) or cycles[sized.key] * scale)
    digests = [
        None if isinstance(c, FallbackCall) else c.layer.digest for c in lowered.program.calls
    ]
    counts = Counter(digests)
    return [seconds[digest] / counts[digest] if digest else 0.0 for digest in digests]


def site_times(quantiser: Quantiser, build: Build, seconds: Sequence[float]) -> SiteTimes:
    """A pass that only quantises is shared out among the layers that read its codes."""
    pairs = zip(build.lowered.program.calls, seconds, strict=True)
    times = {call: spent for call, spent in pairs if isinstance(call, LayerCall)}
    writers = {call.arrays[-1]: call for call in times}
    holders: dict[int, list[LayerCall]] = defaultdict(list)
    for call in times:
        for buffer in call.arrays:
            if buffer is not None and buffer.packed_for is not None:
                holders[id(buffer.data)].append(call)
    of_layers, of_row_scales = {}, {}
    for site in quantiser.sites:
        mode = build.mix.get(site)
        calls = [holders[id(weights)] for weights in quantiser.weights_of(site, mode)]
        codes = writers.get(calls[0][0].arrays[0]) if mode and calls[0] else None
        passes = [codes] if codes is not None and _only_quantises(codes) else []
        if codes is not None and mode == PER_ROW:
            read = (writers.get(buffer) for buffer in calls[0][0].arrays[1:-1])
            passes += [call for call in read if call and call.arrays[-1] in codes.arrays][:1]
            fuses = all(user in site.layers for user in site.source.users)
            of_row_scales[site] = sum(times[call] for call in passes[0 if fuses else 1 :])
        shared = sum(times[call] for call in passes) / len(site.layers)
        for layer, own in zip(site.layers, calls, strict=True):  # Float layers may share weights.
            of_layers[layer] = shared + sum(times[call] for call in own) / max(len(own), 1)
    return SiteTimes(sum(seconds), of_layers, of_row_scales)


def _only_quantises(call: LayerCall) -> bool:
    plain = {"extra", "constant", "add", "subtract", "multiply", "divide", "maximum", "minimum"}
    steps = {step.op for step in call.layer.epilogue}
    return call.layer.kind == "rows" and steps <= {*plain, "round", "cast"}
