"""A task's `verify`: the user's own judgement of the outputs, in place of the comparison."""

import contextlib
import copy
import functools
import reprlib
from collections.abc import Callable, Collection
from typing import Any, NoReturn, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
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
        count = len(arguments.output_indices)
        is_list = isinstance(answer, list | tuple) and len(answer) == count > 0
        if is_list and all(isinstance(part, np.ndarray) for part in answer):  # A kernel's outputs.
            answer = _as_given(answer)
        self._answer = copy.deepcopy(answer)
        self._listed: Collection[int] | None = None
        """The parameters of `verify` that it reads as lists, once a passed check has shown that."""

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
        outputs = self._arguments.outputs()
        got = _as_given(outputs) if outputs else returned
        # Kernel Tuner's lists have an entry for every argument.
        places = {0, *self._arguments.output_indices}

        def pair() -> list[Any]:
            return [copy.deepcopy(got) if outputs else got, copy.deepcopy(self._answer)]

        listed = self._listed
        if listed is None:
            listed = _read_as_lists(self._verify, pair, places) if len(outputs) < 2 else ()
        try:
            verdict = self._verify(*_with_lists(pair(), listed, places))
            verdicts = np.asarray(to_numpy(verdict))
        except Exception as error:
            is_verdict = isinstance(error, AssertionError)
            status = Status.WRONG_ANSWER if is_verdict else Status.RUN_ERROR
            raise Failure(status, f"verify raised {describe(error)}") from None
        if verdicts.dtype != bool:  # The size of an error, or a generator, would count as true.
            shown = reprlib.repr(verdict)
            raise Failure(Status.RUN_ERROR, f"verify returned {shown}, not True or False")
        if not verdicts.all():
            raise Failure(Status.WRONG_ANSWER, f"verify refuses its answer\n{reprlib.repr(got)}")
        self._listed = listed


class _UsedWhole(BaseException):
    """Ends a call of `verify`. It is no `Exception`, since NumPy catches those in places."""


class _Watched(NDArrayOperatorsMixin):
    """Stands for an array, to learn whether `verify` does more with it than take one entry."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.indices: set[int] = set()

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, int):
            raise _UsedWhole(self)
        self.indices.add(index)
        if len(self.indices) > 1:
            raise _UsedWhole(self)
        return self.value[index]

    def __len__(self) -> int:
        return len(self.value)

    def _use_whole(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise _UsedWhole(self)

    __array__ = __array_ufunc__ = __getattr__ = __iter__ = __float__ = _use_whole


def _read_as_lists(verify: Verify, pair: Callable[[], list[Any]], places: set[int]) -> set[int]:
    """The parameters of which `verify` takes nothing but one of `places`, as in `outputs[0]`.

    Given the bare array, such a function would check one element, and pass a wrong kernel.
    """
    listed: set[int] = set()
    unknown = {at for at, value in enumerate(pair()) if _is_bare(value)}
    while unknown:
        given = _with_lists(pair(), listed, places)
        watched = {at: _Watched(given[at]) for at in unknown}
        try:
            verify(*(watched.get(at, value) for at, value in enumerate(given)))
            has_failed = False
        except _UsedWhole as use:
            unknown -= {at for at in unknown if watched[at] is use.args[0]}
            continue
        except Exception:
            has_failed = True
        if not (indexed := {at for at in unknown if watched[at].indices}):
            break
        unknown -= indexed
        for at in indexed:
            is_whole = not has_failed and to_numpy(given[at]).shape[:1] == (1,)
            if watched[at].indices <= places and not is_whole:
                listed.add(at)
    return listed


def _is_bare(value: Any) -> bool:
    return hasattr(value, "__array__") or isinstance(value, int | float | complex)


def _with_lists(pair: list[Any], listed: Collection[int], places: set[int]) -> list[Any]:
    return [[value] * (max(places) + 1) if at in listed else value for at, value in enumerate(pair)]


def _as_given(outputs: list[NDArray[Any]]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
