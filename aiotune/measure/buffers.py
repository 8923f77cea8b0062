"""The memory of one array or PyTorch tensor among the arguments, which is guarded and restored."""

import contextlib
import copy
import ctypes
import math
import sys
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from aiotune.measure.arg_roles import Out, is_tensor
from aiotune.measure.dtypes import is_ml_dtype, to_numpy

ALIGNMENT = 128  # Bytes. The manual promises kernels this much.
_GUARD_SIZE = 1024  # Bytes on each side of an array, in which an out-of-bounds write is noticed.
GUARD_BYTE = 0xFF  # NaN as a float, so that reading past the end spoils the answer too.


class Buffer:
    """Candidates get `value`. `restore` copies `original` to `raw`, which is the bytes of it."""

    def __init__(self, value: Any, raw: Any, guards: tuple[Any, ...] = ()) -> None:
        self.value, self.raw, self._guards = value, raw, guards
        self.original: NDArray[np.uint8] | None = None
        self._guard_byte = GUARD_BYTE

    @classmethod
    def empty(cls, out: Out) -> "Buffer":
        if isinstance(out.dtype, np.dtype):
            return cls._allocate(out.shape, out.dtype, "C")
        return TensorBuffer.like(sys.modules["torch"].empty(out.shape, dtype=out.dtype))

    @classmethod
    def copy_of(cls, source: Any, *, row_major: bool) -> "Buffer":
        """An aligned copy between two guard zones."""
        if is_tensor(source):
            return TensorBuffer.like(source).saved()
        order: Literal["C", "F"] = "F" if source.flags.f_contiguous and not row_major else "C"
        buffer = cls._allocate(source.shape, source.dtype, order)
        buffer.value[...] = source
        return buffer.saved()

    @classmethod
    def in_place(cls, source: Any) -> "Buffer":
        """For memory that must stay where it is, and so has no guard zones."""
        if is_tensor(source):
            return TensorBuffer(source, _tensor_bytes(source)).saved()
        return cls(source, _host_bytes(source)).saved()

    @classmethod
    def _allocate(cls, shape: tuple[int, ...], dtype: Any, order: Literal["C", "F"]) -> Self:
        size = math.prod(shape) * dtype.itemsize
        memory = np.full(size + 2 * _GUARD_SIZE + ALIGNMENT, GUARD_BYTE, np.uint8)
        start = _GUARD_SIZE + -(memory.ctypes.data + _GUARD_SIZE) % ALIGNMENT
        raw, end = memory[start : start + size], start + size
        guards = memory[start - _GUARD_SIZE : start], memory[end : end + _GUARD_SIZE]
        return cls(raw.view(dtype).reshape(shape, order=order), raw, guards)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements in `original`. One that NumPy lacks is given as its bits."""
        dtype: np.dtype[Any] = self.value.dtype
        return np.dtype(f"u{dtype.itemsize}") if is_ml_dtype(dtype) else dtype

    @property
    def as_given(self) -> Any:
        """`value` in the shape that it had before any call."""
        return self.value

    @property
    def began_as_zeros(self) -> bool:
        return self.original is None or not self.original.any()

    def read(self) -> NDArray[Any]:
        return np.asarray(self.value)

    def saved(self) -> Self:
        self.original = self._on_host(self.raw).copy()
        return self

    def restore(self) -> None:
        """An output has no original, and becomes zeros."""
        self.raw[:] = 0 if self.original is None else self.original

    def refresh(self) -> None:
        """As `restore`, if `original` has not changed since that."""
        self.restore()

    def fill(self, values: Any) -> None:
        self.value[...] = values

    def has_changed(self) -> bool:
        original = self.original
        return original is not None and not _are_same_bytes(self._on_host(self.raw), original)

    def fill_guards(self, byte: int) -> None:
        self._guard_byte = byte
        for guard in self._guards:
            guard[:] = byte

    def overrun(self) -> str | None:
        for guard, where in zip(self._guards, ("before the start", "past the end"), strict=False):
            if self._on_host(guard).tobytes() != bytes([self._guard_byte]) * _GUARD_SIZE:
                return where
        return None

    def _on_host(self, memory: Any) -> NDArray[np.uint8]:
        return np.asarray(memory)


class TensorBuffer(Buffer):
    """A call can also change a tensor's shape, storage and gradient, so those are restored too."""

    def __init__(self, value: Any, raw: Any, guards: tuple[Any, ...] = ()) -> None:
        super().__init__(value, raw, guards)
        self._torch = sys.modules["torch"]
        self._view = value.detach()
        self._device_copy: Any = None
        self._grad = value.grad.clone() if value.is_leaf and value.grad is not None else None

    @classmethod
    def like(cls, source: Any) -> Self:
        """A guarded copy on the same device. Its strides are kept, unless they leave gaps."""
        torch, size = sys.modules["torch"], source.nbytes
        total = (size + 2 * _GUARD_SIZE + ALIGNMENT,)
        memory = torch.full(total, GUARD_BYTE, dtype=torch.uint8, device=source.device)
        start = _GUARD_SIZE + -(memory.data_ptr() + _GUARD_SIZE) % ALIGNMENT
        end = start + size
        strides = source.stride() if is_dense(source) else source.contiguous().stride()
        tensor = source.new_empty(0)
        tensor.set_(memory.untyped_storage()[start:end], 0, source.shape, strides)
        tensor.copy_(source.detach())
        if isinstance(source, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, source.requires_grad)
        tensor.requires_grad_(source.requires_grad)
        tensor.grad = copy.deepcopy(source.grad) if source.is_leaf else None
        vars(tensor).update(vars(source))
        guards = memory[start - _GUARD_SIZE : start], memory[end : end + _GUARD_SIZE]
        return cls(tensor, memory[start:end], guards)

    @property
    def dtype(self) -> np.dtype[Any]:
        wide = to_numpy(self._view.new_empty(0)).dtype
        return np.dtype(f"u{self._view.element_size()}") if wide.metadata else wide

    @property
    def as_given(self) -> Any:
        return self._view

    def read(self) -> NDArray[Any]:
        return to_numpy(self.value)

    def restore(self) -> None:
        self._device_copy = None
        self._restore()

    def refresh(self) -> None:
        self._restore()
        if self._device_copy is None and not self.raw.is_cpu:
            self._device_copy = self.raw.clone()

    def _restore(self) -> None:
        with self._torch.inference_mode():  # Tensors that were made in that mode need it.
            if self.original is None:
                self.raw.zero_()
            elif self._device_copy is not None:
                self.raw.copy_(self._device_copy)
            elif self.raw.is_cpu:  # PyTorch would wake its threads, which then spin.
                _host_bytes(self.raw)[:] = self.original
            else:
                self.raw.copy_(self._torch.from_numpy(self.original))
        if self._has_moved():
            self.value.data = self._view
        if self.value.requires_grad and self.value.is_leaf:
            self.value.grad = copy.deepcopy(self._grad)

    def fill(self, values: Any) -> None:
        self._view.copy_(self._torch.from_numpy(np.array(values)))

    def has_changed(self) -> bool:
        has_grad = self.value.is_leaf and self.value.grad is not None
        return has_grad or self._has_moved() or super().has_changed()

    def remove_guards(self) -> bool:
        """Move the tensor to storage of its own, which can grow. False if it has no guards."""
        if not self._guards:
            return False
        view, self.raw, self._guards = self._view, self.raw.clone(), ()
        self._view = view.new_empty(0)
        self._view.set_(self.raw.untyped_storage(), 0, view.shape, view.stride())
        self.value.data = self._view
        return True

    def _has_moved(self) -> bool:
        now, before = ((t.data_ptr(), t.shape, t.stride()) for t in (self.value, self._view))
        return now != before

    def _on_host(self, memory: Any) -> NDArray[np.uint8]:
        # Unlike `numpy()`, this lets the tensor's storage still be resized.
        return _host_bytes(memory) if memory.is_cpu else np.asarray(memory.cpu().numpy())


