"""Runs, in ONNX Runtime, the pieces of a model that have no kernels."""

import ctypes
import importlib.util
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.errors import AiotuneError, InputError
from aiotune.core.excerpt import shorten
from aiotune.core.imports import MissingExtra, install_command
from aiotune.models.runtime.memory import array_at

_PROVIDERS = ["CPUExecutionProvider"]
_FATAL_ONLY = 4
_NODES_NAMED = 5


def describe_nodes(nodes: Sequence[str]) -> str:
    more = len(nodes) - _NODES_NAMED
    return ", ".join(nodes[:_NODES_NAMED]) + (f" and {more} more" if more > 0 else "")


def import_onnx_runtime() -> Any:
    # Its telemetry starts a thread on import, for which a forked child waits for ever as it exits.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def require_onnx_runtime(path: Path, pieces: Sequence[Mapping[str, Any]]) -> None:
    if importlib.util.find_spec("onnxruntime") is None:
        nodes = describe_nodes([node for piece in pieces for node in piece["nodes"]])
        raise MissingExtra(
            f"{path} needs ONNX Runtime for some of its nodes ({nodes}), but onnxruntime is not "
            f"installed. To install it, run: {install_command('onnxruntime')}"
        )


class FallbackPiece:
    """One entry of the manifest's `pieces`. Its offsets count from the address `start`."""

    def __init__(self, spec: Mapping[str, Any], start: int, threads: int) -> None:
        self.inputs: list[dict[str, Any]] = spec["inputs"]
        self.outputs: list[dict[str, Any]] = spec["outputs"]
        self._nodes, self._threads = describe_nodes(spec["nodes"]), threads
        offset, size = spec["model"]
        self._model = array_at(start + offset, [size], np.uint8)
        self._weights: dict[str, NDArray[Any]] = {
            name: array_at(start + offset, shape, dtype)
            for name, (offset, shape, dtype) in spec["weights"].items()
        }
        self._opened: tuple[Any, list[Any]] | None = None
        _pieces.add(self)

    def open(self) -> Any:
        """Its session, which is made at first, and again after a fork."""
        opened = self._opened = self._opened or self._new_session()
        return opened[0]

    def run(self, inputs: Sequence[Any], outputs: Sequence[NDArray[Any] | None]) -> list[Any]:
        """Fill the outputs whose shapes are planned, and return all of them."""
        feed = {port["name"]: value for port, value in zip(self.inputs, inputs, strict=True)}
        session = self.open()
        try:
            results: list[Any] = session.run([port["name"] for port in self.outputs], feed)
        except Exception as error:
            reason = shorten(str(error), 600)
            raise InputError(f"ONNX Runtime cannot run {self._nodes}: {reason}") from None
        for port, planned, result in zip(self.outputs, outputs, results, strict=True):
            if planned is None:
                continue
            if (result.shape, result.dtype) != (planned.shape, planned.dtype):
                raise InputError(
                    f"With these inputs, {port['name']!r} of {self._nodes} is {result.dtype}"
                    f"{list(result.shape)}, but the model was compiled for {planned.dtype}"
                    f"{list(planned.shape)}."
                )
            planned[...] = result
        return results

    def declared(self, side: str, position: int) -> Any:
        """Its `NodeArg` for one of the model's `inputs` or `outputs`, if it handles that one."""
        session = self.open()
        ports = self.inputs if side == "inputs" else self.outputs
        names = [port["name"] for port in ports if port.get("position") == position]
        arguments = session.get_inputs() if side == "inputs" else session.get_outputs()
        return next((argument for argument in arguments if argument.name in names), None)

    def abandon_session(self) -> None:
        """A forked child lacks the session's threads, and would wait for them if it were freed."""
        if self._opened is not None:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._opened))
            self._opened = None

    def _new_session(self) -> tuple[Any, list[Any]]:
        """The session, and the weights that must outlive it."""
        onnxruntime = import_onnx_runtime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads, _FATAL_ONLY
        # After a piece, its threads would spin on the cores that the kernels need next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            values = [*map(onnxruntime.OrtValue.ortvalue_from_numpy, self._weights.values())]
            if values:
                options.add_external_initializers(list(self._weights), values)
            session = onnxruntime.InferenceSession(self._model.tobytes(), options, _PROVIDERS)
        except Exception as error:
            reason = shorten(str(error), 600)
            raise AiotuneError(f"ONNX Runtime cannot load {self._nodes}: {reason}") from None
        return session, values


_pieces: "weakref.WeakSet[FallbackPiece]" = weakref.WeakSet()


def _after_fork() -> None:
    for piece in _pieces:
        piece.abandon_session()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
