"""An asyncio-native auto-tuner: `await tune(tasks)`.

Names are imported when first used. Every worker imports this package, and none needs all of it.
"""

import importlib

__version__ = "0.1.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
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
    from aiotune.engine.own_strategy import Strategy
    from aiotune.engine.result import Result, TaskResult
    from aiotune.engine.run import Run
    from aiotune.errors import AiotuneError, EngineBusy, InputError, InvalidConfig, TuningError
    from aiotune.records.best import Best, Winner
    from aiotune.replay.task import Replay
    from aiotune.runners.dask.runner import DaskRunner
    from aiotune.space.conditional import when
    from aiotune.space.knobs import divisors, permutation, pow2, split
    from aiotune.space.space import Space
    from aiotune.tasks.ckernel import CKernel
    from aiotune.tasks.command import Command
    from aiotune.tasks.cuda import CudaKernel
    from aiotune.tasks.function import Function
    from aiotune.tasks.objective import Objective
    from aiotune.tasks.opencl import OpenCLKernel
    from aiotune.tasks.task import Task
    from aiotune.timing import Timing
    from aiotune.trial import Status, Trial
    from aiotune.tuning import tune
    from aiotune.worker.markers import inout, out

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
    "engine.own_strategy": ("Strategy",),
    "engine.result": ("Result", "TaskResult"),
    "engine.run": ("Run",),
    "errors": ("AiotuneError", "EngineBusy", "InputError", "InvalidConfig", "TuningError"),
    "records.best": ("Best", "Winner"),
    "replay.task": ("Replay",),
    "runners.dask.runner": ("DaskRunner",),
    "space.conditional": ("when",),
    "space.knobs": ("divisors", "permutation", "pow2", "split"),
    "space.space": ("Space",),
    "tasks.ckernel": ("CKernel",),
    "tasks.command": ("Command",),
    "tasks.cuda": ("CudaKernel",),
    "tasks.function": ("Function",),
    "tasks.objective": ("Objective",),
    "tasks.opencl": ("OpenCLKernel",),
    "tasks.task": ("Task",),
    "timing": ("Timing",),
    "trial": ("Status", "Trial"),
    "tuning": ("tune",),
    "worker.markers": ("inout", "out"),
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
