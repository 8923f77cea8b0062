"""The base classes of tasks, and the `Plan` that a task hands to a runner.

A task lives in the host. Its plan holds a pickled builder, if its candidates are compiled, for the
build workers, and a pickled harness for the run workers.
"""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack

from aiotune.core.advice import ORIGIN, Origin, advice, marking_outputs
from aiotune.core.errors import InputError, did_you_mean, require_amount
from aiotune.core.jsonvalue import Config, canonical, show, to_json
from aiotune.core.trial import Trial
from aiotune.measure.arg_roles import is_out, without_tensor
from aiotune.measure.scoring import OUTPUT, Scoring
from aiotune.process.payload import Payload, SharedParts
from aiotune.search.knob_space import KnobSpace
from aiotune.search.protocols import SearchSpace
from aiotune.space.entries import Entries, Rest, WithEntries
from aiotune.space.expression import FormulaLike
from aiotune.space.space import (
    Space,
    as_space,
    bind_space,
    named_entries,
    require_config,
    require_satisfiable,
)
from aiotune.tasks.dependencies.collector import Dependencies
from aiotune.tasks.device.device import Device
from aiotune.tasks.fingerprint import dependencies_of, digest
from aiotune.tasks.workloads import (
    Amount,
    AmountLike,
    ByWorkload,
    PlanCache,
    Workload,
    evaluate,
    key_of,
    members,
    parent_of,
    read_workloads,
    require_alike,
)

if TYPE_CHECKING:
    from aiotune.measure.kernel_harness import CheckSpec

Args = Sequence[Any] | Callable[..., Sequence[Any]]
SpaceLike = Space | Mapping[str, Iterable[Any]]
_Value = TypeVar("_Value")

_SATISFIABILITY_SECONDS = 1.0  # How long the solver may try to show that no config is valid.
_RESTS: dict[str, Rest] = {
    "fn": "all if none is named",
    "args": "all",
    "reference": "nothing",
    "expect": "nothing",
}


