"""`aiotune report`."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from aiotune.cli.output import print_json, print_lines, print_warning
from aiotune.core.errors import missing_file
from aiotune.core.textfile import write_text
from aiotune.process.pool import ONE_THREAD
from aiotune.records import log
from aiotune.ui import text
from aiotune.ui.history import History
from aiotune.ui.report import render

_TASKS_THAT_TAKE_A_WHILE = 30


def run(flags: Namespace) -> int:
    records, output = Path(flags.records).expanduser(), Path(flags.output).expanduser()
    if not records.exists():
        raise missing_file(records)
    log.refuse_as_output(output, records)
    warnings: list[str] = []
    history = History(records, warnings.append)
    for warning in warnings:
        print_warning(warning)
    if len(history.versions) >= _TASKS_THAT_TAKE_A_WHILE:
        print(f"Weighing the knobs of {len(history.versions):,} tasks...", file=sys.stderr)
    os.environ.update(ONE_THREAD)  # On small matrices and a busy machine, more are far slower.
    page = render(history, records.resolve().name, warnings)
    write_text(output, [page])
    tasks = len({version.key.task for version in history.versions})
    trials = sum(len(version.trials) for version in history.versions)
    if flags.json:
        print_json({"path": str(output), "tasks": tasks, "trials": trials})
    else:
        contents = f"{text.count(trials, 'trial')} of {text.count(tasks, 'task')}"
        print_lines([[(f"Wrote {output}", "bold green"), (f", with {contents}.", "")]])
    return 0
