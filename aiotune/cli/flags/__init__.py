"""Each command's flags. They import nothing heavy, so that `--help` is quick."""

import argparse

DEFAULT_RECORDS = "tuning"
DEFAULT_FILE = "aiotune.toml"
TASK_FILE = "a TOML task file, a T1 file, a Python file with `tasks`, or an ONNX or .pt2 model"


def add_file(command: argparse.ArgumentParser) -> None:
    purpose = f"{TASK_FILE} (default: %(default)s)"
    command.add_argument("file", metavar="FILE", nargs="?", default=DEFAULT_FILE, help=purpose)
