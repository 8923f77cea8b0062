"""An asyncio-native auto-tuner: `await tune(tasks)`.

Names are imported when first used. Every worker imports this package, and none needs all of it.
"""

import importlib

__version__ = "0.1.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from aiotune.api import tune
    from aiotune.core.errors import AiotuneError, EngineBusy, InputError, InvalidConfig, TuningError
    from aiotune.core.timing import Timing
    from aiotune.core.trial import Status, Trial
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
    from aiotune.space.knobs import divisors, permutation, pow2, split, when
    from aiotune.space.space import Space
    from aiotune.tasks.c.task import CKernel
    from aiotune.tasks.command.task import Command
    from aiotune.tasks.device.task import CudaKernel, OpenCLKernel
    from aiotune.tasks.python.task import Function, Objective
    from aiotune.tasks.task import Task

_HOMES = {
    "engine.engine": ("Engine",),
    "engine.events": (
        "Event",
        "Notice",
        "RaceFinished",
        "RaceStarted",
        "RunFinished",
        "RunStarted",
        "TrialFinished",
    ),
    "engine.user_strategy": ("Strategy",),
    "engine.result": ("Result", "TaskResult"),
    "engine.run": ("Run",),
    "core.errors": ("AiotuneError", "EngineBusy", "InputError", "InvalidConfig", "TuningError"),
    "records.best": ("Best", "Winner"),
    "runners.replay.task": ("Replay",),
    "runners.dask.runner": ("DaskRunner",),
    "space.knobs": ("divisors", "permutation", "pow2", "split", "when"),
    "space.space": ("Space",),
    "tasks.c.task": ("CKernel",),
    "tasks.command.task": ("Command",),
    "tasks.device.task": ("CudaKernel", "OpenCLKernel"),
    "tasks.python.task": ("Function", "Objective"),
    "tasks.task": ("Task",),
    "core.timing": ("Timing",),
    "core.trial": ("Status", "Trial"),
    "api": ("tune",),
    "measure.arg_roles": ("inout", "out"),
}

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
    "divisors",
    "inout",
    "out",
    "permutation",
    "pow2",
    "split",
    "tune",
    "when",
]

if not TYPE_CHECKING:  # Hidden from type checkers, which would take any misspelt name for valid.

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                value = globals()[name] = getattr(importlib.import_module(f"aiotune.{home}"), name)
                return value
        raise AttributeError(f"module 'aiotune' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
