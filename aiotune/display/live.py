"""Progress for a terminal: a row for each task, redrawn in place."""

import time
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from aiotune.display.tally import Row, Tally
from aiotune.display.text import printable
from aiotune.engine.events import Event, Notice

_HEADINGS = ("task", "trials", "failed", "current", "best")
_REDRAWS_PER_SECOND = 2  # Drawing takes CPU time from whatever is being timed.


class LiveProgress:
    def __init__(self, tally: Tally) -> None:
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
