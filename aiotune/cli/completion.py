"""`aiotune completion`."""

from argparse import ArgumentParser, Namespace
from typing import Any

import shtab

from aiotune.cli.output import print_json
from aiotune.cli.parser import make_parser

_FILES = ("FILE", "MODEL", "LIBRARY", "NPZ", "ONNX")


def run(flags: Namespace) -> int:
    parser = make_parser()
    _mark_paths(parser)
    script = shtab.complete(parser, flags.shell)
    if flags.json:
        print_json({"shell": flags.shell, "script": script})
    else:
        print(script)
    return 0


def _mark_paths(parser: ArgumentParser) -> None:
    """By their names in the help, so that no other command has to import shtab."""
    actions: list[Any] = parser._actions
    for action in actions:
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                _mark_paths(command)
        elif action.metavar in (*_FILES, "DIR"):
            action.complete = shtab.DIRECTORY if action.metavar == "DIR" else shtab.FILE
