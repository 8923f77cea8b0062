"""How many of ONNX's node tests are right through a written library.

It takes the tests of plain tensors that ONNX Runtime passes, without the `expanded` ones. Each
library is written with no check, so a wrong one counts as wrong, though `compile` would refuse it.
Each test runs in a fork of this process, so that a crash is counted too.
"""

import argparse
import collections
import multiprocessing
import re
import tempfile
import time
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import onnx
from common import print_machine
from onnx.backend.test.case.node import collect_testcases

from aiotune import models
from aiotune.core import machine
from aiotune.models.backend import targets
from aiotune.models.importers.model import read_model
from aiotune.models.runtime.fallback import import_onnx_runtime
from aiotune.models.tuning.lowered_model import LoweredModel

OURS, WITH_FALLBACK, WRONG, REFUSED, FAILED = "ours", "with fallback", "wrong", "refused", "failed"


def feeds(case):
    names = [value.name for value in case.model.graph.input]
    return [(dict(zip(names, given, strict=True)), wanted) for given, wanted in case.data_sets]


def is_plain(case):
    values = [value for data_set in case.data_sets for values in data_set for value in values]
    return all(isinstance(value, np.ndarray | np.generic) for value in values)


def assert_passes(case, run):
    for feed, expected in feeds(case):
        outputs = run({name: np.asarray(value) for name, value in feed.items()})
        for got, wanted in zip(outputs, map(np.asarray, expected), strict=True):
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, case.rtol, case.atol, strict=True)
            else:
                np.testing.assert_array_equal(got, wanted, strict=wanted.dtype.kind not in "OU")


def passes_in_onnx_runtime(case):
    onnxruntime = import_onnx_runtime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(case.model.SerializeToString(), options)
        assert_passes(case, lambda feed: session.run(None, feed))
    except Exception:
        return False
    return True


def outcome(case, target):
    """What became of it, and why."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "model.onnx"), Path(folder, "model.so")
        onnx.save(case.model, source)
        try:
            lowered = LoweredModel(read_model(source).graph, target)
            lowered.write(library, [lowered.defaults()], ["cc"], {})
        except Exception as error:
            return REFUSED, repr(error)
        try:
            assert_passes(case, models.load(library))
        except AssertionError as error:
            return WRONG, str(error)
        except Exception as error:
            return FAILED, repr(error)
    return (WITH_FALLBACK if lowered.fallback else OURS), ""


def outcomes(cases, target, jobs):
    # The first one also compiles the C runtime and starts LLVM, which the forks then inherit.
    yield cases[0], outcome(cases[0], target)
    context, waiting, running = multiprocessing.get_context("fork"), cases[:0:-1], {}

    def report(case, pipe):
        pipe.send(outcome(case, target))

    while waiting or running:
        while waiting and len(running) < jobs:
            case, (ours, theirs) = waiting.pop(), context.Pipe(duplex=False)
            process = context.Process(target=report, args=(case, theirs))
            process.start()
            theirs.close()
            running[ours] = case, process
        for pipe in wait(running):
            case, process = running.pop(pipe)
            try:
                yield case, pipe.recv()
            except EOFError:
                yield case, (FAILED, "it crashed")
            process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="a pattern for the names of the tests")
    parser.add_argument("--jobs", type=int, default=machine.usable_cores())
    args = parser.parse_args()
    print_machine()
    with warnings.catch_warnings(action="ignore"):  # Some cases overflow on purpose.
        cases = [case for case in collect_testcases(None) if re.search(args.match, case.name)]
    cases = [case for case in cases if "expanded" not in case.name and is_plain(case)]
    if not (cases := list(filter(passes_in_onnx_runtime, cases))):
        parser.error("ONNX Runtime passes no test of such a name.")
    start, counts, fallbacks = time.perf_counter(), collections.Counter(), collections.Counter()
    for case, (kind, reason) in outcomes(cases, targets.resolve(None, 1), args.jobs):
        counts[kind] += 1
        if kind == WITH_FALLBACK:
            fallbacks[case.model.graph.node[-1].op_type] += 1
        elif kind != OURS:
            print(f"{case.name}: {kind}: {' '.join(reason.split())[:400]}", flush=True)
    right = counts[OURS] + counts[WITH_FALLBACK]
    print("With fallback:", ", ".join(f"{name} {n}" for name, n in fallbacks.most_common()))
    print(f"Refused: {counts[REFUSED]}. Failed to load or run: {counts[FAILED]}")
    print(f"Right: {right} of {len(cases)} ({right / len(cases):.1%})")
    print(f"Written wrong: {counts[WRONG]}")
    print(f"Wholly in our kernels: {counts[OURS]}, in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
