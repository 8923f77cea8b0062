"""`aiotune export`: writes the winners, the trials or a dispatcher from a records folder."""

import functools
import re
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from aiotune.cli.console import print_result, print_warning, run_async, show_warnings
from aiotune.cli.flags import add_model_flags, add_records, refuse_model_flags
from aiotune.cli.task_choice import is_chosen, listed, unknown_task
from aiotune.core.errors import InputError, TuningError, missing_file
from aiotune.ui import text

if TYPE_CHECKING:
    from aiotune.records.record import Record, TaskKey
    from aiotune.records.reducer import TaskVersion

_FORMATS_BY_SUFFIX = {".json": "best", ".csv": "csv", ".cmake": "cmake", ".mk": "make"}
_FORMATS_BY_SUFFIX |= dict.fromkeys((".h", ".hpp", ".cuh"), "header")
_BUILD_FORMATS = ("header", "cmake", "make")
_WINNER_FORMATS = ("best", *_BUILD_FORMATS)


def add_flags(command: ArgumentParser) -> None:
    add_records(command)
    add = command.add_argument
    add("-o", "--output", metavar="FILE", required=True, help="a file; for metaschedule, a folder")
    endings = "by default from FILE: .json (best), .h, .cmake, .mk, .csv, .t4.json"
    add("--format", choices=[*_WRITERS], help=endings)
    add(
        "--variants",
        type=int,
        metavar="N",
        help="write a dispatcher of so many configs: .c or .json",
    )
    which = "export the best config that meets a condition, as in 'ratio >= 3'"
    add("--where", action="append", metavar="CONDITION", help=which)
    add("--task", metavar="NAME", help="export only this task (a T4 file holds just one)")
    add("--device", metavar="NAME", help="export only what was measured on this device")
    add("--model", dest="file", metavar="MODEL", help="for metaschedule: the model that was tuned")
    add_model_flags(command)


def run(flags: Namespace) -> int:
    from aiotune.records import log

    show_warnings()
    folder, output = Path(flags.records).expanduser(), Path(flags.output).expanduser()
    if not folder.exists():
        raise missing_file(folder)
    kind = flags.format or _format_of(output, flags)
    log.refuse_as_output(output, folder)
    if kind != "metaschedule":
        if flags.file:
            raise InputError("--model is for --format metaschedule alone.")
        refuse_model_flags(flags, f"--format {kind}")
    if flags.where and kind not in _WINNER_FORMATS:
        other = "a dispatcher" if kind == "dispatch" else f"--format {kind}"
        raise InputError(f"--where chooses a winner, so it does not go with {other}.")
    if kind == "dispatch":
        return _export_dispatch(folder, output, flags)
    if flags.variants is not None:
        raise InputError(f"--variants writes a dispatcher, so it does not go with --format {kind}.")
    tasks, count = _WRITERS[kind](_select_records(folder, flags), output, flags)
    noun = "winner" if kind in _WINNER_FORMATS else "trial"
    document = {"path": str(output), "format": kind, "tasks": tasks, f"{noun}s": count}
    contents = f", with {text.count(count, noun)} of {text.count(tasks, 'task')}."
    print_result(flags, document, [[(f"Wrote {output}", "bold green"), (contents, "")]])
    return 0


def _format_of(output: Path, flags: Namespace) -> str:
    name = Path(output.name.lower().removesuffix(".gz"))
    if flags.variants is not None or name.suffix in (".c", ".cpp", ".cc", ".cxx"):
        return "dispatch"
    if flags.file or output.is_dir():
        return "metaschedule"
    by_suffix = _FORMATS_BY_SUFFIX.get(name.suffix)
    if "t4" in re.split("[^a-z0-9]", name.name) and by_suffix in (None, "best"):
        return "t4"
    if by_suffix is not None:
        return by_suffix
    raise InputError(
        f"The name {output.name} does not tell the format. End it in .json (the best configs), "
        f".h, .cmake, .mk, .csv, .t4.json or .c, or give --format, one of {', '.join(_WRITERS)}."
    )


