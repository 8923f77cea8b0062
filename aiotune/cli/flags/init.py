"""The flags of `aiotune init`."""

import argparse


def add_init(command: argparse.ArgumentParser) -> None:
    pass
