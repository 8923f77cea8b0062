"""JSON values as the cells of a CSV file, in such a way that a spreadsheet runs none of them."""

import json
import re
from collections.abc import Iterable
from typing import Any

from aiotune.core.jsonvalue import to_json

_DECIMAL_COMMA = re.compile(r"[-+]?\d++,\d++([eE][-+]?\d++)?")
_DECIMAL = re.compile(r"[-+]?\d{0,300}+\.\d++")
_WORDS = {"true": True, "false": False, "none": None, "null": None, "": None}
_FORMULA = tuple("=+-@'\t\r\n\uff1d\uff0b\uff0d\uff20")
_GUARD = "'"


def value(cell: str, *, decimal_comma: bool = False) -> Any:
    if cell.lower() in _WORDS:
        return _WORDS[cell.lower()]
    text = cell.replace(",", ".") if decimal_comma and _DECIMAL_COMMA.fullmatch(cell) else cell
    try:
        return to_json(json.loads(text), "a cell")
    except (ValueError, RecursionError):
        return float(text) if _DECIMAL.fullmatch(text) else as_text(cell)


def as_text(cell: str) -> str:
    return cell[1:] if cell.startswith(_GUARD) and cell.startswith(_FORMULA, 1) else cell


def line(values: Iterable[Any], *, heading: bool = False) -> str:
    return ",".join(_quoted(_guarded(one)) if heading else _cell(one) for one in values) + "\r\n"


def _cell(given: Any) -> str:
    if given is None:
        return ""
    if isinstance(given, int | float):
        return json.dumps(given)
    plain = isinstance(given, str) and given.isprintable() and given == given.strip()
    # Text that would be read back as a number, or with other spaces, goes as JSON.
    if plain and value(text := _guarded(given), decimal_comma=True) == given:
        return _quoted(text)
    return _quoted(json.dumps(given))


def _guarded(text: str) -> str:
    return _GUARD + text if text.lstrip(" ").startswith(_FORMULA) else text


def _quoted(text: str) -> str:
    """Always, since a spreadsheet may also split at a semicolon."""
    return '"' + text.replace('"', '""') + '"'
