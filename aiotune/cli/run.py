"""`aiotune run`."""

import statistics
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from aiotune.cli.arrays import read_arrays, write_arrays
from aiotune.cli.output import print_json, print_lines
from aiotune.display import text
from aiotune.errors import require_count
from aiotune.models import Model, load

_TIMING_SECONDS = 1.0
_MAX_CALLS = 1000


def run(flags: Namespace) -> int:
    if flags.repeat is not None:
        require_count("--repeat", flags.repeat, 1)
    model = load(flags.file, flags.threads)
    inputs = model.example_inputs() if flags.inputs is None else read_arrays(Path(flags.inputs))
    arrays = model(inputs)
    names = model.outputs if len(set(model.outputs)) == len(arrays) else None
    outputs = dict(zip(names or [f"output_{at}" for at in range(len(arrays))], arrays, strict=True))
    if flags.outputs is not None:
        write_arrays(Path(flags.outputs), outputs)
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
