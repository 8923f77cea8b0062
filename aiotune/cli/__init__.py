"""The `aiotune` command line. Each command is a module with `add_flags` and `run`.

`--help` imports every command, and must be quick. So a command imports what is slow to load inside
its functions, or uses it through the package's lazy public names (`at.Engine`).
"""

import sys
from collections.abc import Sequence

from aiotune.cli.console import BAD_INPUT, FAILED, INTERRUPTED
from aiotune.cli.parser import make_parser
from aiotune.cli.streams import guard_standard_streams
from aiotune.core import system_faults
from aiotune.core.errors import AiotuneError, InputError
from aiotune.ui.text import printable


def main(arguments: Sequence[str] | None = None) -> int:
    guard_standard_streams()
    try:
        try:
            flags = make_parser().parse_args(arguments)
            status: int = flags.run(flags)
        finally:
            sys.stdout.flush()
    except AiotuneError as error:
        print(f"aiotune: {printable(str(error))}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # As under `head`.
        return FAILED
    except OSError as error:
        print(f"aiotune: {printable(system_faults.describe(error))}", file=sys.stderr)
        return FAILED
    return status
