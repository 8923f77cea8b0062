"""Checks and measures a command's candidate in a run worker, in the folder that its build left."""

import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from aiotune.core.atomic import atomic_write
from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.machine import show_bytes
from aiotune.core.timing import Timing
from aiotune.core.trial import Failure, Metrics, Status
from aiotune.measure import meters
from aiotune.measure.harness import Harness, Measurement, median_metrics
from aiotune.measure.sampling import SamplingBudget, TimingSampler, cool_down
from aiotune.measure.scoring import OUTPUT, Scoring, as_number
from aiotune.process import filelock
from aiotune.tasks.command import program
from aiotune.tasks.command.builder import Invocation
from aiotune.tasks.command.output_parser import COST, OutputCheck, OutputParser

STDOUT = "stdout"
_CHECKS, _CHECK_SECONDS = 5, 0.3
"""The most runs, and time, spent on checking again a candidate that failed. Chosen by hand."""
_LOCK_SECONDS = 0.01


@dataclass
class CommandHarness(Harness):
    run: Invocation
    parser: OutputParser | None
    output: str
    """What is checked: `STDOUT`, or a file's name."""
    expectation: OutputCheck | None
    tolerances: tuple[float, float]
    scoring: Scoring
    maximize: bool
    noisy: bool
    _peak_memories: dict[str, float] = field(default_factory=dict)

    @property
    def checks(self) -> bool:
        return self.expectation is not None

    def open(self) -> list[str]:
        return []

    def run_baseline(self, config: Config, artifact: str | None) -> Measurement:
        """Workers share the default's folder, so the first runs it and leaves the answer there."""
        assert artifact is not None
        answer = Path(artifact).with_name("answer")
        lock = filelock.open_lock(answer.with_suffix(".lock"))
        try:
            while not filelock.try_lock(lock, exclusive=True):
                time.sleep(_LOCK_SECONDS)
            if not answer.exists():
                with atomic_write(answer) as temporary:
                    temporary.write_bytes(self._reproducible_output(config, artifact))
        finally:
            filelock.release(lock)
        self.expectation = OutputCheck(answer.read_bytes(), *self.tolerances)
        return Measurement([])

    def sample(self, config: Config, artifact: str | None, budget: SamplingBudget) -> Measurement:
        calls: list[Measurement] = []

        def call() -> float:
            calls.append(self._measure_once(config, artifact, budget.timing))
            return calls[-1].samples[0]

        if not self.noisy:
            samples = [call()]
        elif self.parser is None and not self.scoring:
            return Measurement(
                TimingSampler(budget).timings(lambda n: sum(call() for _ in range(n)), [])
            )
        else:
            samples = TimingSampler(budget).values(call, -1 if self.maximize else 1)
        metrics = median_metrics(calls)
        self.scoring.enforce(config, metrics)
        return Measurement(samples, metrics)

    def sample_again(self, config: Config, artifact: str | None, timing: Timing) -> Measurement:
        cool_down(timing)
        return self._measure_once(config, artifact, timing)

    def check_repeatedly(
        self, config: Config, artifact: str | None, budget: SamplingBudget, suspect: bool
    ) -> Measurement:
        """Only a `suspect` is run again: every run is checked, so a winner needs no more."""
        end = time.perf_counter() + min(_CHECK_SECONDS, budget.seconds / 4)
        for _ in range(_CHECKS if suspect else 0):
            self._measure_once(config, artifact)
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

    def _measure_once(
        self, config: Config, artifact: str | None, timing: Timing | None = None
    ) -> Measurement:
        """Run the program once, check its output, and work out its metrics and its cost."""
        if timing is not None and timing.flush_cache:
            meters.evict_caches()
        result = self._execute(config, artifact)
        metrics, main = {"time": result.seconds}, "time"
        if self.parser is not None:
            printed = self._read_metrics(self.parser, result, config)
            numbers = [name for name, value in printed.items() if not isinstance(value, bool)]
            main = numbers[0] if len(numbers) == 1 else COST
            if main not in printed and self.scoring.objective is None:
                cause = f"it printed the metrics {list(printed)}"
                raise Failure(Status.RUN_ERROR, f"{cause}. Say which is the cost, with objective=")
            for name, value in printed.items():
                is_cost = name == main and self.scoring.objective is None
                if is_cost or self.scoring.reads(name) or abs(value) <= sys.float_info.max:
                    metrics[name] = as_number(value, f"metric {name}")
        wanted = self.expectation is not None or self.scoring.reads(OUTPUT)
        produced = self._output_of(result, artifact) if wanted else b""
        if self.expectation is not None:
            self.expectation.check(produced)
        if self.scoring.reads("memory") and "memory" not in metrics:
            metrics["memory"] = self._peak_memory(config, artifact)
        metrics = self.scoring.derive(config, metrics, produced.decode(errors="replace"))
        plain = self.parser is None and not self.scoring
        return Measurement([self.scoring.cost(config, metrics, main)], {} if plain else metrics)

    def _execute(
        self,
        config: Config,
        artifact: str | None,
        wait: Callable[[subprocess.Popen[bytes]], int] = subprocess.Popen.wait,
    ) -> program.ProcessResult:
        assert artifact is not None
        if self.output != STDOUT:  # Or an earlier run's file could pass for this one's.
            Path(artifact, self.output).unlink(missing_ok=True)
        words, variables = self.run.words_for(config), self.run.variables_for(config)
        result = program.run(words, variables, artifact, Status.RUN_ERROR, wait)
        if result.code != 0:
            raise result.failure(
                Status.CRASHED if result.crashed else Status.RUN_ERROR, result.exit_description
            )
        return result

    def _read_metrics(
        self, parser: OutputParser, result: program.ProcessResult, config: Config
    ) -> Metrics:
        printed = parser.read(_text(result.stdout), _text(result.stderr)) or {}
        # A program may well print its knobs' values beside its results.
        knobs = config.keys() - ({COST} if parser.pattern else set())
        if printed := {name: value for name, value in printed.items() if name not in knobs}:
            return printed
        if parser.pattern is None:
            raise result.failure(Status.RUN_ERROR, "it printed no JSON object with a number in it")
        cause = f"it printed nothing that matches the metric {parser.pattern.pattern}"
        raise result.failure(Status.RUN_ERROR, cause)

    def _output_of(self, result: program.ProcessResult, artifact: str | None) -> bytes:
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
            watch = meters.PeakMemoryWatcher()
            self._execute(config, artifact, watch.wait)
            self._peak_memories[key] = float(watch.peak)
        return self._peak_memories[key]


def _text(printed: bytes) -> str:
    return printed.decode(errors="surrogateescape").replace("\r\n", "\n")
