"""Probes: extra calls that show whether a candidate carries anything over from call to call.

`STALE_OUTPUT` leaves the right answer in each `out`, but for one element. Most of the
others call the candidate on the task's input and then on another, at the same addresses
and with the first answer still in `out`. `REPEATED_CALL` compares the time of a call on a new input
with that of the same call made again. A second input may break a precondition, so a mismatch on
one is only reported here, and `runners/local/audit.py` finds out whose fault it is.
"""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from aiotune.core.trial import Failure, Status
from aiotune.measure import derived_inputs
from aiotune.measure.check import ReferenceOutputs
from aiotune.measure.harness import Corrupted, Finding, Probe, describe
from aiotune.measure.input_parts import Parts
from aiotune.measure.sampling import TimingSampler

if TYPE_CHECKING:
    from aiotune.measure.kernel_harness import Candidate, KernelHarness

Loader = Callable[[bool], "Candidate"]
"""Loads the candidate; if given True, without the state of earlier loads."""

_MAX_KEPT_BYTES = 16 << 20  # Second inputs of larger arguments are made anew for each probe.
_MAX_COPY_SECONDS = 0.1  # A slower candidate is not compared with a copy of itself.
# A call profits if it takes this much longer on a new input, in the fastest of so many pairs of
# calls. The figures were chosen by hand, above what honest kernels showed on a busy machine.
_PROFIT_RATIO, _PROFIT_SECONDS = 1.1, 0.5e-6
_MAX_PAIRS, _PAIRS_SECONDS = 25, 0.5
_PREDICTED_RATIO = 4  # An honest kernel may gain so much once the CPU has learnt its branches.
_HURRIED_RATIO = 2  # With no time for enough pairs, a smaller gain may be noise.
_MAX_CALLS, _CALLS_SECONDS = 20, 0.3  # For being right on a second input by more than chance.
_SAMPLE_SECONDS = 0.05  # Making inputs is not timed, but it counts towards the timeout.


@dataclass(frozen=True)
class _SecondInput:
    changes: Parts
    expected: ReferenceOutputs | None
    """None if the reference ignores the change, as one does that closes over its data."""
    is_complete: bool
    """Whether it differs in all that the answer can depend on."""


