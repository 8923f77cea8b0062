"""`aiotune run`: runs and times a compiled model, beside ONNX Runtime where it can."""

import time
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiotune.cli.console import Line, print_result, print_warning, show_warnings
from aiotune.core.errors import InputError, missing_file, require_count
from aiotune.ui import text

if TYPE_CHECKING:
    from aiotune.models import Model

Arrays = dict[str, Any]

_TIMING_SECONDS = 1.0
_MAX_CALLS, _MAX_PROFILES = 1000, 50
_ROUNDS = 4
_SETTLE_SECONDS = 0.1  # A runtime's idle threads spin for a while, and would slow the other.
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def add_flags(command: ArgumentParser) -> None:
    add = command.add_argument
    add("file", metavar="LIBRARY", help="a library that `aiotune compile` wrote")
    add("--inputs", metavar="NPZ", help="an .npz file of inputs by name (default: random ones)")
    add("--outputs", metavar="NPZ", help="write the outputs to this .npz file")
    add("--threads", type=int, metavar="N", help="threads to run on (default: as compiled)")
    add("--repeat", type=int, metavar="N", help="calls to time (default: a second's worth)")
    add("--profile", action="store_true", help="show the time that each layer takes")
    add = command.add_mutually_exclusive_group().add_argument
    add("--compare", metavar="ONNX", help="time this in ONNX Runtime (default: the source model)")
    add("--no-compare", action="store_true", help="do not compare with ONNX Runtime")


def run(flags: Namespace) -> int:
    import numpy as np

    from aiotune.models import load
    from aiotune.models.runtime import ort_reference

    show_warnings()
    if flags.repeat is not None:
        require_count("--repeat", flags.repeat, 1)
    model = load(flags.file, flags.threads)
    inputs = model.example_inputs() if flags.inputs is None else read_arrays(Path(flags.inputs))
    arrays = model(inputs)
    names = model.outputs if len(set(model.outputs)) == len(arrays) else None
    outputs = dict(zip(names or [f"output_{i}" for i in range(len(arrays))], arrays, strict=True))
    if flags.outputs is not None:
        _write_arrays(Path(flags.outputs), outputs)
    ort = _start_ort(model, inputs, flags)
    times, *ort_times = _time([lambda: model(inputs), *filter(None, [ort])], flags.repeat)
    specs = [{"name": n, "shape": a.shape, "dtype": a.dtype.name} for n, a in outputs.items()]
    report = {
        "latency": float(np.median(times)),
        "percentiles": {name: float(np.percentile(times, q)) for name, q in _PERCENTILES.items()},
        "calls": len(times),
        "threads": model.threads,
        "outputs": specs,
        "onnxruntime": None,
        "profile": _profile(model, inputs) if flags.profile else None,
    }
    if ort is not None:
        difference = ort_reference.difference(arrays, ort())
        latency = float(np.median(ort_times[0]))
        report["onnxruntime"] = {"latency": latency, "difference": difference}
    print_result(flags, report, _lines(report, random_inputs=flags.inputs is None))
    return 0


def _start_ort(model: "Model", inputs: Arrays, flags: Namespace) -> Callable[[], Any] | None:
    """Return a call of the same model in ONNX Runtime, if there is one to compare with."""
    from aiotune.models.runtime import ort_reference

    if flags.compare is not None:
        return ort_reference.start(Path(flags.compare).expanduser(), inputs, model.threads)
    if flags.no_compare or not (model.source and model.source.is_file()):
        return None
    try:
        return ort_reference.start(model.source, inputs, model.threads)
    except InputError as error:
        if ort_reference.is_installed():
            print_warning(str(error))
        return None


def _time(runtimes: Sequence[Callable[[], Any]], repeat: int | None) -> list[list[float]]:
    """Time the runtimes in alternating rounds, so that they meet the same noise."""
    series: list[list[float]] = [[] for _ in runtimes]
    for step in range(1, _ROUNDS + 1):
        calls, seconds = (repeat or _MAX_CALLS) * step / _ROUNDS, _TIMING_SECONDS * step / _ROUNDS
        for call, times in zip(runtimes, series, strict=True):
            if len(runtimes) > 1:
                time.sleep(_SETTLE_SECONDS)
                call()
            while len(times) < calls and (repeat or sum(times) < seconds):
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
    return series


def _profile(model: "Model", inputs: Arrays) -> list[dict[str, Any]]:
    """Return each layer's median time, slowest first. Identical layers share a row."""
    from statistics import median

    runs, end = [model.profile(inputs)], time.perf_counter() + _TIMING_SECONDS
    while len(runs) < _MAX_PROFILES and time.perf_counter() < end:
        runs.append(model.profile(inputs))
    by_task: dict[str, list[float]] = defaultdict(list)
    for samples in zip(*runs, strict=False):
        by_task[samples[0][0]].append(median(seconds for _, seconds in samples))
    ordered = sorted(by_task.items(), key=lambda pair: -sum(pair[1]))
    return [{"name": name, "calls": len(times), "seconds": sum(times)} for name, times in ordered]


def _lines(report: dict[str, Any], *, random_inputs: bool) -> Iterator[Line]:
    if report["profile"]:
        total = sum(row["seconds"] for row in report["profile"])
        yield [(f"{'time':>9}  {'share':>6}  {'calls':>5}  layer", "dim")]
        for row in report["profile"]:
            figures = f"{text.duration(row['seconds']):>9}  {row['seconds'] / total:>6.1%}"
            yield [(f"{figures}  {row['calls']:>5}  ", ""), (row["name"], "bold")]
        yield []
    for output in report["outputs"]:
        yield [(output["name"], "bold"), (f": {output['dtype']}{list(output['shape'])}", "")]
    calls, threads = text.count(report["calls"], "call"), text.count(report["threads"], "thread")
    how = f", the median of {calls} on {threads}"
    how += ", with random inputs" if random_inputs else ""
    yield [("latency: ", "bold"), (text.duration(report["latency"]), "bold green"), (how, "")]
    spread = (f"{name} {text.duration(value)}" for name, value in report["percentiles"].items())
    yield [(f"  {', '.join(spread)}", "")]
    if ort := report["onnxruntime"]:
        outputs = "its outputs differ in shape, or in where they are finite"
        if ort["difference"] is not None:
            outputs = f"outputs differ by {ort['difference']:.1e} of the largest"
        ratio = f"this model takes {report['latency'] / ort['latency']:.2f} of that"
        comparison = f"{text.duration(ort['latency'])}; {ratio}, and {outputs}"
        yield [("ONNX Runtime: ", "bold"), (comparison, "")]


def read_arrays(path: Path) -> Arrays:
    import zipfile

    import numpy as np

    if not path.exists():
        raise missing_file(path)
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as saved:
            return dict(saved)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, MemoryError):
        raise InputError(
            f"{path} is not an .npz file of numeric arrays, or is cut short. Write one with "
            "numpy.savez(file, name=array)."
        ) from None


def _write_arrays(path: Path, outputs: Arrays) -> None:
    """Write an .npz file. `savez` would add a suffix, and take some names as its arguments."""
    import zipfile

    import numpy as np

    from aiotune.core.atomic import atomic_write

    try:
        with atomic_write(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
