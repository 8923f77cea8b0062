"""The parts of a kernel's inputs that can be given other values, at the same addresses.

A part is an array or a tensor, at any depth, or an argument of plain data such as a list.
"""

import contextlib
import copy
import pickle
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from aiotune.measure import derived_inputs
from aiotune.measure.arguments import Arguments

Parts = dict[int, Any]
"""Values for some parts. An array's key is its place among the arrays; others' are negative."""

_MIN_LENGTH = 16  # A shorter sequence of numbers may be a shape or a setting.


class InputParts:
    def __init__(self, arguments: Arguments, fixed_indices: Collection[int]) -> None:
        self._arguments, self._fixed_indices = arguments, fixed_indices
        self.values: Parts = dict(enumerate(arguments.shaped_originals(fixed_indices)))
        self.outputs = arguments.out_arrays()
        self.nbytes = sum(array.nbytes for array in [*self.values.values(), *self.outputs])
        self.values |= {~index: data for index, data in arguments.plain_data().items()}

    def derive(self, way: derived_inputs.Derivation, seed: int, places: Collection[int]) -> Parts:
        derived = {place: _derive(way, self.values[place], seed) for place in places}
        return {place: part for place, part in derived.items() if part is not self.values[place]}

    def differences(self, given: Sequence[Any]) -> Parts:
        """The parts in which other arguments differ. Empty unless they have the same form."""
        pairs = zip(self._arguments.given, given, strict=True)
        if any(isinstance(ours, int | float | np.generic) and ours != new for ours, new in pairs):
            return {}
        arguments = Arguments(given, row_major=self._arguments.row_major)
        others = InputParts(arguments, self._fixed_indices).values
        if [*map(_form, others.values())] != [*map(_form, self.values.values())]:
            return {}
        return {place: new for place, new in others.items() if _differ(new, self.values[place])}

    @contextlib.contextmanager
    def replaced(self, changes: Parts) -> Iterator[None]:
        """Meanwhile, `Arguments.reset` restores these values."""
        before = {place: copy.copy(self.values[place]) for place in changes}
        try:
            self._assign(changes)
            yield
        finally:
            self._assign(before)

    def _assign(self, parts: Parts) -> None:
        for place, part in parts.items():
            if place < 0:
                self._arguments.substitute(~place, part)
            else:
                self.values[place][...] = part


def _derive(way: derived_inputs.Derivation, part: Any, seed: int) -> Any:
    """Returns `part` itself if it stays as it is."""
    if isinstance(part, np.ndarray):
        derived = derived_inputs.derive(way, part, seed)
        return part if derived is None else derived
    if type(part) not in (list, tuple, dict):
        return part
    items = [*part.values()] if type(part) is dict else part
    if len(items) >= _MIN_LENGTH and {*map(type, items)} in ({int}, {float}):
        array = np.array(items)
        is_exact = (array.dtype.kind == "f") == (type(items[0]) is float)
        if not is_exact or (derived := derived_inputs.derive(way, array, seed)) is None:
            return part
        new = derived.tolist()
    else:
        new = [_derive(way, item, seed) for item in items]
        if all(after is before for after, before in zip(new, items, strict=True)):
            return part
    return dict(zip(part, new, strict=True)) if type(part) is dict else type(part)(new)


def _form(part: Any) -> object:
    return (part.shape, part.dtype) if isinstance(part, np.ndarray) else type(part)


def _differ(new: Any, old: Any) -> bool:
    if isinstance(new, np.ndarray):
        return not derived_inputs.are_equal(new, old)
    return pickle.dumps(new) != pickle.dumps(old)