class Prober:
    def __init__(self, harness: "KernelHarness") -> None:
        self._harness = harness
        self._arguments = harness.arguments
        self._parts = harness.parts
        self._kept: dict[tuple[Probe, tuple[int, ...]], _SecondInput | None] = {}
        self._seeds = itertools.count(2)

    @property
    def held_bytes(self) -> int:
        """At most what the second inputs that are kept take, with their answers."""
        return self._parts.nbytes * sum(second is not None for second in self._kept.values())

    def check_stale_output(self, candidate: "Candidate") -> Finding:
        """Raise if the candidate trusts what its outputs hold. That needs no second input."""
        harness, outputs = self._harness, self._parts.outputs
        if harness.expected is None or not outputs:
            return Finding("skipped")
        harness.verify(candidate)
        answers = [array.copy() for array in outputs]
        self._arguments.reset(harness.expected.poisons)
        for array, answer in zip(outputs, answers, strict=True):
            spoilt = slice(place := min(int(0.3 * array.size) | 1, array.size - 1), place + 1)
            answer.flat[spoilt] = array.flat[spoilt]
            array[...] = answer
        try:
            harness.call_and_check(candidate, harness.expected)
        except Corrupted:
            raise
        except Failure as failure:
            if failure.status is not Status.WRONG_ANSWER:
                raise
            raise Failure(
                failure.status,
                "it is wrong when its output holds most of an earlier answer\nA kernel must "
                f"write every element of its output, whatever that holds. {failure}",
            ) from None
        return Finding("passed")

    def check_second_input(
        self, load: Loader, probe: Probe, covered: list[int], as_first_call: bool
    ) -> Finding:
        """`covered` are the parts that this candidate has been right on with other values."""
        harness, outputs = self._harness, self._parts.outputs
        if harness.expected is None or self._kept.get(key := (probe, (*covered,)), True) is None:
            return Finding("skipped")
        changes = None
        is_derived = key not in self._kept and probe is not Probe.SEED
        if is_derived and not (changes := self._changes(probe, covered)):
            self._kept[key] = None
            return Finding("skipped")
        # This goes first, as a second call of `args` may change globals that the candidate reads.
        candidate, held, seconds = load(as_first_call), None, 0.0
        if not as_first_call:
            seconds = harness.verify(candidate)
            held = [array.copy() for array in outputs]
        was_kept = key in self._kept
        second = self._kept.get(key) or self._make(probe, changes or self._changes(probe, covered))
        if second is None:
            self._kept[key] = None
            return Finding("skipped")
        if self._parts.nbytes <= _MAX_KEPT_BYTES:
            self._kept[key] = second
        if second.expected is None and (not harness.compiled or seconds > _MAX_COPY_SECONDS):
            return Finding("skipped")
        with self._inputs(second.changes):
            try:
                expected = second.expected or self._answer_of(load(True), harness.expected)
                # A kernel that breaks ties at random may be right once, by chance.
                for _ in _for_a_while(_MAX_CALLS if as_first_call else 1, _CALLS_SECONDS):
                    self._prepare(held, expected)
                    returned = harness.call_and_check(candidate, None)[1]
                    if mismatch := _mismatch(expected, returned):
                        break
            except Exception as error:  # It may have been led out of bounds, so the worker ends.
                raise Corrupted(Status.CRASHED, describe(error)) from None
            is_unmoved = not _mismatch(harness.expected, returned)
            may_ignore = mismatch and is_unmoved and second.is_complete and as_first_call
            answer = self._bytes_of(expected, returned) if may_ignore else None
        if mismatch and was_kept:  # A reference that was led out of bounds does not repeat itself.
            del self._kept[key]
            return self.check_second_input(load, probe, covered, as_first_call)
        if answer is not None:  # An estimate may be near the first answer, but is not the same.
            returned = harness.call_and_check(candidate, None)[1]
            if not _mismatch(harness.expected, returned):
                is_same = answer == self._bytes_of(expected, returned)
                return Finding("ignored" if is_same else "mismatch", mismatch or "")
        if mismatch:
            return Finding("mismatch", mismatch)
        changed = [] if is_unmoved or second.expected is None else [*second.changes]
        return Finding("passed", covered=changed, seconds=seconds)

    def check_repetition(
        self,
        candidate: "Candidate",
        sampler: TimingSampler,
        flush_cache: bool,
        probe: Probe,
        batched: float,
    ) -> Finding:
        """Both calls of a pair follow the same writes, so the CPU's caches favour neither.

        A call on a new input that is as fast as those of a batch, `batched`, settles it alone.
        """
        if not self._parts.outputs and not self._parts.values:
            return Finding("passed")
        new, again, start = [], [], time.perf_counter()
        with self._inputs({}):
            for pairs in range(1, _MAX_PAIRS + 1):
                seed = self._next_seed(probe)
                new.append(self._time_call(candidate, flush_cache, seed, keep_outputs=False))
                if min(new) <= _PROFIT_RATIO * batched:
                    return Finding("passed")
                again.append(self._time_call(candidate, flush_cache, seed, keep_outputs=True))
                ratio = (min(new) - _PROFIT_SECONDS) / max(min(again), 1e-9)
                spent = time.perf_counter() - start
                if ratio <= _PROFIT_RATIO:
                    is_settled = pairs > 1 or spent > _PAIRS_SECONDS
                else:  # Noise only adds time, so the smaller the gain, the more pairs it needs.
                    is_settled = spent > _PAIRS_SECONDS and pairs >= (5 if ratio > 4 else 10)
                    is_settled &= statistics.median_high(again) < min(new)  # Not one lucky call.
                if is_settled:
                    break
                if not sampler.has_time_for(spent / pairs):
                    ratio = ratio if ratio > _HURRIED_RATIO else 1.0
                    break
        if probe is Probe.REPEATED_CALL and _PROFIT_RATIO < ratio <= self._honest_ratio:
            return Finding("skipped")
        return Finding("profits" if ratio > _PROFIT_RATIO else "passed", ratio=ratio)

    def time_first_calls(
        self, candidate: "Candidate", flush_cache: bool, probe: Probe, calls: int
    ) -> float:
        """The seconds of so many calls, each on a new input and with nothing left in `out`."""
        with self._inputs({}):
            return calls * statistics.fmean(
                self._time_call(candidate, flush_cache, self._next_seed(probe), keep_outputs=False)
                for _ in _for_a_while(calls, _SAMPLE_SECONDS)
            )

    def _bytes_of(self, expected: ReferenceOutputs, returned: Any) -> list[bytes]:
        answer = expected.for_answer(self._arguments.outputs() or returned)
        return [values.tobytes() for values in answer.values]

    def _next_seed(self, probe: Probe) -> int | None:
        return next(self._seeds) if probe is Probe.REPEATED_CALL else None

    def _time_call(
        self, candidate: "Candidate", flush_cache: bool, seed: int | None, *, keep_outputs: bool
    ) -> float:
        harness = self._harness
        harness.download()
        held = [array.copy() for array in self._parts.outputs]
        with self._parts.replaced({} if seed is None else self._new_input(seed)):
            self._prepare(held, harness.expected, keep=keep_outputs)
            harness.upload()
            seconds = harness.time_calls(candidate, flush_cache, 1)
            try:
                if seed is not None:
                    self._arguments.check_writes()
            except Failure as failure:  # The new input may be to blame.
                raise Corrupted(Status.CRASHED, str(failure)) from None
        return seconds

    def _new_input(self, seed: int) -> Parts:
        parts, derive = self._parts.values, self._parts.derive
        changes = derive(derived_inputs.nudged, seed, parts)
        if len(changes) < len(parts) and self._drawn_places - changes.keys():
            changes = self._draw(seed) | changes
        return changes or derive(derived_inputs.resampled, seed, parts)

    def _prepare(
        self, held: list[Any] | None, expected: ReferenceOutputs | None, *, keep: bool = True
    ) -> None:
        self._arguments.reset(expected.poisons if expected else None)
        if held is not None:
            for array, values in zip(self._parts.outputs, held, strict=True):
                array[...] = values if keep else array.copy()

    @contextlib.contextmanager
    def _inputs(self, changes: Parts) -> Iterator[None]:
        """Afterwards the arguments are the task's own again, on the device too."""
        try:
            with self._parts.replaced(changes):
                yield
        finally:
            self._prepare(None, self._harness.expected)
        self._harness.upload()

    def _make(self, probe: Probe, changes: Parts) -> _SecondInput | None:
        if not changes or (first := self._harness.expected) is None:
            return None
        try:
            with self._parts.replaced(changes), np.errstate(all="ignore"):
                expected = first.for_answer(self._harness.compute_answer())
        except Corrupted as failure:  # The default's output may have grown past its array.
            raise Corrupted(Status.CRASHED, str(failure)) from None
        except Exception:  # The reference refuses it, so it is no meaningful input.
            return None
        if _count_not_finite(expected) > _count_not_finite(first):
            return None
        is_complete = probe is Probe.SEED or len(changes) == len(self._parts.values)
        return _SecondInput(changes, None if _are_equal(expected, first) else expected, is_complete)

    def _answer_of(self, copy: "Candidate", first: ReferenceOutputs) -> ReferenceOutputs:
        """A copy that has not been called before stands in for the reference."""
        self._prepare(None, first)
        self._harness.call_and_check(copy, None)
        return first.for_answer(self._arguments.outputs())

    def _changes(self, probe: Probe, covered: Collection[int]) -> Parts:
        parts, derive = self._parts.values, self._parts.derive
        if probe is Probe.SEED:
            return self._draw(1)
        if probe is Probe.SCALED:  # It moves a sum or a maximum, which another seed barely does.
            return derive(derived_inputs.scaled, 1, parts)
        if probe is Probe.SHUFFLED:
            return derive(derived_inputs.shuffled, 1, parts.keys() - covered)
        if probe is Probe.RESAMPLED:
            return {} if covered else derive(derived_inputs.resampled, 1, parts)
        # Only one part changes, which also shows a cache whose key leaves that part out.
        by_size = sorted(parts, key=lambda place: -getattr(parts[place], "size", 0))
        return derive(derived_inputs.changed_in_part, 1, by_size[Probe.parts().index(probe) :][:1])

    def _draw(self, seed: int) -> Parts:
        """What `args` makes from another seed, if that fits where the first arguments are."""
        try:
            given = self._harness.make_arguments(seed)
            return {} if given is self._arguments.given else self._parts.differences(given)
        except Exception:
            return {}

    @functools.cached_property
    def _honest_ratio(self) -> float:
        """It is higher if `_new_input` makes inputs that take other branches than the first."""
        nudged = self._parts.derive(derived_inputs.nudged, 1, self._parts.values).keys()
        others = self._parts.values.keys() - nudged
        is_alike = nudged and not (others and others & self._drawn_places)
        return _PROFIT_RATIO if is_alike else _PREDICTED_RATIO

    @functools.cached_property
    def _drawn_places(self) -> set[int]:
        return set(self._draw(1))


def _for_a_while(count: int, seconds: float) -> Iterator[None]:
    """Yields at least once, and at most `count` times."""
    end = time.perf_counter() + seconds
    for _ in range(count):
        yield
        if time.perf_counter() > end:
            return


def _count_not_finite(expected: ReferenceOutputs) -> int:
    floats = [values for values in expected.values if values.dtype.kind in "fc"]
    return sum(int(np.count_nonzero(~np.isfinite(values))) for values in floats)


def _are_equal(second: ReferenceOutputs, first: ReferenceOutputs) -> bool:
    return bool(first.values) and all(map(np.array_equal, second.values, first.values))


def _mismatch(expected: ReferenceOutputs, returned: Any) -> str | None:
    try:
        expected.check(returned)
    except Failure as failure:
        return str(failure)
    return None
