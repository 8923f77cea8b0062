"""The base classes of tasks, and the `Plan` that a task hands to a runner.

A task lives in the host. Its plan holds a pickled builder, if its candidates are compiled, for the
build workers, and a pickled harness for the run workers.
"""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from aiotune.core.advice import ORIGIN, Origin, advice, marking_outputs
from aiotune.core.errors import InputError, did_you_mean, require_amount
from aiotune.core.jsonvalue import Config, canonical, show, to_json
from aiotune.core.trial import Trial
from aiotune.measure.arg_roles import is_out, without_tensor
from aiotune.measure.scoring import Scoring
from aiotune.process.payload import Payload
from aiotune.search.knob_space import KnobSpace
from aiotune.search.protocols import SearchSpace
from aiotune.space.expression import FormulaLike
from aiotune.space.space import Space, as_space, require_config, require_satisfiable
from aiotune.tasks.dependencies.collector import Dependencies
from aiotune.tasks.device.device import Device
from aiotune.tasks.fingerprint import dependencies_of, digest

if TYPE_CHECKING:
    from numpy.random import Generator

    from aiotune.measure.kernel_harness import CheckSpec

Args = Sequence[Any] | Callable[["Generator"], Sequence[Any]]
SpaceLike = Space | Mapping[str, Iterable[Any]]

_SATISFIABILITY_SECONDS = 1.0  # How long the solver may try to show that no config is valid.


class TaskOptions(TypedDict, total=False):
    name: str | None
    workload: Mapping[str, Any] | None
    weight: float
    default: Mapping[str, Any] | None
    flops: float | None


class KnobOptions(TaskOptions, total=False):
    objective: FormulaLike | None
    limits: FormulaLike | Iterable[FormulaLike] | None
    metrics: Mapping[str, FormulaLike] | Sequence[str] | None
    maximize: bool
    features: Callable[[Config], Any] | None


class CheckOptions(TaskOptions, total=False):
    rtol: float | None
    atol: float | None


class KernelOptions(CheckOptions, KnobOptions, total=False):
    energy_meter: Callable[[], float] | None


@dataclass(frozen=True, eq=False)
class Plan:
    """A task fixed at the start of a run, in the parts that go to each kind of worker."""

    name: str
    fingerprint: Mapping[str, str]
    """Digests of all that a result depends on. A record is reused only if every one matches."""
    harness: Payload
    builder: Payload | None = None
    shell_build: bool = False
    """Whether the builder can give a shell command that repeats a build."""
    default: Config | None = None
    baseline: Config | None = None
    """The config whose outputs are taken as right, if there is no reference."""
    alone: bool = True
    """Whether a measurement needs the CPU to itself."""
    device: str | None = None
    """The model name of the device that it is timed on, if that is not the runner's CPU."""
    devices: tuple[Device, ...] = ()
    """This machine's devices of that model that it may use."""
    reserves: bool = False
    """Whether its harness must `reserve` a shared device before each step."""
    by_binary: bool = True
    """Whether configs that build to the same binary can share one measurement."""
    recorded: Mapping[str, Trial] | None = None
    """For a replay, every config's trial."""
    origin: Origin = "python"
    """What the task was written in, so that advice can use its terms."""
    notes: tuple[str, ...] = ()
    """Things the user should know before tuning starts."""


class Task(ABC):
    """Something to tune: a kernel, a function, a program, or a kernel of a model."""

    maximize = False
    timed = True
    """Whether a cost is seconds per call."""
    measures_time = True
    """Whether its calls are timed, either as its cost or as one of its metrics."""
    noisy = True
    """Whether a config's cost varies, so that its finalists are raced."""
    default: Config | None = None
    keywords: tuple[str, ...] = ()
    """The options that only this kind of task takes, to suggest for a misspelt one."""
    _origin: Origin = "python"

    def __init__(self, default_name: str, **options: Unpack[TaskOptions]) -> None:
        if unknown := options.keys() - TaskOptions.__annotations__:
            word, kind = min(unknown), type(self)
            known = [*KnobOptions.__annotations__, "rtol", "atol", *self.keywords]
            hint = did_you_mean(word, [*known, *inspect.signature(kind).parameters])
            raise TypeError(f"{kind.__name__} has no argument {word!r}.{hint}")
        if ORIGIN.get() in ("toml", "t1"):  # Otherwise it gets no attribute, as those are hashed.
            self._origin = ORIGIN.get()
        name, workload = options.get("name"), options.get("workload")
        self.name = default_name if name is None else name
        if not isinstance(self.name, str) or not self.name.strip():
            raise InputError(f"name must be a string that is not empty, not {name!r}.")
        self.family = default_name
        """Tasks of one family can be expected to reach about the same FLOP/s."""
        if not isinstance(workload, Mapping | None):
            raise InputError(f"{self.name}: workload must be a dict, not {workload!r}.")
        self.workload: dict[str, Any] = to_json(workload or {}, f"{self.name}: workload")
        require_amount(f"{self.name}: weight", weight := options.get("weight", 1.0))
        self.weight = float(weight)
        if (flops := options.get("flops")) is not None:
            require_amount(f"{self.name}: flops", flops, zero=True)
        self.flops = float(flops) if flops else None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    @abstractmethod
    def plan(self) -> Plan:
        """Read files, find tools and pickle. It blocks, so the engine calls it in a thread."""

    @abstractmethod
    def search_space(self) -> Callable[[], SearchSpace]:
        """Return a factory, which the search worker calls to make the space. It blocks."""

    def files(self) -> list[Path]:
        """The user's files that it reads, which a cluster's workers get copies of. It blocks."""
        return []

    def dependencies(self) -> list[Dependencies]:
        """What its Python code imports and reads, which a cluster's workers get too. It blocks."""
        return []

    @property
    def config_count(self) -> int | None:
        """How many configs there are, if that is known without a search."""
        return None

    def space_digest(self) -> str:
        return ""

    def admits(self, config: Config) -> bool:
        """Whether a recorded config is still one of this task's."""
        return True

    def how_to_check(self) -> str:
        """What the user can do, if its outputs were not checked."""
        return self.how_to_give_answer()

    def how_to_give_answer(self) -> str:
        """How the user can say what the right outputs are, without relying on the default."""
        keyword = advice("reference=", "reference=", "ReferenceArguments", origin=self._origin)
        return f"give {keyword}"


