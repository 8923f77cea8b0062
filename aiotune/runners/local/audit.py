"""`Audit`: runs the probes of `measure/probes.py` on a task's candidates, and judges the findings.

Each probe is a step of its own, so a crash or a timeout on a second input costs the candidate
nothing. A mismatch counts only if the fault must be the candidate's: as its first call in a fresh
worker it gets that input right; or its answer ignores that input, which a rival gets right.
"""

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from aiotune.core.advice import Origin, advice
from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.trial import ONE_INPUT_ONLY, Failure, Status
from aiotune.measure.harness import Finding, Probe

RunProbe = Callable[[Probe, list[int], bool], Awaitable[Finding]]
"""Takes a probe, the parts covered so far, and whether it is to be a fresh worker's first call."""

# These limits were chosen by hand.
_MAX_DOUBTS = 2  # A second input is given up once so many fail on it, if none has passed.
_MAX_WITNESSES = 6  # The rivals that are probed only to find one that gets an input right.
_BRIEF_SECONDS = 0.1  # With calls this long, one second input will do.
_REORDERED = (Probe.SHUFFLED, Probe.RESAMPLED, *Probe.parts())
_SECOND_INPUTS = (Probe.SEED, Probe.SCALED, *_REORDERED)
_ADVICE = (
    "Give args as a function of its generator, and a reference that reads only its arguments.",
    'Give an array that the answer depends on fill = "random", or a range of several numbers.',
    'Give an array that the answer depends on "FillType": "Random", and check against Default.',
)


@dataclass
class _Answers:
    """How one candidate did on the second inputs."""

    covered: list[int] = field(default_factory=list)
    unexplained: dict[Probe, Finding] = field(default_factory=dict)
    """The mismatches that a fresh worker had too."""

    def warning(self, origin: Origin) -> str | None:
        details = {probe: found.detail.split("\n")[-1] for probe, found in self.unexplained.items()}
        if Probe.SEED in details:
            return f"it fails the check on what args makes from another seed: {details[Probe.SEED]}"
        if self.covered:
            return None
        why = "none could be made that changes the reference's answer"
        if details:
            why = "it and the reference disagree on those that were made"
        remedy = advice(*_ADVICE, origin=origin)
        return f"{ONE_INPUT_ONLY}, with no second input: {why}. {remedy}"


@dataclass
class AuditHistory:
    """What second inputs have shown of each config, on any of the workloads of one name."""

    audited: set[str] = field(default_factory=set)
    doubted: set[str] = field(default_factory=set)
    workloads: int = 0


class Audit:
    def __init__(self, origin: Origin, history: AuditHistory) -> None:
        self._origin = origin
        self._history = history
        self._answers: dict[str, _Answers] = {}
        self._profits: dict[str, Probe | None] = {}
        self._passed: set[Probe] = set()
        self._doubts: Counter[Probe] = Counter()
        self._ignored: Counter[Probe] = Counter()

    @property
    def wants_witness(self) -> bool:
        """Whether a candidate has ignored an input that no rival has got right yet."""
        counts = [count for probe, count in self._ignored.items() if probe not in self._passed]
        return bool(counts) and min(counts) < _MAX_WITNESSES

    @property
    def has_other_workloads(self) -> bool:
        return self._history.workloads > 1

    def wants_rival(self, config: Config, *, cheap: bool) -> bool:
        """Whether to probe a config that is close behind the leader.

        One that is never a leader may still be chosen to serve many workloads, so it is probed on
        one. It is probed on no more, unless it has been found out or it takes the lead.
        """
        history, key = self._history, canonical(config)
        if key in history.audited:
            return key in history.doubted
        return cheap or self.has_other_workloads

    def profit_of(self, config: Config) -> Probe | None:
        """The probe that showed this config to gain from earlier calls, if one did."""
        return self._profits.get(canonical(config))

    def keep_to_own_input(self, config: Config) -> bool:
        """Stop timing a config on new inputs, which may break a precondition. False if it isn't."""
        if self.profit_of(config) is not Probe.REPEATED_CALL:
            return False
        self._profits[canonical(config)] = Probe.REPEATED_OUTPUT
        return True

    async def check_answers(self, config: Config, run: RunProbe) -> str | None:
        """Raises `Failure` if the candidate is wrong. Returns a warning if that is not known."""
        if (key := canonical(config)) not in self._answers:
            self._ignored.update([*self._ignored])
            try:
                answers = self._answers[key] = await self._try_inputs(run)
            except Failure:
                self._history.doubted.add(key)
                raise
            finally:
                self._history.audited.add(key)
            if answers.unexplained:
                self._history.doubted.add(key)
        for probe, finding in self._answers[key].unexplained.items():
            if finding.verdict == "ignored" and probe in self._passed:
                cause = "its answer stays the same when its input changes"
                raise Failure(Status.WRONG_ANSWER, f"{cause}\n{finding.detail}")
        return self._answers[key].warning(self._origin)

    async def check_timing(self, config: Config, run: RunProbe) -> Finding | None:
        """Returns the finding, if it is news that the candidate gains from earlier calls."""
        if (key := canonical(config)) not in self._profits:
            self._profits[key] = None
            for probe in (Probe.REPEATED_CALL, Probe.REPEATED_OUTPUT):
                if (finding := await self._probe(run, probe, [])).verdict == "profits":
                    self._profits[key] = probe
                    self._history.doubted.add(key)
                    return finding
                if finding.verdict == "passed":
                    break
        return None

    async def _try_inputs(self, run: RunProbe) -> _Answers:
        await self._probe(run, Probe.STALE_OUTPUT, [])
        answers = _Answers()
        for probe in _SECOND_INPUTS:
            finding = await self._probe(run, probe, answers.covered)
            if finding.verdict == "passed":
                answers.covered = sorted({*answers.covered, *finding.covered})
                if answers.covered and finding.seconds > _BRIEF_SECONDS:
                    break
            elif finding.verdict != "skipped":
                fresh = await self._probe(run, probe, answers.covered, as_first_call=True)
                if fresh.verdict == "passed":
                    cause = "it keeps state between calls, and is wrong on a second input"
                    raise Failure(Status.WRONG_ANSWER, f"{cause}\n{finding.detail}")
                if fresh.verdict == "ignored":
                    self._ignored[probe] += 1
                else:
                    self._doubts[probe] += 1
                if fresh.verdict != "skipped":
                    answers.unexplained[probe] = fresh
        return answers

    async def _probe(
        self, run: RunProbe, probe: Probe, covered: list[int], *, as_first_call: bool = False
    ) -> Finding:
        is_doubted = self._doubts[probe] >= _MAX_DOUBTS or self._ignored[probe] > _MAX_WITNESSES
        if is_doubted and probe not in self._passed:
            return Finding("skipped")
        try:
            finding = await run(probe, covered, as_first_call)
        except Failure as failure:
            if failure.status is Status.WRONG_ANSWER:  # That was on the task's own input.
                raise
            # Indices that form a cycle in one new order do so in most, and each costs a timeout.
            hangs = failure.status is Status.TIMEOUT and probe in _REORDERED
            self._doubts.update(dict.fromkeys(_REORDERED if hangs else [probe], _MAX_DOUBTS))
            return Finding("skipped")
        if finding.verdict == "passed" and not as_first_call:
            self._passed.add(probe)
        return finding
