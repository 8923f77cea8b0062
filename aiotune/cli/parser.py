"""The commands and their flags."""

import argparse

from aiotune import __version__

DEFAULT_RECORDS = "tuning"


def make_parser() -> argparse.ArgumentParser:
    # Abbreviations are off, since a new flag would break a script that relied on one.
    parser = argparse.ArgumentParser(
        prog="aiotune",
        description="Find the fastest config of a C or Python kernel.",
        epilog="Exit status: 0 done, 1 no working candidate, 2 bad input, 130 interrupted.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"aiotune {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        one = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        one.add_argument("--json", action="store_true", help="print one JSON document")
        return one

    _tune_flags(command("tune", "Tune the tasks in a file."))
    best = command("best", "Show the winners in a records folder.")
    best.add_argument(
        "records", metavar="DIR", nargs="?", default=DEFAULT_RECORDS, help="default: %(default)s"
    )
    command("doctor", "Check this machine, and say how to fix what it lacks.")
    return parser


def _tune_flags(tune: argparse.ArgumentParser) -> None:
    tune.add_argument("file", metavar="FILE", help="a Python file with a `tasks` variable")
    where = tune.add_mutually_exclusive_group().add_argument
    where(
        "--records",
        metavar="DIR",
        default=DEFAULT_RECORDS,
        help="keep trials here, and resume from them (default: %(default)s)",
    )
    where("--no-records", action="store_true", help="neither read nor write records")

    add = tune.add_argument_group("budget (whichever ends first)").add_argument
    add("--trials", type=int, metavar="N", help="configs over all tasks, recorded ones included")
    add("--seconds", type=float, metavar="S", help="wall time")
    add("--early-stopping", type=int, metavar="N", help="stop after N trials with no new best")

    add = tune.add_argument_group("search").add_argument
    add("--strategy", metavar="NAME", help="xgb (default), random or grid")
    add("--seed", type=int, metavar="N", help="seeds the strategy")

    add = tune.add_argument_group("measuring").add_argument
    add("--workers", type=int, metavar="N", help="builds at once (default: one per core)")
    add("--build-timeout", type=float, metavar="S", help="per candidate (default: 60)")
    add("--run-timeout", type=float, metavar="S", help="per candidate (default: 30)")
    add("--number", type=int, metavar="N", help="calls per sample (default: adaptive)")
    add("--repeat", type=int, metavar="N", help="samples per candidate (default: adaptive)")
    add("--min-repeat-ms", type=float, metavar="MS", help="the least time a sample takes")
    add("--cooldown-ms", type=float, metavar="MS", help="a pause before each sample")
    add("--flush-cache", action="store_true", help="evict the CPU's caches before each call")