def _select_records(folder: Path, flags: Namespace) -> Iterator["Record"]:
    """Yield the records that `--task` and `--device` choose, or explain why there are none."""
    from aiotune.records import log

    keys: dict[object, TaskKey] = {}
    wanted: dict[object, bool] = {}
    for record in log.read(folder, print_warning):
        key = record.task_key
        if (group := (key.task, key.device)) not in wanted:
            keys[group] = key
            on_device = not key.is_replay if flags.device is None else flags.device == key.device
            wanted[group] = on_device and is_chosen(key, flags.task)
        if wanted[group]:
            yield record
    if any(wanted.values()):
        return
    tasks = [key for key in keys.values() if flags.device in (None, key.device)]
    if flags.task is not None and tasks:
        raise unknown_task(folder, flags.task, tasks)
    if flags.device is not None and keys:
        devices = listed(key.device for key in keys.values())
        raise InputError(f"{folder} has no records of {flags.device!r}. It has{devices}")
    raise InputError(f"{folder} holds no measured trials.")


def _write_best(records: Iterable["Record"], output: Path, flags: Namespace) -> tuple[int, int]:
    from aiotune.core.textfile import write_text
    from aiotune.records import winners_file
    from aiotune.records.choice import read_fronts
    from aiotune.records.reducer import Reducer

    reducer = Reducer(records, keep_trials=False)
    # No device is named "", so these are the winners that any other machine falls back on.
    latest = reducer.winners("")
    if not latest:
        raise TuningError(f"{flags.records} has no record of a working candidate.")
    winners = [record for last in latest for record in (*reducer.on_other_devices(last), last)]
    fronts = {} if flags.where else read_fronts(Path(flags.records).expanduser(), winners)
    write_text(output, winners_file.write(_chosen(winners, flags), fronts))
    return len(latest), len(winners)


def _chosen(winners: list["Record"], flags: Namespace) -> list["Record"]:
    """The winners, or in their place the configs that `--where` chooses."""
    from aiotune.records.choice import Condition, read_candidates

    if not flags.where:
        return winners
    candidates = read_candidates(Path(flags.records).expanduser(), winners)
    return [Condition(flags.where).choose(winner, candidates) for winner in winners]


def _write_build_file(
    kind: str, records: Iterable["Record"], output: Path, flags: Namespace
) -> tuple[int, int]:
    """A build takes one config of each task: that of this machine, or else of the latest device."""
    from aiotune.cli import build_files
    from aiotune.core import machine
    from aiotune.core.textfile import write_text
    from aiotune.records.c_file.writer import refuse_to_replace_code
    from aiotune.records.reducer import Reducer

    if kind == "header":
        refuse_to_replace_code(output)
    reducer = Reducer(records, keep_trials=False)
    if not (winners := reducer.winners(flags.device or machine.cpu_name())):
        raise TuningError(f"{flags.records} has no record of a working candidate.")
    for name, count in Counter(winner.task_key.name for winner in winners).items():
        if count > 1:
            labels = (w.task_key.label for w in winners if w.task_key.name == name)
            raise InputError(
                f"{name} has a winner for each of {count:,} workloads. For a dispatcher, give "
                f"--variants and a .c or .json file; or choose one with --task{listed(labels)}"
            )
    for key in (winner.task_key for winner in winners if reducer.on_other_devices(winner)):
        print_warning(f"{key.label}: this is the winner on {key.device}. --device chooses another.")
    write_text(output, list(build_files.WRITERS[kind](_chosen(winners, flags))))
    return len(winners), len(winners)


