"""Runs a model in ONNX Runtime as a user would, for `aiotune run` to time beside its own."""

import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from aiotune.core.errors import InputError, missing_file
from aiotune.core.excerpt import shorten
from aiotune.core.imports import install_command

_FATAL_ONLY = 4


def is_installed() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def start(
    path: Path, feeds: Sequence[dict[str, Any]], threads: int
) -> Callable[[dict[str, Any]], list[Any]]:
    """Return a function that runs the model on a feed. It has been called on these already."""
    if not is_installed():
        raise InputError(f"ONNX Runtime is not installed. Run: {install_command('onnxruntime')}")
    if not path.exists():
        raise missing_file(path)
    from aiotune.models.runtime.fallback import import_onnx_runtime

    onnxruntime = import_onnx_runtime()

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        for feed in feeds:
            session.run(None, feed)
    except Exception as error:
        raise InputError(f"ONNX Runtime cannot run {path}: {shorten(str(error), 600)}") from None
    return lambda feed: list(session.run(None, feed))