def is_buffer(value: Any) -> bool:
    """Whether this is an array or tensor whose elements lie plainly in memory."""
    if not is_tensor(value):
        return isinstance(value, np.ndarray) and not value.dtype.hasobject
    torch = sys.modules["torch"]
    with contextlib.suppress(AttributeError, TypeError, RuntimeError):  # Sparse, or quantised.
        if type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_nested:
            to_numpy(value.new_empty(0))
            is_lazy = value.is_meta or value.is_conj() or value.is_neg()
            return value.layout == torch.strided and not is_lazy
    return False


def extent(array: Any) -> tuple[int, int]:
    """The address of the first byte of an array or tensor, and the one after its last."""
    if is_tensor(array):
        start, size = array.data_ptr(), array.element_size()
        strides = [size * stride for stride in array.stride()]
    else:
        start, size, strides = array.ctypes.data, array.itemsize, array.strides
    if not array.nbytes:
        return start, start
    reaches = [(side - 1) * stride for side, stride in zip(array.shape, strides, strict=True)]
    return start + sum(min(r, 0) for r in reaches), start + sum(max(r, 0) for r in reaches) + size


def is_dense(array: Any) -> bool:
    start, end = extent(array)
    return bool(end - start == array.nbytes)


def overlap(first: tuple[int, int], second: tuple[int, int]) -> bool:
    return max(first[0], second[0]) < min(first[1], second[1])


def _are_same_bytes(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> bool:
    """Eight at a time is several times as fast, and every checked call compares its inputs."""
    if first.size != second.size:
        return False
    end = first.size // 8 * 8
    words = first[:end].view(np.uint64), second[:end].view(np.uint64)
    return np.array_equal(*words) and first[end:].tobytes() == second[end:].tobytes()


def _host_bytes(array: Any) -> NDArray[np.uint8]:
    """A view that does not keep the memory alive."""
    start, end = extent(array)
    if start == end:
        return np.empty(0, np.uint8)
    return np.asarray((ctypes.c_uint8 * (end - start)).from_address(start))


def _tensor_bytes(tensor: Any) -> Any:
    torch, (start, end) = sys.modules["torch"], extent(tensor)
    offset = tensor.storage_offset() * tensor.element_size()
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return raw.set_(tensor.untyped_storage(), offset if end > start else 0, (end - start,))
