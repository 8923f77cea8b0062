"""Standard output: in colour on a terminal, plain in a pipe, or JSON."""

import contextlib
import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from aiotune.ui.text import printable

Line = list[tuple[str, str]]
"""Pieces of text, each with its rich style."""


def print_lines(lines: Iterable[Line]) -> None:
    if not sys.stdout.isatty():
        for line in lines:
            print("".join(printable(piece) for piece, _ in line))
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True)  # A wrapped command could not be pasted.
    for line in lines:
        console.print(Text.assemble(*((printable(piece), style) for piece, style in line)))


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def print_warning(message: str) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Whatever the user's file prints, from Python or from C, must not mix with the result."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def show_warnings() -> None:
    class Printable(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return f"warning: {printable(record.getMessage())}"

    handler = logging.StreamHandler()
    handler.setFormatter(Printable())
    logging.getLogger("aiotune").addHandler(handler)
