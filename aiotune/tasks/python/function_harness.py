"""Checks and times a Python function, which may work on a GPU through PyTorch, Triton or CuPy.

None of those is imported here: only one that the user's code has loaded can have work under way.
"""

import contextlib
import enum
import functools
import gc
import os
import sys
import tempfile
from collections.abc import Callable, Collection
from itertools import islice, repeat
from typing import Any, TypeVar

from aiotune.core.errors import InputError, InvalidConfig
from aiotune.core.excerpt import shorten
from aiotune.core.jsonvalue import Config
from aiotune.core.peak_speed import cores_if_alone
from aiotune.core.trial import Failure, Status
from aiotune.measure.arg_roles import is_tensor
from aiotune.measure.arguments import Arguments, changed_input
from aiotune.measure.buffers import Buffer, extent, is_buffer, overlap
from aiotune.measure.check import ReferenceOutputs, flatten
from aiotune.measure.dtypes import to_numpy
from aiotune.measure.harness import Corrupted, DeviceFault, Measurement
from aiotune.measure.kernel_harness import Candidate, CheckSpec, KernelHarness
from aiotune.measure.probes import Prober
from aiotune.process import float_mode
from aiotune.tasks.device.device import DEVICE_VARIABLE
from aiotune.tasks.python import jit
from aiotune.tasks.python.leftovers import Leftovers, poisoned_allocations

