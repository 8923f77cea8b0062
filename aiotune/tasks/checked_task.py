"""`CheckedTask`, the base class of tasks whose outputs are compared with expected ones."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Unpack

from aiotune.core.advice import advice, marking_outputs
from aiotune.core.errors import InputError, require_amount
from aiotune.core.jsonvalue import Config, canonical
from aiotune.measure.arg_roles import is_out, without_tensor
from aiotune.space.entries import Rest, WithEntries
from aiotune.tasks.fingerprint import digest
from aiotune.tasks.knob_task import KnobTask, entry_texts, require_parameters
from aiotune.tasks.task import Args, KernelOptions, SpaceLike
from aiotune.tasks.workloads import (
    ByWorkload,
)

if TYPE_CHECKING:
    from aiotune.measure.kernel_harness import CheckSpec


class CheckedTask(KnobTask):
    """A kernel or a `Function`: a task with `args`, a `reference` and tolerances."""

    _takes_tensors = False
    _args_by_workload: ByWorkload | None = None
    _reference_by_workload: ByWorkload | None = None

    def __init__(
        self,
        space: SpaceLike,
        default_name: str,
        args: Args,
        reference: Callable[..., Any] | None,
        **options: Unpack[KernelOptions],
    ) -> None:
        self._rtol, self._atol = options.pop("rtol", None), options.pop("atol", None)
        self._meter = options.pop("energy_meter", None)
        super().__init__(space, default_name, **options)  # type: ignore[misc]
        self._scoring.require_names(["time", "memory", "energy", *self.space.knobs])
        objective = self._scoring.objective
        self.timed = objective is None or objective.label == "time"
        if self.maximize and self.timed:
            raise InputError(f"{self.name}: maximize needs an objective= that is not the time.")
        if self._meter is not None:
            require_parameters(self._meter, f"{self.name}: energy_meter", 0)
        for word, tolerance in (("rtol", self._rtol), ("atol", self._atol)):
            if tolerance is not None:
                require_amount(f"{self.name}: {word}", tolerance, zero=True)
        if isinstance(args, ByWorkload):
            self._args_by_workload, args = args, args(dict(self._entries.values))
        if isinstance(reference, ByWorkload):
            self._reference_by_workload = reference
            reference = reference(dict(self._entries.values))
        inputs = None
        if callable(args):
            what = f"{self.name}: args, a function of a NumPy generator,"
            require_parameters(self._entries.bind(args, "all"), what, 1)
        elif isinstance(args, tuple | list):
            args = tuple(args)
            inputs = sum(not is_out(arg) for arg in args)
        else:
            raise InputError(
                f"{self.name}: args must be a tuple, or a function that makes one, not "
                f"{type(args).__name__}. For one argument, write args=(x,)."
            )
        if reference is not None:
            if not callable(reference):
                raise InputError(
                    f"{self.name}: reference must be a function that returns the expected result, "
                    f"not {type(reference).__name__}."
                )
            what = f"{self.name}: reference, given all but out(),"
            require_parameters(self._entries.bind(reference), what, inputs)
        self._args = args
        self._reference = reference

    def _bind(self) -> None:
        super()._bind()
        if self._args_by_workload is not None:
            self._args = self._args_by_workload(self.workload)
        if self._reference_by_workload is not None:
            self._reference = self._reference_by_workload(self.workload)

    def _functions(self) -> dict[str, object]:
        given = {"args": self._args, "reference": self._reference, "energy_meter": self._meter}
        return super()._functions() | {key: part for key, part in given.items() if callable(part)}

    def _rest_of(self, label: str) -> Rest | None:
        return None if label == "fn" else super()._rest_of(label)  # It gets only its `args`.

    @property
    def _bound_args(self) -> Args:
        """`args`, as a tuple or as a function of a generator alone."""
        return self._entries.bind(self._args, "all") if callable(self._args) else self._args

    @property
    def _baseline(self) -> Config | None:
        return self.default if self._reference is None else None

    def how_to_check(self) -> str:
        if self.default is not None:  # Then there was nothing to compare.
            return self._how_to_add_outputs()
        if self._given_default is not None:
            return f"{self.how_to_give_answer()} or a default that is valid for every workload"
        default = advice("default=", "default=", "each parameter a Default", origin=self._origin)
        return f"{self.how_to_give_answer()} or {default}"

    def _how_to_add_outputs(self) -> str:
        return f"mark an argument {marking_outputs(self._origin)}"

    def _check_spec(self) -> "CheckSpec":
        from aiotune.measure.check import Tolerance
        from aiotune.measure.kernel_harness import CheckSpec

        tolerance = Tolerance(self._rtol, self._atol)
        scoring = self._scoring, self._meter, self.maximize, self._origin
        args = self._bound_args
        if not self._takes_tensors and not callable(args):  # Its workers need not load PyTorch.
            args = tuple(map(without_tensor, args))
        reference = self._reference and self._entries.bind(self._reference)
        return CheckSpec(args, reference, tolerance, *scoring)

    @property
    def _has_answer(self) -> bool:
        return self._reference is not None

    def _scoring_extras(self, maximize: bool) -> tuple[Any, ...]:
        return maximize, self._meter

    def _fingerprint(self) -> dict[str, str]:
        check = self._reference, self._baseline, self._rtol, self._atol
        reference = self._reference and self._entries.bind(self._reference)
        # With `workload=`, the digest must stay as it was before a reference could name entries.
        named = isinstance(reference, WithEntries) and self._entries.overrides
        texts = entry_texts(self.workload) if named else {}
        key = "check", id(self._reference), canonical([self._baseline, texts])
        return {
            "arguments": self._digest_of("arguments", self._bound_args, {}),
            "check": self._once(key, lambda: digest(check, texts)),
            **self._scoring_fingerprint(),
        }
