"""The flags of `aiotune import` and `aiotune export`."""

import argparse

from aiotune.cli.flags import DEFAULT_RECORDS
from aiotune.cli.flags.models import add_model

EXPORTS = ("best", "csv", "t4", "metaschedule")


def add_import(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "files",
        metavar="FILE",
        nargs="+",
        help="T4 results, a Kernel Tuner cache, an AutoTVM or auto_scheduler log, a MetaSchedule "
        "database, a CSV file or aiotune's records; gzipped or not",
    )
    add("--records", metavar="DIR", default=DEFAULT_RECORDS, help="default: %(default)s")
    add("--name", help="the task's name, for a file of one task (default: from the file)")
    add("--device", metavar="NAME", help="what it was measured on (default: from the file)")
    add("--better", choices=("lower", "higher"), help="for an objective whose name does not tell")


def add_export(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("records", metavar="DIR", nargs="?", default=DEFAULT_RECORDS, help="default: %(default)s")
    add("-o", "--output", metavar="FILE", required=True, help="for metaschedule, a folder")
    add("--format", choices=EXPORTS, help="default: best for .json, csv for .csv, t4 for .t4.json")
    add("--task", metavar="NAME", help="only this task; t4 holds one")
    add("--device", metavar="NAME", help="only this device's records")
    add("--model", dest="file", metavar="MODEL", help="for metaschedule: the model that was tuned")
    add_model(command)
