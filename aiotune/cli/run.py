"""`aiotune run`."""

import logging
import statistics
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from aiotune.cli.arrays import read_arrays, write_arrays
from aiotune.cli.output import Line, print_json, print_lines, show_warnings
from aiotune.core.errors import InputError, require_count
from aiotune.models import Model, load
from aiotune.models.runtime import ort_reference
from aiotune.ui import text

_TIMING_SECONDS = 1.0
_MAX_CALLS, _MAX_PROFILES = 1000, 50
_TURNS = 4
_SETTLE_SECONDS = 0.1
"""Each side's idle threads spin for a while, and would slow the other."""
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def run(flags: Namespace) -> int:
    show_warnings()
    if flags.repeat is not None:
        require_count("--repeat", flags.repeat, 1)
    model = load(flags.file, flags.threads)
    inputs = model.example_inputs() if flags.inputs is None else read_arrays(Path(flags.inputs))
    arrays = model(inputs)
    names = model.outputs if len(set(model.outputs)) == len(arrays) else None
    outputs = dict(zip(names or [f"output_{at}" for at in range(len(arrays))], arrays, strict=True))
    if flags.outputs is not None:
        write_arrays(Path(flags.outputs), outputs)
    peer = _peer(model, inputs, flags)
    times, *theirs = _time([lambda: model(inputs), *filter(None, [peer])], flags.repeat)
    report = {
        "latency": statistics.median(times),
        "percentiles": {name: float(np.percentile(times, at)) for name, at in _PERCENTILES.items()},
        "calls": len(times),
        "threads": model.threads,
        "outputs": [
            {"name": n, "shape": a.shape, "dtype": a.dtype.name} for n, a in outputs.items()
        ],
        "onnxruntime": None,
        "profile": _profile(model, inputs) if flags.profile else None,
    }
    if peer is not None:
        difference = ort_reference.difference(arrays, peer())
        report["onnxruntime"] = {"latency": statistics.median(theirs[0]), "difference": difference}
    if flags.json:
        print_json(report)
    else:
        print_lines(_lines(report, made_up=flags.inputs is None))
    return 0


def _peer(model: Model, inputs: dict[str, Any], flags: Namespace) -> Callable[[], Any] | None:
    if flags.compare is not None:
        return ort_reference.start(Path(flags.compare).expanduser(), inputs, model.threads)
    if flags.no_compare or not (model.source and model.source.is_file()):
        return None
    try:
        return ort_reference.start(model.source, inputs, model.threads)
    except InputError as error:
        if ort_reference.is_installed():
            logging.getLogger("aiotune").warning("%s", error)
        return None


def _time(sides: Sequence[Callable[[], Any]], repeat: int | None) -> list[list[float]]:
    """The sides take turns, so that they meet the same noise."""
    series: list[list[float]] = [[] for _ in sides]
    for turn in range(1, _TURNS + 1):
        calls, seconds = (repeat or _MAX_CALLS) * turn / _TURNS, _TIMING_SECONDS * turn / _TURNS
        for call, times in zip(sides, series, strict=True):
            if len(sides) > 1:
                time.sleep(_SETTLE_SECONDS)
                call()
            while len(times) < calls and (repeat or sum(times) < seconds):
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
    return series


def _profile(model: Model, inputs: dict[str, Any]) -> list[dict[str, Any]]:
    """Equal layers share a row. The slowest row is first."""
    runs, end = [model.profile(inputs)], time.perf_counter() + _TIMING_SECONDS
    while len(runs) < _MAX_PROFILES and time.perf_counter() < end:
        runs.append(model.profile(inputs))
    by_task: dict[str, list[float]] = defaultdict(list)
    for alike in zip(*runs, strict=False):
        by_task[alike[0][0]].append(statistics.median(seconds for _, seconds in alike))
    ordered = sorted(by_task.items(), key=lambda pair: -sum(pair[1]))
    return [{"name": name, "calls": len(each), "seconds": sum(each)} for name, each in ordered]


def _lines(report: dict[str, Any], *, made_up: bool) -> Iterator[Line]:
    if report["profile"]:
        total = sum(row["seconds"] for row in report["profile"])
        yield [(f"{'time':>9}  {'share':>6}  {'calls':>5}  layer", "dim")]
        for row in report["profile"]:
            figures = f"{text.duration(row['seconds']):>9}  {row['seconds'] / total:>6.1%}"
            yield [(f"{figures}  {row['calls']:>5}  ", ""), (row["name"], "bold")]
        yield []
    for one in report["outputs"]:
        yield [(one["name"], "bold"), (f": {one['dtype']}{list(one['shape'])}", "")]
    calls, threads = text.count(report["calls"], "call"), text.count(report["threads"], "thread")
    how = f", the median of {calls} on {threads}{', with random inputs' * made_up}"
    yield [("latency: ", "bold"), (text.duration(report["latency"]), "bold green"), (how, "")]
    spread = (f"{name} {text.duration(value)}" for name, value in report["percentiles"].items())
    yield [(f"  {', '.join(spread)}", "")]
    if peer := report["onnxruntime"]:
        outputs = "its outputs differ in shape, or in where they are finite"
        if peer["difference"] is not None:
            outputs = f"outputs differ by {peer['difference']:.1e} of the largest"
        ratio = f"this model takes {report['latency'] / peer['latency']:.2f} of that"
        yield [
            ("ONNX Runtime: ", "bold"),
            (f"{text.duration(peer['latency'])}; {ratio}, and {outputs}", ""),
        ]
