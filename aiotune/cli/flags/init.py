"""The flags of `aiotune init`."""

import argparse


def add_init(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("folder", metavar="DIR", nargs="?", default=".", help="default: the current one")
    add(
        "--kind",
        choices=("c", "opencl", "cuda", "command"),
        type=str.lower,
        help="default: c, or command where there is no C compiler",
    )
