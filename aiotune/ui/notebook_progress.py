"""Progress for a notebook: a table that is updated in place, and stays when the run ends."""

import asyncio
import time
from html import escape
from typing import Self

from IPython.display import display

from aiotune.core.jsonvalue import show
from aiotune.engine.events import Event, RunFinished
from aiotune.ui.progress_state import ProgressState, Row

_REDRAW_SECONDS = 0.5
_HEADINGS = ("task", "trials", "failed", "best", "config", "")
_CELL = 'style="text-align: left"'
# Front ends would typeset what stands between two dollar signs.
_NO_MATHS = 'class="tex2jax_ignore mathjax_ignore"'


class NotebookProgress:
    def __init__(self, tally: ProgressState) -> None:
        self._tally = tally
        self._start = time.monotonic()
        self._ending = "interrupted"

    def __enter__(self) -> Self:
        self._handle = display(self._bundle(), raw=True, display_id=True)
        self._schedule()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        self._handle.update(self._bundle(self._ending), raw=True)

    def take(self, event: Event) -> None:
        self._tally.take(event)
        if isinstance(event, RunFinished):
            self._ending = "failed" if event.reason == "failed" else "done"

    def _schedule(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_REDRAW_SECONDS, self._redraw)

    def _redraw(self) -> None:
        self._handle.update(self._bundle(), raw=True)
        self._schedule()

    def _bundle(self, ending: str | None = None) -> dict[str, str]:
        tally, elapsed = self._tally, time.monotonic() - self._start
        status = ", ".join(filter(None, [tally.status(elapsed, ending), tally.latency()]))
        left = tally.seconds_left(elapsed)
        amount = "" if left is None else f' max="{elapsed + left:.2f}" value="{elapsed:.2f}"'
        bar = "" if ending else f"<progress{amount}></progress> "
        rows = [_cells(row) for row in tally.rows.values()]
        table = "".join([_markup("th", _HEADINGS), *(_markup("td", cells) for cells in rows)])
        return {
            "text/html": f"<div {_NO_MATHS}><table>{table}</table>{bar}{escape(status)}</div>",
            "text/plain": "\n".join([*("  ".join(cells).rstrip() for cells in rows), status]),
        }


def _cells(row: Row) -> tuple[str, ...]:
    config = show(row.config) if row.config else ""
    counts = f"{row.trials:,}", f"{row.failures:,}"
    return row.label, *counts, row.score(row.best), config, row.stage


def _markup(tag: str, cells: tuple[str, ...]) -> str:
    return "<tr>" + "".join(f"<{tag} {_CELL}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"
