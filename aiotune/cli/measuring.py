"""The flags that say where and how to measure, and the engine and options that they stand for."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any, cast

import aiotune as at
from aiotune.core.errors import InputError

if TYPE_CHECKING:
    from aiotune.engine.options import RunOptions

_BUDGET = {"trials", "seconds", "early_stopping"}


def add_measuring_flags(command: ArgumentParser) -> None:
    add = command.add_argument_group("measuring").add_argument
    add("--workers", "--parallel", type=int, metavar="N", help="parallel builds (default: cores)")
    add("--build-timeout", type=float, metavar="S", help="limit for one build (default: 60)")
    calls = "limit for a config's calls (default: 30)"
    add("--run-timeout", "--timeout", type=float, metavar="S", help=calls)
    add("--memory-limit", metavar="SIZE", help="per worker, as in 4GB (default: a share of RAM)")
    add("--number", type=int, metavar="N", help="calls per timing sample (default: adaptive)")
    add("--repeat", type=int, metavar="N", help="timing samples per config (default: adaptive)")
    add("--min-repeat-ms", type=float, metavar="MS", help="the least time that a sample takes")
    add("--cooldown-ms", type=float, metavar="MS", help="a pause before each sample")
    add("--flush-cache", action="store_true", default=None, help="start each call with cold caches")

    add = command.add_argument_group("measuring on a Dask cluster").add_argument
    add("--scheduler", metavar="ADDRESS", help="the Dask scheduler, as in tcp://host:8786")
    add("--wait", type=float, metavar="S", help="how long to wait for a worker (default: 60)")


def engine_of(flags: Namespace, records: str | None) -> at.Engine:
    limits = {"workers": flags.workers, "memory_limit": flags.memory_limit}
    return at.Engine(records, runner=_runner(flags), nice=0, **limits)


def run_options(flags: Namespace, from_file: dict[str, Any]) -> RunOptions:
    """Merge flags over the file's options. A budget flag replaces all of the file's budget."""
    from aiotune.engine.options import RunOptions

    given = {name: value for name, value in vars(flags).items() if value is not None}
    replaced = _BUDGET if given.keys() & _BUDGET else set()  # Else it could end the run early.
    given = {name: value for name, value in from_file.items() if name not in replaced} | given
    timing = at.Timing(**{name: given[name] for name in given.keys() & at.Timing.__annotations__})
    chosen = {name: given[name] for name in given.keys() & RunOptions.__annotations__}
    return cast(RunOptions, chosen | {"timing": timing})


def _runner(flags: Namespace) -> at.DaskRunner | None:
    from aiotune.engine.task_scheduler import SHARINGS

    if flags.scheduler is None:
        if flags.wait is not None:
            raise InputError("--wait is for a cluster's workers, so it needs --scheduler.")
        return None
    if flags.scheduler in SHARINGS:
        raise InputError(f"--scheduler is a Dask address. Write --sharing {flags.scheduler}.")
    return at.DaskRunner(flags.scheduler, **({} if flags.wait is None else {"wait": flags.wait}))
