"""Tells the messages of failed trials apart, and picks the lines that say most of each."""

import functools
import re
from collections.abc import Iterable

from aiotune.core.excerpt import OMISSION, shorten
from aiotune.core.trial import Status, Trial

MessageKey = tuple[Status, str]

_CHARACTERS_PER_LINE = 150  # On average, in a summary.
_LINES_COMPARED = 6  # At each end of a message that was shortened.
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_FRAME = re.compile(r'^  File ".*", line \d+.*$(?:\n    (.*))?', re.MULTILINE)
_CONTEXT = re.compile(r" +(?:\d+ +)?\||[\s~^]*$|The command was: |It runs in a folder of its own")
"""A compiler's quotation of the source, an underline, or what aiotune adds to a command's error."""
_VARYING = re.compile(
    r"""
      (?P<position>\.[a-zA-Z]\w*:\d+)                     # A line of a file names a cause.
    | [/\\](?:run-|tmp)\w{8}\b(?:[/\\][\w.-]+(?=[/\\]))*  # A temporary folder.
    | \bcc\w{6}(?=\.\w)                                   # One of GCC's temporary files.
    | \b0x[0-9a-fA-F]+ | \b(?=[a-fA-F]*\d)(?=\d*[a-fA-F])[0-9a-fA-F]{6,}\b
    | (?<!\w)[-+]?(?:\d+(?:[.x]\d+)*(?:[eE][-+]?\d+)?|(?:nan|inf)\b)
      (?:\ ?(?:[num]?s|[KMGT]i?B|bytes?)\b)?
    """,
    re.VERBOSE,
)
_LIST = re.compile(r"#(?:[\s,]+#)*,?")


def message_key(trial: Trial) -> MessageKey:
    """A key shared by failures whose messages differ only in numbers, addresses and repetition."""
    return trial.status, _pattern(trial.error or "")


def summary_of(trial: Trial, earlier: Iterable[Trial] = (), lines: int = 6) -> str:
    """A few lines of a failure's message, with those that set it apart from `earlier` ones."""
    telling = _telling_lines(trial.error or "")
    if len(telling) > lines:
        known = {masked for other in earlier for masked in _telling_lines(other.error or "")}
        ends = {next(iter(telling)), next(reversed(telling))}
        if len(kept := [masked for masked in telling if masked in ends or masked not in known]) > 2:
            telling = {masked: telling[masked] for masked in kept}
    return shorten("\n".join(telling.values()), lines * _CHARACTERS_PER_LINE, lines)


@functools.lru_cache(256)
def _pattern(message: str) -> str:
    lines = [*_telling_lines(message)]
    if OMISSION in message:  # Where it was cut depends on how long its numbers were.
        ends = lines[:_LINES_COMPARED] + lines[_LINES_COMPARED:][-_LINES_COMPARED:]
        lines = [shorten(line, 2 * _CHARACTERS_PER_LINE) for line in ends]
    return "\n".join(lines)


def _telling_lines(message: str) -> dict[str, str]:
    """Each distinct line by its masked form. Of a traceback, only the failing statement counts."""
    message = _COLOUR.sub("", message)
    statement = "".join(_FRAME.findall(message)[-1:])
    first, *others = _FRAME.sub("", message).splitlines() or [""]
    others += [] if statement.startswith("raise") else [statement]
    lines: dict[str, str] = {}
    for line in (first, *(line for line in others if not _CONTEXT.match(line))):
        masked = _VARYING.sub(lambda match: match["position"] or "#", line)
        lines.setdefault(_LIST.sub("#", " ".join(masked.split())), line.strip())
    return lines
