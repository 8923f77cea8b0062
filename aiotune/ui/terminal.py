"""Progress on stderr: a live table for a terminal, or plain lines for a pipe or a log."""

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
from aiotune.core.messages import message_key, summary_of
from aiotune.core.trial import Trial
from aiotune.engine.events import Event, Notice, RaceStarted, RunStarted, TrialFinished
from aiotune.ui import text
from aiotune.ui.progress import ProgressDisplay, ProgressRow, ProgressState

_REDRAWS_PER_SECOND = 2  # Drawing takes CPU time from whatever is being timed.
_HEARTBEAT_SECONDS = 5.0
_MAX_CAUSES = 50


class LiveProgress(ProgressDisplay):
    """Draws a row for each task, redrawn in place."""

    def __init__(self, state: ProgressState) -> None:
        super().__init__(state)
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

    def handle_event(self, event: Event) -> None:
        super().handle_event(event)
        if isinstance(event, Notice):
            self._console.print(Text(text.printable(event.message), "yellow"))

    def _draw(self) -> RenderableType:
        elapsed = time.monotonic() - self._start
        left = self._state.seconds_left(elapsed)
        footer = Table.grid(padding=(0, 2))
        bar = ProgressBar(None if left is None else elapsed + left, elapsed, width=30)
        footer.add_row(bar, Text(self._state.status(elapsed)))

        latency = self._state.latency()
        rows = list(self._state.rows.values())
        # A narrow terminal leaves out the current trial, so that long names stay whole. The other
        # columns take 66 characters with it, and 41 without, and a mean takes 5 more.
        width = self._console.width - 5 * any(row.is_group for row in rows)
        wide = max(len(row.label) for row in rows) + 66 <= width
        columns = ["trials", "failed", *(["current"] if wide else []), "best"]
        table = Table(box=None, pad_edge=False, header_style="dim")
        table.add_column("task", no_wrap=True, max_width=max(12, width - 41))
        for column in columns:
            table.add_column(column, justify="right", no_wrap=True)
        room = max(self._console.height - 5, 1)
        for row in rows[:room]:
            cells = _cells(row)
            table.add_row(cells["task"], *(cells[column] for column in columns))
        if len(rows) > room:
            table.add_row(Text(f"{len(rows) - room} more", "dim"))
        return Group(table, *([Text(latency, "bold")] if latency else []), footer)


def _cells(row: ProgressRow) -> dict[str, Text]:
    latest = row.latest
    failed = latest and latest.trial.failed and not row.race_status
    failure = latest.trial.status if latest and failed else ""
    current = row.race_status or failure or (row.format_trial(latest) if latest else "-")
    width = 22 if row.task.flops else 12  # Fixed, so that the columns do not jump about.
    return {
        "task": Text(text.printable(row.label), "bold"),
        "trials": Text(f"{row.trials:,}"),
        "failed": Text(f"{row.failures:,}", "red" if row.failures else ""),
        "current": Text(current.rjust(width), "red" if failure else ""),
        "best": Text(row.format_best(brief=True).rjust(width + 5 * row.is_group), "green"),
    }


class PlainProgress(ProgressDisplay):
    """Prints a line for each new best and each new cause of failure, and the status at times.

    A task with several workloads has too many bests for that, so its mean goes with the status.
    """

    def __init__(self, state: ProgressState) -> None:
        super().__init__(state)
        self._causes: dict[object, Trial] = {}  # The first failure of each.
        self._last_status = 0.0
        self._improved: dict[str, ProgressRow] = {}  # Groups, since the last status, by label.

    def handle_event(self, event: Event) -> None:
        improved = isinstance(event, TrialFinished) and self._state.is_new_best(event)
        super().handle_event(event)
        if isinstance(event, Notice):
            self._print(event, event.message)
        elif isinstance(event, RunStarted):
            if resumed := self._state.resumed:
                self._print(event, f"resumed {text.count(resumed, 'trial')} from the records")
            if guides := sum(event.guides.values()):
                self._print(event, f"guided by {text.count(guides, 'record')} of like tasks")
        elif isinstance(event, RaceStarted):
            row, finalists = (
                self._state.row_for(event),
                text.count(len(event.finalists), "finalist"),
            )
            if row.races == 1 or not row.is_group:
                racing = "the finalists" if row.is_group else finalists
                self._print(event, f"{row.label}: racing {racing}")
        elif isinstance(event, TrialFinished):
            self._print_trial(event, improved=improved)
            if event.elapsed - self._last_status >= _HEARTBEAT_SECONDS:
                self._last_status = event.elapsed
                for row in self._improved.values():
                    self._print(event, f"{row.label}: {row.format_best()}")
                self._improved.clear()
                parts = self._state.status(event.elapsed), self._state.latency()
                self._print(event, ", ".join(filter(None, parts)))

    def _print_trial(self, event: TrialFinished, *, improved: bool) -> None:
        row, trial = self._state.row_for(event), event.trial
        if improved and row.is_group:
            self._improved[row.label] = row
            return
        if improved:
            message = f"best {row.format_trial(event)} at {show(trial.config)}"
        elif trial.error is not None and len(self._causes) < _MAX_CAUSES:
            if (cause := (event.task, message_key(trial))) in self._causes:
                return
            summary = summary_of(trial, self._causes.values()).replace("\n", "\n    ")
            self._causes[cause] = trial
            message = f"{trial.status} at {show(trial.config)}: {summary}"
        else:
            return
        self._print(event, f"{row.label_at(event)} trial {row.trials}: {message}")

    def _print(self, event: Event, line: str) -> None:
        with contextlib.suppress(OSError):  # A lost reader or a full disk must not end the run.
            print(f"[{text.clock(event.elapsed)}] {text.printable(line)}", file=sys.stderr)
