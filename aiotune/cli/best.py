"""`aiotune best`: prints the winners in a records folder."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiotune as at
from aiotune.cli.console import FAILED, Line, print_result, print_warning, show_warnings
from aiotune.cli.flags import add_records
from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import show
from aiotune.ui import text

_MAX_CONFIG_LENGTH = 600


def add_flags(command: ArgumentParser) -> None:
    add_records(command)


def run(flags: Namespace) -> int:
    from aiotune.core.machine import cpu_name
    from aiotune.records.best import winner_of
    from aiotune.records.index import RecordIndex

    show_warnings()
    path = Path(flags.records).expanduser()
    if not path.exists():
        raise InputError(f"There are no records at {path}: it does not exist.")
    reducer = RecordIndex(path).reduce_all(print_warning)
    # For each task, the winner that `Best` would give here, then those of other devices.
    tasks = [
        [winner_of(record) for record in (winner, *reducer.on_other_devices(winner))]
        for winner in reducer.winners(cpu_name())
    ]
    named: dict[str, list[list[at.Winner]]] = {}
    for winners in tasks:
        named.setdefault(winners[0].name, []).append(winners)
    lines = (line for workloads in named.values() for line in _name_lines(workloads, cpu_name()))
    print_result(flags, [_as_json(*winners) for winners in tasks], lines)
    if not tasks:
        print(f"aiotune: {flags.records} has no record of a working candidate.", file=sys.stderr)
    return 0 if tasks else FAILED


def _as_json(first: "at.Winner", *others: "at.Winner") -> dict[str, Any]:
    from dataclasses import asdict

    more = {"other_devices": [*map(_as_json, others)]} if others else {}
    return asdict(first) | more


def _name_lines(workloads: list[list["at.Winner"]], this_cpu: str) -> Iterator[Line]:
    """One name's winners. Those that can share columns make a table."""
    alike: dict[object, list[at.Winner]] = {}
    for winner in (winner for winners in workloads for winner in winners):
        columns = frozenset(winner.workload), frozenset(winner.config), winner.timed
        alike.setdefault((winner.device, columns), []).append(winner)
    obvious = all(winners[0].device == this_cpu for winners in alike.values())
    for winners in alike.values():
        device = "" if obvious else winners[0].device
        yield from _table(winners, device) if winners[1:] else _lines(winners[0], device)


def _table(winners: list["at.Winner"], device: str) -> Iterator[Line]:
    from aiotune.cli.workload_table import WorkloadRow, table_lines

    first, rows = winners[0], []
    yield [(first.name, "bold"), (f"{text.on_device('', device)}: {len(winners):,} workloads", "")]
    for winner in sorted(
        winners, key=lambda one: text.sort_key([one.workload[k] for k in first.workload])
    ):
        note = "unchecked" if winner.timed and not winner.checked else ""
        rows.append(
            WorkloadRow(winner.workload, winner.config, winner.cost, winner.flops, None, note)
        )
    yield from table_lines(rows, timed=first.timed)


def _lines(winner: "at.Winner", device: str) -> Iterator[Line]:
    yield [
        (winner.name, "bold"),
        (f"{text.on_device(text.with_workload('', winner.workload), device)}: ", ""),
        (text.score(winner.cost, timed=winner.timed, flops=winner.flops), "bold green"),
        (", unchecked" if winner.timed and not winner.checked else "", "yellow"),
    ]
    config = show(winner.config)
    more = "... (--json has it all)" if len(config) > _MAX_CONFIG_LENGTH else ""
    shown = config[: _MAX_CONFIG_LENGTH // 4] if more else config
    yield [(f"  {shown}", "cyan"), (more, "dim")]
