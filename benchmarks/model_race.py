"""What the models' benchmarks share: cached builds, a race between runtimes, and tables.

Each contender has a process of its own. They take turns, and a turn ends only when that process's
threads have gone idle. A ratio is the median of the rounds' ratios.
"""

import argparse
import contextlib
import functools
import hashlib
import importlib.util
import json
import multiprocessing
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import zoo
from common import print_machine

import aiotune

CHECKOUT = Path(aiotune.__file__).resolve().parents[1]
OURS, DEFAULTS, ORT, OPENVINO = "aiotune", "defaults", "ONNX Runtime", "OpenVINO"
INSTRUCTIONS = "avx2 avx_vnni avx512f avx512_vnni amx_int8 asimd asimddp i8mm"
COMPILE_ONLY = ("max_error",)
"""The options that tuning does not depend on."""
BATCH = 32


class WorkerError(Exception):
    pass


class Worker(contextlib.AbstractContextManager):
    """A process of model_worker.py, which imports aiotune from `checkout`."""

    def __init__(self, checkout=CHECKOUT, environment=None):
        self.connection, theirs = multiprocessing.Pipe()
        script = Path(__file__).with_name("model_worker.py")
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, script, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": str(checkout)} | (environment or {}),
                stdout=sys.stderr,
            )

    def ask(self, method, *arguments):
        try:
            self.connection.send((method, arguments))
            result, error = self.connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerError(f"Its process ended with status {self.process.wait()}.") from None
        if error:
            raise WorkerError(error)
        return result

    def __exit__(self, *_):
        self.connection.close()
        self.process.wait()


def make_parser(description, seconds=20):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    zoo.add_flag(parser)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seconds", type=float, default=seconds, help="of tuning; 0 for defaults")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--work", type=Path, help="for records and libraries; ZOO/built by default")
    parser.add_argument("--results", type=Path, help="a Markdown file that each row is added to")
    parser.add_argument("--no-openvino", action="store_true")
    parser.add_argument("--no-defaults", action="store_true", help="time no untuned library")
    return parser


def case_parser(kinds, models):
    """The type of an argument such as `batches:minilm`, which names that many models."""

    def case(text):
        kind, *names = text.split(":")
        if kind not in kinds or len(names) != models:
            form = "KIND" + ":MODEL" * models
            raise argparse.ArgumentTypeError(f"{text!r} is not {form}, with a kind of {[*kinds]}")
        return kind, *names

    return case


def digest(value):
    def describe(array):
        return [array.shape, hashlib.sha256(np.ascontiguousarray(array)).hexdigest()]

    text = json.dumps(value, sort_keys=True, default=describe)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


@functools.cache
def source_digest(checkout):
    files = sorted(Path(checkout, "aiotune/models").rglob("*"))
    return digest([file.read_text() for file in files if file.suffix in (".py", ".c", ".h")])


def cached(path, compute):
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


