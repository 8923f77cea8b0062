"""A task's `verify`: the user's own judgement of the outputs, in place of the comparison."""

import contextlib
import copy
import functools
import reprlib
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from aiotune.core.errors import InputError
from aiotune.core.trial import Failure, Status
from aiotune.measure.arguments import Arguments
from aiotune.measure.check import ExpectedArray, ReferenceOutputs, Tolerance, flatten
from aiotune.measure.dtypes import to_numpy
from aiotune.measure.harness import describe

Verify = Callable[[Any, Any], Any]


class VerifiedOutputs(ReferenceOutputs):
    """The answer may have any form, as when outputs are partial sums, or be None."""

    def __init__(self, answer: Any, arguments: Arguments, verify: Verify) -> None:
        self._arguments, self._verify = arguments, verify
        is_list = isinstance(answer, list) and len(answer) == len(arguments.output_indices) > 0
        if is_list and all(isinstance(part, np.ndarray) for part in answer):  # A kernel's outputs.
            answer = _as_given(answer)
        self._answer = copy.deepcopy(answer)

    def for_answer(self, answer: Any) -> Self:
        return type(self)(answer, self._arguments, self._verify)

    @property
    def values(self) -> list[NDArray[Any]]:
        parts = (part for part in flatten(self._answer) if part is not None)
        return [np.asarray(to_numpy(part)) for part in parts]

    @functools.cached_property
    def poisons(self) -> list[Any]:
        """Values far from the answer if that fits the outputs, or else far from zero."""
        outputs = self._arguments.outputs()
        with contextlib.suppress(InputError, TypeError, ValueError):
            return ReferenceOutputs(self._answer, self._arguments, Tolerance()).poisons
        zeros = (ExpectedArray(np.zeros_like(output), "", Tolerance()) for output in outputs)
        return [far.poison(output.dtype) for far, output in zip(zeros, outputs, strict=True)]

    def check(self, returned: Any) -> None:
        """`verify` gets copies, so it may sort or otherwise change them."""
        outputs = [output.copy() for output in self._arguments.outputs()]
        got = _as_given(outputs) if outputs else returned
        try:
            verdict = self._verify(got, copy.deepcopy(self._answer))
            is_right = bool(np.all(verdict))
        except Exception as error:
            is_verdict = isinstance(error, AssertionError)
            status = Status.WRONG_ANSWER if is_verdict else Status.RUN_ERROR
            raise Failure(status, f"verify raised {describe(error)}") from None
        if verdict is None:  # Taking that for a pass would let a forgotten `return` pass them all.
            raise Failure(Status.RUN_ERROR, "verify returned None, not True or False")
        if not is_right:
            raise Failure(Status.WRONG_ANSWER, f"verify refuses its answer\n{reprlib.repr(got)}")


def _as_given(outputs: list[NDArray[Any]]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
