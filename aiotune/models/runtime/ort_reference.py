"""Runs a model in ONNX Runtime, as the reference for a compiled model's outputs and speed."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiotune.core.errors import InputError, missing_file
from aiotune.core.excerpt import shorten
from aiotune.core.imports import install_command

_ERRORS_ONLY = 4


def is_installed() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def start(path: Path, inputs: Mapping[str, Any], threads: int) -> Callable[[], list[Any]]:
    """Return a function that runs the model on these inputs. It has been called once already."""
    if not is_installed():
        raise InputError(f"ONNX Runtime is not installed. Run: {install_command('onnxruntime')}")
    if not path.exists():
        raise missing_file(path)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _ERRORS_ONLY
    feed = dict(inputs)
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        session.run(None, feed)
    except Exception as error:
        raise InputError(f"ONNX Runtime cannot run {path}: {shorten(str(error), 600)}") from None
    return lambda: list(session.run(None, feed))


def difference(ours: Sequence[NDArray[Any]], theirs: Sequence[NDArray[Any]]) -> float | None:
    """The largest error, relative to its output's largest value. None if they are incomparable."""
    if [output.shape for output in ours] != [np.shape(output) for output in theirs]:
        return None
    worst = 0.0
    for got, wanted in zip(ours, theirs, strict=True):
        got, wanted = np.asarray(got, float), np.asarray(wanted, float)
        differs = (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
        gap = np.abs(got[differs] - wanted[differs]).max(initial=0)
        if not np.isfinite(gap):
            return None
        worst = max(worst, gap / np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-30))
    return float(worst)
