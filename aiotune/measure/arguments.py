"""A kernel's arguments inside the run worker: aligned, guarded, and restored between candidates.

A NumPy array that is itself an argument is an input, unless it is marked. Tensors, and arrays
inside containers and objects, may be written without a mark, and are then restored for every call.
"""

import contextlib
import dataclasses
import types
from collections.abc import Collection, MutableMapping, MutableSequence, MutableSet, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.advice import marking_outputs
from aiotune.core.errors import InputError
from aiotune.core.trial import Failure, Status
from aiotune.measure.arg_roles import InOut, Out, as_one_array, is_out, is_tensor
from aiotune.measure.buffers import Buffer, TensorBuffer, extent, is_buffer, is_dense, overlap
from aiotune.measure.dtypes import for_compiled_code, mantissa_bits, to_numpy
from aiotune.measure.harness import Corrupted
from aiotune.measure.snapshot import Snapshot

_MUTABLE = (MutableSequence, MutableMapping, MutableSet)
_PLAIN = (list, tuple, dict, set, bytearray)
_MAX_BUFFERS = 1000  # In one argument. Checking more guard zones would outweigh a trial.


@dataclasses.dataclass
class _Array:
    index: int
    label: str
    buffer: Buffer
    mark: type | None
    is_input: bool
    """Whether a call that changes it is wrong."""


