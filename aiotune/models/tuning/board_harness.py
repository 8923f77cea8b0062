"""Checks and times a model's candidates on a board. The expected outputs are computed here."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from aiotune.core.excerpt import shorten
from aiotune.core.jsonvalue import Config
from aiotune.core.timing import Timing
from aiotune.core.trial import Status
from aiotune.measure.harness import Corrupted, Reply
from aiotune.measure.kernel_harness import Candidate, KernelHarness
from aiotune.measure.sampling import SamplingBudget
from aiotune.models.tuning.layer_harness import LayerHarness
from aiotune.models.tvm.tensor_harness import TensorHarness
from aiotune.models.types import Target

_BIG_CORES = 1  # The affinity mode of TVM's thread pool that uses a big.LITTLE CPU's big cores.
_MAX_FLUSH = 8 << 20  # The most bytes that are written to evict the board's caches.
_MIN_SAMPLE_MS = 1


@dataclasses.dataclass(frozen=True)
class _RemoteCandidate:
    """A candidate on a board. It outlives an RPC session, and is uploaded again in each."""

    harness: "BoardHarness"
    artifact: str
    config: Config

    def __call__(self, times: int) -> None:
        with _session_errors_as_crash():
            module, tensors = self.harness.loaded(self)
            for _ in range(times):
                module["main"](*tensors)


class BoardHarness(KernelHarness):
    """Runs another harness's candidates on a board. Each step has an RPC session of its own, so a
    board is never held idle, and a crash or a hang there cannot harm the next candidate."""

    undisturbed = False  # A single call is timed across the network.
    _session: Any
    _copies: list[Any]
    _loaded: tuple[Any, list[Any]] | None

    def on(self, target: Target, flush_bytes: int = 0) -> Self:
        assert target.board is not None
        self._board, self._threads, self._flush_bytes = target.board, target.threads, flush_bytes
        return self

    def call_arguments(self, tensors: list[Any], config: Config) -> list[Any]:
        """What `main` takes, given the copies of the harness's arrays."""
        return tensors

    def open(self) -> Any:
        from aiotune.models.tvm import board_session

        board_session.require_registered(self._board)
        self._release()
        return super().open()

    def reserve(self, seconds: float, patience: float) -> str | None:
        """Wait for a board, for the next step. Returns the reason, if none comes."""
        from aiotune.models.tvm import board_session

        self._release()
        try:
            self._session = board_session.request(self._board, seconds, patience)
        except TimeoutError as error:
            return str(error)
        return None

    def measure(self, config: Config, artifact: str | None, budget: SamplingBudget) -> Reply:
        return self._in_session(functools.partial(super().measure, config, artifact, budget))

    def resample(self, config: Config, artifact: str | None, timing: Timing) -> Reply:
        return self._in_session(functools.partial(super().resample, config, artifact, timing))

    def verify_repeatedly(
        self, config: Config, artifact: str | None, budget: SamplingBudget, suspect: bool
    ) -> Reply:
        step = functools.partial(super().verify_repeatedly, config, artifact, budget, suspect)
        return self._in_session(step)

    def load(self, config: Config, artifact: str | None) -> Candidate:
        assert artifact is not None
        return _RemoteCandidate(self, artifact, config)

    def loaded(self, candidate: _RemoteCandidate) -> tuple[Any, list[Any]]:
        if self._loaded is None:
            configure = self._session.get_function("runtime.config_threadpool")
            configure(_BIG_CORES, self._threads)
            self._session.upload(candidate.artifact)
            module = self._session.load_module(Path(candidate.artifact).name)
            self._copies = self._copies or [*map(self.send, self.arguments.values)]
            self._loaded = module, self.call_arguments(self._copies, candidate.config)
        return self._loaded

    def send(self, array: NDArray[Any]) -> Any:
        from aiotune.models.backend.tvm_import import tvm

        return tvm.runtime.tensor(array, self._session.cpu())

    def upload(self) -> None:
        with _session_errors_as_crash():
            for copy, array in zip(self._copies, self.arguments.values, strict=False):
                copy.copyfrom(array)

    def download(self) -> None:
        with _session_errors_as_crash():
            for copy, array in zip(self._copies, self.arguments.values, strict=True):
                array[...] = copy.numpy()

    def clock(self, candidate: Candidate, calls: int) -> tuple[float, Any]:
        return KernelHarness.clock(self, candidate, calls)  # It pins none of the host's cores.

    def time_calls(self, candidate: Candidate, flush_cache: bool, calls: int) -> float:
        assert isinstance(candidate, _RemoteCandidate)
        flush = _MAX_FLUSH if flush_cache else min(self._flush_bytes, _MAX_FLUSH)
        options = {"number": calls, "min_repeat_ms": _MIN_SAMPLE_MS}
        if flush:
            options = {"number": 1, "repeat": calls, "cache_flush_bytes": flush}
        with _session_errors_as_crash():
            module, tensors = self.loaded(candidate)
            timer = module.time_evaluator("main", self._session.cpu(), **options)
            return float(timer(*tensors).mean * calls)

    def _in_session(self, step: Callable[[], Reply]) -> Reply:
        try:
            return step()
        finally:
            self._release()

    def _release(self) -> None:
        """The session closes when nothing refers to it."""
        self._loaded, self._copies, self._session = None, [], None


class BoardTensorHarness(BoardHarness, TensorHarness):
    pass


class BoardLayerHarness(BoardHarness, LayerHarness):
    def call_arguments(self, tensors: list[Any], config: Config) -> list[Any]:
        """As board_kernel.c takes them. The sizes end with a 0, since no tensor may be empty."""
        layer, values = self.algorithms.layer, self.algorithms.sizes
        sizes = self.send(np.array([*(values[name] for name in layer.symbols), 0], np.int64))
        *read, output = tensors
        arrays = [*self._spread(read), output]
        if (weights := self.packed(config)) is not None:
            arrays.insert(len(layer.inputs), self.send(weights))
        return [sizes, *arrays]


@contextlib.contextmanager
def _session_errors_as_crash() -> Iterator[None]:
    """Report a broken session as a crash. The runner retries once, in case the network failed."""
    try:
        yield
    except (RuntimeError, OSError) as error:
        reason = shorten(str(error).strip().rpartition("\n")[2], 500)
        raise Corrupted(Status.CRASHED, f"its session on the board ended: {reason}") from None
