"""`aiotune run`: runs and times a compiled model, beside ONNX Runtime where it can."""

import math
import statistics
import sys
import time
from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiotune.cli.console import Line, print_result, print_warning, show_warnings
from aiotune.core.errors import InputError, require_count
from aiotune.ui import text

if TYPE_CHECKING:
    from aiotune.models import Model

Arrays = dict[str, Any]
Runtime = Callable[[Arrays], list[Any]]

_TIMING_SECONDS = 1.0
_MAX_CALLS, _MAX_PROFILES = 1000, 50
_MANY_SAMPLES = 20  # With more, the passes take long enough to deserve a message.
_ROUNDS = 4
_SETTLE_SECONDS = 0.1  # A runtime's idle threads spin for a while, and would slow the other.
_MAX_NODES_NAMED = 6
_PIECE = "ONNX Runtime"  # How a profile's name for a part that runs there starts.
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def add_flags(command: ArgumentParser) -> None:
    add = command.add_argument
    add("file", metavar="LIBRARY", help="a library that `aiotune compile` wrote")
    source = command.add_mutually_exclusive_group().add_argument
    source("--inputs", metavar="NPZ", help="an .npz file of inputs by name (default: random ones)")
    source("--samples", metavar="DIR", help="time real traffic: a folder of such files")
    add("--outputs", metavar="NPZ", help="write the outputs to this .npz file")
    add("--threads", type=int, metavar="N", help="threads to run on (default: as compiled)")
    add(
        "--repeat",
        type=int,
        metavar="N",
        help="calls to time, of each input (default: a second's worth)",
    )
    add("--profile", action="store_true", help="show the time that each layer takes")
    add = command.add_mutually_exclusive_group().add_argument
    add("--compare", metavar="ONNX", help="time this in ONNX Runtime (default: the source model)")
    add("--no-compare", action="store_true", help="do not compare with ONNX Runtime")


def run(flags: Namespace) -> int:
    import numpy as np

    from aiotune.models import load

    show_warnings()
    if flags.repeat is not None:
        require_count("--repeat", flags.repeat, 1)
    if flags.samples is not None and flags.outputs is not None:
        raise InputError("--outputs holds the outputs of one call: give --inputs, not --samples.")
    model = load(flags.file, flags.threads)
    feeds = _read_feeds(model, flags)
    outputs = dict(zip(_output_names(model), model(feeds[0]), strict=True))
    if flags.outputs is not None:
        _write_arrays(Path(flags.outputs), outputs)
    ort = _start_ort(model, feeds, flags)
    times, *ort_times = _time([model, *filter(None, [ort])], feeds, flags.repeat)
    report = {
        "latency": _latency(times),
        "percentiles": {name: float(np.percentile(times, q)) for name, q in _PERCENTILES.items()},
        "calls": np.size(times),
        "samples": None if flags.samples is None else len(feeds),
        "threads": model.threads,
        "outputs": [_describe(name, output) for name, output in outputs.items()],
        "onnxruntime": None,
        "fallback": model.metadata.get("fallback", []),
        "profile": _profile(model, feeds) if flags.profile else None,
    }
    if ort is not None:
        differences = [_difference(model, ort, feed) for feed in feeds]
        difference = max(differences) if np.isfinite(differences).all() else None
        report["onnxruntime"] = {"latency": _latency(ort_times[0]), "difference": difference}
    random_inputs = flags.inputs is None and flags.samples is None
    inputs = {name: np.shape(array) for name, array in feeds[0].items()} if random_inputs else None
    print_result(flags, report, _lines(report, inputs))
    return 0


def fallback_line(nodes: Sequence[str], share: float | None) -> Line:
    """Say which nodes run in ONNX Runtime: by name if they are few, or else by operator."""
    shown = list(nodes)
    if len(nodes) > _MAX_NODES_NAMED:
        operators = Counter(node.partition(" ")[0] for node in nodes)
        shown = [f"{count} {operator}" for operator, count in operators.most_common()]
    time_taken = "" if share is None else f", in {share:.1%} of the time"
    verb = "runs" if len(nodes) == 1 else "run"
    where = f"{text.count(len(nodes), 'node')} {verb} in ONNX Runtime{time_taken}"
    return [(f"{where}: ", "yellow"), (f"{', '.join(name.strip() for name in shown)}.", "")]


def _read_feeds(model: "Model", flags: Namespace) -> list[Arrays]:
    from aiotune.models.tuning.samples import as_samples, read_arrays

    if flags.samples is None:
        return [model.example_inputs() if flags.inputs is None else read_arrays(Path(flags.inputs))]
    feeds = []
    samples = as_samples(flags.samples)
    if len(samples) > _MANY_SAMPLES:
        print(f"Running each of {len(samples):,} samples a few times...", file=sys.stderr)
    for sample in samples:
        feeds.append(sample.feed())
        try:
            model(feeds[-1])
        except InputError as error:
            raise InputError(f"{sample.source} does not fit: {error}") from None
    return feeds


def _output_names(model: "Model") -> list[str]:
    names = model.outputs
    return names if len(set(names)) == len(names) else [f"output_{i}" for i in range(len(names))]


