"""An asyncio-native auto-tuner: `await tune(tasks)`.

Every worker and supervisor imports this package, and none needs all of it. So the imports below
never run: `__getattr__` looks them up in this module's bytecode, and imports a name when it is
first used. To add a public name, import it there and list it in `__all__`.
"""

__version__ = "0.1.0"

TYPE_CHECKING = False  # `typing` is slow to import.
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
    _HOMES = {}  # The names that each module provides. Filled on first use.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'aiotune' has no attribute {name!r}")
        import dis
        import importlib

        if not _HOMES:
            homes = {}
            for instruction in dis.get_instructions(__spec__.loader.get_code(__name__)):
                if instruction.opname == "IMPORT_NAME":
                    names = homes.setdefault(instruction.argval, [])
                elif instruction.opname == "IMPORT_FROM":
                    names.append(instruction.argval)
            _HOMES.update(homes)  # At once, as another thread may be looking.
        home = next(module for module, names in _HOMES.items() if name in names)
        value = globals()[name] = getattr(importlib.import_module(home), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
