"""The `aiotune` command line. Each command is a module with `add_flags` and `run`.

`--help` imports every command, and must be quick. So a command imports what is slow to load inside
its functions, or uses it through the package's lazy public names (`at.Engine`).
"""

import io
import os
import sys
from collections.abc import Sequence

from aiotune.cli.console import BAD_INPUT, FAILED, INTERRUPTED
from aiotune.cli.parser import make_parser
from aiotune.core.errors import AiotuneError, InputError
from aiotune.ui.text import printable


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    flags = make_parser().parse_args(arguments)
    try:
        status: int = flags.run(flags)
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
