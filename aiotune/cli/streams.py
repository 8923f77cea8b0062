"""Makes the command's standard streams safe against a full disk, and against being closed."""

import io
import os
import sys
from typing import Any

from aiotune.core.errors import AiotuneError


class _Output(io.FileIO):
    """After a write has failed, the rest is dropped, or Python would complain as it exits."""

    _failed = False

    def write(self, data: Any) -> int:
        try:
            return len(data) if self._failed else super().write(data)
        except OSError as error:
            self._failed = True
            if isinstance(error, BrokenPipeError):
                raise
            raise AiotuneError(f"Cannot write to standard output: {error.strerror}.") from None


class _Diagnostics(io.FileIO):
    """What cannot be written is dropped, since progress and warnings are not worth the run."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


def guard_standard_streams() -> None:
    for number, name, kind in ((1, "stdout", _Output), (2, "stderr", _Diagnostics)):
        if (stream := getattr(sys, name)) is None:
            # The next file to be opened would get the closed number, and all that is printed.
            if (null := os.open(os.devnull, os.O_WRONLY)) != number:
                os.dup2(null, number)
                os.close(null)
        elif stream is not getattr(sys, f"__{name}__") or (os.name == "nt" and stream.isatty()):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
            continue
        buffered = io.BufferedWriter(kind(number, "w", closefd=False))
        by_line = stream is None or stream.line_buffering or stream.write_through
        encoding = stream and stream.encoding
        guarded = io.TextIOWrapper(buffered, encoding, "backslashreplace", line_buffering=by_line)
        setattr(sys, name, guarded)
