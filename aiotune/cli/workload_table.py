"""Prints the winners of one task's workloads as a table, with a row for each."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from aiotune.cli.console import Line
from aiotune.core.jsonvalue import Config, canonical, show
from aiotune.ui import text

_LONGEST_ENTRY, _LONGEST_CONFIG = 40, 150
_MOST_KNOB_COLUMNS = 24


class WorkloadRow(NamedTuple):
    workload: Mapping[str, Any]
    config: Config | None
    cost: float | None
    flops: float | None
    speedup: float | None = None
    note: str = ""


class _Column(NamedTuple):
    heading: str
    cells: list[str]
    style: str = ""
    justify: str = ">"


def table_lines(rows: Sequence[WorkloadRow], *, timed: bool) -> Iterator[Line]:
    """The entries that differ, the figures, and the knobs. An empty column is left out."""
    shared = _shared_entries([row.workload for row in rows])
    if shared:
        yield [(f"  each with {_cut(show(shared), _LONGEST_CONFIG)}", "dim")]
    entries = [
        {key: row.workload[key] for key in row.workload if key not in shared} for row in rows
    ]
    costs = [
        "-" if row.cost is None else text.score(row.cost, timed=timed, flops=None) for row in rows
    ]
    rates = [
        text.figure(row.flops / row.cost / 1e9) if timed and row.flops and row.cost else ""
        for row in rows
    ]
    columns = [
        *_columns_of(entries, ""),
        _Column("best", costs, "green"),
        _Column("GFLOP/s", rates, "green"),
        _Column("speed-up", [f"{row.speedup:.2f}x" if row.speedup else "" for row in rows]),
        *_config_columns([row.config or {} for row in rows]),
        _Column("", [row.note for row in rows], "yellow", "<"),
    ]
    columns = [column for column in columns if any(column.cells)]
    widths = [max(map(len, [column.heading, *column.cells])) for column in columns]
    for at in range(-1, len(rows)):
        line = [
            (
                f"  {column.cells[at] if at >= 0 else column.heading:{column.justify}{width}}",
                column.style if at >= 0 else "dim",
            )
            for column, width in zip(columns, widths, strict=True)
        ]
        while len(line) > 1 and line[-1][0].isspace():
            line.pop()
        yield [*line[:-1], (line[-1][0].rstrip(), line[-1][1])]


def _shared_entries(workloads: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {
        key: value
        for key, value in workloads[0].items()
        if all(key in other and canonical(other[key]) == canonical(value) for other in workloads)
    }


def _config_columns(configs: Sequence[Config]) -> list[_Column]:
    columns = _columns_of(configs, "cyan")
    if len(columns) <= _MOST_KNOB_COLUMNS:
        return columns
    cells = [_cut(show(config), _LONGEST_CONFIG) for config in configs]
    return [_Column("config", cells, "cyan", "<")]


def _columns_of(mappings: Sequence[Mapping[str, Any]], style: str) -> list[_Column]:
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return [
        _Column(_cell(key), [_cell(item[key]) if key in item else "" for item in mappings], style)
        for key in keys
    ]


def _cell(value: Any) -> str:
    is_plain = isinstance(value, str) and value.isprintable() and value.strip()
    return _cut(value if is_plain else repr(value), _LONGEST_ENTRY)


def _cut(cell: str, longest: int) -> str:
    return cell if len(cell) <= longest else f"{cell[: longest - 3]}..."
