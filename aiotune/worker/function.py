"""Loads a Python function as a candidate."""

import gc
from collections.abc import Callable
from itertools import repeat
from typing import Any

from aiotune.jsonvalue import Config
from aiotune.worker.kernel import Candidate, Checking, KernelBench


class FunctionBench(KernelBench):
    compiled = False

    def __init__(self, function: Callable[..., Any], checking: Checking) -> None:
        super().__init__(checking)
        self.function = function

    def load(self, config: Config, artifact: str | None) -> Candidate:
        function, values = self.function, self.arguments.values

        def call(times: int) -> Any:
            gc.disable()  # A collection would be charged to whichever candidate it lands on.
            try:
                for _ in repeat(None, times - 1):
                    function(*values, **config)
                return function(*values, **config)
            finally:
                gc.enable()

        return call
