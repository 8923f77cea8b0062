"""The base class of kernels and `Function`: tasks with `args`, a `reference` and tolerances."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from aiotune.core.errors import InputError, require_amount
from aiotune.core.jsonvalue import Config
from aiotune.measure.arg_roles import Out
from aiotune.tasks.fingerprint import digest
from aiotune.tasks.task import KnobOptions, KnobTask, SpaceLike, TaskOptions, require_parameters

if TYPE_CHECKING:
    from numpy.random import Generator

    from aiotune.measure.kernel_harness import CheckSpec

Args = Sequence[Any] | Callable[["Generator"], Sequence[Any]]

_BUILT_IN_METRICS = ("time", "memory", "energy")


class CheckOptions(TaskOptions, total=False):
    rtol: float | None
    atol: float | None


class KernelOptions(CheckOptions, KnobOptions, total=False):
    energy_meter: Callable[[], float] | None


class CheckedTask(KnobTask):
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
        self._scoring.require_names([*_BUILT_IN_METRICS, *self.space.knobs])
        objective = self._scoring.objective
        self.timed = objective is None or objective.label == "time"
        if self.maximize and self.timed:
            raise InputError(f"{self.name}: maximize needs an objective= that is not the time.")
        if self._meter is not None:
            require_parameters(self._meter, f"{self.name}: energy_meter", 0)
        for word, tolerance in (("rtol", self._rtol), ("atol", self._atol)):
            if tolerance is not None:
                require_amount(f"{self.name}: {word}", tolerance, zero=True)
        inputs = None
        if callable(args):
            require_parameters(args, f"{self.name}: args, a function of a NumPy generator,", 1)
        elif isinstance(args, tuple | list):
            args = tuple(args)
            inputs = sum(not isinstance(arg, Out) for arg in args)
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
            require_parameters(reference, f"{self.name}: reference, given all but out(),", inputs)
        self._args = args
        self._reference = reference

    @property
    def _baseline(self) -> Config | None:
        return self.default if self._reference is None else None

    def _check_spec(self) -> "CheckSpec":
        from aiotune.measure.check import Tolerance
        from aiotune.measure.kernel_harness import CheckSpec

        tolerance = Tolerance(self._rtol, self._atol)
        return CheckSpec(self._args, self._reference, tolerance, self._scoring, self._meter)

    def _fingerprint(self) -> dict[str, str]:
        return {
            "arguments": digest(self._args),
            "check": digest((self._reference, self._baseline, self._rtol, self._atol)),
            **self._scoring_fingerprint(self.maximize, self._meter),
        }