class Arguments:
    """Candidates are called with `values`. That list and its arrays keep their addresses."""

    def __init__(self, given: Sequence[Any], *, row_major: bool) -> None:
        self.given, self.row_major = given, row_major
        self.values = list(given)
        self.mutated: list[int] = []
        """What the current candidate changes without a mark: first arrays, then containers."""
        self._arrays: list[_Array] = []
        self._containers: list[tuple[int, Snapshot]] = []
        self._unchanged: dict[int, Snapshot] = {}
        self._moved: dict[int, Any] = {}
        """From the id of each array or mark that was given to the array that candidates get."""
        plain = {i for i, arg in enumerate(given) if self._is_plain(arg)}
        snapshots = {i: _snapshot(arg) for i, arg in enumerate(given) if i not in plain}
        self._fixed = _must_stay(given, snapshots)
        for i, arg in enumerate(given):
            if i in plain:
                self.values[i] = self._add(i, f"args[{i}]", arg)
            else:
                self._add_nested(i, snapshots[i])
        self._outputs = [array for array in self._arrays if array.mark in (Out, InOut)]
        self._inouts = [a for a in self._arrays if a.mark and issubclass(a.mark, InOut)]
        self.output_labels = [array.label for array in self._outputs]
        self.output_indices = [array.index for array in self._outputs]
        self.inout_indices = [array.index for array in self._inouts]
        self._two_forms = [
            (array.index, array.buffer, view)
            for array in self._inouts
            if isinstance(given[array.index], InOut) and is_tensor(array.buffer.value)
            if (view := as_one_array(array.buffer.value)) is not None
        ]
        """Each `inout` tensor that can be given as an array too, on the same memory."""
        self._own = {id(array.buffer.value) for array in self._arrays}
        self._own |= {id(view) for _, _, view in self._two_forms}

    @property
    def has_two_forms(self) -> bool:
        return bool(self._two_forms)

    def give_arrays(self, as_arrays: bool) -> None:
        """Choose the form in which `values` holds each `inout` of a tensor that NumPy can take."""
        for index, buffer, view in self._two_forms:
            self.values[index] = view if as_arrays else buffer.value

    def has_changed_inouts(self) -> bool:
        """Whether the latest call changed one of those."""
        return any(buffer.has_changed() for _, buffer, _ in self._two_forms)

    def let_tensors_grow(self, error: Exception) -> bool:
        """If a guarded tensor may have refused to grow, unguard the unmarked ones and say so."""
        if "not resizable" not in str(error):
            return False
        buffers = [array.buffer for array in self._arrays if not array.mark]
        return sum(b.remove_guards() for b in buffers if isinstance(b, TensorBuffer)) > 0

    def outputs(self) -> list[NDArray[Any]]:
        return [array.buffer.read() for array in self._outputs]

    def out_arrays(self) -> list[NDArray[Any]]:
        """Writable views of each `out`. Those of tensors are flat."""
        buffers = [array.buffer for array in self._outputs if array.mark is Out]
        return [
            np.asarray(buffer.raw).view(buffer.dtype) if is_tensor(buffer.value) else buffer.value
            for buffer in buffers
            if getattr(buffer.value, "is_cpu", True)
        ]

    def inputs(self) -> list[Any]:
        """The arguments that are not `out`. A reference may change them, as a `reset` follows."""
        return [
            np.copy(value) if type(value) is np.ndarray and id(value) in self._own else value
            for value, arg in zip(self.values, self.given, strict=True)
            if not is_out(arg)
        ]

    def with_marks(self) -> list[Any]:
        """All the arguments as they are now, marked as they were given."""
        return [
            arg if is_out(arg) else type(arg)(value) if isinstance(arg, InOut) else value
            for value, arg in zip(self.values, self.given, strict=True)
        ]

    def originals(self) -> list[NDArray[Any]]:
        """The flat arrays that `reset` restores the inputs from."""
        return [array.ravel("K") for array in self.shaped_originals()]

    def shaped_originals(self, but_for: Collection[int] = ()) -> list[NDArray[Any]]:
        """The same, but for these arguments. Each has its shape, unless it is in an odd order."""
        return [
            buffer.original.view(buffer.dtype).reshape(_row_major_shape(buffer.as_given))
            for buffer in (array.buffer for array in self._arrays if array.index not in but_for)
            if buffer.original is not None and buffer.original.size
            if is_tensor(buffer.value) or is_dense(buffer.value)
        ]

    def plain_data(self) -> dict[int, Any]:
        """By index, the arguments that are text, or built-in containers without arrays."""
        containers = {
            index: snapshot for index, snapshot in self._containers if not snapshot.leaves
        }
        return {
            # Candidates get a tuple itself, and may change what it holds.
            index: containers[index].copy({}) if type(arg) is tuple else arg
            for index, arg in enumerate(self.given)
            if type(arg) in (str, bytes) or (index in containers and type(arg) in _PLAIN)
            if not self.row_major
        }

    def substitute(self, index: int, data: Any) -> None:
        """Replace an argument of `plain_data`. A list or a dict keeps its identity."""
        snapshot, value = _snapshot(data), self.values[index]
        self._containers = [(i, snapshot if i == index else old) for i, old in self._containers]
        if isinstance(value, list):
            value[:] = snapshot.copy({})
        elif isinstance(value, dict):
            value.clear()
            value.update(snapshot.copy({}))
        else:
            self.values[index] = snapshot.copy({})

    def narrowest_float(self) -> int | None:
        """The fewest mantissa bits among the arguments."""
        direct = [arg.dtype for arg in self.values if isinstance(arg, np.ndarray | np.generic)]
        others = [array.buffer.value for array in self._arrays]
        dtypes = [to_numpy(v.new_empty(0)).dtype if is_tensor(v) else v.dtype for v in others]
        # A float64 tensor, or one of a container, does not make a float32 result wrong.
        narrow = [bits for bits in map(mantissa_bits, dtypes) if bits and bits < 52]
        return min(filter(None, [*map(mantissa_bits, direct), *narrow]), default=None)

    def refresh(self) -> None:
        """Restore only what a correct call changes: `inout` arrays and what is `mutated`."""
        for array in self._inouts:
            array.buffer.refresh()
        for place in self.mutated:
            if place < len(self._arrays):
                self._arrays[place].buffer.refresh()
            else:
                index, snapshot = self._containers[place - len(self._arrays)]
                self.values[index] = snapshot.copy(self._moved)

    def reset(self, poisons: Sequence[Any] | None) -> None:
        """Restore every input, and fill each `out` with its poison values, or with zeros."""
        for array in self._arrays:
            array.buffer.restore()
        for index, snapshot in self._containers:
            if self._differs(index, snapshot):
                self.values[index] = snapshot.copy(self._moved)
        for array, poison in zip(self._outputs, poisons or (), strict=False):
            if array.mark is Out:
                array.buffer.fill(poison)

    def fill_guards(self, byte: int) -> None:
        for array in self._arrays:
            array.buffer.fill_guards(byte)

    def check_writes(self) -> None:
        """Raise if a call wrote out of bounds or into an input array. Also update `mutated`."""
        for array in self._arrays:
            if where := array.buffer.overrun():
                raise Corrupted(Status.WRONG_ANSWER, f"wrote {where} of {array.label}")
        changed = [not array.mark and array.buffer.has_changed() for array in self._arrays]
        for array, has_changed in zip(self._arrays, changed, strict=True):
            if has_changed and array.is_input:
                raise changed_input(array.label)
        changed += [self._differs(index, snapshot) for index, snapshot in self._containers]
        self.mutated = [place for place, has_changed in enumerate(changed) if has_changed]

    def holds(self, array: Any) -> bool:
        """Whether an array or tensor shares memory with an argument."""
        ours = (a.buffer.value for a in self._arrays)
        return any(overlap(extent(array), extent(value)) for value in ours)

    def changed_tensors(self) -> dict[str, Buffer]:
        """Those that are `mutated` and are arguments themselves, by their labels."""
        return {
            array.label: array.buffer
            for array in (self._arrays[i] for i in self.mutated if i < len(self._arrays))
            if is_tensor(self.given[array.index])
        }

    def _is_plain(self, arg: Any) -> bool:
        if self.row_major:
            return isinstance(arg, Out | InOut) or is_buffer(arg)
        return isinstance(arg, Out | InOut) or (type(arg) is np.ndarray and is_buffer(arg))

    def _add(self, index: int, label: str, given: Any) -> Any:
        """Make the buffer of an array or a mark, and return what candidates get in its place."""
        mark = type(given) if isinstance(given, Out | InOut) else None
        source = given.array if isinstance(given, InOut) else given
        is_plain = given is self.given[index] and self._is_plain(given)
        if self.row_major:
            source = for_compiled_code(source)
        if isinstance(source, Out):
            buffer = Buffer.empty(source)
        elif not is_plain and id(given) in self._fixed:
            buffer = Buffer.in_place(source)
        else:
            buffer = Buffer.copy_of(source, row_major=self.row_major)
        self._arrays.append(_Array(index, label, buffer, mark, is_plain and not mark))
        return buffer.value

    def _add_nested(self, index: int, snapshot: Snapshot) -> None:
        arg = self.given[index]
        has_marks = any(isinstance(leaf, Out | InOut) for leaf in snapshot.leaves)
        if has_marks and not snapshot.is_copyable:
            raise InputError(
                f"args[{index}] holds out() or inout() beside something that cannot be copied. "
                "Pass them as arguments of their own."
            )
        for nth, leaf in enumerate(snapshot.leaves, 1):
            label = f"args[{index}]" if leaf is arg else f"array {nth} of args[{index}]"
            is_kept = isinstance(leaf, Out | InOut) or is_buffer(leaf)
            if id(leaf) in self._fixed and isinstance(leaf, np.ndarray):
                is_kept = leaf.flags.writeable
            if is_kept and id(leaf) not in self._moved:
                self._moved[id(leaf)] = self._add(index, label, leaf)
        if is_buffer(arg):
            self.values[index] = self._moved.get(id(arg), arg)
        elif snapshot.is_copyable and (snapshot.leaves or _is_container(arg)):
            self._containers.append((index, snapshot))
            if snapshot.leaves or isinstance(arg, _MUTABLE):
                self.values[index] = snapshot.copy(self._moved)

    def _differs(self, index: int, snapshot: Snapshot) -> bool:
        own = self._own | {*map(id, snapshot.leaves)}
        if index not in self._unchanged:
            fresh = snapshot.copy(self._moved)
            self._unchanged[index] = Snapshot(fresh, lambda part: id(part) in own)
        now = Snapshot(self.values[index], lambda part: id(part) in own)
        return not now.equals(self._unchanged[index])


