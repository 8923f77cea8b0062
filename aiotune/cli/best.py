"""`aiotune best`: prints the winners in a records folder."""

import dataclasses
import logging
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aiotune.cli import FAILED
from aiotune.cli.output import Line, print_json, print_lines, show_warnings
from aiotune.core import machine
from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import show
from aiotune.records.best import Winner, winner_of
from aiotune.records.index import RecordIndex
from aiotune.ui import text

_LONGEST_SHOWN = 600


def run(flags: Namespace) -> int:
    show_warnings()
    tasks = _winners(Path(flags.records).expanduser())
    if flags.json:
        print_json([_as_json(*winners) for winners in tasks])
    else:
        print_lines(line for winners in tasks for line in _lines(winners))
    if not tasks:
        print(f"aiotune: {flags.records} has no record of a working candidate.", file=sys.stderr)
    return 0 if tasks else FAILED


def _winners(path: Path) -> list[list[Winner]]:
    """For each task, the winner that `Best` would give here, then those of other devices."""
    if not path.exists():
        raise InputError(f"There are no records at {path}: it does not exist.")
    reducer = RecordIndex(path).reduce_all(logging.getLogger("aiotune").warning)
    return [
        [winner_of(record) for record in (winner, *reducer.on_other_devices(winner))]
        for winner in reducer.winners(machine.cpu_name())
    ]


def _as_json(first: Winner, *others: Winner) -> dict[str, Any]:
    more = {"other_devices": [*map(_as_json, others)]} if others else {}
    return dataclasses.asdict(first) | more


def _lines(winners: list[Winner]) -> Iterator[Line]:
    for winner in winners:
        workload = f" ({show(winner.workload)})" if winner.workload else ""
        obvious = len(winners) == 1 and winner.device == machine.cpu_name()
        yield [
            (winner.name, "bold"),
            (f"{text.on_device(workload, '' if obvious else winner.device)}: ", ""),
            (text.score(winner.cost, timed=winner.timed, flops=winner.flops), "bold green"),
            (", unchecked" if winner.timed and not winner.checked else "", "yellow"),
        ]
        config = show(winner.config)
        more = "... (--json has it all)" if len(config) > _LONGEST_SHOWN else ""
        yield [(f"  {config[: _LONGEST_SHOWN // 4] if more else config}", "cyan"), (more, "dim")]
