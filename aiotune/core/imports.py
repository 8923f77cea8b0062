"""Optional imports: how to install a missing extra, and how to hide a package from a library."""

import contextlib
import importlib.util
import shutil
import sys
from collections.abc import Iterator
from typing import Any

from aiotune.core.errors import InputError
from aiotune.core.machine import shell_line


class MissingExtra(InputError, ImportError):
    """An extra is not installed. It is an `ImportError` too, as `import aiotune.web` raises it."""


def install_command(*words: str) -> str:
    """The shell command that installs into this environment. One made by uv has no pip."""
    if importlib.util.find_spec("pip") is None and shutil.which("uv"):
        return shell_line(["uv", "pip", "install", "--python", sys.executable, *words])
    return shell_line([sys.executable, "-m", "pip", "install", *words])


def missing_extra(purpose: str, extra: str, problem: str) -> MissingExtra:
    return MissingExtra(
        f"{purpose} needs the extra aiotune[{extra}], but {problem}. To install it, run: "
        f"{install_command(f'aiotune[{extra}]')}"
    )


def require_extra(purpose: str, extra: str, *modules: str) -> None:
    """Raise `MissingExtra` unless all of `modules` are installed. None of them is imported."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise missing_extra(purpose, extra, f"{module} is not installed")


@contextlib.contextmanager
def hide_packages(*packages: str) -> Iterator[None]:
    """Keep a library from importing these optional packages, unless they are loaded already."""
    unloaded = [name for name in packages if name not in sys.modules]
    modules: dict[str, Any] = sys.modules
    modules.update(dict.fromkeys(unloaded))  # An entry of None makes the import fail.
    try:
        yield
    finally:
        for name in unloaded:
            del modules[name]
