"""Runs a command in this process, which saves the start of Python."""

import contextlib
import io
import logging
import os
from subprocess import CompletedProcess
from unittest import mock

from aiotune.cli import main


def command(*words):
    output, errors = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(errors),
        mock.patch.object(logging.getLogger("aiotune"), "handlers", []),
        mock.patch.dict(os.environ),
    ):
        status = main([*map(str, words)])
    return CompletedProcess(words, status, output.getvalue(), errors.getvalue())
