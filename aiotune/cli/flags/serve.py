"""The flags of `aiotune serve`."""

import argparse


def add_serve(command: argparse.ArgumentParser) -> None:
    pass
