"""The flags of `aiotune completion`."""

import argparse


def add_completion(command: argparse.ArgumentParser) -> None:
    pass
