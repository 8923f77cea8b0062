"""`aiotune compile`."""

import dataclasses
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from aiotune.cli.arrays import read_arrays
from aiotune.cli.flags import DEFAULT_RECORDS
from aiotune.cli.loop import run_async
from aiotune.cli.model_flags import model_options
from aiotune.cli.output import Line, print_json, print_lines, show_warnings
from aiotune.models import CompileReport, compile_model
from aiotune.ui import text


def run(flags: Namespace) -> int:
    show_warnings()
    records = flags.records or (DEFAULT_RECORDS if Path(DEFAULT_RECORDS).is_dir() else None)
    output = flags.output or f"{Path(flags.file).stem}.so"
    inputs = None if flags.inputs is None else read_arrays(Path(flags.inputs))
    compiling = compile_model(
        flags.file,
        output,
        records=records,
        inputs=inputs,
        compiler=flags.cross_compiler,
        check=flags.check,
        **model_options(flags),
    )
    report = run_async(compiling)
    if flags.json:
        print_json(dataclasses.asdict(report) | {"path": str(report.path)})
    else:
        print_lines(_lines(report, output))
    return 0


def _lines(report: CompileReport, output: str) -> Iterator[Line]:
    total = len(report.tuned) + len(report.untuned)
    used = f"{len(report.tuned)} of {text.count(total, 'task')} used a record"
    if report.estimated_latency:
        used += f"; estimated latency {text.duration(report.estimated_latency)}"
    if not report.tuned:
        used = (
            f"No record was used, so {text.count(total, 'task')} got defaults. See `aiotune tune`"
        )
    yield [(f"{used}.", "yellow" if report.untuned else "")]
    if report.latency is not None:
        took = text.duration(report.latency)
        yield [(f"Close configs were compared in the whole model; the best takes {took}.", "")]
    if report.error is not None:
        within = f"within {report.error:.1e} of the largest"
        yield [(f"Outputs match those of {report.checked_against}, {within}.", "")]
    yield [(f"Wrote {output}.", "bold green")]
