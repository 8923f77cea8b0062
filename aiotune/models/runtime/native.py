"""A library of version 2, called through its C interface."""

import ctypes
import functools
import itertools
import math
import os
import platform
import struct
import sys
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from aiotune.core import machine, system_faults
from aiotune.core.errors import AiotuneError, InputError
from aiotune.models.runtime import c_interface, callbacks, file_format
from aiotune.models.runtime.fallback import FallbackPiece, require_onnx_runtime
from aiotune.models.runtime.inputs import UNKNOWN_SHAPE, in_order
from aiotune.models.runtime.memory import RECYCLED_BYTES, OutputPool, address
from aiotune.models.runtime.node_arg import NodeArg, onnx_type
from aiotune.models.types import Tensor

_CACHED_SHAPES = 256
_MACHINES = {"arm64": "aarch64", "amd64": "x86_64"}
_SYSTEMS = {b"\x7fELF": "Linux", b"MZ": "Windows", b"\xcf\xfa\xed\xfe": "macOS"}
"""By the first bytes of their libraries."""

Shapes = tuple[tuple[int, ...], ...]


class _Tensors:
    """An array of `aiotune_tensor`s that lacks only its data pointers."""

    def __init__(self, shapes: Shapes) -> None:
        sides = [side for shape in shapes for side in shape]
        self._sides = (ctypes.c_int64 * len(sides))(*sides)
        self._pack = struct.Struct(c_interface.TENSOR_FORMAT * len(shapes)).pack
        self._fields: list[int] = []
        start = ctypes.addressof(self._sides)
        for shape in shapes:
            self._fields += 0, start, len(shape)
            start += len(shape) * ctypes.sizeof(ctypes.c_int64)

    def with_data(self, addresses: Sequence[int]) -> bytes:
        fields = self._fields.copy()
        fields[::3] = addresses
        return self._pack(*fields)


@dataclass(frozen=True)
class _SizedCall:
    """What calls with the same input shapes share."""

    inputs: _Tensors
    outputs: _Tensors
    allocations: list[tuple[tuple[int, ...], np.dtype[Any], int]]
    """Each output's shape, dtype and bytes."""


_NO_DATA = np.empty((), np.uint8)
"""What C is given for a port that only ONNX Runtime reads or writes."""


