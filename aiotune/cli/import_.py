"""`aiotune import`: adds other tuners' results, or other records, to a records folder."""

import dataclasses
import logging
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from aiotune.cli.output import Line, print_json, print_lines, show_warnings
from aiotune.core import machine
from aiotune.core.errors import InputError
from aiotune.records.formats import detect, metaschedule
from aiotune.records.formats.source import ImportSource
from aiotune.records.importing import Importer
from aiotune.records.record import TRIAL, Record, TaskKey
from aiotune.ui import text

_logger = logging.getLogger("aiotune")


def run(flags: Namespace) -> int:
    show_warnings()
    importer = Importer(Path(flags.records).expanduser(), _logger.warning)
    files = [file for name in flags.files for file in detect.files_of(Path(name).expanduser())]
    reports, refusals = [], []
    for file in files:  # One bad file must not hold back the rest.
        try:
            reports.append(_import(file, importer, flags))
        except InputError as error:
            refusals.append(str(error))
    if flags.json and reports:
        print_json(reports)
    elif reports:
        print_lines(_lines(reports, flags.records))
    if refusals:
        raise InputError("\n".join(refusals))
    return 0


def _import(file: Path, importer: Importer, flags: Namespace) -> dict[str, Any]:
    source, records = detect.read(file, flags.better and flags.better == "higher")
    for warning in source.warnings:
        _logger.warning("%s", warning)
    origin = source.format or "aiotune's records"
    if origin == metaschedule.NAME:
        records = _with_kernels(source, records)
    given = {flag: value for flag in ("name", "device") if (value := getattr(flags, flag))}
    for flag in given:  # Merging several would rank unrelated costs together.
        if (count := len({getattr(record.task_key, flag) for record in records})) > 1:
            noun = "task" if flag == "name" else flag
            raise InputError(f"--{flag} is for a file of one {noun}, but {file} has {count}.")
    records = _with_changed_keys(records, lambda key: given)
    added = importer.add(records, file, nameless=source.nameless and not given)
    trials = [record for record in records if record.kind == TRIAL]
    return {
        "file": str(file),
        "format": origin,
        "tasks": len({record.task_key.task for record in records}),
        "names": sorted({record.task_key.name for record in records}),
        "trials": len(trials),
        "failed": sum(record.trial.cost is None for record in trials),
        "added": sum(record.kind == TRIAL for record in added),
        "damaged": source.skipped,
    }


def _with_kernels(source: ImportSource, records: list[Record]) -> list[Record]:
    """Only TVM can tell which kernel a workload is, and `compile` needs to know."""
    from aiotune.cli.loop import run_async
    from aiotune.models.tvm.database import identify_kernels

    digests = run_async(identify_kernels(source.path))

    def identified(key: TaskKey) -> dict[str, Any]:
        digest = digests.get(key.workload["module"])
        return {"fingerprint": {**key.fingerprint, "source": digest}} if digest else {}

    return _with_changed_keys(records, identified)


def _with_changed_keys(
    records: list[Record], changes: Callable[[TaskKey], dict[str, Any]]
) -> list[Record]:
    """Replace fields of the records' task keys. Records that shared a key still do."""
    old = {id(record.task_key): record.task_key for record in records}
    new = {identity: dataclasses.replace(key, **changes(key)) for identity, key in old.items()}
    return [dataclasses.replace(record, task_key=new[id(record.task_key)]) for record in records]


def _lines(reports: list[dict[str, Any]], folder: str) -> Iterator[Line]:
    for report in reports:
        tasks = report["names"][0] if report["tasks"] == 1 else text.count(report["tasks"], "task")
        facts = f"{text.count(report['trials'], 'trial')} of {tasks}"
        facts += f", {report['failed']:,} failed" if report["failed"] else ""
        there = report["trials"] - report["added"]
        yield [
            (report["file"], "bold"),
            (f" ({report['format']}): {facts}", ""),
            (f", {there:,} there already" if there else "", ""),
            (f"; {report['damaged']:,} more skipped" if report["damaged"] else "", "yellow"),
            (".", ""),
        ]
    added = text.count(sum(report["added"] for report in reports), "trial")
    see = machine.shell_line(["aiotune", "best", folder])
    yield [(f"Added {added} to {folder}.", "bold green"), (f" See the winners: {see}", "")]
