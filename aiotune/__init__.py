"""An asyncio-native auto-tuner: `await tune(tasks)`.

Every worker and supervisor imports this package, and none needs all of it. So a public name is
imported when it is first used, from the module that `_MODULES` gives for it.
"""

__version__ = "0.2.0"

TYPE_CHECKING = False  # `typing` is slow to import.
if TYPE_CHECKING:
    from aiotune.api import tune, tune_sync
    from aiotune.core.errors import AiotuneError, EngineBusy, InputError, InvalidConfig, TuningError
    from aiotune.core.timing import Timing
    from aiotune.core.trial import Status, Trial
    from aiotune.decorator.autotune import autotune
    from aiotune.engine.engine import Engine
    from aiotune.engine.events import (
        Event,
        Notice,
        RaceFinished,
        RaceStarted,
        RunFinished,
        RunStarted,
        TrialFinished,
    )
    from aiotune.engine.result import Result, TaskResult
    from aiotune.engine.run import Run
    from aiotune.engine.user_strategy import Strategy
    from aiotune.measure.arg_roles import inout, out
    from aiotune.records.best import Best, Winner
    from aiotune.runners.dask.runner import DaskRunner
    from aiotune.runners.replay.task import Replay
    from aiotune.space.continuous import log_uniform, uniform
    from aiotune.space.knobs import divisors, permutation, pow2, split, when
    from aiotune.space.space import Space
    from aiotune.tasks.c.task import CKernel
    from aiotune.tasks.command.task import Command
    from aiotune.tasks.device.task import CudaKernel, OpenCLKernel
    from aiotune.tasks.python.task import Function, Objective
    from aiotune.tasks.task import Task

__all__ = [
    "AiotuneError",
    "Best",
    "CKernel",
    "Command",
    "CudaKernel",
    "DaskRunner",
    "Engine",
    "EngineBusy",
    "Event",
    "Function",
    "InputError",
    "InvalidConfig",
    "Notice",
    "Objective",
    "OpenCLKernel",
    "RaceFinished",
    "RaceStarted",
    "Replay",
    "Result",
    "Run",
    "RunFinished",
    "RunStarted",
    "Space",
    "Status",
    "Strategy",
    "Task",
    "TaskResult",
    "Timing",
    "Trial",
    "TrialFinished",
    "TuningError",
    "Winner",
    "autotune",
    "divisors",
    "inout",
    "log_uniform",
    "out",
    "permutation",
    "pow2",
    "split",
    "tune",
    "tune_sync",
    "uniform",
    "when",
]

_MODULES = {
    "api": "tune tune_sync",
    "core.errors": "AiotuneError EngineBusy InputError InvalidConfig TuningError",
    "core.timing": "Timing",
    "core.trial": "Status Trial",
    "decorator.autotune": "autotune",
    "engine.engine": "Engine",
    "engine.events": "Event Notice RaceFinished RaceStarted RunFinished RunStarted TrialFinished",
    "engine.result": "Result TaskResult",
    "engine.run": "Run",
    "engine.user_strategy": "Strategy",
    "measure.arg_roles": "inout out",
    "records.best": "Best Winner",
    "runners.dask.runner": "DaskRunner",
    "runners.replay.task": "Replay",
    "space.continuous": "log_uniform uniform",
    "space.knobs": "divisors permutation pow2 split when",
    "space.space": "Space",
    "tasks.c.task": "CKernel",
    "tasks.command.task": "Command",
    "tasks.device.task": "CudaKernel OpenCLKernel",
    "tasks.python.task": "Function Objective",
    "tasks.task": "Task",
}
"""The names that each module provides. tests/core/test_public_names.py resolves them all."""

if not TYPE_CHECKING:  # Hidden from type checkers, which would take any misspelt name for valid.

    def __getattr__(name: str) -> object:
        from importlib import import_module

        for module, names in _MODULES.items():
            if name in names.split():
                value = globals()[name] = getattr(import_module(f"aiotune.{module}"), name)
                return value
        raise AttributeError(f"module 'aiotune' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
