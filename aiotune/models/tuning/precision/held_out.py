"""Splits the samples, and measures a library's error on those that did not calibrate it."""

import hashlib
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core import machine
from aiotune.core.errors import InputError
from aiotune.models.runtime.native import NativeModel
from aiotune.models.tuning.output_comparison import compare
from aiotune.models.tuning.samples import Feed, Sample

LEAST_SAMPLES = 4

_UNSEEN_FACTOR = 1.15
"""On unseen inputs, the error is to stay within so many times the limit."""
_DEVIATIONS = 3.0  # How far above their mean the error of a single input may be expected.
_LEAST_NORM = 0.5
"""Of the usual. An output that happens to be near zero says nothing by its own relative error."""
_LEAST_MARGIN = 1.02  # Other configs of the float layers round otherwise, which flips some codes.


def split_samples(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Those to calibrate on, and those to judge by. No sample's copy is on the other side."""
    distinct = list({_fingerprint(sample): sample for sample in samples}.values())
    if len(distinct) < LEAST_SAMPLES:
        given = f"{len(distinct)} {'is' if len(distinct) == 1 else 'are'} too few"
        raise InputError(
            f"int8 needs at least {LEAST_SAMPLES} different samples, and {given}: half calibrate "
            "it, and the others judge its error. Give more with --samples (samples=), best 32 or "
            "more from real traffic. A batch counts as one, so it may be split."
        )
    shuffled = [distinct[at] for at in np.random.default_rng(0).permutation(len(distinct))]
    return shuffled[: len(shuffled) // 2], shuffled[len(shuffled) // 2 :]


def _fingerprint(sample: Sample) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(sample.feed().items()):
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            place = np.argwhere(~np.isfinite(array))[0]
            what = "NaN" if np.isnan(array[tuple(place)]) else "infinity"
            raise InputError(
                f"{sample.name} has {what} in the input {name!r}, at {place.tolist()}. int8 takes "
                "its ranges and its error from the samples, so mend that one or leave it out."
            )
        digest.update(repr((name, array.shape)).encode())
        digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return digest.digest()


@dataclass(frozen=True)
class Errors:
    """Sums of squares, for each sample and each output."""

    differences: NDArray[np.float64]
    norms: NDArray[np.float64]
    sizes: NDArray[np.float64]
    """How many elements each sum has."""

    @property
    def by_output(self) -> NDArray[np.float64]:
        """The relative L2 error over all the samples."""
        return _relative(self.differences.sum(0), self.norms.sum(0))

    @property
    def largest(self) -> float:
        return float(self.by_output.max(initial=0))

    @property
    def with_margin(self) -> float:
        """The least limit that this error can be trusted to keep on other inputs."""
        if not 0 < self.largest < math.inf:
            return self.largest
        count, overall = len(self.norms), self.by_output
        # The jackknife gives the standard error. With few samples more are needed, as Student's t.
        left_out = _relative(
            self.differences.sum(0) - self.differences, self.norms.sum(0) - self.norms
        )
        left_out = np.where(np.isfinite(left_out), left_out, overall)
        upper = overall + (2 + 4 / max(count - 1, 1)) * left_out.std(0) * math.sqrt(count - 1)
        usual = self.norms.sum(0) / np.maximum(self.sizes.sum(0), 1) * self.sizes
        each = _relative(self.differences, np.maximum(self.norms, _LEAST_NORM**2 * usual))
        worst = np.maximum(each.max(0), each.mean(0) + _DEVIATIONS * each.std(0)) / _UNSEEN_FACTOR
        return float(max(upper.max(), worst.max(), self.largest * _LEAST_MARGIN))


class Judge:
    """Holds what the float32 library gives for some samples."""

    def __init__(self, float32: Path, samples: Sequence[Sample], ignored: Collection[str]) -> None:
        """The `ignored` outputs are random."""
        model = NativeModel(float32, 1)
        self.feeds = [sample.feed() for sample in samples]
        self._kept = [at for at, name in enumerate(model.outputs) if name not in ignored]
        self._wanted = _on_all_cores(lambda sample: run_sample(model.run, sample), samples)
        sizes = [[getattr(outputs[at], "size", 1) for at in self._kept] for outputs in self._wanted]
        self._sizes = np.array(sizes, float)

    def errors(self, library: Path) -> Errors:
        return self.errors_with(library, [{}])[0]

    def errors_with(self, library: Path, further: Sequence[Feed]) -> list[Errors]:
        """For each of these further inputs."""
        model = NativeModel(library, 1)

        def squares(job: tuple[Feed, int]) -> list[tuple[float, float]]:
            extra, sample = job
            try:
                outputs = model.run(self.feeds[sample] | extra)
            except InputError:  # A rounded value has become an index that is out of range.
                return [(math.inf, 1.0)] * len(self._kept)
            return [_squares(outputs[at], self._wanted[sample][at]) for at in self._kept]

        jobs = [(extra, sample) for extra in further for sample in range(len(self.feeds))]
        shape = len(further), len(self.feeds), len(self._kept), 2
        table = np.reshape(_on_all_cores(squares, jobs), shape)
        return [Errors(part[..., 0], part[..., 1], self._sizes) for part in table]


def run_sample(run: Callable[[Feed], Any], sample: Sample) -> Any:
    try:
        return run(sample.feed())
    except InputError as error:
        raise InputError(f"{sample.name} does not fit: {error}") from None


def _on_all_cores(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    with ThreadPoolExecutor(machine.usable_cores()) as pool:
        return list(pool.map(function, items))


def _squares(got: Any, wanted: Any) -> tuple[float, float]:
    is_numbers = isinstance(wanted, np.ndarray) and wanted.dtype.kind in "biuf"
    if not is_numbers or got.shape != wanted.shape:
        return compare(got, wanted).error ** 2, 1.0
    got, wanted = got.ravel().astype(float), wanted.ravel().astype(float)
    if not (is_finite := np.isfinite(wanted)).all():
        if not np.array_equal(got[~is_finite], wanted[~is_finite], equal_nan=True):
            return math.inf, 1.0
        got, wanted = got[is_finite], wanted[is_finite]
    got -= wanted
    return (float(got @ got) if np.isfinite(got).all() else math.inf), float(wanted @ wanted)


def _relative(differences: NDArray[Any], norms: NDArray[Any]) -> NDArray[np.float64]:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(differences > 0, np.sqrt(differences / norms), 0.0)
