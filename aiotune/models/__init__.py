"""Whole models: extract their kernels as tasks, tune those, and compile a library.

Apache TVM generates the code. It needs the `models` extra. Workers import TVM's compiler, and the
host only its runtime, in `load`.
"""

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
