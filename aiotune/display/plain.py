"""Progress for a pipe or a log: a line for each new best and each new kind of failure."""

import contextlib
import sys
from typing import Self

from aiotune.display import text
from aiotune.display.tally import Tally
from aiotune.engine.events import Event, Notice, RaceStarted, RunStarted, TrialFinished
from aiotune.jsonvalue import show
from aiotune.trial import cause_of

_HEARTBEAT_SECONDS = 5.0
_MAX_CAUSES = 50


class PlainProgress:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._causes: set[object] = set()
        self._last_status = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def take(self, event: Event) -> None:
        before = self._tally.row_of(event).best if isinstance(event, TrialFinished) else None
        self._tally.take(event)
        if isinstance(event, Notice):
            self._say(event, event.message)
        elif isinstance(event, RunStarted):
            if resumed := self._tally.resumed:
                self._say(event, f"resumed {text.count(resumed, 'trial')} from the records")
            if guides := sum(event.guides.values()):
                self._say(event, f"guided by {text.count(guides, 'record')} of like tasks")
        elif isinstance(event, RaceStarted):
            finalists = text.count(len(event.finalists), "finalist")
            self._say(event, f"{self._tally.row_of(event).label}: racing {finalists}")
        elif isinstance(event, TrialFinished):
            self._report(event, improved=before != event.best == event.trial.cost)
            if event.elapsed - self._last_status >= _HEARTBEAT_SECONDS:
                self._last_status = event.elapsed
                parts = self._tally.status(event.elapsed), self._tally.latency()
                self._say(event, ", ".join(filter(None, parts)))

    def _report(self, event: TrialFinished, *, improved: bool) -> None:
        row, trial = self._tally.row_of(event), event.trial
        if improved:
            news = f"best {row.score(event.best)} at {show(trial.config)}"
        elif trial.error is not None and len(self._causes) < _MAX_CAUSES:
            if (cause := (event.task, cause_of(trial))) in self._causes:
                return
            self._causes.add(cause)
            news = f"{trial.status} at {show(trial.config)}: {trial.error.partition(chr(10))[0]}"
        else:
            return
        self._say(event, f"{row.label} trial {row.trials}: {news}")

    def _say(self, event: Event, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # Losing the reader must not end the run.
            print(f"[{text.clock(event.elapsed)}] {text.printable(line)}", file=sys.stderr)