def _describe(name: str, output: Any) -> dict[str, Any]:
    """A sequence or a map, which ONNX Runtime's operators can make, is described by its length."""
    if isinstance(output, list | dict):
        return {"name": name, "shape": [len(output)], "dtype": type(output).__name__}
    return {"name": name, "shape": output.shape, "dtype": output.dtype.name}


def _start_ort(model: "Model", feeds: Sequence[Arrays], flags: Namespace) -> Runtime | None:
    """Return the same model in ONNX Runtime, if there is one to compare with."""
    from aiotune.cli import ort_peer

    if flags.compare is not None:
        return ort_peer.start(Path(flags.compare).expanduser(), feeds, model.threads)
    if flags.no_compare or not (model.source and model.source.is_file()):
        return None
    if not ort_peer.is_installed():
        return None
    if model.source.stat().st_mtime > Path(flags.file).expanduser().stat().st_mtime:
        print_warning(
            f"{model.source.name} is newer than {flags.file}, so the two may be different models. "
            "If it has changed, compile it again."
        )
    try:
        return ort_peer.start(model.source, feeds, model.threads)
    except InputError as error:
        print_warning(str(error))
        return None


def _difference(model: "Model", ort: Runtime, feed: Arrays) -> float:
    from aiotune.models.tuning.output_comparison import compare, zero_masked

    masks, theirs = model.metadata.get("masks", {}), ort(feed)
    if len(theirs) != len(model.outputs):
        return math.inf
    errors = [
        compare(got, zero_masked(wanted, feed, *masks[name]) if name in masks else wanted).error
        for name, got, wanted in zip(model.outputs, model(feed), theirs, strict=True)
    ]
    return max(errors)


def _time(
    runtimes: Sequence[Runtime], feeds: Sequence[Arrays], repeat: int | None
) -> list[list[list[float]]]:
    """For each runtime, the seconds of each feed in each pass over them. The runtimes alternate in
    rounds, so that they meet the same noise."""
    series: list[list[list[float]]] = [[] for _ in runtimes]
    most = repeat or math.ceil(_MAX_CALLS / len(feeds))
    for step in range(1, _ROUNDS + 1):
        count, seconds = most * step / _ROUNDS, _TIMING_SECONDS * step / _ROUNDS
        for runtime, passes in zip(runtimes, series, strict=True):
            is_settled = len(runtimes) == 1
            while len(passes) < count and (repeat or sum(map(sum, passes)) < seconds):
                if not is_settled:
                    time.sleep(_SETTLE_SECONDS)
                    runtime(feeds[-1])
                    is_settled = True
                passes.append([_seconds(runtime, feed) for feed in feeds])
    return series


def _seconds(runtime: Runtime, feed: Arrays) -> float:
    start = time.perf_counter()
    runtime(feed)
    return time.perf_counter() - start


def _latency(passes: Sequence[Sequence[float]]) -> float:
    """The mean over the feeds of each one's median."""
    return statistics.fmean(map(statistics.median, zip(*passes, strict=True)))


def _profile(model: "Model", feeds: Sequence[Arrays]) -> list[dict[str, Any]]:
    """Return each task's median time in an average call, the slowest first."""
    passes, end = [[*map(model.profile, feeds)]], time.perf_counter() + _TIMING_SECONDS
    while len(passes) < _MAX_PROFILES and time.perf_counter() < end:
        passes.append([*map(model.profile, feeds)])
    by_task: dict[str, list[float]] = defaultdict(list)
    for runs in zip(*passes, strict=True):
        for steps in zip(*runs, strict=False):
            by_task[steps[0][0]].append(statistics.median(seconds for _, seconds in steps))
    count = len(feeds)
    return [
        {
            "name": name,
            "calls": len(times) if count == 1 else len(times) / count,
            "seconds": sum(times) / count,
        }
        for name, times in sorted(by_task.items(), key=lambda pair: -sum(pair[1]))
    ]


def _lines(report: dict[str, Any], random_inputs: dict[str, Any] | None) -> Iterator[Line]:
    fallback_share = None
    if rows := report["profile"]:
        total = sum(row["seconds"] for row in rows) or 1
        fallback_share = sum(r["seconds"] for r in rows if r["name"].startswith(_PIECE)) / total
        layer = "layer, with the sizes that its config was chosen for"
        yield [(f"{'time':>9}  {'share':>6}  {'calls':>6}  {layer}", "dim")]
        for row in rows:
            figures = f"{text.duration(row['seconds']):>9}  {row['seconds'] / total:>6.1%}"
            yield [(f"{figures}  {round(row['calls'], 2):>6g}  ", ""), (row["name"], "bold")]
        yield []
    if report["fallback"]:
        yield fallback_line(report["fallback"], fallback_share)
    for name, shape in (random_inputs or {}).items():
        yield [(f"{name}: a random input of shape {list(shape)}", "dim")]
    for output in [] if report["samples"] else report["outputs"]:
        yield [(output["name"], "bold"), (f": {output['dtype']}{list(output['shape'])}", "")]
    calls, threads = text.count(report["calls"], "call"), text.count(report["threads"], "thread")
    how = f", the median of {calls} on {threads}"
    if report["samples"]:
        how = f", the mean over {text.count(report['samples'], 'sample')}, in {calls} on {threads}"
    how += "" if random_inputs is None else ", with random inputs"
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