def changed_input(label: str) -> Failure:
    advice = f" If it should, mark it {how}." if (how := marking_outputs()) else ""
    return Failure(Status.WRONG_ANSWER, f"changed {label}, which is an input.{advice}")


def _row_major_shape(array: Any) -> tuple[int, ...]:
    is_row_major = array.is_contiguous() if is_tensor(array) else array.flags.c_contiguous
    return tuple(array.shape) if is_row_major else (-1,)


def _is_container(arg: Any) -> bool:
    with contextlib.suppress(Exception):
        if isinstance(arg, tuple) and hash(arg):  # It holds no list, dict or set.
            return False
    is_record = dataclasses.is_dataclass(arg) or isinstance(arg, types.SimpleNamespace)
    return is_record or isinstance(arg, (*_MUTABLE, tuple))


def _snapshot(arg: Any) -> Snapshot:
    """Its leaves are marks, arrays and tensors, and other libraries' arrays, which are shared."""
    count, is_mutable = 0, isinstance(arg, _MUTABLE)

    def is_leaf(part: Any) -> bool:
        nonlocal count
        if isinstance(part, Out | InOut):
            return True
        if not is_buffer(part):
            return not is_mutable and hasattr(part, "__dlpack__") and not isinstance(part, type)
        count += 1
        return count <= _MAX_BUFFERS and (
            is_tensor(part) or type(part) is np.ndarray or not is_mutable
        )

    snapshot = Snapshot(arg, is_leaf)
    try:
        if snapshot.is_copyable:
            snapshot.copy({})
    except Exception:
        snapshot.is_copyable = False
    return snapshot


def _must_stay(given: Sequence[Any], snapshots: dict[int, Snapshot]) -> set[int]:
    """The ids of arrays and tensors whose copy would not behave as they do."""
    arrays, fixed = {}, set()
    for index, snapshot in snapshots.items():
        for leaf in filter(is_buffer, snapshot.leaves):
            if not snapshot.is_copyable:
                fixed.add(id(leaf))
            if is_tensor(leaf) or not isinstance(given[index], _MUTABLE):
                arrays[id(leaf)] = leaf
    tensors = [*filter(is_tensor, arrays.values())]
    has_graph = any(tensor.grad_fn is not None for tensor in tensors)
    fixed |= {id(t) for t in tensors if has_graph or not t.nbytes or t.is_pinned()}
    fixed |= {key for key, a in arrays.items() if not is_tensor(a) and type(a) is not np.ndarray}
    fixed |= {key for key, array in arrays.items() if not is_dense(array)}
    reach, reaching = 0, 0
    for (start, end), key in sorted((extent(array), key) for key, array in arrays.items()):
        if start < reach:
            fixed |= {key, reaching}
        reach, reaching = max((reach, reaching), (end, key))
    return fixed
