"""Standard output: in colour on a terminal, plain in a pipe, or JSON."""

import json
import sys
from collections.abc import Iterable
from typing import Any

from aiotune.cli.text import printable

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
