"""The flags of `aiotune serve`."""

import argparse

from aiotune.cli.flags import DEFAULT_RECORDS, add_file
from aiotune.cli.flags.models import add_model


def add_serve(command: argparse.ArgumentParser) -> None:
    add_file(command)
    add = command.add_argument
    add("--records", default=DEFAULT_RECORDS, metavar="DIR", help="default: %(default)s")
    add("--port", type=int, default=8000, metavar="N", help="default: %(default)s; 0 for any")
    add("--host", default="127.0.0.1", help="default: %(default)s; off loopback it needs a token")
    add("--token", help="for clients to send; AIOTUNE_TOKEN is safer, as `ps` does not show it")
    add("--allow-host", action="append", default=[], metavar="NAME", help="answer to this name")

    add = command.add_argument_group("limits").add_argument
    add("--max-trials", type=int, metavar="N", help="of a run (default: 100000)")
    add("--max-seconds", type=float, metavar="S", help="of a run (default: 3600)")
    add("--max-runs", type=int, metavar="N", help="under way at once (default: 16)")
    add("--max-queued", type=int, metavar="N", help="waiting behind those (default: 256)")

    add = command.add_argument_group("workers").add_argument
    add("--workers", type=int, metavar="N", help="builds at once (default: one per core)")
    add("--cores", type=int, metavar="N", help="that workers may use (default: all)")
    add("--nice", type=int, metavar="N", help="how far they give way, 0 to 19 (default: 10)")
    add("--build-timeout", type=float, metavar="S", help="per candidate (default: 60)")
    add("--run-timeout", type=float, metavar="S", help="per candidate (default: 30)")
    add("--memory-limit", metavar="SIZE", help="per worker, as in 4GB (default: a share of all)")
    add_model(command)
