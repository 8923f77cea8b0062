"""The flags of `aiotune report`."""

import argparse


def add_report(command: argparse.ArgumentParser) -> None:
    pass
