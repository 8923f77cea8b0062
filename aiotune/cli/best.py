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
    lines = (line for winners in tasks for line in _lines(winners, cpu_name()))
    print_result(flags, [_as_json(*winners) for winners in tasks], lines)
    if not tasks:
        print(f"aiotune: {flags.records} has no record of a working candidate.", file=sys.stderr)
    return 0 if tasks else FAILED


def _as_json(first: "at.Winner", *others: "at.Winner") -> dict[str, Any]:
    from dataclasses import asdict

    more = {"other_devices": [*map(_as_json, others)]} if others else {}
    return asdict(first) | more


def _lines(winners: list["at.Winner"], this_cpu: str) -> Iterator[Line]:
    for winner in winners:
        workload = f" ({show(winner.workload)})" if winner.workload else ""
        obvious = len(winners) == 1 and winner.device == this_cpu
        yield [
            (winner.name, "bold"),
            (f"{text.on_device(workload, '' if obvious else winner.device)}: ", ""),
            (text.score(winner.cost, timed=winner.timed, flops=winner.flops), "bold green"),
            (", unchecked" if winner.timed and not winner.checked else "", "yellow"),
        ]
        config = show(winner.config)
        more = "... (--json has it all)" if len(config) > _MAX_CONFIG_LENGTH else ""
        shown = config[: _MAX_CONFIG_LENGTH // 4] if more else config
        yield [(f"  {shown}", "cyan"), (more, "dim")]
