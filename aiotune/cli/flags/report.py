"""The flags of `aiotune report`."""

import argparse

from aiotune.cli.flags import DEFAULT_RECORDS


def add_report(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("records", metavar="DIR", nargs="?", default=DEFAULT_RECORDS, help="default: %(default)s")
    add("-o", "--output", metavar="FILE", default="report.html", help="default: %(default)s")
