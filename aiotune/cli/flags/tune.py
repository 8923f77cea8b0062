"""The flags of `aiotune tune`."""

import argparse

from aiotune.cli.flags import DEFAULT_RECORDS, add_file
from aiotune.cli.flags.models import add_model
from aiotune.cli.flags.tvmc import add_tvmc


def add_tune(tune: argparse.ArgumentParser) -> None:
    add_file(tune)
    tune.add_argument("--tasks", default="all", metavar="WHICH", help="all, list, 0,2 or 3-5")
    where = tune.add_mutually_exclusive_group().add_argument
    where(
        "--records",
        "--tuning-records",
        "--output",
        "-o",
        action="append",
        metavar="DIR",
        help=f"keep trials here, and resume from them (default: {DEFAULT_RECORDS})",
    )
    where("--no-records", action="store_true", help="neither read nor write records")

    add = tune.add_argument_group("budget (whichever ends first)").add_argument
    add("--trials", type=int, metavar="N", help="configs over all tasks, recorded ones included")
    add("--seconds", type=float, metavar="S", help="wall time")
    add("--early-stopping", type=int, metavar="N", help="stop after N trials with no new best")

    add = tune.add_argument_group("search").add_argument
    add("--strategy", metavar="NAME", help="xgb (default), ga, sa, descent, random or grid")
    warm = tune.add_mutually_exclusive_group().add_argument
    warm("--warm-start", metavar="DIR", help="be guided by these records too")
    warm("--no-warm-start", dest="warm_start", action="store_const", const=False, help="by none")
    add(
        "--sharing", metavar="NAME", help="of the budget among tasks: gain (default) or round-robin"
    )
    add("--seed", type=int, metavar="N", help="seeds the strategy")

    add = tune.add_argument_group("measuring").add_argument
    add(
        "--workers",
        "--parallel",
        type=int,
        metavar="N",
        help="builds at once (default: one per core)",
    )
    add("--build-timeout", type=float, metavar="S", help="per candidate (default: 60)")
    add("--run-timeout", "--timeout", type=float, metavar="S", help="per candidate (default: 30)")
    add("--memory-limit", metavar="SIZE", help="per worker, as in 4GB (default: a share of all)")
    add(
        "--no-confirm",
        dest="confirm",
        action="store_const",
        const=False,
        help="do not race the finalists",
    )
    add("--number", type=int, metavar="N", help="calls per sample (default: adaptive)")
    add("--repeat", type=int, metavar="N", help="samples per candidate (default: adaptive)")
    add("--min-repeat-ms", type=float, metavar="MS", help="the least time a sample takes")
    add("--cooldown-ms", type=float, metavar="MS", help="a pause before each sample")
    add(
        "--flush-cache",
        action="store_const",
        const=True,
        help="evict the CPU's caches before each call",
    )

    add = tune.add_argument_group("measuring on a Dask cluster").add_argument
    add("--scheduler", metavar="ADDRESS", help="its scheduler, as in tcp://host:8786")
    add("--wait", type=float, metavar="S", help="for a worker, while there is none (default: 60)")
    add_model(tune)
    add_tvmc(tune)
