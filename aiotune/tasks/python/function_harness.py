"""Loads a Python function as a candidate."""

import dataclasses
import gc
import os
import sys
from collections.abc import Callable
from itertools import repeat
from typing import Any

from aiotune.core.jsonvalue import Config
from aiotune.measure.kernel_harness import Candidate, CheckSpec, KernelHarness
from aiotune.tasks.device.device import DEVICE_VARIABLE
from aiotune.tasks.python import gpu_sync


class FunctionHarness(KernelHarness):
    compiled = False

    def __init__(self, function: Callable[..., Any], checking: CheckSpec) -> None:
        super().__init__(checking)
        self.function = function
        self._coarse_rtol: float | None = None

    @property
    def note(self) -> str | None:
        if DEVICE_VARIABLE in os.environ or not gpu_sync.waits().keys() & {"cuda", "cupy"}:
            return None
        return (
            'it uses a GPU. With device="cuda" its records name that GPU, and no other run uses it '
            "during a timing."
        )

    def to_host(self, returned: Any) -> Any:
        self._coarse_rtol = gpu_sync.coarse_rtol(returned)
        return gpu_sync.to_host(returned)

    def _expect(self, compute: Callable[[], Any]) -> None:
        super()._expect(compute)
        if self._coarse_rtol is not None and self.tolerance.rtol is None:
            self.tolerance = dataclasses.replace(self.tolerance, rtol=self._coarse_rtol)
            super()._expect(compute)

    def load(self, config: Config, artifact: str | None) -> Candidate:
        function, values, modules = self.function, self.arguments.values, sys.modules

        def call(times: int) -> Any:
            gc.disable()  # A collection would be charged to whichever candidate it lands on.
            try:
                for _ in repeat(None, times - 1):
                    function(*values, **config)
                returned = function(*values, **config)
            except Exception as error:
                gpu_sync.judge(error)
                raise
            finally:
                gc.enable()
            if "torch" in modules or "cupy" in modules:  # This is timed, so it is kept cheap.
                gpu_sync.synchronise()
            return returned

        return call
