"""Works out what a CSV file's columns hold: an index, knobs, and numbers as a locale writes them.

pandas and spreadsheets do not record any of that, so it is inferred from whole columns. What stays
in doubt is an error or a warning, and never a silent guess.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from aiotune.core.errors import InputError
from aiotune.records import trial_table
from aiotune.records.formats.source import ImportSource

Row = tuple[int, list[str]]
"""A row's line number and its cells."""

_GROUP_MARKS = " '\u2019\xa0\u202f"  # Thousands separators that are never a decimal mark.
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?(\d++|[1-9]\d{{0,2}}(?P<group>[{other}{_GROUP_MARKS}])\d{{3}}((?P=group)\d{{3}})*+)"
        rf"([{mark}]\d++)?([eE][-+]?\d++)?"
    )
    for mark, other in (".,", ",.")
}
"""A number, for each decimal mark. `1,024` and `1.024` match both."""
_USUAL_MARKS = {",": ".", "\t": ".", ";": ","}  # The decimal mark that goes with each delimiter.
_INDEX_NAME = re.compile(r"|Unnamed: \d+(\.\d+)?|index|level_\d+")
_NOTE_NAME = re.compile(
    r"(run|rep(eat|etition)?|trial)(_?(id|no|number))?"
    r"|(time_?)?stamp|date(_?time)?|notes?|comments?|error|message",
    re.IGNORECASE,
)
"""Columns that tell a config's repeats apart, or describe them, and are no knobs."""


def column(rows: Iterable[Row], position: int) -> list[str]:
    return [cells[position] if position < len(cells) else "" for _, cells in rows]


def drop_index(heading: list[str], rows: Sequence[Row], results: Collection[str]) -> None:
    """Remove the leading columns of row numbers that pandas and R add."""
    while heading and _INDEX_NAME.fullmatch(heading[0]):
        cells = column(rows, 0)
        numbers = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 20]
        # Tables that were joined repeat their row numbers, each from 0 or 1.
        is_unnamed = not heading[0] or heading[0].startswith("Unnamed")
        counts_rows = len(set(numbers)) == len(numbers) or (min(numbers) < 2 and is_unnamed)
        has_others = any(name.lower() not in results for name in heading[1:])
        if not (2 * len(numbers) > len(cells) and counts_rows and has_others):
            return
        del heading[0]
        for _, row in rows:
            del row[:1]


def normalise_numbers(
    source: ImportSource, rows: Sequence[Row], width: int, amounts: Collection[int], delimiter: str
) -> None:
    """Rewrite numbers with a decimal point and no thousands separators.

    The columns at `amounts`, such as the time, must hold numbers. Any other may hold text such as
    `2,8`, so its separators are dropped only if all of its cells are numbers.
    """
    columns = [set(column(rows, position)) - {""} for position in range(width)]
    shown = [_decimal_marks(cells) for cells in columns]
    in_amounts = set[str]().union(*(shown[position] for position in amounts))
    # Between commas, `2,8` is text unless the times are written in that way too.
    in_file = in_amounts if in_amounts or delimiter == "," else set[str]().union(*shown)
    allowed = "." if delimiter == "," and "," not in in_amounts else ".,"
    for position, cells in enumerate(columns):
        marks = shown[position] or in_file
        preferred = next(iter(marks)) if len(marks) == 1 else _USUAL_MARKS[delimiter]
        in_doubt = len(marks) != 1 and delimiter != ","
        matches = {cell: _match(cell, preferred, allowed) for cell in sorted(cells)}
        may_group, changes = position in amounts or all(matches.values()), {}
        for cell, match in matches.items():
            if match and not (group := match["group"]):
                changes[cell] = cell.replace(",", ".")
            elif match and may_group:
                if in_doubt and group in ".," and not _decimal_marks([cell]):
                    raise _ambiguous(source, rows, position, cell)
                changes[cell] = cell.replace(group, "").replace(",", ".")
        changes = {cell: plain for cell, plain in changes.items() if plain != cell}
        for _, row in rows if changes else ():
            if position < len(row):
                row[position] = changes.get(row[position], row[position])


