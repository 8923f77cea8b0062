"""Finds the fastest mix of float32 and int8 layers whose error is within the limit.

Two libraries give every layer's time in either precision. A third, in which each site can be
switched to int8, gives its error. The mix that those predict is then written, and judged.
"""

import functools
import itertools
import math
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from aiotune.core.errors import AiotuneError, InputError
from aiotune.models.backend import targets
from aiotune.models.backend.objects import KernelObject
from aiotune.models.graph.calibration import CALIBRATED, Statistics
from aiotune.models.graph.nodes import Graph
from aiotune.models.graph.quantiser import Mix, Option, Quantiser, switched_on, usual_mode
from aiotune.models.graph.sites import Site
from aiotune.models.runtime.native import NativeModel
from aiotune.models.tuning.check_inputs import resized
from aiotune.models.tuning.end_to_end_selection import race
from aiotune.models.tuning.layer_variants import Choice, LayerVariants
from aiotune.models.tuning.lowered_model import LoweredModel
from aiotune.models.tuning.model_builder import workload_of
from aiotune.models.tuning.precision import knapsack, summary
from aiotune.models.tuning.precision.held_out import Errors, Judge, run_sample, split_samples
from aiotune.models.tuning.precision.site_times import (
    Build,
    estimate_calls,
    profile_calls,
    site_times,
)
from aiotune.models.tuning.precision.stand_ins import find_stand_ins
from aiotune.models.tuning.ranked_trials import RankedTrials
from aiotune.models.tuning.samples import Sample
from aiotune.models.types import Kernel, ModelSettings, Target
from aiotune.records.trade_off import TradeOff
from aiotune.tasks.c import toolchain

Offer = knapsack.Offer[Site]

_SAMPLES_WORK, _SWITCHED_WORK = 2e11, 3e11
"""How much `LoweredModel.work` one pass over samples may take, and all the runs that find the
sites' errors. A core does about 1e11 in a second."""
_MOST_SAMPLES, _LEAST_SAMPLES, _MOST_SWITCHED_SAMPLES = 256, 4, 16
_WORTH_CALIBRATING = 0.1
"""The share of a dense layer's time that a calibrated scale must save, as it can saturate."""
_NOTICEABLE = 0.01  # Of the model's time. A smaller gain is not worth writing another mix.
_FINE_TRIALS, _BACKING_OFF = 4, 0.7
_AIM = 0.98  # Of the limit, so that a slight misprediction still passes.


@dataclass(frozen=True)
class _Trial:
    offers: Sequence[Offer]
    build: Build
    errors: Errors


