"""The tasks `Function`, whose cost is its time, and `Objective`, whose cost is its result."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from typing import Any, Unpack, cast

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config
from aiotune.process import triton_kernels
from aiotune.process.payload import Payload
from aiotune.space.space import Space
from aiotune.tasks.c.source import string_values
from aiotune.tasks.checked_task import CheckedTask
from aiotune.tasks.device import discovery
from aiotune.tasks.dispatched_call import DispatchedCall, Dispatcher, is_dispatched
from aiotune.tasks.fingerprint import digest, python_version, survey
from aiotune.tasks.knob_task import KnobTask, require_parameters
from aiotune.tasks.python import jit
from aiotune.tasks.python.builder import FunctionBuilder
from aiotune.tasks.python.objective_harness import ObjectiveHarness
from aiotune.tasks.task import Args, KernelOptions, KnobOptions, Plan, SpaceLike


class Function(CheckedTask):
    """Times `fn(*args, **config)`, and checks its outputs or else its return value.

    A candidate's first call is checked but never timed, so a JIT's compile time is not counted.
    Numba, Triton and `torch.compile` compile in the build workers, under `build_timeout`.
    Work that it queues on a GPU through PyTorch, Triton or CuPy is timed by device events, with a
    flushed L2 cache. `device` says which CUDA devices it is to use.
    """

    _takes_tensors = True

    def __init__(
        self,
        fn: Callable[..., Any],
        space: SpaceLike,
        *,
        args: Args = (),
        reference: Callable[..., Any] | None = None,
        device: discovery.DeviceSelector = None,
        **options: Unpack[KernelOptions],
    ) -> None:
        super().__init__(space, _name_of(fn), args, reference, **options)
        require_plain_function(fn, self.name)
        require_parameters(fn, self.name, None if callable(args) else len(args), self.space.knobs)
        self._function = fn
        self._device = discovery.require_selector(device)
        triton_kernels.make_picklable()

    def tuned(self, config: Mapping[str, Any] | Dispatcher) -> Callable[..., Any]:
        """`fn` with its knobs set to `config`, so that it takes only its arguments.

        Given a `Dispatch`, each call gets the variant for the workload that its arguments show.
        """
        if is_dispatched(self, config):
            names: list[str] = []
            with contextlib.suppress(TypeError, ValueError):  # A built-in may have no signature.
                names += inspect.signature(self._function).parameters
            return DispatchedCall(self, config, Function.tuned, names)
        return functools.partial(self._function, **self._require_valid(cast(Config, config)))

    def _how_to_add_outputs(self) -> str:
        return f"return a result, or {super()._how_to_add_outputs()},"

    def plan(self) -> Plan:
        from aiotune.tasks.python.function_harness import FunctionHarness
        from aiotune.tasks.python.tf32 import may_use_tf32

        def survey_source() -> tuple[str, list[str], bool]:
            source, reach = survey(self._function, self._inputs())
            return source, jit.jits_of(reach), may_use_tf32(reach.values)

        source, jits, uses_tf32 = self._once("source and JITs", survey_source)
        made = FunctionHarness(self._function, self._check_spec(), jits, uses_tf32)
        # A builder holds the harness's pickle, which must then be whole.
        harness = Payload.of(made, "The task") if jits else self._harness_payload(made)
        fingerprint = {"source": source, "toolchain": python_version()} | self._fingerprint()
        return self._plan_with_jits(fingerprint, harness, jits)

    def _plan_with_jits(
        self, fingerprint: dict[str, str], harness: Payload, jits: list[str]
    ) -> Plan:
        """Only a function that uses a JIT has anything to build."""
        plan = self._plan(fingerprint, harness, baseline=self._baseline)
        plan = discovery.with_cuda_devices(plan, self._device)
        needs_no_gpu = jits == [jit.TRITON]
        # A GPU in exclusive mode admits one process, which must be the run worker.
        if not jits or (not needs_no_gpu and any(device.exclusive for device in plan.devices)):
            return plan
        builder = FunctionBuilder(harness.pickled, jits, fingerprint["source"])
        return dataclasses.replace(
            plan,
            builder=Payload.of(builder, "The task"),
            by_binary=False,
            builds_without_device=needs_no_gpu,
        )

    def _functions(self) -> dict[str, object]:
        return super()._functions() | {"fn": self._function}

    def _inputs(self) -> dict[str, Sequence[object]]:
        inputs: dict[str, Sequence[object]] = {}
        if not callable(self._args):
            with contextlib.suppress(TypeError, ValueError):  # A built-in may have no signature.
                names = inspect.signature(self._function).parameters
                inputs |= zip(names, zip(self._args), strict=False)
        return inputs | knob_texts(self.space)


class Objective(KnobTask):
    """Minimises, or maximises, what `fn(**config)` returns. `fn` may be `async`.

    It is called once per config, several at a time. With `noisy=True` it is sampled like a timing
    instead: alone, and the more often the closer it is to the best. `fn` may return a dict of
    metrics, with `objective` saying how the cost follows from them. It also gets the entries of its
    workload that it names.
    """

    timed = measures_time = False

    def __init__(
        self,
        fn: Callable[..., Any],
        space: SpaceLike,
        *,
        noisy: bool = False,
        **options: Unpack[KnobOptions],
    ) -> None:
        super().__init__(space, _name_of(fn), **options)
        self._function = fn
        self.noisy = bool(noisy)
        require_parameters(self._bound_function, self.name, 0, self.space.knobs)

    @property
    def _bound_function(self) -> Callable[..., Any]:
        entries = self._entries.without(self.space.knobs)
        return entries.bind(self._function, "all if none is named")

    def plan(self) -> Plan:
        # Local, so that it is pickled by value and a worker need not import this module.
        def run_coroutine(coroutine: Coroutine[Any, Any, Any]) -> Any:
            import asyncio  # Most workers never need it.

            return asyncio.run(coroutine)

        function = self._bound_function
        harness = ObjectiveHarness(
            self._scoring, self.maximize, self.noisy, function, run_coroutine
        )
        fingerprint = {
            "source": self._digest_of("source", function, self._inputs()),
            "options": self._options_digest(self.maximize),
            "toolchain": python_version(),
            **self._scoring_fingerprint(),
        }
        return self._plan(fingerprint, self._harness_payload(harness), alone=self.noisy)

    def _functions(self) -> dict[str, object]:
        return super()._functions() | {"fn": self._function}

    def _inputs(self) -> dict[str, Sequence[object]]:
        return knob_texts(self.space)

    def _options_digest(self, maximize: bool) -> str:
        return self._once(("options", maximize), lambda: digest((maximize, self.noisy)))

    def _cost_metric(self, reported: Collection[str]) -> str:
        return next(iter(reported)) if len(reported) == 1 else "cost"


def require_plain_function(function: object, name: str) -> None:
    deferred = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if any(test(function) for test in deferred):
        raise InputError(
            f"{name} is async or a generator, so calling it does none of its work. Wrap it in a "
            "plain function that runs it to the end."
        )


def knob_texts(space: Space) -> dict[str, Sequence[object]]:
    return {name: string_values(knob) for name, knob in space.knobs.items()}


def _name_of(function: object) -> str:
    if not callable(function):
        raise InputError(f"The first argument must be the function to tune, not {function!r}.")
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))
