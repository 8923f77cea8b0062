"""`aiotune run`."""

import statistics
import time
import zipfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from aiotune.cli import text
from aiotune.cli.output import print_json, print_lines
from aiotune.errors import InputError, missing_file, require_count
from aiotune.models import Model, load

_TIMING_SECONDS = 1.0
_MAX_CALLS = 1000


def run(flags: Namespace) -> int:
    if flags.repeat is not None:
        require_count("--repeat", flags.repeat, 1)
    model = load(flags.file, flags.threads)
    inputs = model.example_inputs() if flags.inputs is None else _read(Path(flags.inputs), model)
    arrays = model(inputs)
    names = model.outputs if len(set(model.outputs)) == len(arrays) else None
    outputs = dict(zip(names or [f"output_{at}" for at in range(len(arrays))], arrays, strict=True))
    if flags.outputs is not None:
        _write(Path(flags.outputs), outputs)
    times = _time(model, inputs, flags.repeat)
    latency = statistics.median(times)
    if flags.json:
        shapes = [{"name": n, "shape": a.shape, "dtype": a.dtype.name} for n, a in outputs.items()]
        print_json(
            {"latency": latency, "calls": len(times), "threads": model.threads, "outputs": shapes}
        )
        return 0
    how = f"the median of {text.count(len(times), 'call')} on {text.count(model.threads, 'thread')}"
    lines = [
        [(name, "bold"), (f": {one.dtype}{list(one.shape)}", "")] for name, one in outputs.items()
    ]
    made_up = ", with random inputs" if flags.inputs is None else ""
    lines.append(
        [("latency: ", "bold"), (text.duration(latency), "bold green"), (f", {how}{made_up}", "")]
    )
    print_lines(lines)
    return 0


def _time(model: Model, inputs: dict[str, Any], repeat: int | None) -> list[float]:
    times: list[float] = []
    while len(times) < (repeat or _MAX_CALLS) and (repeat or sum(times) < _TIMING_SECONDS):
        start = time.perf_counter()
        model(inputs)
        times.append(time.perf_counter() - start)
    return times


def _read(path: Path, model: Model) -> dict[str, Any]:
    if not path.exists():
        raise missing_file(path)
    try:
        saved = np.load(path, allow_pickle=False)
        if not isinstance(saved, np.ndarray):
            with saved:
                return dict(saved)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, MemoryError):
        raise InputError(
            f"{path} is not an .npz file of numeric arrays, or is cut short. Write one with "
            "numpy.savez(file, name=array)."
        ) from None
    if len(model.inputs) != 1:
        raise InputError(f"{path} holds one array, but the inputs are {', '.join(model.inputs)}.")
    return dict.fromkeys(model.inputs, saved)


def _write(path: Path, outputs: dict[str, Any]) -> None:
    """Not `savez`, which would add a suffix and take some names for its own arguments."""
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
