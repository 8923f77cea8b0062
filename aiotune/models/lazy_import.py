"""Names things of the `codegen` package without importing it, and TVM with it, into the host."""

import importlib
from typing import Any


def find(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(f"aiotune.models.codegen.{module}"), attribute)


def make(name: str, *arguments: Any) -> Any:
    return find(name)(*arguments)


class Remote:
    """Becomes `make(name, *arguments)` in the worker that unpickles it."""

    def __init__(self, name: str, *arguments: Any) -> None:
        self.recipe = (name, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return make, self.recipe
