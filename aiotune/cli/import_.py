"""`aiotune import`: adds other tuners' results, or other records, to a records folder."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiotune.cli.console import Line, print_result, print_warning, run_async, show_warnings
from aiotune.cli.flags import add_records
from aiotune.core.errors import InputError
from aiotune.ui import text

if TYPE_CHECKING:
    from aiotune.records.importing import Importer
    from aiotune.records.record import Record, TaskKey


def add_flags(command: ArgumentParser) -> None:
    formats = """T4 results, a Kernel Tuner cache, an AutoTVM or auto_scheduler log, a MetaSchedule
        database, a CSV file or aiotune's records; gzipped or not"""
    add = command.add_argument
    add("files", metavar="FILE", nargs="+", help=formats)
    add_records(command, "--records")
    add("--name", help="the task's name, for a file of one task (default: from the file)")
    add("--device", metavar="NAME", help="the device it was measured on (default: from the file)")
    add("--better", choices=("lower", "higher"), help="which scores win, if the file does not say")


def run(flags: Namespace) -> int:
    from aiotune.records.formats import detect
    from aiotune.records.importing import Importer

    show_warnings()
    importer = Importer(Path(flags.records).expanduser(), print_warning)
    files = [file for name in flags.files for file in detect.files_of(Path(name).expanduser())]
    reports, refusals = [], []
    for file in files:  # One bad file must not hold back the rest.
        try:
            reports.append(_import(file, importer, flags))
        except InputError as error:
            refusals.append(str(error))
    if reports:
        print_result(flags, reports, _lines(reports, flags.records))
    if refusals:
        raise InputError("\n".join(refusals))
    return 0


def _import(file: Path, importer: "Importer", flags: Namespace) -> dict[str, Any]:
    from aiotune.records.formats import detect, metaschedule
    from aiotune.records.record import TRIAL

    source, records = detect.read(file, flags.better and flags.better == "higher")
    for warning in source.warnings:
        print_warning(warning)
    origin = source.format or "aiotune's records"
    if origin == metaschedule.NAME:
        records = _with_kernel_digests(source.path, records)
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
        "failed": sum(record.trial.failed for record in trials),
        "added": sum(record.kind == TRIAL for record in added),
        "damaged": source.skipped,
    }


def _with_kernel_digests(database: Path, records: list["Record"]) -> list["Record"]:
    """Have TVM identify the kernel of each MetaSchedule workload, as `compile` needs to know it."""
    from aiotune.models.tvm.database import identify_kernels

    digests = run_async(identify_kernels(database))

    def identified(key: "TaskKey") -> dict[str, Any]:
        digest = digests.get(key.workload["module"])
        return {"fingerprint": {**key.fingerprint, "source": digest}} if digest else {}

    return _with_changed_keys(records, identified)


def _with_changed_keys(
    records: list["Record"], changes: Callable[["TaskKey"], dict[str, Any]]
) -> list["Record"]:
    """Replace fields of the records' task keys. Records that shared a key still do."""
    from dataclasses import replace

    old = {id(record.task_key): record.task_key for record in records}
    new = {identity: replace(key, **changes(key)) for identity, key in old.items()}
    return [replace(record, task_key=new[id(record.task_key)]) for record in records]


def _lines(reports: list[dict[str, Any]], folder: str) -> Iterator[Line]:
    from aiotune.core.machine import shell_line

    for report in reports:
        names = report["names"]
        tasks = names[0] if len(names) == 1 else text.count(len(names), "task")
        tasks += f" at {report['tasks']:,} workloads" if report["tasks"] > len(names) else ""
        counts = f"{text.count(report['trials'], 'trial')} of {tasks}"
        counts += f", {report['failed']:,} failed" if report["failed"] else ""
        known = report["trials"] - report["added"]
        yield [
            (report["file"], "bold"),
            (f" ({report['format']}): {counts}", ""),
            (f", {known:,} there already" if known else "", ""),
            (f"; {report['damaged']:,} more skipped" if report["damaged"] else "", "yellow"),
            (".", ""),
        ]
    added = text.count(sum(report["added"] for report in reports), "trial")
    see = shell_line(["aiotune", "best", folder])
    yield [(f"Added {added} to {folder}.", "bold green"), (f" See the winners: {see}", "")]