def _export_dispatch(folder: Path, output: Path, flags: Namespace) -> int:
    """A C file holds one task's dispatcher, and a JSON file those of all that have workloads."""
    from aiotune.core import machine
    from aiotune.core.textfile import write_text
    from aiotune.records import dispatch_file
    from aiotune.records.dispatch_fit import DEFAULT_VARIANTS, fit_dispatch
    from aiotune.records.dispatch_tables import tables_of
    from aiotune.records.reducer import Reducer

    reducer = Reducer(_select_records(folder, flags))
    if not (keys := [record.task_key for record in reducer.winners("")]):
        raise TuningError(f"{flags.records} has no record of a working candidate.")
    workloads = Counter(key.name for key in keys if key.workload)
    names, is_json = sorted(workloads), output.suffix.lower() == ".json"
    if not is_json:  # A task of one workload, as a model's layer is, has nothing to choose.
        names = [name for name in names if workloads[name] > 1] or names
    if not names:
        raise InputError(f"A dispatcher needs workloads, and no task chosen in {folder} has any.")
    if len(names) > 1 and not is_json:
        raise InputError(f"A C file holds one task. Choose it with --task{listed(names)}")
    variants = DEFAULT_VARIANTS if flags.variants is None else flags.variants
    device = flags.device or machine.cpu_name()
    dispatchers = [fit_dispatch(tables_of(reducer, name, device), variants) for name in names]
    if is_json:
        write_text(output, dispatch_file.write(dispatchers))
    else:
        dispatchers[0].records = folder
        dispatchers[0].write(output)
    count = sum(len(dispatch.configs) for dispatch in dispatchers)
    contents = f", with {text.count(count, 'variant')} of {text.count(len(names), 'task')}."
    lines = [[(f"Wrote {output}", "bold green"), (contents, "")]]
    for dispatch in (each for each in dispatchers if workloads[each.name] > 1):
        lines.append([(f"{dispatch.name}: expected on unseen workloads: {dispatch.loss}", "")])
    document = {"path": str(output), "format": "dispatch", "tasks": len(names), "variants": count}
    losses = {dispatch.name: vars(dispatch.loss) for dispatch in dispatchers}
    print_result(flags, document | {"loss": losses}, lines)
    return 0


def _current_versions(records: Iterable["Record"]) -> list["TaskVersion"]:
    """Each task's current version. The rest, whose costs are not comparable, get a warning."""
    from aiotune.records.reducer import Reducer

    reducer = Reducer(records)
    current = [version for version in reducer.current_versions() if version.trials]
    left_out = set(reducer.versions.values()) - set(current)
    kept = sum(record.copied for version in current for record in version.trials)
    measured = sum(not record.copied for version in left_out for record in version.trials)
    if (outdated := measured - kept) > 0:
        trials = text.count(outdated, "trial")
        print_warning(f"Left out {trials} of earlier sources, flags, arguments or objectives.")
    return current


def _write_csv(records: Iterable["Record"], output: Path, flags: Namespace) -> tuple[int, int]:
    from aiotune.core.textfile import write_text
    from aiotune.records.formats import csv_file
    from aiotune.records.trial_table import TrialTable

    versions = _current_versions(records)
    groups = [(version.key, [record.trial for record in version.trials]) for version in versions]
    lines = list(csv_file.write(TrialTable(groups)))
    bom = "" if all(map(str.isascii, lines)) else "\ufeff"  # Without it, Excel garbles accents.
    write_text(output, [bom, *lines])
    return len({version.key.task for version in versions}), len(lines) - 1


def _write_t4(records: Iterable["Record"], output: Path, flags: Namespace) -> tuple[int, int]:
    from aiotune.core.textfile import write_text
    from aiotune.records.formats import t4

    versions = _current_versions(records)
    if len(tasks := {version.key.label for version in versions}) > 1:
        raise InputError(f"A T4 file holds one task. Choose it with --task{listed(tasks)}")
    if len(versions) != 1:
        devices = listed(version.key.device for version in versions)
        raise InputError(f"A T4 file holds one device's trials. Choose with --device{devices}")
    write_text(output, t4.write(versions[0].trials))
    return 1, len(versions[0].trials)


def _write_tvm(records: Iterable["Record"], output: Path, flags: Namespace) -> tuple[int, int]:
    from aiotune.cli.inputs import model_options
    from aiotune.core import machine
    from aiotune.models.tvm.database import export_database
    from aiotune.records.formats import metaschedule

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


# Each writer returns how many tasks, and how many winners or trials, it wrote.
_WRITERS: dict[str, Callable[[Iterable["Record"], Path, Namespace], tuple[int, int]]] = {
    "best": _write_best,
    **{kind: functools.partial(_write_build_file, kind) for kind in _BUILD_FORMATS},
    "csv": _write_csv,
    "t4": _write_t4,
    "metaschedule": _write_tvm,
}