class NativeModel:
    """Any number of threads may call it at once."""

    def __init__(self, path: Path, threads: int | None = None) -> None:
        with path.open("rb") as file:
            contents = file_format.read(file, path)
            self.manifest = manifest = contents.manifest
            self.threads: int = threads or manifest["target"]["threads"]
            self._open(file, path, contents)
        self.pieces = self._open_pieces(path)
        self.inputs = {port["name"]: _tensor_of(port) for port in manifest["inputs"]}
        self.outputs: list[str] = [port["name"] for port in manifest["outputs"]]
        self.metadata: dict[str, Any] = manifest["metadata"]
        self._dtypes = [
            (port["name"], None if port["shape"] is None else np.dtype(port["dtype"]))
            for port in manifest["inputs"]
        ]
        self._pool = OutputPool(len(manifest["outputs"]))
        self._sized_calls: dict[Shapes, _SizedCall] = {}
        self._choice = 0

    def choose(self, choice: int) -> None:
        """Run another of the library's sets of kernels from now on."""
        self._choice = choice

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        return self._call(feed, None, None)

    def profile(self, feed: Mapping[str, Any]) -> list[tuple[str, float]]:
        timings = (c_interface.StepTiming * self._library.aiotune_step_count(self._handle))()
        self._call(feed, timings, None)
        return [(step.task.decode(), step.seconds) for step in timings if step.task is not None]

    def trace(self, feed: Mapping[str, Any], visit: callbacks.Visitor) -> list[Any]:
        """Run, and show `visit` each named value, which is valid only until it returns."""
        return self._call(feed, None, visit)

    def describe(self, side: str) -> list[NodeArg]:
        """The `inputs` or the `outputs`. ONNX Runtime describes those that only it handles."""
        described = []
        for position, port in enumerate(self.manifest[side]):
            shape, kind = port["shape"], onnx_type(port["dtype"])
            for piece in self.pieces if shape is None else ():
                if found := piece.declared(side, position):
                    shape, kind = found.shape, found.type
            names = self.metadata.get("symbols", {})
            described.append(NodeArg(port["name"], [names.get(s, s) for s in shape or ()], kind))
        return described

    def _call(
        self, feed: Mapping[str, Any], timings: Any, visit: callbacks.Visitor | None
    ) -> list[Any]:
        values = arrays = self._ready_arrays(feed)
        if values is None or arrays is None:
            values = in_order(self.inputs, feed)
            pairs = zip(values, self._dtypes, strict=True)
            arrays = [_NO_DATA if dtype is None else value for value, (_, dtype) in pairs]
        addresses = [*map(address, arrays)]
        shapes = tuple([array.shape for array in arrays])
        sized = self._sized_calls.get(shapes) or self._size_call(shapes, addresses)
        outputs = self._allocate(sized, shapes)
        pointers = (
            sized.inputs.with_data(addresses),
            sized.outputs.with_data([*map(address, outputs)]),
        )
        if self.pieces or visit or timings is not None:
            context = callbacks.CallContext(self.pieces, values, outputs.copy(), visit)
            return self._call_with_callbacks(pointers, context, timings)
        options = _plain_options(self.threads, self._choice)
        if status := self._library.aiotune_run(self._handle, *pointers, options):
            raise c_interface.failure(self._library, status)
        return outputs

    def _call_with_callbacks(
        self, pointers: tuple[bytes, bytes], context: callbacks.CallContext, timings: Any
    ) -> list[Any]:
        options = c_interface.Options(self.threads, timings, callbacks.run_piece)
        options.context, options.choice = context, self._choice
        if context.visit:
            options.trace = callbacks.trace_value
        status = self._library.aiotune_run(self._handle, *pointers, ctypes.byref(options))
        if context.error is not None:
            try:
                raise context.error
            finally:
                context.error = None  # Its traceback refers to the context.
        if status:
            raise c_interface.failure(self._library, status)
        if context.pieces_done != len(self.pieces):  # ctypes drops a signal's exception.
            raise AiotuneError("The model was interrupted.")
        return context.outputs

    def _ready_arrays(self, feed: Mapping[str, Any]) -> list[Any] | None:
        """The inputs, if all can be passed as they are."""
        arrays = []
        for name, dtype in self._dtypes:
            array = feed.get(name)
            if type(array) is not np.ndarray or array.dtype is not dtype:
                return None
            flags = array.flags
            if not (flags.c_contiguous and flags.aligned):
                return None
            arrays.append(array)
        return arrays if len(arrays) == len(feed) else None

    def _size_call(self, shapes: Shapes, addresses: Sequence[int]) -> _SizedCall:
        ports, inputs = self.manifest["outputs"], _Tensors(shapes)
        ranks = [len(port["shape"] or ()) for port in ports]
        sides = (ctypes.c_int64 * sum(ranks))()
        pointers = inputs.with_data(addresses)
        if status := self._library.aiotune_output_shapes(self._handle, pointers, sides):
            raise c_interface.failure(self._library, status)
        remaining = iter(sides)
        output_shapes = tuple(tuple(itertools.islice(remaining, rank)) for rank in ranks)
        allocations = []
        for port, shape in zip(ports, output_shapes, strict=True):
            dtype = _NO_DATA.dtype if port["shape"] is None else np.dtype(port["dtype"])
            allocations.append((shape, dtype, math.prod(shape) * dtype.itemsize))
        sized = _SizedCall(inputs, _Tensors(output_shapes), allocations)
        if not self.manifest["outputs_depend_on_counts"]:
            if len(self._sized_calls) >= _CACHED_SHAPES:
                self._sized_calls.clear()
            self._sized_calls[shapes] = sized
        return sized

    def _allocate(self, sized: _SizedCall, shapes: Shapes) -> list[Any]:
        pool = self._pool
        try:
            outputs = [
                np.empty(shape, dtype)
                if size < RECYCLED_BYTES
                else pool.allocate(shape, dtype, size)
                for shape, dtype, size in sized.allocations
            ]
        except (MemoryError, ValueError):
            pairs = zip(self.inputs, shapes, strict=True)
            given = ", ".join(f"input {name!r} of shape {list(shape)}" for name, shape in pairs)
            raise InputError(f"Cannot allocate the model's outputs for {given}.") from None
        pool.end_call()
        return outputs

    def _open(self, file: BinaryIO, path: Path, contents: file_format.Contents) -> None:
        if not contents.code:
            raise file_format.not_a_library(path, "it is of version 1")
        _require_this_system(path, contents.code)
        try:
            self._library = library = c_interface.load_runtime(contents.code)
        except OSError as error:
            raise _cannot_load(path, self.manifest["target"], str(error)) from None
        self._handle = ctypes.c_void_p()
        # A daemon thread may still be in a call when the interpreter exits.
        weakref.finalize(self, _close, library, self._handle).atexit = False
        name, handle = os.fsencode(path), ctypes.byref(self._handle)
        if status := library.aiotune_open_descriptor(c_interface.descriptor_of(file), name, handle):
            raise c_interface.failure(library, status)

    def _open_pieces(self, path: Path) -> list[FallbackPiece]:
        if not (specs := self.manifest["pieces"]):
            return []
        require_onnx_runtime(path, specs)
        start = self._library.aiotune_weights(self._handle)
        threads = min(self.threads, machine.usable_cores())
        pieces = [FallbackPiece(spec, start, threads) for spec in specs]
        for piece in pieces:
            piece.open()
        return pieces


@functools.cache
def _plain_options(threads: int, choice: int) -> Any:
    return ctypes.byref(c_interface.Options(threads, choice=choice))


def _tensor_of(port: Mapping[str, Any]) -> Tensor:
    return Tensor(
        port["name"], UNKNOWN_SHAPE if port["shape"] is None else (*port["shape"],), port["dtype"]
    )


def _require_this_system(path: Path, code: bytes) -> None:
    here = {"win32": "Windows", "darwin": "macOS"}.get(sys.platform, "Linux")
    for start, system in _SYSTEMS.items():
        if code.startswith(start) and system != here:
            raise InputError(f"{path} was compiled for {system}, but this machine runs {here}.")


def _cannot_load(path: Path, target: Mapping[str, Any], reason: str) -> AiotuneError:
    here = platform.machine().lower()
    wanted = target["spec"].get("mtriple", target["host"]).lower().partition("-")[0]
    if _MACHINES.get(wanted, wanted) != _MACHINES.get(here, here):
        return InputError(f"{path} was compiled for {target['label']}, but this machine is {here}.")
    if fault := system_faults.explain(reason):
        return AiotuneError(f"Cannot load {path}: {fault}")
    return file_format.not_a_library(path, reason.partition(": ")[2] or reason)


def _close(library: ctypes.CDLL, handle: ctypes.c_void_p) -> None:
    library.aiotune_close(handle)
    c_interface.unload(library)
