"""Measures a program, in the folder that its `Recipe` filled."""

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
_LOCK_SECONDS = 0.01


@dataclass
class CommandHarness(Harness):
    run: Invocation
    readout: OutputParser | None
    output: str
    """What is checked: `STDOUT`, or a file's name."""
    expectation: OutputCheck | None
    tolerances: tuple[float, float]
    scoring: Scoring
    maximize: bool
    noisy: bool
    _memory: dict[str, float] = field(default_factory=dict)

    @property
    def checks(self) -> bool:
        return self.expectation is not None

    def open(self) -> list[str]:
        return []

    def take_as_reference(self, config: Config, artifact: str | None) -> Measurement:
        """Workers share the default's folder, so the first runs it and leaves the answer there."""
        assert artifact is not None
        answer = Path(artifact).with_name("answer")
        lock = filelock.open_lock(answer.with_suffix(".lock"))
        try:
            while not filelock.try_lock(lock, exclusive=True):
                time.sleep(_LOCK_SECONDS)
            if not answer.exists():
                with atomic_write(answer) as temporary:
                    temporary.write_bytes(self._steady_output(config, artifact))
        finally:
            filelock.release(lock)
        self.expectation = OutputCheck(answer.read_bytes(), *self.tolerances)
        return Measurement([])

    def sample(
        self, config: Config, artifact: str | None, allowance: SamplingBudget
    ) -> Measurement:
        calls: list[Measurement] = []

        def call() -> float:
            calls.append(self._call(config, artifact, allowance.timing))
            return calls[-1].samples[0]

        if not self.noisy:
            samples = [call()]
        elif self.readout is None and not self.scoring:
            return Measurement(
                TimingSampler(allowance).timings(lambda n: sum(call() for _ in range(n)), [])
            )
        else:
            samples = TimingSampler(allowance).values(call, -1 if self.maximize else 1)
        metrics = median_metrics(calls)
        self.scoring.enforce(config, metrics)
        return Measurement(samples, metrics)

    def sample_again(self, config: Config, artifact: str | None, timing: Timing) -> Measurement:
        cool_down(timing)
        return self._call(config, artifact, timing)

    def check_often(
        self, config: Config, artifact: str | None, allowance: SamplingBudget, suspect: bool
    ) -> Measurement:
        """Every run is checked, so a winner has been checked often already."""
        end = time.perf_counter() + min(_CHECK_SECONDS, allowance.seconds / 4)
        for _ in range(_CHECKS * suspect):
            self._call(config, artifact)
            if time.perf_counter() > end:
                break
        return Measurement([])

    def _steady_output(self, config: Config, artifact: str) -> bytes:
        first, second = (self._produced(self._execute(config, artifact), artifact) for _ in "12")
        try:
            OutputCheck(first, *self.tolerances).check(second)
        except Failure as failure:
            raise Failure(failure.status, f"two runs disagree: {failure}") from None
        return first

    def _call(
        self, config: Config, artifact: str | None, timing: Timing | None = None
    ) -> Measurement:
        if timing is not None and timing.flush_cache:
            meters.evict_caches()
        ended = self._execute(config, artifact)
        metrics, main = {"time": ended.seconds}, "time"
        if self.readout is not None:
            printed = self._read(self.readout, ended, config)
            numbers = [name for name, one in printed.items() if not isinstance(one, bool)]
            main = numbers[0] if len(numbers) == 1 else COST
            if main not in printed and self.scoring.objective is None:
                cause = f"it printed the metrics {list(printed)}"
                raise Failure(Status.RUN_ERROR, f"{cause}. Say which is the cost, with objective=")
            for name, one in printed.items():
                is_cost = name == main and self.scoring.objective is None
                if is_cost or self.scoring.reads(name) or abs(one) <= sys.float_info.max:
                    metrics[name] = as_number(one, f"metric {name}")
        wanted = self.expectation is not None or self.scoring.reads(OUTPUT)
        produced = self._produced(ended, artifact) if wanted else b""
        if self.expectation is not None:
            self.expectation.check(produced)
        if self.scoring.reads("memory") and "memory" not in metrics:
            metrics["memory"] = self._peak_memory(config, artifact)
        metrics = self.scoring.derive(config, metrics, produced.decode(errors="replace"))
        plain = self.readout is None and not self.scoring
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
        ended = program.run(words, variables, artifact, Status.RUN_ERROR, wait)
        if ended.code != 0:
            raise ended.failure(Status.CRASHED if ended.crashed else Status.RUN_ERROR, ended.how)
        return ended

    def _read(self, readout: OutputParser, ended: program.ProcessResult, config: Config) -> Metrics:
        printed = readout.read(_text(ended.stdout), _text(ended.stderr)) or {}
        # A program may well print its settings beside its results.
        settings = config.keys() - ({COST} if readout.pattern else set())
        if printed := {name: one for name, one in printed.items() if name not in settings}:
            return printed
        if readout.pattern is None:
            raise ended.failure(Status.RUN_ERROR, "it printed no JSON object with a number in it")
        cause = f"it printed nothing that matches the metric {readout.pattern.pattern}"
        raise ended.failure(Status.RUN_ERROR, cause)

    def _produced(self, ended: program.ProcessResult, artifact: str | None) -> bytes:
        if self.output != STDOUT:
            try:
                return Path(artifact or "", self.output).read_bytes()
            except OSError:
                raise ended.failure(Status.WRONG_ANSWER, f"it wrote no {self.output}") from None
        if ended.cut:
            cause = f"it printed more than {show_bytes(program.MAX_OUTPUT)}, too much to check"
            raise ended.failure(Status.RUN_ERROR, cause, "Have it write a file, named by output=.")
        if self.readout is None:
            return ended.stdout
        return self.readout.without_metrics(_text(ended.stdout)).encode(errors="surrogateescape")

    def _peak_memory(self, config: Config, artifact: str | None) -> float:
        """From a run of its own, since watching would disturb a timing."""
        if (key := canonical(config)) not in self._memory:
            watch = meters.ProgramWatch()
            self._execute(config, artifact, watch.wait)
            self._memory[key] = float(watch.peak)
        return self._memory[key]


def _text(printed: bytes) -> str:
    return printed.decode(errors="surrogateescape").replace("\r\n", "\n")
