"""Checks and times a Python function, which may work on a GPU through PyTorch, Triton or CuPy."""

import contextlib
import dataclasses
import enum
import functools
import gc
import os
import sys
import tempfile
from collections.abc import Callable, Collection, Sequence
from itertools import islice, repeat
from typing import Any, TypeVar

import numpy as np

from aiotune.core.errors import InputError, InvalidConfig
from aiotune.core.jsonvalue import Config
from aiotune.core.peak_speed import cores_if_alone
from aiotune.core.timing import Timing
from aiotune.core.trial import Failure, Status
from aiotune.measure.arg_roles import InOut, Out, is_tensor
from aiotune.measure.arguments import Arguments, changed_input
from aiotune.measure.buffers import Buffer, extent, is_buffer, overlap
from aiotune.measure.check import ReferenceOutputs, flatten
from aiotune.measure.dtypes import to_numpy
from aiotune.measure.harness import Corrupted, Measurement, failure_of
from aiotune.measure.kernel_harness import Candidate, CheckSpec, KernelHarness
from aiotune.measure.probes import Prober
from aiotune.measure.snapshot import Snapshot
from aiotune.process import float_mode, triton_kernels
from aiotune.process.cleanup_code import grace_for
from aiotune.tasks.device.device import DEVICE_VARIABLE
from aiotune.tasks.python import gpu_timer, jit, named_gpu
from aiotune.tasks.python.leftovers import Leftovers, poisoned_allocations
from aiotune.tasks.python.rival_functions import chosen_function, own_functions
from aiotune.tasks.python.tf32 import Tf32Tolerance
from aiotune.tasks.python.torch_mode import TorchMode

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
        self,
        function: Callable[..., Any],
        spec: CheckSpec,
        jits: Collection[str] = (),
        uses_tf32: bool = False,
        by_events: bool = False,
        torch_mode: TorchMode | None = None,
    ) -> None:
        """`by_events` says whether the task's fingerprint allows timing by device events."""
        self._torch_mode = torch_mode or TorchMode()
        if uses_tf32 or (by_events and self._torch_mode.allows_tf32):
            spec = dataclasses.replace(spec, tolerance=Tf32Tolerance(**vars(spec.tolerance)))
        super().__init__(spec)
        self.function, self._jits, self._by_events = function, jits, by_events
        self._returned_extents: list[tuple[int, int]] = []
        self._changed_by_reference: set[str] = set()
        self._is_form_chosen = self._gives_arrays = False
        """Whether `inout` tensors are given as such, or as the arrays that version 0.1 gave."""
        self._right_on_tensors: Candidate | None = None
        self._triton_target: list[Any] | None = None
        self._is_queueing = False
        """Whether calls are being timed by device events, and so must not wait for the GPU."""

    def open(self) -> Any:
        """With a JIT, returns the settings that a builder needs to fill this worker's caches."""
        jit.prepare(self._jits)
        if jit.TRITON in self._jits:
            jit.provide_triton_allocator()
        with self._torch_mode.defaults.entered():
            super().open()
        if jit.TRITON in self._jits:
            self._triton_target = named_gpu.current_target()
        if not self._jits:
            return None
        uses_inductor = jit.INDUCTOR in self._jits
        return {
            "temporary": tempfile.gettempdir(),
            "variables": {name: os.environ[name] for name in _JIT_VARIABLES if name in os.environ},
            "torch_threads": sys.modules["torch"].get_num_threads() if uses_inductor else None,
            "has_device": DEVICE_VARIABLE in os.environ,
            "triton_target": self._triton_target,
        }

    def make_arguments(self, seed: int) -> Sequence[Any]:
        with self._torch_mode.defaults.entered():
            given = super().make_arguments(seed)
        triton_kernels.make_picklable()  # A kernel may be among them, and they are copied.
        return given

    def open_for_builds(self, torch_threads: int | None) -> None:
        """Make only the arguments, as nothing is checked."""
        if torch_threads is not None:
            sys.modules["torch"].set_num_threads(torch_threads)
        with self._torch_mode.defaults.entered():
            self.arguments = Arguments(self.make_arguments(0), row_major=False)

    def unguarded_caller(self, stand_in: str) -> Callable[[Config], object]:
        """Makes the arguments, and returns what calls the function on them with a config.

        No array is read or copied, so tensors need hold no data. Containers are new for each call.
        If PyTorch's default device is a GPU, `stand_in` takes its place.
        """
        if self._torch_mode.is_on_gpu:
            self._torch_mode = dataclasses.replace(self._torch_mode, device=stand_in)
        given = Snapshot([*self.make_arguments(0)], _is_array_or_mark)
        with self._torch_mode.defaults.entered():
            unmarked = {id(leaf): _unmarked(leaf) for leaf in given.leaves}

        def call(config: Config) -> object:
            return self._in_context(self.function, config)(*given.copy(unmarked), **config)

        return call

    @property
    def note(self) -> str | None:
        notes = []
        if self._has_tf32_tolerance():
            who, how = "tl.dot", 'call it with input_precision="ieee"'
            if self._torch_mode.allows_tf32:
                who, how = "PyTorch", "do not allow TF32"
            notes.append(
                f"{who} may round float32 to TF32, so results are checked to float16's precision. "
                f"For more, give rtol=, or {how}."
            )
        if DEVICE_VARIABLE not in os.environ and gpu_timer.uses_cuda():
            timing = "" if self._event_timer() else " it is timed by device events,"
            notes.append(
                f'it uses a GPU. With device="cuda"{timing} its records name that GPU, and no '
                "other run uses it during a timing."
            )
        return " Also, ".join(notes) or None

    def _has_tf32_tolerance(self) -> bool:
        """Whether TF32 widens the check against a reference, which the user may take for exact."""
        tolerance, expected = self.tolerance, self._check_spec.reference and self.expected
        if not expected or not isinstance(tolerance, Tf32Tolerance) or tolerance.rtol is not None:
            return False
        return any(tolerance.is_wider_for(array.dtype) for array in expected.values)

    @functools.cached_property
    def grace_seconds(self) -> int:
        own = self._users_function
        return grace_for(own if isinstance(own, list) else [own])

    @property
    def _users_function(self) -> object:
        """A list, if there are rivals."""
        return own_functions(self.function)

    @functools.cached_property
    def cpu_cores(self) -> int | None:
        return cores_if_alone()

    @functools.cached_property
    def _leftovers(self) -> Leftovers:
        return Leftovers(self.arguments)

    def to_host(self, returned: Any) -> Any:
        parts = [*islice(flatten(returned), _MAX_WATCHED)]
        arrays = [*filter(is_buffer, parts)]
        self._leftovers.note(arrays, [*filter(gpu_timer.is_cupy_array, parts)])
        self._returned_extents = [*map(extent, arrays)]
        return to_numpy_within(returned)

    def clock(self, candidate: Candidate, calls: int) -> tuple[float, Any]:
        self._select_gpu()
        if "torch" in sys.modules:
            gpu_timer.synchronise()  # Tensors may still be being restored.
        float_mode.reset()  # The reference may have changed it.
        timed = super().clock(candidate, calls)
        float_mode.reset()  # With flush-to-zero, a check would take small numbers for equal.
        return timed

    def flushes(self, timing: Timing) -> bool:
        return timing.flush_cache or self._event_timer() is not None

    def time_calls(self, candidate: Candidate, flush_cache: bool, calls: int) -> float:
        if not flush_cache or (timer := self._event_timer()) is None:
            return super().time_calls(candidate, flush_cache, calls)
        self._is_queueing = True
        try:
            return timer.time(calls, self.arguments.refresh, functools.partial(candidate, 1))
        finally:
            self._is_queueing = False
            float_mode.reset()

    def _event_timer(self) -> gpu_timer.EventTimer | None:
        """A library that uses a GPU is not enough, since the worker may serve other tasks too."""
        if not self._by_events or not gpu_timer.has_events():
            return None
        has_gpu = DEVICE_VARIABLE in os.environ or self._triton_target is not None
        self._select_gpu()
        return gpu_timer.event_timer() if has_gpu or self._gpu_argument is not None else None

    def _select_gpu(self) -> None:
        """The arguments may be on any GPU, and another task may have selected its own since."""
        if self._gpu_argument is not None:
            gpu_timer.make_current(self._gpu_argument)

    @functools.cached_property
    def _gpu_argument(self) -> Any:
        return gpu_timer.first_on_gpu(self.arguments.values)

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
        except InvalidConfig as refusal:
            return _Grade.REFUSED, refusal
        except Exception as error:
            if isinstance(failure := failure_of(error), Corrupted):
                raise failure from None
            return _Grade.WRONG if isinstance(error, Failure) else _Grade.RAISED, error
        return _Grade.RIGHT if self.arguments.has_changed_inouts() else _Grade.IDLE, result

    def _give_arrays(self, as_arrays: bool) -> None:
        self._gives_arrays = as_arrays
        self.arguments.give_arrays(as_arrays)

    def _call_reference(self, reference: Callable[..., Any]) -> Any:
        call = functools.partial(super()._call_reference, self._torch_mode.applied_to(reference))
        try:
            return call()
        except InputError as error:
            if self.arguments.let_tensors_grow(error):
                return self._call_reference(reference)
            if self.arguments.has_two_forms:  # It need not take the form that candidates do.
                self.arguments.give_arrays(not self._gives_arrays)
                try:
                    with contextlib.suppress(InputError):
                        return call()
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
        function, config = chosen_function(self.function, config)
        values, modules = self.arguments.values, sys.modules
        self._select_gpu()

        def call(calls: int) -> Any:
            gc.disable()  # A collection would be charged to whichever candidate it lands on.
            try:
                for _ in repeat(None, calls - 1):
                    function(*values, **config)
                returned = function(*values, **config)
            except Exception as error:
                gpu_timer.synchronise()  # If the device has faulted, that is the real cause.
                if self.arguments.let_tensors_grow(error):
                    self.arguments.reset(self.expected.poisons if self.expected else None)
                    return call(calls)
                if cause := triton_kernels.refusal(error):
                    raise InvalidConfig(cause) from None
                raise
            finally:
                gc.enable()
            # This is timed, so it is kept cheap.
            if ("torch" in modules or "cupy" in modules) and not self._is_queueing:
                gpu_timer.synchronise()
            return returned

        candidate = self._in_context(call, config)
        return candidate if artifact is None else jit.with_artifact(candidate, artifact)

    def _in_context(self, call: Callable[..., Any], config: Config) -> Callable[..., Any]:
        """`call`, with whatever must be in place while the function runs with this config."""
        return self._torch_mode.applied_to(call)


def _is_array_or_mark(value: Any) -> bool:
    return isinstance(value, Out | InOut) or hasattr(type(value), "__dlpack__")


def _unmarked(leaf: Any) -> Any:
    if isinstance(leaf, Out):
        library = np if isinstance(leaf.dtype, np.dtype) else sys.modules["torch"]
        return library.empty(leaf.shape, dtype=leaf.dtype)
    return leaf.array if isinstance(leaf, InOut) else leaf


def _result(outcome: _T | Exception) -> _T:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def to_numpy_within(value: Any) -> Any:
    """Replace the tensors in a value, at any depth, by NumPy arrays."""
    if "torch" not in sys.modules and "cupy" not in sys.modules:
        return value
    if is_tensor(value) or gpu_timer.is_cupy_array(value):
        return to_numpy(value)
    if isinstance(value, dict):
        return {key: to_numpy_within(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(to_numpy_within, value))
    return value
