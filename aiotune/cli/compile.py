"""`aiotune compile`: compiles a model into a shared library, with its best recorded configs."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from aiotune.cli.console import Line, print_result, run_async, show_warnings
from aiotune.cli.flags import DEFAULT_RECORDS, add_model_flags
from aiotune.cli.run import fallback_line
from aiotune.ui import text

if TYPE_CHECKING:
    from aiotune.models import CompileReport


def add_flags(command: ArgumentParser) -> None:
    add = command.add_argument
    add("file", metavar="MODEL", help="an ONNX or .pt2 file")
    add("--records", "--tuning-records", metavar="DIR", help="the records folder (default: tuning)")
    add("-o", "--output", metavar="FILE", help="the library (default: MODEL's name + .so or .dll)")
    add("--inputs", metavar="NPZ", help="check its outputs on these inputs too")
    add("--no-check", dest="check", action="store_false", help="do not check its outputs")
    add("--cross-compiler", metavar="CC", help="the C compiler that links for another architecture")
    add_model_flags(command)


def run(flags: Namespace) -> int:
    from dataclasses import asdict

    from aiotune.cli.inputs import model_options
    from aiotune.models import compile_model
    from aiotune.models.tuning.samples import read_arrays

    show_warnings()
    records = flags.records or (DEFAULT_RECORDS if Path(DEFAULT_RECORDS).is_dir() else None)
    output = flags.output or Path(flags.file).stem + (".dll" if os.name == "nt" else ".so")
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
    print_result(flags, asdict(report) | {"path": str(report.path)}, _lines(report, output, flags))
    return 0


def _lines(report: "CompileReport", output: str, flags: Namespace) -> Iterator[Line]:
    from aiotune.cli.trade_off import trade_off_lines

    if report.sizes is not None:
        yield [(f"Open sizes: any that the model allows; fastest at {report.sizes}.", "")]
    tasks = text.count(len(report.tuned) + len(report.untuned), "task")
    used = f"{len(report.tuned)} of {tasks} used a record"
    if report.estimated_latency:
        used += f"; estimated latency {text.duration(report.estimated_latency)}"
    if not report.tuned:
        used = f"No record was used, so {tasks} got defaults. See `aiotune tune`"
    if report.tuned or report.untuned:
        yield [(f"{used}.", "yellow" if report.untuned else "")]
    if report.latency is not None:
        mean = " on average" if report.sizes else ""
        yield [(f"The whole model takes {text.duration(report.latency)}{mean}.", "")]
    if report.fallback:
        yield fallback_line(report.fallback, report.fallback_share)
    if report.trade_off is not None:
        yield from trade_off_lines(report.trade_off)
    if report.error is not None and report.trade_off and report.trade_off.int8_layers:
        yield [(f"In float32, its outputs match those of {report.checked_against}.", "")]
    elif report.error is not None:
        within = f"within {report.error:.1e} of the largest"
        yield [(f"Outputs match those of {report.checked_against}, {within}.", "")]
    header = f" and {Path(output).with_suffix('.h')}" if flags.standalone else ""
    yield [(f"Wrote {output}{header}.", "bold green")]
