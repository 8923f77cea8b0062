"""`aiotune report`: writes a records folder as one offline HTML page."""

import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from aiotune.cli.console import print_result, print_warning, show_warnings
from aiotune.cli.flags import add_records
from aiotune.core.errors import missing_file
from aiotune.ui import text

_MANY_TASKS = 30  # With so many, rendering takes long enough to deserve a message.


def add_flags(command: ArgumentParser) -> None:
    add_records(command)
    purpose = "the page to write (default: %(default)s)"
    command.add_argument("-o", "--output", metavar="FILE", default="report.html", help=purpose)


def run(flags: Namespace) -> int:
    from aiotune.core.textfile import write_text
    from aiotune.process.pool import ONE_THREAD
    from aiotune.records import log
    from aiotune.ui.report import History, render

    show_warnings()
    records, output = Path(flags.records).expanduser(), Path(flags.output).expanduser()
    if not records.exists():
        raise missing_file(records)
    log.refuse_as_output(output, records)
    warnings: list[str] = []
    history = History(records, warnings.append)
    for warning in warnings:
        print_warning(warning)
    tasks = len({version.key.task for version in history.versions})
    names = len({version.key.name for version in history.versions})
    if len(history.versions) >= _MANY_TASKS:
        what = "workloads" if tasks > names else "tasks"
        print(f"Weighing the knobs of {len(history.versions):,} {what}...", file=sys.stderr)
    os.environ.update(ONE_THREAD)  # More BLAS threads slow small matrices on a busy machine.
    write_text(output, [render(history, records.resolve().name, warnings)])
    trials = len(history.measured(history.versions))
    document = {"path": str(output), "tasks": tasks, "trials": trials}
    workloads = f" at {tasks:,} workloads" if tasks > names else ""
    contents = f", with {text.count(trials, 'trial')} of {text.count(names, 'task')}{workloads}."
    print_result(flags, document, [[(f"Wrote {output}", "bold green"), (contents, "")]])
    return 0