class PrecisionSearch:
    """To compile, call `calibrate`, `time_layers`, `try_mixes`, `settle` and `verify`."""

    def __init__(
        self, graph: Graph, target: Target, settings: ModelSettings, symbols: Mapping[str, str]
    ) -> None:
        self._target, self._settings, self._symbols = target, settings, symbols
        self._runs_here = target.unsupported_reason is None
        self._objects: dict[tuple[str, str], KernelObject] = {}
        """Built for this CPU."""
        self._quantiser = quantiser = Quantiser(graph)
        self.float32 = self._lower({})
        self._calibrating, self._judging = split_samples(settings.samples)
        self._tuned = [self.float32, self._lower({s: usual_mode(s) for s in quantiser.sites})]

    @property
    def kernels(self) -> dict[str, Kernel]:
        """The tasks of every layer in both precisions."""
        return self._tuned[1].kernels | self.float32.kernels

    def calibrate(
        self, recorded: Mapping[str, RankedTrials], linker: Sequence[str], random: Collection[str]
    ) -> None:
        """`random` are the outputs that differ from run to run."""
        self._recorded, self._linker, self._random = recorded, linker, random
        folder = Path(tempfile.mkdtemp())
        self._paths = (folder / f"mix{number}.so" for number in itertools.count())
        self._host = self._target if self._runs_here else targets.resolve(None, 1)
        if not self._runs_here:
            self._linker = toolchain.find(None, cplusplus=False).command
        self._calibrating, self._judging = map(self._bounded, (self._calibrating, self._judging))
        self._observe()
        self._plain = self._build({}, self.float32)
        self._whole = self._build({site: usual_mode(site) for site in self._quantiser.statistics})
        self._judge = Judge(self._plain.path, self._judging, random)

    def time_layers(self) -> None:
        builds = self._plain, self._whole
        self._workload = workload_of(self.float32, {}, None) if self._runs_here else []
        profiles = profile_calls(builds, self._workload) if self._workload else None
        self._is_timed = profiles is not None
        pairs = zip(builds, profiles or map(estimate_calls, builds), strict=True)
        self._before, self._after = (site_times(self._quantiser, *pair) for pair in pairs)

    def try_mixes(self) -> None:
        self._offers = self._measure_offers()
        self._trials: list[_Trial] = []
        self._best: _Trial | None = None
        limit = self._settings.max_error
        budget, too_much = limit, math.inf
        for number in itertools.count(1):
            offers = knapsack.fastest_within(self._offers, budget)
            gain = knapsack.seconds_saved(offers) - knapsack.seconds_saved(self._chosen)
            if not offers or (self._best and gain < _NOTICEABLE * self._before.total):
                return
            trial, summed = self._try(offers), knapsack.summed_error(offers)
            if (error := trial.errors.with_margin) <= limit:
                self._best = trial
            else:
                too_much = summed
            if (self._best and number >= _FINE_TRIALS) or not too_much:
                return
            budget = summed * _AIM * limit / error if error else math.inf
            budget = min(budget, too_much * (_AIM if number < _FINE_TRIALS else _BACKING_OFF))

    def settle(self) -> LoweredModel:
        """The model to write. It is float32 unless the mix is clearly faster."""
        self._latency = self._before.total - knapsack.seconds_saved(self._chosen)
        if (best := self._best) is not None and self._workload:
            if rivals := self._rivals():  # The first wins a tie.
                pair = sorted([best, *rivals], key=lambda trial: trial.errors.largest)
                best = pair[race([(trial.build.path, 0) for trial in pair], self._workload)]
                self._best = best
            if not race([(self._plain.path, 0), (best.build.path, 0)], self._workload):
                self._best, self._latency = None, self._before.total
            elif profiles := profile_calls([self._plain, best.build], self._workload):
                self._latency = self._before.total * sum(profiles[1]) / sum(profiles[0])
        return self._best.build.lowered if self._best else self.float32

    def lenders(self, lowered: LoweredModel) -> dict[str, str]:
        """For each task that stands on another's records, that one's key."""
        stand_ins = find_stand_ins(lowered, self._tuned, self._recorded)
        return {key: lender for key, (lender, _) in stand_ins.items()}

    def records_of(self, lowered: LoweredModel) -> dict[str, RankedTrials]:
        own = {key: trials for key, trials in self._recorded.items() if key in lowered.kernels}
        stand_ins = find_stand_ins(lowered, self._tuned, self._recorded)
        return own | {key: trials for key, (_, trials) in stand_ins.items()}

    @property
    def float32_library(self) -> Path | None:
        """What the mix is judged against, if any layer is in int8."""
        return self._plain.path if self._best else None

    def verify(self, library: Path) -> TradeOff:
        """Judge the very library that the user gets, if it runs here."""
        error = self._best.errors.largest if self._best else 0.0
        if self._best and self._runs_here:
            error = self._judge.errors(library).largest
        if error > self._settings.max_error:
            raise AiotuneError(
                f"with its final configs its error is {error:.3g}, which is above max_error. No "
                "library was written. Give more samples, or a slightly lower max_error."
            )
        measured = [(trial.offers, trial.errors.largest) for trial in self._trials]
        return TradeOff(
            max_error=self._settings.max_error,
            error=error,
            latency=self._latency,
            float32_latency=self._before.total,
            is_timed=self._is_timed,
            calibrated_on=len(self._calibrating),
            judged_on=len(self._judging),
            layers=summary.layer_trades(
                self._quantiser.sites, self._offers, self._chosen, self._before, self._after
            ),
            mixes=summary.mix_points(
                self._offers, self._chosen, measured, self._before.total, self._latency
            ),
        )

    @property
    def _chosen(self) -> Sequence[Offer]:
        return self._best.offers if self._best else ()

    def _rivals(self) -> list[_Trial]:
        """The mix of all layers, if it is within the limit. A layer that is no faster in int8 may
        still spare its neighbours the writing of floats."""
        offers = [offer for offer in self._offers if offer.mode == usual_mode(offer.group)]
        limit = self._settings.max_error
        if knapsack.summed_error(offers) > limit or (whole := self._try(offers)) is self._best:
            return []
        return [whole] if whole.errors.with_margin <= limit else []

    def _lower(self, mix: Mix) -> LoweredModel:
        settings = self._settings
        return LoweredModel(
            self._quantiser.mixed(mix),
            self._target,
            settings.samples,
            winograd=settings.winograd,
            templates=settings.templates or (),
            symbols=self._symbols,
            objects=self._objects if self._runs_here else None,
        )

    def _build(self, mix: Mix, lowered: LoweredModel | None = None) -> Build:
        """For another CPU, the library is this one's: integer sums are the same on all."""
        lowered = lowered or self._lower(mix)
        recorded = self.records_of(lowered)
        choice = _best_choice(lowered, recorded)
        if self._runs_here:
            lowered.write(path := next(self._paths), [choice], self._linker, {})
        else:
            path = self._write_for_host(self._quantiser.mixed(mix), self._judging[:1])
        return Build(mix, lowered, choice, recorded, path)

    def _write_for_host(self, graph: Graph, samples: Sequence[Sample]) -> Path:
        """Quickly: with no kernels for other sizes than those of the samples."""
        winograd = self._settings.winograd
        lowered = LoweredModel(graph, self._host, samples, winograd=winograd, objects=self._objects)
        lowered.layers = {d: LayerVariants(layer.tuned) for d, layer in lowered.layers.items()}
        lowered.write(path := next(self._paths), [lowered.defaults()], self._linker, {})
        return path

    def _bounded(self, samples: Sequence[Sample]) -> list[Sample]:
        work = (
            self.float32.work(self.float32.samples[sample]) for sample in samples[:_MOST_SAMPLES]
        )
        count = sum(total <= _SAMPLES_WORK for total in itertools.accumulate(work))
        return list(samples[: max(count, _LEAST_SAMPLES)])

    def _observe(self) -> None:
        quantiser, samples = self._quantiser, self._calibrating
        library = self._write_for_host(
            quantiser.observed(), self._settings.samples if self._runs_here else samples[:1]
        )
        model, seen = (
            NativeModel(library, None),
            [Statistics(s, len(samples)) for s in quantiser.sites],
        )
        trace = functools.partial(model.trace, visit=lambda at, value: seen[int(at)].add(value))
        for sample in samples:
            run_sample(trace, sample)
        pairs = zip(quantiser.sites, seen, strict=True)
        quantiser.statistics = {site: own for site, own in pairs if own.is_usable}
        library.unlink()

    def _measure_offers(self) -> list[Offer]:
        """Every option, with the time that it saves and the error that it alone gives."""
        saved: dict[Option, float] = {}
        for site, mode in self._whole.mix.items():
            before, after = (
                sum(t.of_layers[x] for x in site.layers) for t in (self._before, self._after)
            )
            saved[site, mode] = before - after
            if (scales := self._after.of_row_scales.get(site, 0)) > _WORTH_CALIBRATING * after:
                saved[site, CALIBRATED] = before - after + scales
        if not (options := list(saved)):
            return []
        judge = Judge(
            self._plain.path, self._few_samples(_SWITCHED_WORK / len(options)), self._random
        )
        switches = [switched_on(at, len(options)) for at in range(len(options))]
        example = Sample("a sample", judge.feeds[0] | switches[0])
        library = self._write_for_host(self._quantiser.switched(options), [example])
        errors = judge.errors_with(library, switches)
        library.unlink()
        pairs = zip(options, errors, strict=True)
        return [Offer(*option, saved[option], own.by_output) for option, own in pairs]

    def _few_samples(self, work: float) -> list[Sample]:
        """Held-out ones that take about this much work in all."""
        samples = self._judging[:_MOST_SWITCHED_SAMPLES]
        costs = [self.float32.work(self.float32.samples[sample]) for sample in samples]
        count = sum(total <= work for total in itertools.accumulate(costs))
        return samples[:count] or [self._first_rows(samples[0], work / costs[0])]

    def _first_rows(self, sample: Sample, share: float) -> Sample:
        """A share of a batch; or all of it, if the model needs that."""
        sizes, cut = self.float32.input_sizes, dict(self.float32.samples[sample])
        for symbol in (symbol for symbol, role in sizes.roles.items() if role == "batch"):
            cut[symbol] = math.ceil(cut[symbol] * share)
        smaller = Sample(sample.name, resized(sizes, sample, cut))
        try:
            NativeModel(self._plain.path, None).run(smaller.feed())
        except InputError:
            return sample
        return smaller

    def _try(self, offers: Sequence[Offer]) -> _Trial:
        mix = {offer.group: offer.mode for offer in offers}
        for known in self._trials:
            if known.build.mix == mix:
                return known
        build = self._whole if mix == self._whole.mix else self._build(mix)
        self._trials.append(trial := _Trial(offers, build, self._judge.errors(build.path)))
        return trial


def _best_choice(lowered: LoweredModel, recorded: Mapping[str, RankedTrials]) -> Choice:
    best = (layer.candidates(recorded)[0] for layer in lowered.layers.values())
    return {key: config for own in best for key, config in own.items()}