_MAX_WATCHED = 32  # The parts of a result in which arrays are looked for.
_JIT_VARIABLES = ("CUDA_VISIBLE_DEVICES", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_T = TypeVar("_T")


class _Grade(enum.IntEnum):
    """How a check went, from worst to best."""

    RAISED = enum.auto()
    REFUSED = enum.auto()
    WRONG = enum.auto()
    IDLE = enum.auto()  # It passed, but changed no `inout` tensor.
    RIGHT = enum.auto()


class FunctionHarness(KernelHarness):
    compiled = False

    def __init__(
        self, function: Callable[..., Any], spec: CheckSpec, jits: Collection[str] = ()
    ) -> None:
        super().__init__(spec)
        self.function, self._jits = function, jits
        self._returned_extents: list[tuple[int, int]] = []
        self._changed_by_reference: set[str] = set()
        self._is_form_chosen = self._gives_arrays = False
        """Whether `inout` tensors are given as such, or as the arrays that version 0.1 gave."""
        self._right_on_tensors: Candidate | None = None

    def open(self) -> Any:
        """With a JIT, returns the settings that a builder needs to fill this worker's caches."""
        jit.prepare(self._jits)
        super().open()
        if not self._jits:
            return None
        uses_inductor = jit.INDUCTOR in self._jits
        return {
            "temporary": tempfile.gettempdir(),
            "variables": {name: os.environ[name] for name in _JIT_VARIABLES if name in os.environ},
            "torch_threads": sys.modules["torch"].get_num_threads() if uses_inductor else None,
            "has_device": DEVICE_VARIABLE in os.environ,
        }

    def open_for_builds(self, torch_threads: int | None) -> None:
        """Make only the arguments, as nothing is checked."""
        if torch_threads is not None:
            sys.modules["torch"].set_num_threads(torch_threads)
        self.arguments = Arguments(self.make_arguments(0), row_major=False)

    @property
    def note(self) -> str | None:
        if DEVICE_VARIABLE in os.environ or not _synchronisers().keys() & {"cuda", "cupy"}:
            return None
        return (
            'it uses a GPU. With device="cuda" its records name that GPU, and no other run uses it '
            "during a timing."
        )

    @functools.cached_property
    def cpu_cores(self) -> int | None:
        return cores_if_alone()

    @functools.cached_property
    def _leftovers(self) -> Leftovers:
        return Leftovers(self.arguments)

    def to_host(self, returned: Any) -> Any:
        arrays = [*filter(is_buffer, islice(flatten(returned), _MAX_WATCHED))]
        self._leftovers.note(arrays)
        self._returned_extents = [*map(extent, arrays)]
        return to_numpy_within(returned)

    def clock(self, candidate: Candidate, calls: int) -> tuple[float, Any]:
        if "torch" in sys.modules:
            _synchronise()  # Tensors may still be being restored.
        float_mode.reset()  # The reference may have changed it.
        timed = super().clock(candidate, calls)
        float_mode.reset()  # With flush-to-zero, a check would take small numbers for equal.
        return timed

    def call_and_check(
        self, candidate: Candidate, expected: ReferenceOutputs | None
    ) -> tuple[float, Any]:
        if not self._checks_result:
            return super().call_and_check(candidate, expected)
        self._leftovers.clear()
        return super().call_and_check(poisoned_allocations()(candidate), expected)

    def run_baseline(self, config: Config, artifact: str | None) -> Measurement:
        run = functools.partial(super().run_baseline, config, artifact)
        return self._in_either_form(run, self.load(config, artifact))

    def verify(self, candidate: Candidate) -> float:
        return self._in_either_form(lambda: self._verify(candidate), candidate)

    def _in_either_form(self, check: Callable[[], _T], candidate: Candidate) -> _T:
        """Check with `inout` tensors, or with arrays from now on if the function does better so.

        On a tensor it may raise, be wrong, or change nothing, as `tensor += array` does.
        """
        is_open = self.arguments.has_two_forms and not self._is_form_chosen
        if not is_open or candidate is self._right_on_tensors:
            return check()
        self._is_form_chosen = True  # A check may call `verify` in turn.
        grade, outcome = self._graded(check)
        suit_arrays = True
        if grade < (_Grade.IDLE if self._right_on_tensors else _Grade.RIGHT):
            before = self.expected, self.arguments.mutated, self._output
            self._give_arrays(True)
            if (suit_arrays := self._suit_arrays()) and (again := self._graded(check))[0] > grade:
                grade, outcome = again
                if grade >= _Grade.IDLE:
                    self._prober = Prober(self)  # It keeps answers that came from tensors.
                    return _result(outcome)
            self._give_arrays(False)
            self.expected, self.arguments.mutated, self._output = before
        if grade >= _Grade.IDLE:
            self._right_on_tensors = candidate
        self._is_form_chosen = not suit_arrays
        return _result(outcome)

    def _suit_arrays(self) -> bool:
        """Compute the answer anew, and see that a candidate that was right on tensors still is."""

        def check() -> None:
            if self.expected is not None:
                self._set_reference(self.compute_answer)
            if self._right_on_tensors is not None:
                self._verify(self._right_on_tensors)

        return self._graded(check)[0] >= _Grade.IDLE

    def _graded(self, check: Callable[[], _T]) -> tuple[_Grade, _T | Exception]:
        try:
            result = check()
        except Corrupted:
            raise
        except InvalidConfig as refusal:
            return _Grade.REFUSED, refusal
        except Exception as error:
            return _Grade.WRONG if isinstance(error, Failure) else _Grade.RAISED, error
        return _Grade.RIGHT if self.arguments.has_changed_inouts() else _Grade.IDLE, result

    def _give_arrays(self, as_arrays: bool) -> None:
        self._gives_arrays = as_arrays
        self.arguments.give_arrays(as_arrays)

    def _call_reference(self, reference: Callable[..., Any]) -> Any:
        try:
            return super()._call_reference(reference)
        except InputError as error:
            if self.arguments.let_tensors_grow(error):
                return self._call_reference(reference)
            if self.arguments.has_two_forms:  # It need not take the form that candidates do.
                self.arguments.give_arrays(not self._gives_arrays)
                try:
                    with contextlib.suppress(InputError):
                        return super()._call_reference(reference)
                finally:
                    self.arguments.give_arrays(self._gives_arrays)
            raise

    def _verify(self, candidate: Candidate) -> float:
        seconds = super().verify(candidate)
        mutated = self.arguments.mutated
        if self.expected is not None:
            self._require_inputs_kept(candidate)
        if self._checks_result:
            self._leftovers.find_kept(lambda: self._call_again(candidate, {}))
        self.arguments.mutated = mutated
        return seconds

    @property
    def _checks_result(self) -> bool:
        return self.expected is not None and not self.arguments.output_indices

    def _require_inputs_kept(self, candidate: Candidate) -> None:
        """An unmarked tensor that a call changes may be an output or a workspace. It is an input if
        it is neither returned nor changed by the reference, and the answer needs what it held."""
        for label, buffer in self.arguments.changed_tensors().items():
            is_returned = any(overlap(extent(buffer.value), e) for e in self._returned_extents)
            if is_returned or label in self._changed_by_reference or buffer.began_as_zeros:
                continue
            try:
                self._call_again(candidate, {buffer: buffer.raw.clone()})
            except Failure as failure:
                if type(failure) is Failure and failure.status is Status.WRONG_ANSWER:
                    raise changed_input(label) from None
                raise

    def _call_again(self, candidate: Candidate, contents: dict[Buffer, Any]) -> None:
        self.arguments.reset(self.expected.poisons if self.expected else None)
        for buffer, raw in contents.items():
            buffer.raw[:] = raw
        self.call_and_check(candidate, self.expected)

    def _set_reference(self, compute: Callable[[], Any]) -> None:
        def compute_and_watch() -> Any:
            answer = compute()
            with contextlib.suppress(Failure):  # A reference is free to change its arguments.
                self.check_writes()
            self._changed_by_reference |= self.arguments.changed_tensors().keys()
            return answer

        super()._set_reference(compute_and_watch)

    def load(self, config: Config, artifact: str | None) -> Candidate:
        function, values, modules = self.function, self.arguments.values, sys.modules

        def call(calls: int) -> Any:
            gc.disable()  # A collection would be charged to whichever candidate it lands on.
            try:
                for _ in repeat(None, calls - 1):
                    function(*values, **config)
                returned = function(*values, **config)
            except Exception as error:
                _synchronise()  # If the device has faulted, that is the real cause.
                if self.arguments.let_tensors_grow(error):
                    self.arguments.reset(self.expected.poisons if self.expected else None)
                    return call(calls)
                kind = type(error)
                if kind.__name__ == "OutOfResources" and kind.__module__.startswith("triton"):
                    raise Failure(Status.INVALID, str(error)) from None
                raise
            finally:
                gc.enable()
            if "torch" in modules or "cupy" in modules:  # This is timed, so it is kept cheap.
                _synchronise()
            return returned

        return call if artifact is None else jit.with_artifact(call, artifact)


def _result(outcome: _T | Exception) -> _T:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _synchronisers() -> dict[str, Callable[[], Any]]:
    """For each kind of device that is in use, the function that waits until it is idle."""
    found = {}
    if (torch := sys.modules.get("torch")) is not None:
        for kind in ("cuda", "xpu"):
            if hasattr(torch, kind) and (backend := getattr(torch, kind)).is_initialized():
                found["hip" if getattr(torch.version, "hip", None) else kind] = backend.synchronize
        if sys.platform == "darwin" and torch.backends.mps.is_available():
            found["mps"] = torch.mps.synchronize
    if (cupy := sys.modules.get("cupy")) is not None and _has_gpu(cupy):
        found["cupy"] = cupy.cuda.runtime.deviceSynchronize
    return found


def _synchronise() -> None:
    for wait in _synchronisers().values():
        try:
            wait()
        except Exception as error:
            raise DeviceFault(shorten(f"an error: {error}", 1000)) from None


def to_numpy_within(value: Any) -> Any:
    """Replace the tensors in a value, at any depth, by NumPy arrays."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is None and cupy is None:
        return value
    if is_tensor(value) or (cupy is not None and isinstance(value, cupy.ndarray)):
        return to_numpy(value)
    if isinstance(value, dict):
        return {key: to_numpy_within(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(to_numpy_within, value))
    return value


@functools.cache
def _has_gpu(cupy: Any) -> bool:
    try:
        return bool(cupy.cuda.runtime.getDeviceCount())
    except RuntimeError:
        return False