class TaskOptions(TypedDict, total=False):
    name: str | None
    workload: Mapping[str, Any] | None
    workloads: Iterable[Mapping[str, Any]] | None
    weight: AmountLike
    default: Mapping[str, Any] | Callable[..., Mapping[str, Any] | None] | None
    flops: AmountLike | None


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
    workload: Mapping[str, Any] = field(default_factory=dict)
    build_key: str | None = None
    """Equal for plans whose builders give the same artifact, for one config and argument types."""
    compile_key: str | None = None
    """Equal for plans whose builders compile the same code, and only bind it to other sizes."""

    @functools.cached_property
    def key(self) -> str:
        """Tells the plans of a run apart. It is the name, if there is no workload."""
        return key_of(self.name, self.workload)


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
    workloads: list[Workload] | None = None
    """If it has these, it is not planned itself: its `members` are."""
    # Fingerprints hash an instance's attributes, so these are set only where they are needed.
    _origin: Origin = "python"
    _parent: "Task | None" = None
    _cache: PlanCache | None = None
    _weight_by_workload: Amount | None = None
    _flops_by_workload: Amount | None = None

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
        if (workloads := options.get("workloads")) is not None:
            if self.workload:
                raise InputError(f"{self.name}: give workload or workloads, not both.")
            self.workloads = read_workloads(self.name, workloads)
        weight: Any = options.get("weight", 1.0)
        flops: Any = options.get("flops")
        if any(listed := self.workloads or [self.workload]):
            if Amount.varies(weight):
                amount = Amount(f"{self.name}: weight", weight, listed, zero=False)
                self._weight_by_workload, weight = amount, 1.0
            if Amount.varies(flops):
                amount = Amount(f"{self.name}: flops", flops, listed, zero=True)
                self._flops_by_workload, flops = amount, None
        require_amount(f"{self.name}: weight", weight)
        self.weight = float(weight)
        if flops is not None:
            require_amount(f"{self.name}: flops", flops, zero=True)
        self.flops = float(flops) if flops else None
        if self.workloads is None:
            self._bind_amounts()
        for amount in filter(None, (self._weight_by_workload, self._flops_by_workload)):
            for each in self.workloads or ():
                amount.at(Entries(each, overrides=True))  # It refuses what is no amount.

    def __repr__(self) -> str:
        which = f" for {show(self.workload)}" if self._parent else ""
        count = f" with {len(self.workloads)} workloads" if self.workloads else ""
        return f"<{type(self).__name__} {self.name!r}{which}{count}>"

    @property
    def key(self) -> str:
        """Tells the tasks of a run apart, and is its plan's `key`."""
        return key_of(self.name, self.workload)

    @property
    def _entries(self) -> Entries:
        """What its functions may name. For a task with `workloads`, the first stands for all."""
        workload = self.workloads[0] if self.workloads else self.workload
        return Entries(workload, overrides=parent_of(self).workloads is not None)

    def _bind(self) -> None:
        """Make a member, which starts as a copy of its parent, fit its own `workload`."""
        self._bind_amounts()

    def _bind_amounts(self) -> None:
        if self._weight_by_workload is not None:
            self.weight = self._weight_by_workload.at(self._entries) or 1.0
        if self._flops_by_workload is not None:
            self.flops = self._flops_by_workload.at(self._entries) or None

    def _once(self, key: Hashable, compute: Callable[[], _Value]) -> _Value:
        """`compute()`, which the members of one run share where their `key` is equal."""
        return compute() if self._cache is None else self._cache.get(key, compute)

    def _plan(self, fingerprint: Mapping[str, str], harness: Payload, **fields: Any) -> Plan:
        if self.workloads is not None:
            raise TypeError(f"{self!r} has no plan of its own. Plan its members.")
        return Plan(self.name, fingerprint, harness, workload=self.workload, **fields)

    def workload_constraints(self) -> tuple[str, ...] | None:
        """The constraints that name entries, as expressions; None if one cannot be written so."""
        return ()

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

    _given_default: Any = None
    """`default=`, if what it gives or whether that is valid depends on the workload."""
    unbound_space: Space | None = None
    """The space for any workload, if a task file wrote the entries of one into `space`."""

    def __init__(self, space: SpaceLike, default_name: str, **options: Unpack[KnobOptions]) -> None:
        objective, limits = options.pop("objective", None), options.pop("limits", None)
        metrics, self._features = options.pop("metrics", None), options.pop("features", None)
        self.maximize = bool(options.pop("maximize", False))
        super().__init__(default_name, **options)  # type: ignore[misc]
        self.space = as_space(space)
        if self.workloads is not None:
            require_alike(self.name, self.workloads[:1], self.space.knobs)
        bound = bind_space(self.space, self._entries)
        self.space = self.space if self.workloads else bound
        self._scoring = Scoring.parse(objective, limits, metrics, self.space.knobs)
        self._bind_scoring()
        if self._features is not None and not callable(self._features):
            raise InputError(f"{self.name}: features must be a function of a config.")
        default = options.get("default")
        if callable(default) and self._entries.values:
            self._given_default = default
        elif default is not None:
            what = f"{self.name}: default"
            self.default = require_config(bound, default, what, any_workload=True)
            if named_entries(bound):
                self._given_default = self.default
        if self.workloads is None:
            self._bind_default()

    def _bind(self) -> None:
        super()._bind()
        space, entries = self.unbound_space or self.space, self._entries
        named = self._once("named entries", lambda: [*named_entries(bind_space(space, entries))])
        key = "space", canonical([self.workload[name] for name in named])
        self.space = self._once(key, lambda: bind_space(space, entries))
        self._bind_scoring()
        self._bind_default()

    def _bind_scoring(self) -> None:
        if not (scoring := self._scoring) or not self._entries.values:
            return
        measured = "time", "memory", "energy", OUTPUT, *scoring.derived
        entries = self._entries.without([*measured, *self.space.knobs])
        self._scoring = Scoring(
            scoring.objective and scoring.objective.bind(entries),
            tuple(limit.bind(entries) for limit in scoring.limits),
            {name: formula.bind(entries) for name, formula in scoring.derived.items()},
        )

    def _bind_default(self) -> None:
        """A workload whose constraints forbid the default has none."""
        if (default := self._given_default) is None:
            return
        if callable(default):
            default = evaluate(default, self._entries, f"{self.name}: default")
            if default is not None:
                what = f"{self.name}: the default for ({show(self.workload)})"
                default = require_config(self.space, default, what, any_workload=True)
        rules = (rule for rule in self.space.constraints if rule.entries)
        try:
            allowed = default is not None and all(rule.holds(default) for rule in rules)
        except InputError:  # `search_space` reports it, for this workload alone.
            allowed = False
        self.default = default if allowed else None

    def search_space(self) -> Callable[[], SearchSpace]:
        """It raises `InputError` if no config is valid."""
        try:
            if self.default is None or self.default not in self.space:
                self._once(
                    ("satisfiable", self.space),
                    lambda: require_satisfiable(self.space, _SATISFIABILITY_SECONDS),
                )
        except InputError as error:
            if not named_entries(self.space):
                raise
            raise InputError(
                f"No config is valid for the workload ({show(self.workload)}). {error}"
            ) from error.__cause__
        return functools.partial(KnobSpace, self.space, self._features)

    def workload_constraints(self) -> tuple[str, ...] | None:
        def spell() -> tuple[str, ...] | None:
            space = bind_space(self.unbound_space or self.space, self._entries)
            if not named_entries(space):
                return ()
            from aiotune.space.spelling import spell_constraints  # It loads the whole solver.

            return spell_constraints(space, parent_of(self).workloads or [self.workload])

        return self._once("workload constraints", spell)

    @property
    def config_count(self) -> int | None:
        return None if self.space.constraints else self.space.size

    def dependencies(self) -> list[Dependencies]:
        parent = parent_of(self)

        def find() -> list[Dependencies]:
            inputs: dict[str, list[object]] = {}
            for workload in (*(parent.workloads or ()), self.workload):
                for name, texts in _texts(workload).items():
                    inputs.setdefault(name, []).extend(texts)
            return [dependencies_of(parent, inputs | self._inputs())]

        return self._once("dependencies", find)

    def _inputs(self) -> dict[str, Sequence[object]]:
        """What its function's parameters may be given, since that may name a file or a module."""
        return {}

    def space_digest(self) -> str:
        # The entries are left out, since records hold the workload beside this digest.
        space = self.space
        if parent_of(self).workloads is not None:
            space = parent_of(self).space
        parts = space.knobs, [rule.test for rule in space.constraints]
        return self._once("space digest", lambda: digest(parts))

    def admits(self, config: Config) -> bool:
        return config in self.space or canonical(config) == canonical(self.default)

    def _require_valid(self, given: Mapping[str, Any]) -> Config:
        """For a task with `workloads`, the config must be valid in one of them."""
        config = require_config(self.space, given, f"{self.name}: the config")
        if not any(member.admits(config) for member in members(self)):
            raise InputError(f"{self.name}: {show(config)} is not in its space.")
        return config

    def _plan(self, fingerprint: Mapping[str, str], harness: Payload, **fields: Any) -> Plan:
        """`workload=` gives functions fewer entries, so its records may be of other calls."""
        if self._entries.overrides and (names := self._once("overridden", self._overridden)):
            fingerprint = {**fingerprint, "entries": self._once("entries", lambda: digest(names))}
        return super()._plan(fingerprint, harness, **fields)

    def _overridden(self) -> list[str]:
        """The entries that its functions get under `workloads=`, but not under `workload=`."""
        entries = self._entries.without(self.space.knobs)
        return [
            f"{label}: {name}"
            for label, function in self._functions().items()
            if callable(function) and (rest := self._rest_of(label))
            for name in entries.overridden(function, rest)
        ]

    def _rest_of(self, label: str) -> Rest | None:
        """What the `**` of one of `_functions` gets. None if entries never override in it."""
        return _RESTS.get(label)

    def _plan_with_builder(
        self,
        fingerprint: Mapping[str, str],
        harness: object,
        builder: object,
        build_key: str | None,
        **fields: Any,
    ) -> Plan:
        payload = self._harness_payload(harness)
        # The cache holds the builder too, so that no other object can get its id.
        key = "builder", build_key or id(builder)
        shared, _ = self._once(key, lambda: (Payload.of(builder, "The task"), builder))
        fields |= {"default": self.default, "by_binary": not self._scoring, "origin": self._origin}
        return self._plan(fingerprint, payload, builder=shared, build_key=build_key, **fields)

    def _harness_payload(self, harness: object) -> Payload:
        """The members of one run hold the user's functions, and all that those hold, only once."""
        if self._cache is None:
            return Payload.of(harness, "The task")
        shared = self._once("shared parts", lambda: SharedParts(self._functions(), "The task"))
        return Payload.of(harness, "The task", shared)

    def _functions(self) -> dict[str, object]:
        """The user's functions that its harness holds, by what an error would call them."""
        return {formula.label: formula.source for formula in self._scoring.formulas}

    def _digest_of(self, part: str, bound: object, inputs: Mapping[str, Sequence[object]]) -> str:
        """The digest of a value, or of a function that `Entries.bind` gave.

        Records hold the workload, so its entries count only for the files that they may name.
        """
        texts: dict[str, Sequence[object]] = {}
        if isinstance(bound, WithEntries):
            texts, bound = _texts(bound.entries), bound.function
        key = part, id(bound), canonical(texts)
        return self._once(key, lambda: digest(bound, {**texts, **inputs}))

    def _scoring_fingerprint(self, *more: Any) -> dict[str, str]:
        scoring = self._scoring
        sources = [formula.source for formula in scoring.formulas]
        parts = list(scoring.derived), len(scoring.limits), sources, more
        return {"metrics": self._once("metrics", lambda: digest(parts))} if scoring else {}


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

    def _fingerprint(self) -> dict[str, str]:
        check = self._reference, self._baseline, self._rtol, self._atol
        reference = self._reference and self._entries.bind(self._reference)
        # With `workload=`, the digest must stay as it was before a reference could name entries.
        named = isinstance(reference, WithEntries) and self._entries.overrides
        texts = _texts(self.workload) if named else {}
        key = "check", id(self._reference), canonical([self._baseline, texts])
        return {
            "arguments": self._digest_of("arguments", self._bound_args, {}),
            "check": self._once(key, lambda: digest(check, texts)),
            **self._scoring_fingerprint(self.maximize, self._meter),
        }


