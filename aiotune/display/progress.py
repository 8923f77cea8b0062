"""Picks the display that suits where we are."""

import os
import sys
from typing import Protocol, Self

from aiotune.display.tally import Tally
from aiotune.engine.events import Event


class Progress(Protocol):
    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None: ...

    def take(self, event: Event) -> None: ...


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and getattr(ipython.get_ipython(), "kernel", None) is not None


def for_here(tally: Tally) -> Progress:
    if in_notebook():
        from aiotune.display.notebook import NotebookProgress

        return NotebookProgress(tally)
    if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        from aiotune.display.live import LiveProgress

        return LiveProgress(tally)
    from aiotune.display.plain import PlainProgress

    return PlainProgress(tally)
