"""Runs one saved candidate in this process, where gdb, pdb or valgrind can watch it.

Usage: python -m aiotune.measure.reproduce FILE, with the file that a `TuningError` names.
"""

import faulthandler
import os
import pickle
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from aiotune.core.jsonvalue import Config, show
from aiotune.core.timing import Timing
from aiotune.core.trial import Failure, Status
from aiotune.measure.sampling import SamplingBudget
from aiotune.process.payload import Payload


@dataclass(frozen=True)
class Reproducer:
    harness: Payload
    builder: Payload | None
    baseline: Config | None
    config: Config

    def run(self, scratch: str) -> list[float]:
        sys.path[:] = [*self.harness.path, *sys.path]
        os.chdir(self.harness.folder)
        harness = self.harness.load()
        arg_types = harness.open()

        def build(config: Config, name: str) -> str | None:
            if self.builder is None:
                return None
            builder = self.builder.load()
            builder.open()
            built = builder.build(config, arg_types, f"{scratch}/{name}")
            if built["status"] != Status.OK:
                raise Failure(Status.BUILD_ERROR, built["error"])
            return str(built["artifact"])

        if self.baseline is not None:
            harness.run_baseline(self.baseline, build(self.baseline, "default"))
        budget = SamplingBudget(Timing(repeat=1), best=None, seconds=float("inf"))
        return list(harness.sample(self.config, build(self.config, "candidate"), budget).samples)


def main(file: str) -> None:
    faulthandler.enable()
    reproducer: Reproducer = pickle.loads(Path(file).read_bytes())
    print(f"Running {show(reproducer.config)}", flush=True)
    folder = Path(file).resolve().parent
    # Windows cannot delete a library that is loaded.
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        try:
            print(f"ok: {reproducer.run(scratch)[0]:g}")
        except Failure as failure:
            sys.exit(f"{failure.status}: {failure}")


if __name__ == "__main__":
    main(*sys.argv[1:])
