"""What a kernel's outputs, or its return value, should be."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.errors import InputError
from aiotune.measure import error_bound
from aiotune.measure.arguments import Arguments
from aiotune.measure.check import Expected, ExpectedArray, Tolerance


class ReferenceOutputs:
    def __init__(self, answer: Any, arguments: Arguments, tolerance: Tolerance) -> None:
        if answer is None:
            raise InputError("reference returned None. It must return the expected result.")
        self._arguments = arguments
        self._tolerance = tolerance
        outputs = arguments.outputs()
        self._outputs = list(self._match(answer, outputs)) if outputs else []
        self._returned = None if outputs else Expected(answer, "the return value", tolerance)

    @classmethod
    def of(
        cls, compute: Callable[[], Any], arguments: Arguments, tolerance: Tolerance
    ) -> "ReferenceOutputs":
        """From a source of right answers, which is asked again to fit the default tolerances."""

        def arrays() -> list[NDArray[Any]]:
            return [one.values for one in cls(compute(), arguments, tolerance)._arrays()]

        start = time.perf_counter()
        expectation = cls(compute(), arguments, tolerance)
        if tolerance.rtol is None and tolerance.atol is None:
            expected, seconds = expectation._arrays(), time.perf_counter() - start
            found = error_bound.measure(
                arguments.originals(), [one.values for one in expected], arrays, seconds
            )
            for array, its_sums in zip(expected, found, strict=True):
                array.sums = its_sums
        return expectation

    @functools.cached_property
    def poisons(self) -> list[Any]:
        pairs = zip(self._outputs, self._arguments.outputs(), strict=True)
        return [expected.poison(output.dtype) for expected, output in pairs]

    def check(self, returned: Any) -> None:
        for expected, got in zip(self._outputs, self._arguments.outputs(), strict=True):
            expected.check(got)
        if self._returned is not None:
            self._returned.check(returned)

    def _arrays(self) -> list[ExpectedArray]:
        return self._outputs if self._returned is None else list(self._returned.arrays())

    def _match(self, answer: Any, outputs: list[NDArray[Any]]) -> Iterator[ExpectedArray]:
        several = isinstance(answer, tuple | list)
        answers = answer if several and (len(outputs) > 1 or len(answer) == 1) else [answer]
        if len(answers) != len(outputs):
            raise InputError(
                f"reference returned {len(answers)} value(s), but args has {len(outputs)} marked "
                "with out() or inout()."
            )
        for at, values, output in zip(self._arguments.output_places, answers, outputs, strict=True):
            values = np.asarray(values)
            flat = values.ndim <= 1 or output.ndim <= 1
            if values.shape != output.shape and not (flat and values.size == output.size):
                raise InputError(
                    f"reference returned shape {values.shape} for args[{at}], whose shape is "
                    f"{output.shape}."
                )
            yield ExpectedArray(values.reshape(output.shape), f"args[{at}]", self._tolerance)
