"""Progress for a terminal: a row for each task, redrawn in place."""

import time
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from aiotune.cli.tally import Row, Tally
from aiotune.cli.text import printable
from aiotune.engine.events import Event, Notice

_REDRAWS_PER_SECOND = 4  # Drawing takes CPU time from whatever is being timed.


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

        table = Table(box=None, pad_edge=False, header_style="dim")
        table.add_column("task", no_wrap=True, max_width=max(12, self._console.width - 68))
        for heading in ("trials", "failed", "current", "best"):
            table.add_column(heading, justify="right", no_wrap=True)
        rows = list(self._tally.rows.values())
        room = max(self._console.height - 4, 1)
        for row in rows[:room]:
            table.add_row(*_cells(row))
        if len(rows) > room:
            table.add_row(Text(f"{len(rows) - room} more", "dim"))
        return Group(table, footer)


def _cells(row: Row) -> list[Text]:
    latest = row.latest
    failed = latest is not None and latest.cost is None
    current = latest.status if latest and failed else row.score(latest.cost if latest else None)
    width = 22 if row.task.flops else 12  # Steady, so that the columns do not jump about.
    return [
        Text(printable(row.task.name), "bold"),
        Text(f"{row.trials:,}"),
        Text(f"{row.failures:,}", "red" if row.failures else ""),
        Text(current.rjust(width), "red" if failed else ""),
        Text(row.score(row.best).rjust(width), "green"),
    ]
