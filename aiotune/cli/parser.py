"""The commands."""

import argparse

from aiotune import __version__
from aiotune.cli.flags import DEFAULT_RECORDS, add_file
from aiotune.cli.flags.completion import add_completion
from aiotune.cli.flags.exchange import add_export, add_import
from aiotune.cli.flags.init import add_init
from aiotune.cli.flags.models import add_compile, add_model, add_run
from aiotune.cli.flags.replay import add_replay
from aiotune.cli.flags.report import add_report
from aiotune.cli.flags.serve import add_serve
from aiotune.cli.flags.tune import add_tune


def make_parser() -> argparse.ArgumentParser:
    # Abbreviations are off, since a new flag would break a script that relied on one.
    parser = argparse.ArgumentParser(
        prog="aiotune",
        description="Find the fastest config of a kernel, a program or a whole model.",
        epilog="Exit status: 0 done, 1 no working candidate, 2 bad input, 130 interrupted.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"aiotune {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        one = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        one.add_argument("--json", action="store_true", help="print one JSON document")
        return one

    add_init(command("init", "Write a starter that is ready to tune."))
    add_tune(command("tune", "Tune the tasks in a file."))
    tasks = command("tasks", "List the tasks of a model or a file.")
    add_file(tasks)
    add_model(tasks)
    add_compile(command("compile", "Make a library from a model and its records."))
    add_run(command("run", "Run and time a compiled model."))
    add_replay(command("replay", "Try strategies on a recorded space, with nothing run."))
    best = command("best", "Show the winners in a records folder.")
    best.add_argument(
        "records", metavar="DIR", nargs="?", default=DEFAULT_RECORDS, help="default: %(default)s"
    )
    add_report(command("report", "Write a records folder as one HTML page."))
    add_import(command("import", "Add another tuner's results to a records folder."))
    add_export(command("export", "Write records as best configs, CSV, T4 or for MetaSchedule."))
    add_serve(command("serve", "Tune the tasks in a file on request, over HTTP."))
    command("doctor", "Check this machine, and say how to fix what it lacks.")
    add_completion(command("completion", "Print the script that completes commands in a shell."))
    return parser
