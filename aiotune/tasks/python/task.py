"""The tasks `Function`, whose cost is its time, and `Objective`, whose cost is its result."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping, Sequence
from typing import Any, Unpack, cast

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config
from aiotune.process import triton_kernels
from aiotune.process.payload import Payload
from aiotune.space.space import Space
from aiotune.tasks.c.source import string_values
from aiotune.tasks.checked_task import CheckedTask, MakeHarness, Reference
from aiotune.tasks.device import discovery
from aiotune.tasks.dispatched_call import DispatchedCall, Dispatcher, is_dispatched
from aiotune.tasks.fingerprint import digest, python_version, survey
from aiotune.tasks.knob_task import KnobTask, require_parameters
from aiotune.tasks.python import jit
from aiotune.tasks.python.builder import FunctionBuilder
from aiotune.tasks.python.objective_harness import ObjectiveHarness
from aiotune.tasks.python.rival_functions import (
    RivalFunction,
    RivalFunctions,
    chosen_function,
    knobs_taken,
)
from aiotune.tasks.python.torch_mode import TorchMode
from aiotune.tasks.rivals import ForEach, Rivals, RivalSpace, joint_fingerprint, read_names
from aiotune.tasks.task import Args, KernelOptions, KnobOptions, Plan, SpaceLike


class Function(CheckedTask):
    """Times `fn(*args, **config)`, and checks its outputs or else its return value.

    A candidate's first call is checked but never timed, so a JIT's compile time is not counted.
    Numba, Triton and `torch.compile` compile in the build workers, under `build_timeout`.
    Work that it queues on a GPU through PyTorch, Triton or CuPy is timed by device events, with a
    flushed L2 cache. `device` says which CUDA devices it is to use. `fn` may be a dict of rival
    implementations, each of which gets the knobs that it takes.
    """

    _takes_tensors = True
    _torch_defaults = TorchMode()

    def __init__(
        self,
        fn: ForEach[Callable[..., Any]],
        space: RivalSpace = None,
        *,
        args: Args = (),
        reference: Reference | None = None,
        device: discovery.DeviceSelector = None,
        **options: Unpack[KernelOptions],
    ) -> None:
        if space is None and not isinstance(fn, Mapping):  # Every space needs a knob.
            fn = {_name_of(fn): fn}
        if isinstance(fn, Mapping):
            functions = fn
            read_names(options.get("name") or "Function", functions)
            first, *_ = map(_name_of, functions.values())

            def reads(name: str, knobs: Collection[str]) -> Collection[str]:
                return knobs_taken(functions[name], knobs)

            rivals = Rivals(options.get("name") or first, functions, space, reads, options)
            super().__init__(rivals, first, args, reference, **options)
            rivals.attributes = {name: {"_function": own} for name, own in functions.items()}
            fn = self._rival_functions(rivals, functions)
        else:
            super().__init__(space, _name_of(fn), args, reference, **options)
            self._require_callable(fn, self.name, self.space.knobs)
        self._function: Callable[..., Any] = fn
        self._device = discovery.require_selector(device)
        self._torch_defaults = TorchMode.current().defaults  # It is planned in another thread.
        triton_kernels.make_picklable()

    def _require_callable(self, fn: Callable[..., Any], what: str, knobs: Iterable[str]) -> None:
        require_plain_function(fn, what)
        require_parameters(fn, what, None if callable(self._args) else len(self._args), knobs)

    def _rival_functions(
        self, rivals: Rivals, functions: Mapping[str, Callable[..., Any]]
    ) -> RivalFunctions:
        found = {}
        for name, function in functions.items():
            own = [knob for knob, owners in rivals.owners.items() if name in owners]
            taken = knobs_taken(function, own)
            self._require_callable(function, f"{self.name}: {name}", taken)
            optional = [knob for knob in taken if knob in rivals.chosen_by_user and not taken[knob]]
            found[name] = RivalFunction(function, [*taken], optional)
        used = {knob for rival in found.values() for knob in rival.knobs} | rivals.read_elsewhere
        for knob in (knob for knob in rivals.owners if knob not in used):
            raise InputError(
                f"{self.name}: the knob {knob!r} is no parameter of "
                f"{' or '.join(rivals.owners[knob])}."
            )
        return RivalFunctions(found)

    def tuned(self, config: Mapping[str, Any] | Dispatcher) -> Callable[..., Any]:
        """`fn` with its knobs set to `config`, so that it takes only its arguments.

        Given a `Dispatch`, each call gets the variant for the workload that its arguments show.
        """
        if is_dispatched(self, config):
            names: list[str] = []
            with contextlib.suppress(TypeError, ValueError):  # A built-in may have no signature.
                first = next(iter(self._implementations().values()))
                names += inspect.signature(first._function).parameters
            return DispatchedCall(self, config, Function.tuned, names)
        function, knobs = chosen_function(self._function, self._require_valid(cast(Config, config)))
        return functools.partial(function, **knobs)

    def _how_to_add_outputs(self) -> str:
        return f"return a result, or {super()._how_to_add_outputs()},"

    def _make_plan(self) -> Plan:
        built_from, jits, _ = self._code
        made = self._make_harness()
        # A builder holds the harness's pickle, which must then be whole.
        harness = Payload.of(made, "The task") if jits else self._harness_payload(made)
        fingerprint = self._fingerprint(built_from | {"toolchain": python_version()})
        if not (mode := self._torch_mode).is_usual:
            kind = mode.device.partition(":")[0]
            fingerprint["torch"] = digest((kind, mode.dtype, mode.allows_tf32))
        return self._plan_with_jits(fingerprint, harness, jits, self._is_for_gpu(jits))

    @property
    def _torch_mode(self) -> TorchMode:
        """PyTorch's defaults bear only on a task that uses it."""
        from aiotune.tasks.python.gpu_use import uses_torch

        if self._torch_defaults.is_usual:
            return self._torch_defaults
        is_used = uses_torch(self._args, [self._function, self._reference])
        return self._torch_defaults if is_used else TorchMode()

    @property
    def _code(self) -> tuple[dict[str, str], list[str], bool]:
        """The digests of its code, the JITs that this uses, and whether it may round to TF32."""
        from aiotune.tasks.python.tf32 import may_use_tf32

        def survey_all() -> tuple[dict[str, str], list[str], bool]:
            tasks = self._implementations()
            found = {name: survey(task._function, task._inputs()) for name, task in tasks.items()}
            parts = {name: {"source": source} for name, (source, _) in found.items()}
            reaches = [reach for _, reach in found.values()]
            jits = [*dict.fromkeys(name for reach in reaches for name in jit.jits_of(reach))]
            uses_tf32 = any(may_use_tf32(reach.values) for reach in reaches)
            return joint_fingerprint(parts) if self._rivals else parts[None], jits, uses_tf32

        return self._once("source and JITs", survey_all)

    def _harness_maker(self, *, for_case: bool = False) -> MakeHarness:
        from aiotune.tasks.python.function_harness import FunctionHarness

        _, jits, uses_tf32 = self._code
        return functools.partial(
            FunctionHarness,
            self._function,
            jits=jits,
            uses_tf32=uses_tf32,
            by_events=self._is_for_gpu(jits),
            torch_mode=self._torch_mode,
        )

    def _is_for_gpu(self, jits: Collection[str]) -> bool:
        from aiotune.tasks.python.gpu_use import may_be_on_gpu

        if self._device is not None or jit.TRITON in jits or self._torch_mode.is_on_gpu:
            return True
        if not callable(args := self._args):
            return may_be_on_gpu(args)
        return self._once(("on a GPU", id(args)), lambda: may_be_on_gpu(args))

    def _build_parts(self) -> tuple[None, dict[str, str]]:
        return None, self._code[0]  # A JIT can compile in the run worker.

    def _plan_with_jits(
        self, fingerprint: dict[str, str], harness: Payload, jits: list[str], by_events: bool
    ) -> Plan:
        """Only a function that uses a JIT has anything to build."""
        if by_events:  # The records of version 0.1 hold wall times, and have no such part.
            fingerprint = fingerprint | {"timer": "device events"}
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
    workload that it names. If `fn` is a generator, it yields its cost so far, and is closed once it
    cannot win.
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
