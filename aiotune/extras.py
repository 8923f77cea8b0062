"""The one way of saying how to install what is missing."""

import importlib.util
import shutil
import sys

from aiotune.errors import InputError
from aiotune.machine import shell_line


class MissingExtra(InputError, ImportError):
    """Also an `ImportError`, since it may come of `import aiotune.web`."""


def install_command(*words: str) -> str:
    """For this very environment. One that uv made has no pip."""
    if importlib.util.find_spec("pip") is None and shutil.which("uv"):
        return shell_line(["uv", "pip", "install", "--python", sys.executable, *words])
    return shell_line([sys.executable, "-m", "pip", "install", *words])


def missing_extra(purpose: str, extra: str, lack: str) -> MissingExtra:
    return MissingExtra(
        f"{purpose} needs the extra aiotune[{extra}], but {lack}. To install it, run: "
        f"{install_command(f'aiotune[{extra}]')}"
    )


def require_extra(purpose: str, extra: str, *modules: str) -> None:
    """Without importing any of them."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise missing_extra(purpose, extra, f"{module} is not installed")
