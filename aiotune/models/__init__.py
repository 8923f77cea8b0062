"""Whole models: extract their layers as tasks, tune those, and compile a library.

Compiling needs the `models` extra, and loading a library does not. A public name is imported when
it is first used, so that a server which only loads does not wait for the tuner.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aiotune.models.compile import CompileReport, compile_model
    from aiotune.models.extract import extract_tasks
    from aiotune.models.kernels.template import Template
    from aiotune.models.runtime.model import Model, load
    from aiotune.models.tvm.schedule_task import TVMKernel

__all__ = [
    "CompileReport",
    "Model",
    "TVMKernel",
    "Template",
    "compile_model",
    "extract_tasks",
    "load",
]

_MODULES = {
    "CompileReport": "compile",
    "Model": "runtime.model",
    "TVMKernel": "tvm.schedule_task",
    "Template": "kernels.template",
    "compile_model": "compile",
    "extract_tasks": "extract",
    "load": "runtime.model",
}

if not TYPE_CHECKING:  # Hidden from type checkers, which would take any misspelt name for valid.

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)
