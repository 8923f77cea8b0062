"""Checks and measures a command's candidate in a run worker, in the folder that its build left."""

import hashlib
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from aiotune.core.atomic import atomic_write
from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.machine import show_bytes
from aiotune.core.timing import Timing
from aiotune.core.trial import Failure, Metrics, Status
from aiotune.measure import meters
from aiotune.measure.harness import Measurement, ValueHarness
from aiotune.measure.sampling import SamplingBudget, TimingSampler
from aiotune.measure.scoring import OUTPUT, as_number
from aiotune.process import filelock
from aiotune.tasks.command import program
from aiotune.tasks.command.builder import FileCopy, Invocation
from aiotune.tasks.command.output_parser import COST, OutputCheck, OutputParser
from aiotune.tasks.command.program import ProcessResult

STDOUT = "stdout"
_CHECKS, _CHECK_SECONDS = 5, 0.3  # The most runs, and time, to check again a candidate that failed.
_LOCK_SECONDS = 0.01


@dataclass
class CommandHarness(ValueHarness):
    run: Invocation
    parser: OutputParser | None
    output: str
    """What is checked: `STDOUT`, or a file's name."""
    expected: OutputCheck | None
    tolerances: tuple[float, float]
    inputs: Mapping[str, FileCopy] = field(default_factory=dict)
    """The files that only its workload names, which a build shared with others does not hold."""
    _peak_memories: dict[str, float] = field(default_factory=dict)

    @property
    def checks(self) -> bool:
        return self.expected is not None

    def open(self) -> list[str]:
        return []  # To the runner, None would mean that the types are not yet known.

    def run_baseline(self, config: Config, artifact: str | None) -> Measurement:
        """Workers share the default's folder, so the first runs it and leaves the answer there."""
        assert artifact is not None
        # Other workloads and tasks may share the folder, and have other answers.
        asked = canonical([dict(self.run.entries), self.output, repr(self.parser)])
        answer = Path(artifact).with_name(f"answer-{hashlib.sha256(asked.encode()).hexdigest()}")
        lock = filelock.open_lock(answer.with_suffix(".lock"))
        try:
            while not filelock.try_lock(lock, exclusive=True):
                time.sleep(_LOCK_SECONDS)
            if not answer.exists():
                with atomic_write(answer) as temporary:
                    temporary.write_bytes(self._reproducible_output(config, artifact))
        finally:
            filelock.release(lock)
        self.expected = OutputCheck(answer.read_bytes(), *self.tolerances)
        return Measurement([])

    def sample(self, config: Config, artifact: str | None, budget: SamplingBudget) -> Measurement:
        if self.parser is not None or self.scoring or not self.noisy:
            return super().sample(config, artifact, budget)

        def run(calls: int) -> float:
            flush = budget.timing.flush_cache
            return sum(self.call(config, artifact, flush).samples[0] for _ in range(calls))

        return Measurement(TimingSampler(budget).timings(run, []))

    def sample_again(self, config: Config, artifact: str | None, timing: Timing) -> Measurement:
        self._peak_memories.clear()  # A race judges the median of several readings.
        return super().sample_again(config, artifact, timing)

    def check_repeatedly(
        self, config: Config, artifact: str | None, budget: SamplingBudget, suspect: bool
    ) -> Measurement:
        """Only a `suspect` is run again: every run is checked, so a winner needs no more."""
        end = time.perf_counter() + min(_CHECK_SECONDS, budget.seconds / 4)
        for _ in range(_CHECKS if suspect else 0):
            self.call(config, artifact, flush_cache=False)
            if time.perf_counter() > end:
                break
        return Measurement([])

    def _reproducible_output(self, config: Config, artifact: str) -> bytes:
        first = self._output_of(self._execute(config, artifact), artifact)
        second = self._output_of(self._execute(config, artifact), artifact)
        try:
            OutputCheck(first, *self.tolerances).check(second)
        except Failure as failure:
            raise Failure(failure.status, f"two runs disagree: {failure}") from None
        return first

    def call(self, config: Config, artifact: str | None, flush_cache: bool) -> Measurement:
        if flush_cache:
            meters.evict_caches()
        result = self._execute(config, artifact)
        metrics, main = {"time": result.seconds}, "time"
        if self.parser is not None:
            printed = self._read_metrics(self.parser, result, config)
            numbers = [name for name, value in printed.items() if not isinstance(value, bool)]
            main = numbers[0] if len(numbers) == 1 else COST
            if self.parser.first_group in printed and COST not in self.scoring.derived:
                main = str(self.parser.first_group)
            if main not in printed and self.scoring.objective is None:
                cause = f"it printed the metrics {list(printed)}"
                raise Failure(Status.RUN_ERROR, f"{cause}. Say which is the cost, with objective=")
            for name, value in printed.items():
                is_cost = name == main and self.scoring.objective is None
                if is_cost or self.scoring.reads(name) or abs(value) <= sys.float_info.max:
                    metrics[name] = as_number(value, f"metric {name}")
        wanted = self.expected is not None or self.scoring.reads(OUTPUT)
        produced = self._output_of(result, artifact) if wanted else b""
        if self.expected is not None:
            self.expected.check(produced)
        if self.scoring.reads("memory") and "memory" not in metrics:
            metrics["memory"] = self._peak_memory(config, artifact)
        metrics = self.scoring.derive(config, metrics, produced.decode(errors="replace"))
        cost = self.scoring.cost(config, metrics, main)
        if self._cost_is_unused_alias(main):
            metrics.pop(COST, None)
        return Measurement([cost], metrics if self.parser or self.scoring else {})

    def _cost_is_unused_alias(self, main: str) -> bool:
        """A pattern's first group is also called `cost`, which is reported only if it is used."""
        pattern, scoring = self.parser and self.parser.pattern, self.scoring
        if not pattern or COST in (*pattern.groupindex, *scoring.derived) or scoring.reads(COST):
            return False
        return main != COST or scoring.objective is not None

    def _execute(
        self, config: Config, artifact: str | None, watcher: meters.PeakMemoryWatcher | None = None
    ) -> ProcessResult:
        assert artifact is not None
        for name, copy in self.inputs.items():
            if not (path := Path(artifact, name)).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(path) as temporary:
                    copy.write(temporary)
        if self.output != STDOUT:  # Or an earlier run's file could pass for this one's.
            Path(artifact, self.output).unlink(missing_ok=True)
        words, variables = self.run.words_for(config), self.run.variables_for(config)
        wait = subprocess.Popen.wait if watcher is None else watcher.wait
        result = program.run(words, variables, artifact, Status.RUN_ERROR, wait)
        if result.code != 0:
            raise result.exit_failure(Status.CRASHED if result.crashed else Status.RUN_ERROR)
        return result

    def _read_metrics(self, parser: OutputParser, result: ProcessResult, config: Config) -> Metrics:
        printed = parser.read(_text(result.stdout), _text(result.stderr)) or {}
        # A program may well print its knobs' values beside its results.
        knobs = config.keys() - ({COST} if parser.pattern else set())
        if printed := {name: value for name, value in printed.items() if name not in knobs}:
            return printed
        if parser.pattern is None:
            raise result.failure(Status.RUN_ERROR, "it printed no JSON object with a number in it")
        cause = f"it printed nothing that matches the metric {parser.pattern.pattern}"
        raise result.failure(Status.RUN_ERROR, cause)

    def _output_of(self, result: ProcessResult, artifact: str | None) -> bytes:
        """The output to check: the named file, or else stdout without the lines of metrics."""
        if self.output != STDOUT:
            try:
                return Path(artifact or "", self.output).read_bytes()
            except OSError:
                raise result.failure(Status.WRONG_ANSWER, f"it wrote no {self.output}") from None
        if result.truncated:
            cause = f"it printed more than {show_bytes(program.MAX_OUTPUT)}, too much to check"
            raise result.failure(Status.RUN_ERROR, cause, "Have it write a file, named by output=.")
        if self.parser is None:
            return result.stdout
        return self.parser.without_metrics(_text(result.stdout)).encode(errors="surrogateescape")

    def _peak_memory(self, config: Config, artifact: str | None) -> float:
        """Peak memory is measured in a run of its own, since watching would disturb a timing."""
        if (key := canonical(config)) not in self._peak_memories:
            self._execute(config, artifact, watcher := meters.PeakMemoryWatcher())
            self._peak_memories[key] = float(watcher.peak)
        return self._peak_memories[key]


def _text(printed: bytes) -> str:
    return printed.decode(errors="surrogateescape").replace("\r\n", "\n")