class Bench:
    """One run of a benchmark: its flags, its builds and its table."""

    def __init__(self, flags, columns, peers=True):
        self.flags, self.notes, self.failed = flags, [], False
        self.has_openvino = not flags.no_openvino and importlib.util.find_spec("openvino")
        print_machine()
        present = Path("/proc/cpuinfo").read_text().split()
        instructions = ", ".join(name for name in INSTRUCTIONS.split() if name in present)
        self.write(f"\n`{Path(sys.argv[0]).stem} {' '.join(sys.argv[1:])}`, with {instructions}\n")
        self.write(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
        if peers and not self.has_openvino:
            self.notes.append("OpenVINO was left out, or is not installed.")

    def write(self, text):
        print(text, flush=True)
        if self.flags.results:
            with self.flags.results.open("a") as file:
                print(text, file=file)

    def row(self, *cells):
        self.write(f"| {' | '.join(map(str, cells))} |")

    @contextlib.contextmanager
    def reporting(self, subject, fatal=True):
        """Note a worker's failure and go on. A fatal one also sets the exit status."""
        try:
            yield
        except WorkerError as error:
            self.failed |= fatal
            self.notes.append(f"{subject} failed. {' '.join(str(error).split())[:400]}")
            print(f"{subject} failed. {error}", file=sys.stderr, flush=True)

    def finish(self):
        self.write("".join(f"\n- {note}" for note in self.notes))
        sys.exit(self.failed)

    def folder(self, model, checkout=CHECKOUT):
        work = self.flags.work or self.flags.zoo / "built"
        folder = work.resolve() / f"{model.name}-{digest(str(checkout))}"
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def tune(self, model, seconds, options, checkout=CHECKOUT):
        """Return the folder of records. Only seconds that no earlier run has spent are spent."""
        if not seconds:
            return None
        options = {name: value for name, value in options.items() if name not in COMPILE_ONLY}
        records = self.folder(model, checkout) / f"records-{digest(options)}"
        tally = records.with_suffix(".seconds")
        spent = float(tally.read_text()) if tally.exists() else 0
        if spent < seconds:
            with Worker(checkout) as worker:
                worker.ask("tune", model.path, records, seconds - spent, options)
            tally.write_text(str(seconds))
        return records

    def build(self, model, seconds, options, checkout=CHECKOUT):
        """Return the library, and what its report said. It is reused until the compiler changes."""
        records = self.tune(model, seconds, options, checkout)
        spent = records and records.with_suffix(".seconds").read_text()
        key = digest([options, spent, source_digest(checkout)])
        library = self.folder(model, checkout) / f"{key}.so"

        def compile_library():
            with Worker(checkout) as worker:
                return worker.ask("compile", model.path, library, records, options)

        return library, cached(library.with_suffix(".json"), compile_library)


@dataclass
class Result:
    """What a race found. A contender that is absent has the figure NaN, which shows as a dash."""

    seconds: dict = field(default_factory=dict)
    outputs: dict = field(default_factory=dict)

    def ms(self, label):
        return np.median(self.seconds.get(label, np.nan)) * 1e3

    def ratio(self, label, *peers):
        """Its time over that of the fastest of the peers."""
        present = [peer for peer in peers if peer in self.seconds]
        if label not in self.seconds or not present:
            return np.nan
        return np.median(np.divide(self.seconds[label], self.seconds[min(present, key=self.ms)]))

    def error(self, label, reference, measure):
        """The worst output's error, each output being joined over the feeds."""
        if label not in self.outputs or reference not in self.outputs:
            return np.nan
        ours, theirs = self.outputs[label], self.outputs[reference]
        if [[*map(np.shape, feed)] for feed in ours] != [[*map(np.shape, feed)] for feed in theirs]:
            return np.inf

        def joined(outputs):
            return (np.concatenate([*map(np.ravel, parts)]) for parts in zip(*outputs, strict=True))

        errors = [*map(measure, joined(ours), joined(theirs))]
        return np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max()


def largest_error(got, wanted):
    return np.abs(got - wanted).max() / np.abs(wanted).max()


def l2_error(got, wanted):
    return np.linalg.norm(np.float64(got - wanted)) / np.linalg.norm(np.float64(wanted))


def show(value, form=".2f"):
    return "-" if np.isnan(value) else format(value, form)


class Race(contextlib.ExitStack):
    """Contenders that are loaded, each in its process, and first called on `feed`."""

    def __init__(self, bench, name, threads, feed):
        super().__init__()
        self.bench, self.name, self.threads, self.feed = bench, name, threads, feed
        self.workers, self.load_seconds, self.reports, self.required = {}, {}, {}, set()

    def reporting(self, label):
        subject = f"{self.name}, {self.threads} thread(s): {label}"
        return self.bench.reporting(subject, fatal=label in self.required)

    def add(self, label, runtime, path, options=None, **process):
        with self.reporting(label):
            worker = self.enter_context(Worker(**process))
            job = runtime, str(path), self.threads, self.feed, options or {}
            self.load_seconds[label] = worker.ask("load", *job)
            self.workers[label] = worker

    def add_library(self, label, model, seconds=None, checkout=CHECKOUT, **options):
        if checkout == CHECKOUT:
            self.required.add(label)
        seconds = self.bench.flags.seconds if seconds is None else seconds
        with self.reporting(label):
            options["threads"] = self.threads
            library, self.reports[label] = self.bench.build(model, seconds, options, checkout)
            self.add(label, "aiotune", library, checkout=checkout)

    def add_ours(self, model, **options):
        """Add the tuned library, and that of the default configs."""
        self.add_library(OURS, model, **options)
        if self.bench.flags.seconds and not self.bench.flags.no_defaults:
            self.add_library(DEFAULTS, model, seconds=0, **options)

    def add_peers(self, model, shapes=None):
        """With `shapes`, the peers too are told that the sizes are fixed."""
        self.required.add(ORT)
        self.add(ORT, "onnxruntime", model.path, {"sizes": shapes and named_sizes(model, shapes)})
        if self.bench.has_openvino:
            self.add(OPENVINO, "openvino", model.path, {"shapes": shapes})

    def run(self, feeds):
        result = Result()
        for label, worker in self.workers.items():
            with self.reporting(label):
                result.outputs[label] = worker.ask("outputs", feeds)
        labels = [*result.outputs]
        for number in range(self.bench.flags.rounds):
            for label in labels[:: -1 if number % 2 else 1]:
                with self.reporting(label):
                    seconds = self.workers[label].ask("turn")
                    result.seconds.setdefault(label, []).append(seconds)
        rounds = self.bench.flags.rounds
        result.seconds = {key: row for key, row in result.seconds.items() if len(row) == rounds}
        return result


def named_sizes(model, shapes):
    return {
        axis.dim_param: size
        for value in onnx.load(model.path, load_external_data=False).graph.input
        for axis, size in zip(value.type.tensor_type.shape.dim, shapes[value.name], strict=True)
        if axis.dim_param
    }


def split_samples(model, count):
    """The samples to tune on, and at most `count` to time: different ones, if there are enough."""
    half = len(model.samples) // 2
    if half < 8:
        return model.samples, model.samples[:count]
    return model.samples[half:], model.samples[:half][:count]


def length(feed):
    return feed["input_ids"].shape[1]


def batches(feeds):
    """The sentences in batches, each padded on the right to its longest."""
    groups = [feeds[start : start + BATCH] for start in range(0, len(feeds), BATCH)]

    def padded(group, name):
        longest = max(map(length, group))
        rows = [np.pad(feed[name][0], (0, longest - length(feed))) for feed in group]
        return np.stack(rows)

    return [{name: padded(group, name) for name in group[0]} for group in groups]


def keep_real_tokens(result, feeds):
    """Drop the outputs at padded positions, which `skip_padding` does not compute."""
    for label, outputs in result.outputs.items():
        result.outputs[label] = [
            [array[row][mask > 0][None] for array in arrays]
            for feed, arrays in zip(feeds, outputs, strict=True)
            for row, mask in enumerate(feed["attention_mask"])
        ]


def padding_share(feeds):
    return 1 - np.concatenate([feed["attention_mask"].ravel() for feed in feeds]).mean()


def describe(feed):
    if "input_ids" in feed and "attention_mask" in feed:
        past = feed["attention_mask"].shape[1] - length(feed)
        return f"{length(feed)} token(s)" + (f" after {past}" if past else "")
    return " x ".join(map(str, next(iter(feed.values())).shape))
