"""The `aiotune` command. Each subcommand is a module, imported only when it is run."""

import importlib
import io
import keyword
import os
import sys
from collections.abc import Sequence

from aiotune.cli.parser import make_parser
from aiotune.core.errors import AiotuneError, InputError
from aiotune.ui.text import printable

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    options = make_parser().parse_args(arguments)
    module = options.command + "_" * keyword.iskeyword(options.command)
    try:
        status: int = importlib.import_module(f"aiotune.cli.{module}").run(options)
        sys.stdout.flush()
    except AiotuneError as error:
        print(f"aiotune: {printable(str(error))}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # As under `head`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    return status