def _match(cell: str, preferred: str, allowed: str) -> re.Match[str] | None:
    marks = sorted(allowed, key=lambda mark: mark != preferred)
    return next(filter(None, (_NUMBERS[mark].fullmatch(cell) for mark in marks)), None)


def looks_numeric(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _NUMBERS.values())


def _decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks of those cells that can be read in only one way."""
    fitting = ([mark for mark in _NUMBERS if _NUMBERS[mark].fullmatch(cell)] for cell in cells)
    return {marks[0] for marks in fitting if len(marks) == 1}


def _ambiguous(source: ImportSource, rows: Sequence[Row], position: int, cell: str) -> InputError:
    line = rows[column(rows, position).index(cell)][0]
    return InputError(
        f"{source.path}, line {line}: {cell!r} may be {cell.replace(',', '.')} or "
        f"{re.sub('[.,]', '', cell)}, and no other number in the file shows which. Save it "
        "without thousands separators, and with commas between the columns."
    )


def later_knobs(
    source: ImportSource,
    heading: Sequence[str],
    rows: Sequence[Row],
    knobs: list[int],
    later: list[int],
) -> list[int]:
    """Those of the columns after the time that are knobs, and not metrics.

    Such a column tells apart rows that have the same earlier knobs, and its values look chosen,
    not measured: they are text, or recur, or are whole numbers where no earlier knob varies.
    """
    columns = {position: column(rows, position) for position in (*knobs, *later)}

    def configs(positions: Sequence[int]) -> Counter[tuple[str, ...]]:
        return Counter(zip(*(columns[position] for position in positions), strict=True))

    count, found, unread = len(configs(knobs)), [], []
    for position in later:
        name, values = heading[position], set(columns[position]) - {""}
        if _is_no_knob(name):
            continue
        is_text = bool(values) and not any(map(looks_numeric, values))
        is_whole = count == 1 and all(value.lstrip("-").isdecimal() for value in values)
        looks_chosen = is_text or is_whole or 2 * len(values) <= len(rows)
        if looks_chosen and len(configs([*knobs, position])) > count:
            found.append(position)
        if is_text:
            unread.append(position)
    # A reading that happens to recur, such as a temperature, splits the repeats unevenly.
    if found and not unread and count > 1 and len(set(configs([*knobs, *found]).values())) > 1:
        found = []
    if found:
        found = sorted({*found, *unread})
        source.warnings.append(
            f"{source.path}: some rows differ only after time_ms, so the knobs include "
            f"{_names(heading, found)}. If one is a metric, name it metric:NAME."
        )
    elif unread:
        source.warnings.append(
            f"{source.path}: the text in {_names(heading, unread)}, after time_ms, is not read. "
            "To have a column read as a knob, move it before time_ms."
        )
    return found


def warn_of_unlike_rows(
    source: ImportSource, heading: Sequence[str], groups: Iterable[list[Row]], compared: list[int]
) -> None:
    """Say so if rows that count as one config's repeats differ in the `compared` columns."""
    unlike: dict[int, tuple[int, int]] = {}
    compared = [position for position in compared if not _is_no_knob(heading[position])]
    for group in (group for group in groups if len(group) > 1):
        for position in compared:
            cells = column(group, position)
            if other := next((index for index, cell in enumerate(cells) if cell != cells[0]), 0):
                unlike.setdefault(position, (group[0][0], group[other][0]))
    if unlike:
        first, second = next(iter(unlike.values()))
        source.warnings.append(
            f"{source.path}, lines {first} and {second}: rows that differ in "
            f"{_names(heading, unlike)} count as repeats of one config, and only their median is "
            "kept. If a column after time_ms is a knob, move it before time_ms."
        )


def _is_no_knob(name: str) -> bool:
    return bool(_NOTE_NAME.fullmatch(name)) or name.startswith(trial_table.METRIC)


def _names(heading: Sequence[str], positions: Iterable[int]) -> str:
    return ", ".join(repr(heading[position][:40]) for position in positions)
