"""`aiotune best`: prints the winners in a records folder."""

import contextlib
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import aiotune as at
from aiotune.cli.console import FAILED, Line, print_result, print_warning, show_warnings
from aiotune.cli.flags import add_records
from aiotune.cli.task_choice import is_chosen, unknown_task
from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import show
from aiotune.ui import text

if TYPE_CHECKING:
    from aiotune.records.choice import Candidates
    from aiotune.records.record import Record

_MAX_CONFIG_LENGTH = 600
_ERRORS_SHOWN = 10


def add_flags(command: ArgumentParser) -> None:
    add_records(command)
    purpose = "the best config that meets a condition on its metrics, as in 'ratio >= 3'"
    command.add_argument("--where", action="append", metavar="CONDITION", help=purpose)
    command.add_argument("--task", metavar="NAME", help="show only this task")


def run(flags: Namespace) -> int:
    from aiotune.core.machine import cpu_name
    from aiotune.records.choice import read_fronts
    from aiotune.records.index import RecordIndex

    show_warnings()
    path = Path(flags.records).expanduser()
    if not path.exists():
        raise InputError(f"There are no records at {path}: it does not exist.")
    reducer = RecordIndex(path).reduce_all(print_warning)
    served = reducer.winners(cpu_name())
    shown = [winner for winner in served if is_chosen(winner.task_key, flags.task)]
    if served and not shown:
        keys = [winner.task_key for winner in served]
        raise unknown_task(path, flags.task, keys, " with a winner")
    # For each task, the winner that `Best` would give here, then those of other devices.
    tasks = [[winner, *reducer.on_other_devices(winner)] for winner in shown]
    fronts: Candidates = {}
    is_whole = True
    if flags.where is None:
        fronts = read_fronts(path, (winner for winners in tasks for winner in winners))
    elif tasks:
        tasks, is_whole = _choose(path, tasks, flags.where)
    named: dict[str, list[Record]] = {}
    for winners in tasks:
        named.setdefault(winners[0].task_key.name, []).extend(winners)
    lines = (
        line for winners in named.values() for line in _name_lines(winners, fronts, cpu_name())
    )
    print_result(flags, [_as_json(fronts, *winners) for winners in tasks], lines)
    if not tasks:
        print(f"aiotune: {flags.records} has no record of a working candidate.", file=sys.stderr)
    return 0 if tasks and is_whole else FAILED


def _choose(
    path: Path, tasks: list[list["Record"]], where: list[str]
) -> tuple[list[list["Record"]], bool]:
    """Each task's choice, and whether all that have the metrics have one. With none, it raises."""
    from aiotune.records.choice import Condition, UnknownName, read_candidates

    condition, chosen = Condition(where), []
    candidates = read_candidates(path, (winner for winners in tasks for winner in winners))
    errors: list[InputError] = []
    for first, *others in tasks:
        try:
            chosen.append([condition.choose(first, candidates)])
        except InputError as error:
            errors.append(error)
            continue
        for other in others:
            with contextlib.suppress(InputError):
                chosen[-1].append(condition.choose(other, candidates))
    unmet = [error for error in errors if not isinstance(error, UnknownName)]
    if not chosen:
        raise InputError("\n".join(map(str, (unmet or errors)[:_ERRORS_SHOWN])))
    for message in map(str, unmet[:_ERRORS_SHOWN]):
        print_warning(message)
    if lacking := len(errors) - len(unmet):
        print_warning(f"Left out {text.count(lacking, 'task')} without the metrics of --where.")
    return chosen, not unmet


def _as_json(fronts: "Candidates", first: "Record", *others: "Record") -> dict[str, Any]:
    from dataclasses import asdict

    from aiotune.records.best import winner_of

    fields = asdict(winner_of(first))
    if front := fronts.get(first.task_key.version):
        fields["front"] = [{"config": point.config, "metrics": point.metrics} for point in front]
    more = {"other_devices": [_as_json(fronts, other) for other in others]} if others else {}
    return fields | more


def _name_lines(records: list["Record"], fronts: "Candidates", this_cpu: str) -> Iterator[Line]:
    """One name's winners. Those that can share columns make a table."""
    from aiotune.cli.front_table import front_lines
    from aiotune.records.best import winner_of

    obvious = all(record.task_key.device == this_cpu for record in records)
    alike: dict[object, list[at.Winner]] = {}
    for record in records:
        key, winner = record.task_key, winner_of(record)
        if front := fronts.get(key.version):
            yield from front_lines(
                key, front, text.on_device(key.label, "" if obvious else key.device)
            )
        else:
            columns = frozenset(winner.workload), frozenset(winner.config), winner.timed
            alike.setdefault((winner.device, columns), []).append(winner)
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
    if winner.metrics:
        yield [(f"  {text.metrics(winner.metrics)}", "")]
