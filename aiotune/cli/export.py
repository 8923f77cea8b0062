"""`aiotune export`: writes the winners or the trials of a records folder in another format."""

import logging
import re
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from aiotune.cli.flags.exchange import EXPORTS
from aiotune.cli.model_flags import model_options, refuse_model_flags
from aiotune.cli.output import print_json, print_lines, show_warnings
from aiotune.core import machine
from aiotune.core.errors import InputError, TuningError, did_you_mean, missing_file
from aiotune.core.textfile import write_text
from aiotune.records import log, winners_file
from aiotune.records.formats import csv_file, metaschedule, t4
from aiotune.records.record import Record, TaskKey
from aiotune.records.reducer import Reducer, TaskVersion
from aiotune.records.trial_table import TrialTable
from aiotune.ui import text

_MAX_LISTED = 12

_logger = logging.getLogger("aiotune")


def run(flags: Namespace) -> int:
    show_warnings()
    folder, output = Path(flags.records).expanduser(), Path(flags.output).expanduser()
    if not folder.exists():
        raise missing_file(folder)
    kind = flags.format or _format_of(output, flags)
    log.refuse_as_output(output, folder)
    if flags.file and kind != "metaschedule":
        raise InputError("--model is for --format metaschedule alone.")
    if kind != "metaschedule":
        refuse_model_flags(flags, f"--format {kind}")
    tasks, count = _WRITERS[kind](_chosen(folder, flags), output, flags)
    noun = "winner" if kind == "best" else "trial"
    if flags.json:
        print_json({"path": str(output), "format": kind, "tasks": tasks, f"{noun}s": count})
    else:
        contents = f"{text.count(count, noun)} of {text.count(tasks, 'task')}"
        print_lines([[(f"Wrote {output}", "bold green"), (f", with {contents}.", "")]])
    return 0


def _format_of(output: Path, flags: Namespace) -> str:
    name = Path(output.name.lower().removesuffix(".gz"))
    if flags.file or output.is_dir():
        return "metaschedule"
    if "t4" in re.split("[^a-z0-9]", name.name) and name.suffix != ".csv":
        return "t4"
    if name.suffix in (".json", ".csv"):
        return "best" if name.suffix == ".json" else "csv"
    raise InputError(
        f"The name {output.name} does not tell the format. End it in .json (the best configs), "
        f".csv or .t4.json, or give --format, one of {', '.join(EXPORTS)}."
    )


def _chosen(folder: Path, flags: Namespace) -> Iterator[Record]:
    """The records that `--task` and `--device` choose. If there are none, the error says why."""
    keys: dict[object, TaskKey] = {}
    wanted: dict[object, bool] = {}
    for record in log.read(folder, _logger.warning):
        key = record.task_key
        if (group := (key.task, key.device)) not in wanted:
            keys[group] = key
            on_device = not key.is_replay if flags.device is None else flags.device == key.device
            wanted[group] = on_device and flags.task in (None, key.name, key.label)
        if wanted[group]:
            yield record
    if any(wanted.values()):
        return
    tasks = {key.label for key in keys.values() if flags.device in (None, key.device)}
    if flags.task is not None and tasks:
        hint = did_you_mean(flags.task, {key.name for key in keys.values()})
        raise InputError(f"{folder} has no task {flags.task!r}.{hint} It has{_listed(tasks)}")
    if flags.device is not None and keys:
        devices = _listed(key.device for key in keys.values())
        raise InputError(f"{folder} has no records of {flags.device!r}. It has{devices}")
    raise InputError(f"{folder} holds no measured trials.")


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(set(names))
    more = [f"and {len(ordered) - _MAX_LISTED:,} more"] if len(ordered) > _MAX_LISTED else []
    return ":" + "".join(f"\n  {name}" for name in [*ordered[:_MAX_LISTED], *more])


def _write_best(records: Iterable[Record], output: Path, flags: Namespace) -> tuple[int, int]:
    reducer = Reducer(records, keep_trials=False)
    # No device is named "", so these are the winners that any other machine falls back on.
    latest = reducer.winners("")
    if not latest:
        raise TuningError(f"{flags.records} has no record of a working candidate.")
    winners = [record for last in latest for record in (*reducer.on_other_devices(last), last)]
    write_text(output, winners_file.write(winners))
    return len(latest), len(winners)


def _current_versions(records: Iterable[Record]) -> list[TaskVersion]:
    """Other versions are left out with a warning, as their costs cannot be compared with these."""
    reducer = Reducer(records)
    current = [version for version in reducer.current_versions() if version.trials]
    if outdated := sum(
        len(version.trials) for version in {*reducer.versions.values()} - {*current}
    ):
        trials = text.count(outdated, "trial")
        _logger.warning("Left out %s of earlier sources, flags or arguments.", trials)
    return current


def _write_csv(records: Iterable[Record], output: Path, flags: Namespace) -> tuple[int, int]:
    versions = _current_versions(records)
    groups = [(version.key, [record.trial for record in version.trials]) for version in versions]
    lines = list(csv_file.write(TrialTable(groups)))
    mark = "" if all(map(str.isascii, lines)) else "\ufeff"  # Without it, Excel garbles accents.
    write_text(output, [mark, *lines])
    return len({version.key.task for version in versions}), len(lines) - 1


def _write_t4(records: Iterable[Record], output: Path, flags: Namespace) -> tuple[int, int]:
    versions = _current_versions(records)
    if len(tasks := {version.key.label for version in versions}) > 1:
        raise InputError(f"A T4 file holds one task. Choose it with --task{_listed(tasks)}")
    if len(versions) != 1:
        devices = _listed(version.key.device for version in versions)
        raise InputError(f"A T4 file holds one device's trials. Choose with --device{devices}")
    write_text(output, t4.write(versions[0].trials))
    return 1, len(versions[0].trials)


def _write_database(records: Iterable[Record], output: Path, flags: Namespace) -> tuple[int, int]:
    from aiotune.cli.loop import run_async
    from aiotune.models.tvm.database import export_database

    if not flags.file:
        example = machine.shell_line(["aiotune", "export", flags.records, "-o", flags.output])
        raise InputError(
            "A MetaSchedule database holds each kernel's code, which records do not. Give the "
            f"model, with the flags that it was tuned with: {example} --model model.onnx"
        )
    names = metaschedule.WORKLOADS, metaschedule.RECORDS
    if output.is_file() or any((output / name).exists() for name in names):
        raise InputError(f"{output} is a file, or holds a database already. Name a new folder.")
    options = model_options(flags)
    return run_async(export_database(flags.file, list(records), output.absolute(), options))


_WRITERS: dict[str, Callable[[Iterable[Record], Path, Namespace], tuple[int, int]]] = dict(
    zip(EXPORTS, (_write_best, _write_csv, _write_t4, _write_database), strict=True)
)
"""By format. Each returns how many tasks, and how many winners or trials, it wrote."""
