"""Checks that the `web` extra is installed."""

import importlib.util
import sys

from aiotune.errors import InputError
from aiotune.machine import shell_line

_WANTED = {"fastapi": "fastapi", "prometheus_client": "prometheus-client", "uvicorn": "uvicorn"}


class MissingExtra(InputError, ImportError):
    """An `ImportError`, since it comes of `import aiotune.web`."""


def require_extra() -> None:
    for module, package in _WANTED.items():
        if importlib.util.find_spec(module) is None:
            raise MissingExtra(
                f"Serving needs the extra aiotune[web], but {package} is not installed. In a clone "
                f'of aiotune, run: pip install ".[web]". Or anywhere: '
                f"{shell_line([sys.executable, '-m', 'pip', 'install', *_WANTED.values()])}"
            )
