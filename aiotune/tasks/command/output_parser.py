"""Reads a program's metrics from what it printed, and checks its output."""

import json
import math
import re
import reprlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from aiotune.core.excerpt import shorten
from aiotune.core.textfile import encoding_of
from aiotune.core.trial import Failure, Metrics, Status
from aiotune.measure.scoring import as_number

COST = "cost"
_OPENING = re.compile(r"^\{", re.MULTILINE)
_ANY_OPENING = re.compile(r'\{\s*"')
_MAX_OPENINGS = 1000  # Only the last so many opening braces are tried as the start of an object.
_MAX_LISTED = 16  # Only the first so many objects of a JSON list give metrics.


@dataclass(frozen=True)
class OutputParser:
    pattern: re.Pattern[str] | None
    """The pattern whose first group is the cost, or None if the program prints JSON."""

    @property
    def first_group(self) -> str | None:
        """The name of the pattern's first group, if it has one."""
        groups = self.pattern.groupindex if self.pattern else {}
        return next((name for name, number in groups.items() if number == 1), None)

    def read(self, stdout: str, stderr: str) -> Metrics | None:
        """The metrics, if any were printed. Those from JSON may be booleans, or not finite."""
        if self.pattern is None:
            found = _last_object(stdout)
            return None if found is None else dict(_numbers(found[0], ""))
        for text in (stdout, stderr):
            if matches := [*self.pattern.finditer(text)]:
                # The groups of `a=(?P<a>..)|b=(?P<b>..)` come from several matches.
                groups = {
                    name: value
                    for match in matches
                    for name, value in ({COST: match[1]} | match.groupdict()).items()
                    if value is not None
                }
                return {name: as_number(_float(value), "metric") for name, value in groups.items()}
        return None

    def without_metrics(self, stdout: str) -> str:
        """`stdout` without the lines that hold metrics, which differ from run to run."""
        if self.pattern is not None:
            spans = [match.span() for match in self.pattern.finditer(stdout)]
        else:
            spans = [found[1]] if (found := _last_object(stdout)) else []
        kept, position = [], 0
        for start, end in spans:
            kept.append(stdout[position : stdout.rfind("\n", 0, start) + 1])
            position = stdout.find("\n", max(end - 1, start)) + 1 or len(stdout)
        return "".join([*kept, stdout[position:]])


@dataclass(frozen=True)
class OutputCheck:
    """Compares text word by word, with a tolerance for numbers, and binary output byte by byte."""

    expected: bytes | Callable[[str], Any]
    rtol: float
    atol: float
    is_from_file: bool = False
    """Whether a user has saved `expected`, so that as text it may be in any usual encoding."""

    def check(self, got: bytes) -> None:
        if callable(self.expected):
            try:
                accepted = self.expected(got.decode(errors="replace"))
            except Exception as error:
                raise _wrong(shorten(f"expect raised {type(error).__name__}: {error}")) from None
            if not accepted:
                raise _wrong(f"expect refuses {reprlib.repr(got.decode(errors='replace'))}")
        elif got != self.expected:
            try:
                if self.is_from_file:
                    texts = (
                        got.decode("utf-8-sig"),
                        self.expected.decode(encoding_of(self.expected)),
                    )
                else:
                    texts = got.decode(), self.expected.decode()
            except UnicodeDecodeError:
                texts = "\0", "\0"
            if any("\0" in text for text in texts):
                pairs = enumerate(zip_longest(got, self.expected))
                same = next(index for index, (byte, wanted) in pairs if byte != wanted)
                raise _wrong(f"Its {len(got)} bytes differ from byte {same} on")
            self._compare(*texts)

    def _compare(self, got: str, expected: str) -> None:
        pairs = zip_longest(_words(got), _words(expected), fillvalue=(0, ""))
        for (line, word), (_, wanted) in pairs:
            if word != wanted and not self._is_close(_float(word), _float(wanted)):
                found = f"Line {line} has {word[:80]!r}" if word else "It ends"
                missing = repr(wanted[:80]) if wanted else "its end"
                raise _wrong(f"{found} where {missing} should be")

    def _is_close(self, got: float | str, wanted: float | str) -> bool:
        if isinstance(got, str) or isinstance(wanted, str) or not (self.rtol or self.atol):
            return False
        return math.isfinite(wanted) and abs(got - wanted) <= self.atol + self.rtol * abs(wanted)


def _words(text: str) -> Iterator[tuple[int, str]]:
    """Each word with its line. Punctuation is split off, to expose the numbers of CSV and JSON."""
    for number, line in enumerate(text.splitlines(), 1):
        for word in re.findall(r"[\w.+-]+|\S", line):
            yield number, word


def _float(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _last_object(text: str) -> tuple[Any, tuple[int, int]] | None:
    """The last JSON object that starts a line, or else the last of all, and its span in `text`."""
    for opening in reversed(deque(_OPENING.finditer(text), _MAX_OPENINGS)):
        if found := _object_at(text, opening.start()):
            return found
    last = None
    for opening in deque(_ANY_OPENING.finditer(text), _MAX_OPENINGS):
        if last is None or opening.start() >= last[1][1]:
            last = _object_at(text, opening.start()) or last
    return last


def _object_at(text: str, start: int) -> tuple[Any, tuple[int, int]] | None:
    try:
        found, end = json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return None
    return found, (start, end)


def _numbers(found: dict[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    """Flattens a JSON object, so that `{"run": {"ms": 5}}` gives the metric `run_ms`."""
    for key, value in found.items():
        name = prefix + re.sub(r"\W", "_", key)
        if isinstance(value, dict):
            yield from _numbers(value, f"{name}_")
        elif isinstance(value, list):  # As Google Benchmark prints. Bare numbers are samples.
            for index, item in enumerate(value[:_MAX_LISTED]):
                if isinstance(item, dict):
                    yield from _numbers(item, f"{name}_{index}_")
        elif isinstance(value, int | float):
            yield name, value


def _wrong(detail: str) -> Failure:
    return Failure(Status.WRONG_ANSWER, f"the output is wrong\n{detail}")