def _texts(entries: Mapping[str, Any]) -> dict[str, Sequence[object]]:
    """The entries that may name a file or a module, as `digest` takes a parameter's values."""
    return {name: [value] for name, value in entries.items() if isinstance(value, str)}


def require_parameters(
    function: Callable[..., Any], what: str, positional: int | None, knobs: Iterable[str] = ()
) -> None:
    """Refuse a function that cannot take so many arguments (None: unknown) and these knobs."""
    entries: Mapping[str, Any] = {}
    if isinstance(function, WithEntries):
        entries, function = function.open_after(positional or 0), function.function
    try:
        # A decorator may supply arguments itself, so only the outermost signature counts.
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return
    keywords = dict.fromkeys(knobs)
    try:
        signature.bind_partial(**{**entries, **keywords})
        if positional is not None:
            signature.bind(*[None] * positional, **{**entries, **keywords})
    except TypeError as error:
        parts = [f"{positional} argument(s)"] if positional else []
        parts += [f"the knobs {', '.join(keywords)}"] if keywords else []
        parts += [f"the entries {', '.join(entries)}"] if entries else []
        raise InputError(
            f"{what} is called with {' and '.join(parts) or 'no arguments'}, but its parameters "
            f"are ({', '.join(signature.parameters)}): {error}."
        ) from None
