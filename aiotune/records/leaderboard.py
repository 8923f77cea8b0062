"""Which record leads for each task."""

from collections.abc import Iterator
from typing import Any, Self

from aiotune.core.trial import Status, Trial
from aiotune.records.record import RETRACTED, TRIAL, WINNER, Heads, Record, TaskKey, parse

_RULED_OUT = Status.WRONG_ANSWER, Status.INVALID
_CHECKED_PARTS = ("source", "arguments", "check")


class Leaderboard:
    """Folds records, oldest first. Costs are compared only within one variant of one task."""

    def __init__(self) -> None:
        # Within a task, the variant that last had a working trial stands last.
        self._tasks: dict[tuple[str, str], dict[tuple[str, str], Record]] = {}
        # The best cost of the search, which is luckier than a race's and so is not its equal.
        self._to_beat: dict[object, Trial] = {}

    def add(self, record: Record) -> None:
        if record.trial.status in _RULED_OUT or record.kind == RETRACTED:
            self._disqualify(record)
        if record.trial.cost is None or record.kind not in (TRIAL, WINNER):
            return
        subject = record.subject
        variants = self._tasks.setdefault(subject.task, {})
        leader = variants.pop(subject.variant, record)
        place = subject.task, subject.variant
        to_beat = self._to_beat.setdefault(place, record.trial)
        if record.verdict is not None:
            wins = record.verdict.led == to_beat.config or subject.prefers(
                record.trial, leader.trial
            )
        elif wins := record.kind == WINNER or subject.prefers(record.trial, to_beat):
            self._to_beat[place] = record.trial
        variants[subject.variant] = record if wins else leader

    def to_json(self) -> list[list[str]]:
        """Each variant's leader, and the trial to beat. A task with none left keeps its place."""
        return [
            [*task, *(line for one in variants.values() for line in self._lines(one))]
            for task, variants in self._tasks.items()
        ]

    def _lines(self, leader: Record) -> tuple[str, str]:
        to_beat = self._to_beat[leader.subject.task, leader.subject.variant]
        rival = "" if to_beat is leader.trial else Record(leader.subject, to_beat).to_line()
        return leader.to_line().strip(), rival.strip()

    @classmethod
    def from_json(cls, state: list[Any]) -> Self:
        standings = cls()
        heads: Heads = {}
        for name, workload, *lines in state:
            variants = standings._tasks[name, workload] = {}
            for line, rival in zip(lines[::2], lines[1::2], strict=True):
                leader = parse(line, heads)
                variants[leader.subject.variant] = leader
                to_beat = parse(rival, heads) if rival else leader
                standings._to_beat[leader.subject.task, leader.subject.variant] = to_beat.trial
        return standings

    def leaders(self, device: str) -> Iterator[Record]:
        """For each task, the leader of its latest variant on `device`, or else on any other."""
        return (self._leader(variants, device) for variants in self._tasks.values() if variants)

    def on_other_devices(self, leader: Record) -> list[Record]:
        """The same task's leader on each of the other devices."""
        latest = {one.subject.device: one for one in self._tasks[leader.subject.task].values()}
        return [one for device, one in latest.items() if device != leader.subject.device]

    def leader(self, subject: TaskKey) -> Record | None:
        variants = self._tasks.get(subject.task)
        return self._leader(variants, subject.device) if variants else None

    def leader_of_variant(self, subject: TaskKey) -> Record | None:
        return self._tasks.get(subject.task, {}).get(subject.variant)

    def _disqualify(self, record: Record) -> None:
        """A config that a later check rules out must not be served on an earlier one's word."""
        variants = self._tasks.get(record.subject.task, {})
        for variant, leader in list(variants.items()):
            if variant[0] != record.subject.device and _is_the_devices_doing(record, leader):
                continue
            same = variant == record.subject.variant
            if leader.trial.config == record.trial.config and same == (record.kind == RETRACTED):
                del variants[variant]
                self._to_beat.pop((record.subject.task, variant), None)

    @staticmethod
    def _leader(variants: dict[tuple[str, str], Record], device: str) -> Record:
        latest_first = list(reversed(variants.values()))
        return next((one for one in latest_first if one.subject.device == device), latest_first[0])


def _is_the_devices_doing(failure: Record, leader: Record) -> bool:
    """Another device has other limits, and may get a wrong answer where this one does not."""
    mine, theirs = failure.subject.fingerprint, leader.subject.fingerprint
    checked_alike = all(mine.get(part) == theirs.get(part) for part in _CHECKED_PARTS)
    return failure.trial.status is Status.INVALID or checked_alike
