"""Checks a call that the user's program made, whose arguments carry no `out` or `inout` marks.

Any of them may be written. So the answer is what the call returns, together with all that its
arguments hold afterwards. Each argument is given to `Arguments` in a tuple of its own, since arrays
in containers may be written without a mark, and are then restored for every call.
"""

import re
import sys
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiotune.core.jsonvalue import Config
from aiotune.core.trial import Failure, Status
from aiotune.measure.buffers import extent, is_buffer
from aiotune.measure.check import ReferenceOutputs
from aiotune.measure.kernel_harness import Candidate, CheckSpec
from aiotune.tasks.python.function_harness import FunctionHarness, to_numpy_within
from aiotune.tasks.python.stale_outputs import spoil_stale_outputs
from aiotune.tasks.python.torch_mode import TorchMode

_RETURNED = "the return value"
_LABEL = re.compile(rf"{_RETURNED}\['([^']+)'\]")
_SCALARS = frozenset((bool, int, float, complex, str, bytes, type(None)))
_MAX_DEPTH = 4
_ALIGNMENT = 16  # Bytes. Unpickled memory has this much, and no dtype needs more.


@dataclass
class Callee:
    """Calls a function, or launches a kernel on a grid, with arguments that come in tuples."""

    function: Any
    keywords: Sequence[str] = ()
    """The names of the last arguments, which were given by keyword."""
    grid: Any = None

    def __call__(self, /, *boxes: tuple[Any], **config: Any) -> Any:
        values = [value for (value,) in boxes]
        if self.keywords:
            config |= zip(self.keywords, values[-len(self.keywords) :], strict=True)
            del values[-len(self.keywords) :]
        if self.grid is None:
            return self.function(*values, **config)
        self.function[self.grid](*values, **config)  # What it returns is its compiled code.
        return None


@dataclass
class UserCall:
    """One call of a decorated function."""

    decorated: Any
    values: Sequence[Any]
    names: Sequence[str]
    """A label for each value: the name of its parameter, if that has one."""
    keywords: Sequence[str]
    grid: Any

    def boxes(self) -> tuple[tuple[Any], ...]:
        return tuple((value,) for value in _with_layouts(self.values))


class CallHarness(FunctionHarness):
    def __init__(
        self,
        call: UserCall,
        scratch: Collection[str],
        spec: CheckSpec,
        jits: Collection[str],
        uses_tf32: bool,
        by_events: bool,
        torch_mode: TorchMode,
    ) -> None:
        # The undecorated function is not pickled here: it cannot be imported under its name.
        callee = Callee(None, call.keywords, call.grid)
        super().__init__(callee, spec, jits, uses_tf32, by_events, torch_mode)
        self._decorated = call.decorated
        self._checked = {at: name for at, name in enumerate(call.names) if name not in scratch}

    @property
    def _users_function(self) -> object:
        return self._decorated.__wrapped__

    def _in_context(self, call: Callable[..., Any], config: Config) -> Callable[..., Any]:
        assert isinstance(self.function, Callee)
        self.function.function = self._decorated.__wrapped__
        pin = self._decorated._pin(config)

        def pinned(*args: Any, **keywords: Any) -> Any:
            with pin:
                return call(*args, **keywords)

        return super()._in_context(pinned, config)

    def _set_reference(self, compute: Callable[[], Any]) -> None:
        buffers = [array.buffer for array in self.arguments._arrays if array.index in self._checked]
        if buffers:
            spoil_stale_outputs(buffers, lambda: (compute() or {}).get(_RETURNED) is not None)
        super()._set_reference(compute)

    def to_host(self, returned: Any) -> Any:
        values = self.arguments.values
        held = ((name, _contents(values[at][0], _MAX_DEPTH)) for at, name in self._checked.items())
        answer = {name: to_numpy_within(part) for name, part in held if part is not None}
        result = super().to_host(returned)
        return None if result is None and not answer else {_RETURNED: result, **answer}

    def call_and_check(
        self, candidate: Candidate, expected: ReferenceOutputs | None
    ) -> tuple[float, Any]:
        try:
            return super().call_and_check(candidate, expected)
        except Failure as failure:
            if type(failure) is not Failure or failure.status is not Status.WRONG_ANSWER:
                raise
            raise Failure(failure.status, _LABEL.sub(r"\1", str(failure))) from None


def _contents(value: Any, depth: int, *, only_arrays: bool = False) -> Any:
    """What is compared of an argument, or None if nothing is.

    Of an object, that is the arrays in its public attributes. The rest may be counters and caches.
    """
    if is_buffer(value):
        return value
    if isinstance(value, bytearray):
        return np.frombuffer(bytes(value), np.uint8)
    if not depth or isinstance(value, type) or type(value) is type(sys):
        return None
    if isinstance(value, list | tuple | deque | set):
        if {*map(type, value)} <= _SCALARS:
            is_fixed = only_arrays or isinstance(value, tuple)
            return None if is_fixed else set(value) if isinstance(value, set) else list(value)
        items: Any = () if isinstance(value, set) else enumerate(value)
    elif isinstance(value, Mapping):
        items = value.items()
    else:
        attributes = getattr(value, "__dict__", {}).items()
        items, only_arrays = (item for item in attributes if item[0][:1] != "_"), True
    parts = {}
    for key, item in items:
        if type(item) not in _SCALARS:
            parts[key] = _contents(item, depth - 1, only_arrays=only_arrays)
        elif not only_arrays:
            parts[key] = item
    return {key: part for key, part in parts.items() if part is not None} or None


@dataclass
class _View:
    """Unpickles as an array with these strides, in memory that other arrays may share."""

    array: Any
    memory: bytearray
    offset: int

    def __reduce__(self) -> tuple[Any, ...]:
        array = self.array
        return np.ndarray, (array.shape, array.dtype, self.memory, self.offset, array.strides)


def _with_layouts(values: Sequence[Any]) -> list[Any]:
    """Pickle would close an array's gaps and part arrays that overlap, which changes a kernel."""
    arrays = {id(v): v for v in values if type(v) is np.ndarray and is_buffer(v) and v.size}
    groups: list[list[Any]] = []
    reach = 0
    for array in sorted(arrays.values(), key=extent):
        start, end = extent(array)
        if start >= reach:
            groups.append([])
        groups[-1].append(array)
        reach = max(reach, end)
    views = {}
    for group in groups:
        if len(group) > 1 or not group[0].flags.forc:
            start = extent(group[0])[0] // _ALIGNMENT * _ALIGNMENT
            memory = bytearray(max(extent(array)[1] for array in group) - start)
            for array in group:
                view = views[id(array)] = _View(array, memory, array.ctypes.data - start)
                make, arguments = view.__reduce__()
                make(*arguments)[...] = array
    return [views.get(id(value), value) for value in values]
