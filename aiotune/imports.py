"""Keeps libraries from importing their optional friends."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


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
