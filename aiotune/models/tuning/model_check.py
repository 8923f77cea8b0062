"""Holds a written library, loaded as a user loads it, against ONNX Runtime or PyTorch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from aiotune.core.errors import AiotuneError, InputError
from aiotune.models.runtime.model import load
from aiotune.models.runtime.native import NativeModel
from aiotune.models.tuning.check_inputs import CheckInput
from aiotune.models.tuning.output_comparison import Comparison, compare, zero_masked
from aiotune.models.tuning.quantised_check import QuantisedCheck, compare_loosely
from aiotune.models.tuning.reference_model import ReferenceFailure, ReferenceModel
from aiotune.models.tuning.samples import Feed
from aiotune.models.types import REAL_INPUTS_HINT

_WINOGRAD_HINT = "Winograd rounds more than other algorithms: try --no-winograd (winograd=False)."


@dataclass(frozen=True)
class ReferenceOutputs:
    source: CheckInput
    feed: Feed
    outputs: list[Any]


@dataclass
class ModelCheck:
    reference: ReferenceModel
    inputs: Sequence[CheckInput]
    layers: Mapping[str, str] = field(default_factory=dict)
    """The operators of the layer that computes each named value, if the library can be traced."""
    masks: Mapping[str, tuple[str, tuple[int, ...]]] = field(default_factory=dict)
    """For each output whose masked positions are skipped, and so zero, the mask and its axes."""
    warnings: list[str] = field(default_factory=list)
    expected: list[ReferenceOutputs] | None = None

    def run_reference(self) -> list[ReferenceOutputs]:
        """Run it once on each input, and close it, so that it is not held beside our weights."""
        if self.expected is None:
            self._refusal = "no values can be made up for its inputs"
            try:
                found = [self._run_reference_on(source) for source in self.inputs]
            finally:
                self.reference.close()
            self.expected = [outputs for outputs in found if outputs is not None]
        return self.expected

    def run(self, library: Path, *, uses_winograd: bool = False) -> float | None:
        """The largest error; or None, with a warning, if nothing could be compared."""
        expected, model = self.run_reference(), load(library)
        random = self.reference.random_values.keys() & model.outputs
        if random:
            names = ", ".join(map(repr, sorted(random)))
            self.warnings.append(
                f"These outputs are random, so only their shapes and dtypes were checked: {names}."
            )
        errors, quantised = [], self.reference.quantised_check(library) if self.layers else None
        # Packed tokens' codes cannot be fed to the padded model.
        is_loose = quantised is not None and (quantised.has_unseen_codes or bool(self.masks))
        for case in expected:
            try:
                outputs = model(case.feed)
            except InputError as error:
                raise self._failure(f"it fails on {case.source.name}: {error}", case) from None
            given = case.outputs
            if quantised is not None and not is_loose:
                given = self._outputs_from_our_codes(quantised, case)
            for name, got, wanted in zip(model.outputs, outputs, given, strict=True):
                if name in random and isinstance(wanted, np.ndarray):
                    got, wanted = np.zeros_like(got), np.zeros_like(wanted)
                if name in self.masks:
                    wanted = zero_masked(wanted, case.feed, *self.masks[name])
                found = (compare_loosely if is_loose else self._compare)(got, wanted)
                if found.problem is not None and quantised is not None:
                    text = f"on {case.source.name}, output {name!r} differs from that of "
                    raise self._failure(f"{text}{self.reference.name} {found.problem}.", case)
                if found.problem is not None:
                    self._explain(library, case, name, found.problem, uses_winograd)
                elif name not in random and _has_content(wanted):
                    errors.append(found.error)
        if not errors and not self.warnings:
            why = f"{self.reference.name} gives no finite value" if expected else self._refusal
            self.warnings.append(f"The outputs were not checked: {why}. {REAL_INPUTS_HINT}")
        return max(errors, default=None)

    def distance(self, library: Path) -> float | None:
        """The largest error of a library whose outputs are meant to differ, as with int8."""
        model, errors = load(library), []
        for case in self.run_reference():
            for name, got, wanted in zip(
                model.outputs, model(case.feed), case.outputs, strict=True
            ):
                if name in self.masks:
                    wanted = zero_masked(wanted, case.feed, *self.masks[name])
                if case.source.is_given and name not in self.reference.random_values:
                    errors.append(self._compare(got, wanted).error)
        return max(filter(np.isfinite, errors), default=None)

    def _outputs_from_our_codes(self, check: QuantisedCheck, case: ReferenceOutputs) -> list[Any]:
        outputs, differing = check.run(case.feed)
        for value, how in differing:
            text = (
                f"on {case.source.name}, the first layer that differs from {self.reference.name} "
            )
            text += f"is {self.layers[value]}, which computes {value!r}. It differs {how}."
            raise self._failure(text, case)
        return outputs

    def _compare(self, got: Any, wanted: Any) -> Comparison:
        return compare(got, wanted, self.reference.tolerance)

    def _run_reference_on(self, source: CheckInput) -> ReferenceOutputs | None:
        """On the first attempt whose outputs are all finite, or else on the first that runs."""
        first = None
        for attempt in source.attempts:
            try:
                found = ReferenceOutputs(source, feed := attempt(), self.reference.run(feed))
            except ReferenceFailure as failure:
                if source.is_given and failure.is_of_inputs:
                    raise InputError(f"{source.name} does not fit: {failure}") from None
                self._refusal = str(failure).rstrip(".")
                continue
            if all(np.isfinite(output).all() for output in filter(_is_float, found.outputs)):
                return found
            if first is None or not any(map(_has_content, first.outputs)):
                first = found
        return first

    def _explain(
        self, library: Path, case: ReferenceOutputs, output: str, problem: str, winograd: bool
    ) -> None:
        """Raise, unless the difference arose where ONNX Runtime itself chose among near equals."""
        differing = self._differing_layers(library, case.feed)
        after_choice = self.reference.values_after_choices
        if (
            output in after_choice
            and differing is not None
            and differing.keys() <= after_choice.keys()
        ):
            warning = (
                f"The output {output!r} was checked only up to its {after_choice[output]}, which "
                "picks among values so near that rounding changes their order."
            )
            self.warnings += [warning] * (warning not in self.warnings)
            return
        text = f"on {case.source.name}, output {output!r} differs from that of "
        text += f"{self.reference.name} {problem}."
        if differing:
            value, how = next(iter(differing.items()))
            text += f"\nThe first layer that differs is {self.layers[value]}, which computes "
            text += f"{value!r}. It differs {how}."
        raise self._failure(text, case, _WINOGRAD_HINT if winograd else "")

    def _differing_layers(self, library: Path, feed: Feed) -> dict[str, str] | None:
        """How each value differs, in the order of computing; or None if none can be compared."""
        if not self.layers:
            return None
        wanted = self.reference.inner_values(feed, list(self.layers))
        differing = {}

        def visit(name: str, got: Any) -> None:
            # Without its padding a value has another shape, and float16 is computed in float32.
            is_random = name in self.reference.random_values
            if not is_random and name in wanted and wanted[name].shape == got.shape:
                problem = self._compare(got.astype(wanted[name].dtype), wanted[name]).problem
                differing.update({name: problem} if problem else {})

        NativeModel(library, None).trace(feed, visit)
        return differing if wanted else None

    def _failure(self, text: str, case: ReferenceOutputs, hint: str = "") -> AiotuneError:
        hints = [hint, "" if any(source.is_given for source in self.inputs) else REAL_INPUTS_HINT]
        hints.append("--no-check (check=False) writes it all the same.")
        return AiotuneError(f"{text}\nNo library was written. {' '.join(filter(None, hints))}")


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _has_content(value: Any) -> bool:
    return not _is_float(value) or not value.size or bool(np.isfinite(value).any())
