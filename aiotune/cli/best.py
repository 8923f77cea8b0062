"""`aiotune best`."""

import dataclasses
import sys
from argparse import Namespace
from collections.abc import Iterator

from aiotune.cli import FAILED
from aiotune.cli.output import Line, print_json, print_lines, show_warnings
from aiotune.display import text
from aiotune.jsonvalue import show
from aiotune.records.best import Best, Winner


def run(flags: Namespace) -> int:
    show_warnings()
    winners = list(Best.load(flags.records))
    if flags.json:
        print_json([dataclasses.asdict(winner) for winner in winners])
    else:
        print_lines(line for winner in winners for line in _lines(winner))
    if not winners:
        print(f"aiotune: {flags.records} has no record of a working candidate.", file=sys.stderr)
    return 0 if winners else FAILED


def _lines(winner: Winner) -> Iterator[Line]:
    workload = f" ({show(winner.workload)})" if winner.workload else ""
    yield [
        (winner.name, "bold"),
        (f"{workload}: ", ""),
        (text.score(winner.cost, timed=winner.timed, flops=winner.flops), "bold green"),
        (", unchecked" if winner.timed and not winner.checked else "", "yellow"),
    ]
    yield [(f"  {show(winner.config)}", "cyan")]
