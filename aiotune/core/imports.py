"""The one way of saying how to install what is missing."""

import contextlib
import importlib.util
import shutil
import sys
from collections.abc import Iterator
from typing import Any

from aiotune.core.errors import InputError
from aiotune.core.machine import shell_line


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


# MERGED: Keeps libraries from importing their optional friends.


@contextlib.contextmanager
def hidden(*packages: str) -> Iterator[None]:
    """Inside, these packages seem not to be installed, unless they are loaded already."""
    unloaded = [name for name in packages if name not in sys.modules]
    modules: dict[str, Any] = sys.modules
    modules.update(dict.fromkeys(unloaded))
    try:
        yield
    finally:
        for name in unloaded:
            del modules[name]
