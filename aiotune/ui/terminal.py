"""Progress for a terminal: a row for each task, redrawn in place."""

import contextlib
import sys
import time
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from aiotune.core.jsonvalue import show
from aiotune.core.trial import cause_of
from aiotune.engine.events import Event, Notice, RaceStarted, RunStarted, TrialFinished
from aiotune.ui import text
from aiotune.ui.progress_state import ProgressState, Row
from aiotune.ui.text import printable

_HEADINGS = ("task", "trials", "failed", "current", "best")
_REDRAWS_PER_SECOND = 2  # Drawing takes CPU time from whatever is being timed.


class LiveProgress:
    def __init__(self, tally: ProgressState) -> None:
        self._tally = tally
        self._start = time.monotonic()
        self._console = Console(stderr=True)
        self._live = Live(
            console=self._console,
            get_renderable=self._draw,
            refresh_per_second=_REDRAWS_PER_SECOND,
            transient=True,
            vertical_overflow="crop",
        )

    def __enter__(self) -> Self:
        self._live.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def take(self, event: Event) -> None:
        self._tally.take(event)
        if isinstance(event, Notice):
            self._console.print(Text(printable(event.message), "yellow"))

    def _draw(self) -> RenderableType:
        elapsed = time.monotonic() - self._start
        left = self._tally.seconds_left(elapsed)
        footer = Table.grid(padding=(0, 2))
        bar = ProgressBar(None if left is None else elapsed + left, elapsed, width=30)
        footer.add_row(bar, Text(self._tally.status(elapsed)))

        latency = self._tally.latency()
        # A narrow terminal gives up the current trial, so that long names stay whole.
        rows = list(self._tally.rows.values())
        longest = max(len(row.label) for row in rows)
        shown = [0, 1, 2, 3, 4] if longest + 66 <= self._console.width else [0, 1, 2, 4]
        table = Table(box=None, pad_edge=False, header_style="dim")
        table.add_column("task", no_wrap=True, max_width=max(12, self._console.width - 41))
        for at in shown[1:]:
            table.add_column(_HEADINGS[at], justify="right", no_wrap=True)
        room = max(self._console.height - 5, 1)
        for row in rows[:room]:
            cells = _cells(row)
            table.add_row(*(cells[at] for at in shown))
        if len(rows) > room:
            table.add_row(Text(f"{len(rows) - room} more", "dim"))
        return Group(table, *([Text(latency, "bold")] if latency else []), footer)


def _cells(row: Row) -> list[Text]:
    latest = row.latest
    failed = latest is not None and latest.cost is None
    current = latest.status if latest and failed else row.score(latest.cost if latest else None)
    if row.stage:
        current, failed = row.stage, False
    width = 22 if row.task.flops else 12  # Steady, so that the columns do not jump about.
    return [
        Text(printable(row.label), "bold"),
        Text(f"{row.trials:,}"),
        Text(f"{row.failures:,}", "red" if row.failures else ""),
        Text(current.rjust(width), "red" if failed else ""),
        Text(row.score(row.best).rjust(width), "green"),
    ]


# MERGED: Progress for a pipe or a log: a line for each new best and each new kind of failure.

_HEARTBEAT_SECONDS = 5.0
_MAX_CAUSES = 50


class PlainProgress:
    def __init__(self, tally: ProgressState) -> None:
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
