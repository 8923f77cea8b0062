"""Picks the display that suits where we are."""

import os
import sys
from typing import Protocol, Self

from aiotune.engine.events import Event
from aiotune.ui.progress_state import ProgressState


class Progress(Protocol):
    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None: ...

    def take(self, event: Event) -> None: ...


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and getattr(ipython.get_ipython(), "kernel", None) is not None


def for_here(tally: ProgressState) -> Progress:
    if in_notebook():
        from aiotune.ui.notebook_progress import NotebookProgress

        return NotebookProgress(tally)
    if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        from aiotune.ui.terminal import LiveProgress

        return LiveProgress(tally)
    from aiotune.ui.terminal import PlainProgress

    return PlainProgress(tally)