class KnobTask(Task):
    """A task whose space the user wrote."""

    def __init__(self, space: SpaceLike, default_name: str, **options: Unpack[KnobOptions]) -> None:
        objective, limits = options.pop("objective", None), options.pop("limits", None)
        metrics, self._features = options.pop("metrics", None), options.pop("features", None)
        self.maximize = bool(options.pop("maximize", False))
        super().__init__(default_name, **options)  # type: ignore[misc]
        self.space = as_space(space)
        self._scoring = Scoring.parse(objective, limits, metrics, self.space.knobs)
        if self._features is not None and not callable(self._features):
            raise InputError(f"{self.name}: features must be a function of a config.")
        if (default := options.get("default")) is not None:
            self.default = require_config(self.space, default, f"{self.name}: default")

    def search_space(self) -> Callable[[], SearchSpace]:
        if self.default is None or self.default not in self.space:
            require_satisfiable(self.space, _SATISFIABILITY_SECONDS)
        return functools.partial(KnobSpace, self.space, self._features)

    @property
    def config_count(self) -> int | None:
        return None if self.space.constraints else self.space.size

    def dependencies(self) -> list[Dependencies]:
        return [dependencies_of(self, self._inputs())]

    def _inputs(self) -> dict[str, Sequence[object]]:
        """What its function's parameters may be given, since that may name a file or a module."""
        return {}

    def space_digest(self) -> str:
        return digest((self.space.knobs, [rule.test for rule in self.space.constraints]))

    def admits(self, config: Config) -> bool:
        return config in self.space or canonical(config) == canonical(self.default)

    def _require_valid(self, given: Mapping[str, Any]) -> Config:
        config = require_config(self.space, given, f"{self.name}: the config")
        if not self.admits(config):
            raise InputError(f"{self.name}: {show(config)} is not in its space.")
        return config

    def _plan_with_builder(
        self, fingerprint: Mapping[str, str], harness: object, builder: object, **fields: Any
    ) -> Plan:
        payloads = Payload.of(harness, "The task"), Payload.of(builder, "The task")
        fields |= {"default": self.default, "by_binary": not self._scoring, "origin": self._origin}
        return Plan(self.name, fingerprint, *payloads, **fields)

    def _scoring_fingerprint(self, *more: Any) -> dict[str, str]:
        scoring = self._scoring
        sources = [formula.source for formula in scoring.formulas]
        parts = list(scoring.derived), len(scoring.limits), sources, more
        return {"metrics": digest(parts)} if scoring else {}


class CheckedTask(KnobTask):
    """A kernel or a `Function`: a task with `args`, a `reference` and tolerances."""

    _takes_tensors = False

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
        inputs = None
        if callable(args):
            require_parameters(args, f"{self.name}: args, a function of a NumPy generator,", 1)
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
            require_parameters(reference, f"{self.name}: reference, given all but out(),", inputs)
        self._args = args
        self._reference = reference

    @property
    def _baseline(self) -> Config | None:
        return self.default if self._reference is None else None

    def how_to_check(self) -> str:
        if self.default is not None:  # Then there was nothing to compare.
            return self._how_to_add_outputs()
        default = advice("default=", "default=", "each parameter a Default", origin=self._origin)
        return f"{self.how_to_give_answer()} or {default}"

    def _how_to_add_outputs(self) -> str:
        return f"mark an argument {marking_outputs(self._origin)}"

    def _check_spec(self) -> "CheckSpec":
        from aiotune.measure.check import Tolerance
        from aiotune.measure.kernel_harness import CheckSpec

        tolerance = Tolerance(self._rtol, self._atol)
        scoring = self._scoring, self._meter, self.maximize, self._origin
        args = self._args
        if not self._takes_tensors and not callable(args):  # Its workers need not load PyTorch.
            args = tuple(map(without_tensor, args))
        return CheckSpec(args, self._reference, tolerance, *scoring)

    def _fingerprint(self) -> dict[str, str]:
        return {
            "arguments": digest(self._args),
            "check": digest((self._reference, self._baseline, self._rtol, self._atol)),
            **self._scoring_fingerprint(self.maximize, self._meter),
        }


def require_parameters(
    function: Callable[..., Any], what: str, positional: int | None, knobs: Iterable[str] = ()
) -> None:
    """Refuse a function that cannot take so many arguments (None: unknown) and these knobs."""
    try:
        # A decorator may supply arguments itself, so only the outermost signature counts.
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return
    keywords = dict.fromkeys(knobs)
    try:
        signature.bind_partial(**keywords)
        if positional is not None:
            signature.bind(*[None] * positional, **keywords)
    except TypeError as error:
        parts = [f"{positional} argument(s)"] if positional else []
        parts += [f"the knobs {', '.join(keywords)}"] if keywords else []
        raise InputError(
            f"{what} is called with {' and '.join(parts) or 'no arguments'}, but its parameters "
            f"are ({', '.join(signature.parameters)}): {error}."
        ) from None
