"""The parts of a kernel's inputs that can be given other values, at the same addresses."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from aiotune.measure.arguments import Arguments

Parts = dict[int, Any]
"""Values for some parts, by their positions among all."""


class InputParts:
    def __init__(self, arguments: Arguments, given: Sequence[Any], *, row_major: bool) -> None:
        self._row_major = row_major
        self.values: Parts = dict(enumerate(arguments.originals()))
        self.outputs = arguments.out_arrays()
        self.nbytes = sum(array.nbytes for array in [*self.values.values(), *self.outputs])
        self._given = given

    def differences(self, given: Sequence[Any]) -> Parts:
        """The parts in which other arguments differ. Raises unless they have the same form."""
        for ours, theirs in zip(self._given, given, strict=True):
            if np.isscalar(ours) and ours != theirs:
                raise ValueError("a scalar differs")
        others = Arguments(given, row_major=self._row_major).originals()
        pairs = dict(enumerate(zip(self.values.values(), others, strict=True)))
        if any((old.shape, old.dtype) != (new.shape, new.dtype) for old, new in pairs.values()):
            raise ValueError("an array has another shape or type")
        return {place: new for place, (old, new) in pairs.items() if not np.array_equal(old, new)}

    @contextlib.contextmanager
    def replaced(self, changes: Parts) -> Iterator[None]:
        """Meanwhile, `Arguments.reset` restores these values."""
        before = {place: self.values[place].copy() for place in changes}
        try:
            for place, values in changes.items():
                self.values[place][...] = values
            yield
        finally:
            for place, values in before.items():
                self.values[place][...] = values
