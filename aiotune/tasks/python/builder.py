"""The build phase of a `Function` that uses a JIT: a call that ends once its kernel is compiled.

No compiled code runs in `build`, so a kernel that crashes or hangs is no build error. Later kernels
of the function may need the results of its first, so `precompile` reaches those by a whole call,
whose outcome does not count. Whatever is missed here is compiled by the run worker.

A function whose only JIT is Triton is called without a GPU (see `named_gpu`), and launches nothing.
"""

import contextlib
import faulthandler
import functools
import hashlib
import os
import pickle
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiotune.core import machine
from aiotune.core.excerpt import shorten
from aiotune.core.jsonvalue import Config, canonical
from aiotune.core.trial import Status
from aiotune.measure.harness import Reply, describe
from aiotune.process import triton_kernels
from aiotune.tasks.python import jit, named_gpu

if TYPE_CHECKING:
    from aiotune.tasks.python.function_harness import FunctionHarness

_LAUNCH_SECONDS = 2.0  # What the kernels of a whole call may take in all, since one may never end.
_MAX_FOLDERS = 1000  # Of Numba's code for configs. A service's engine may live for months.
_NO_GPU = (
    "Triton finds no GPU. To check answers without one, set TRITON_INTERPRET=1 before Triton is "
    "imported."
)


class _CallEnded(BaseException):
    """Ends a call. It is no `Exception`, so that the function's own handlers let it pass."""


@dataclass
class FunctionBuilder:
    harness: bytes
    """The harness is unpickled at the first build, once the worker is set up as a run worker."""
    jits: list[str]
    source: str
    """The digest of the function."""

    def open(self) -> None:
        self._loaded: FunctionHarness | None = None
        self._has_several_kernels = True
        """True until a whole call has shown otherwise."""
        self._callers: dict[str, Callable[[Config], object]] = {}
        """By the device that stands in for the GPU."""

    def build(self, config: Config, run_worker: dict[str, Any], folder: str) -> Reply:
        self._config, self._folder = config, self._numba_folder(config)
        has_target = self.jits == [jit.TRITON] and run_worker["triton_target"] is not None
        error = self._call_without_gpu(run_worker) if has_target else self._call(run_worker, 0)
        if error is not None and self._compile_error is error:
            if cause := triton_kernels.refusal(error):
                return {"status": Status.INVALID, "error": shorten(cause)}
            if jit.TRITON in self.jits and "0 active drivers" in str(error):
                return {"status": Status.BUILD_ERROR, "error": _NO_GPU}
            return {"status": Status.BUILD_ERROR, "error": describe(error)}
        artifact = Path(folder, "jit")
        artifact.parent.mkdir(parents=True, exist_ok=True)
        artifact.write_text(str(self._folder) if jit.NUMBA in self.jits else "", "utf-8")
        # A GPU is timed while builds go on, so they launch nothing on it.
        may_launch = not has_target and not run_worker["has_device"]
        goes_on = self._has_several_kernels and self._kernels and may_launch
        built = {"status": Status.OK, "artifact": str(artifact), "digest": folder}
        return built | {"precompile": bool(goes_on)}

    def precompile(self, run_worker: dict[str, Any]) -> Reply:
        if self._call(run_worker, _LAUNCH_SECONDS) is None:
            self._has_several_kernels = len(self._kernels) > 1
        return {"status": Status.OK}

    def _call(self, run_worker: dict[str, Any], seconds: float) -> BaseException | None:
        """Call the function until its kernels have run for so long. Returns what it raised."""

        def call() -> None:
            if self._loaded is None:
                harness = self._load(run_worker)
                harness.open_for_builds(run_worker["torch_threads"])
                self._loaded = harness
            self._loaded.arguments.reset(None)
            with jit.intercepted(self.jits, self._compile_and_launch, self._folder):
                self._loaded.load(self._config, None)(1)

        self._seconds_left = seconds
        return self._error_of(call, run_worker)

    def _call_without_gpu(self, run_worker: dict[str, Any]) -> BaseException | None:
        """On PyTorch's `meta` tensors, which hold no data, a whole call reaches every kernel.

        A function that reads data before its first kernel gets to that one with CPU tensors.
        """

        def call(device: str, intercept: jit.Interceptor) -> None:
            with named_gpu.compiling_for(run_worker["triton_target"], device):
                if device not in self._callers:
                    self._callers[device] = self._load(run_worker).unguarded_caller(device)
                with jit.intercepted(self.jits, intercept, self._folder):
                    self._callers[device](self._config)

        error = self._error_of(lambda: call("meta", self._compile), run_worker)
        if error is None or error is self._compile_error or self._kernels:
            return error
        self._seconds_left = 0
        return self._error_of(lambda: call("cpu", self._compile_and_launch), run_worker)

    def _error_of(
        self, call: Callable[[], None], run_worker: dict[str, Any]
    ) -> BaseException | None:
        self._kernels: set[int] = set()
        self._compile_error: BaseException | None = None
        own_temporary, tempfile.tempdir = tempfile.tempdir, run_worker["temporary"]
        try:
            call()
        except _CallEnded:
            pass
        except BaseException as error:  # The run worker will meet it too, and report it.
            return error
        finally:
            tempfile.tempdir = own_temporary
        return None

    def _load(self, run_worker: dict[str, Any]) -> "FunctionHarness":
        """The disk caches are found, and keyed, by the run worker's settings."""
        os.environ.update(run_worker["variables"])
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # There is a build on each core already.
        jit.prepare(self.jits)
        harness: FunctionHarness = pickle.loads(self.harness)
        return harness

    def _compile(
        self, kernel: object, compile_: Callable[[], object], launch: Callable[[], Any]
    ) -> Any:
        try:
            compiled = compile_()
        except Exception as error:
            self._compile_error = error
            raise
        self._kernels.add(id(kernel))
        return compiled

    def _compile_and_launch(
        self, kernel: object, compile_: Callable[[], object], launch: Callable[[], Any]
    ) -> Any:
        self._compile(kernel, compile_, launch)
        if self._seconds_left <= 0:
            raise _CallEnded
        start = time.monotonic()
        faulthandler.dump_traceback_later(_LAUNCH_SECONDS, exit=True)  # This needs no GIL.
        try:
            return launch()
        finally:
            faulthandler.cancel_dump_traceback_later()
            self._seconds_left -= time.monotonic() - start

    def _numba_folder(self, config: Config) -> Path:
        """One for each function and config, which all workloads share. The oldest are removed."""
        name = hashlib.sha256(canonical([self.source, config]).encode()).hexdigest()[:32]
        folder = _numba_folders() / name
        if jit.NUMBA in self.jits:
            folder.mkdir(parents=True, exist_ok=True)
            os.utime(folder)
            if len(folders := [*folder.parent.iterdir()]) > _MAX_FOLDERS:
                with contextlib.suppress(OSError):  # Another worker may be removing one.
                    shutil.rmtree(min(folders, key=os.path.getmtime))
        return folder


@functools.cache
def _numba_folders() -> Path:
    """A build worker's temporary folder is its engine's, and so is removed with that."""
    return machine.user_folder() / "numba"
