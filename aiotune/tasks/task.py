"""The base class of tasks, their options, and the `Plan` that a task hands to a runner.

A task lives in the host. Its plan holds a pickled builder, if its candidates are compiled, for the
build workers, and a pickled harness for the run workers.
"""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar, Unpack

from aiotune.core.advice import ORIGIN, Origin, advice
from aiotune.core.errors import InputError, did_you_mean, require_amount
from aiotune.core.jsonvalue import Config, show, to_json
from aiotune.core.trial import Trial
from aiotune.process.payload import Payload
from aiotune.search.protocols import SearchSpace
from aiotune.space.entries import Entries
from aiotune.space.expression import FormulaLike
from aiotune.space.space import (
    Space,
)
from aiotune.tasks.dependencies.collector import Dependencies
from aiotune.tasks.device.device import Device
from aiotune.tasks.workloads import (
    Amount,
    AmountLike,
    PlanCache,
    Workload,
    key_of,
    parent_of,
    read_workloads,
)

Args = Sequence[Any] | Callable[..., Sequence[Any]]
SpaceLike = Space | Mapping[str, Iterable[Any]]
_Value = TypeVar("_Value")


class TaskOptions(TypedDict, total=False):
    name: str | None
    workload: Mapping[str, Any] | None
    workloads: Iterable[Mapping[str, Any]] | None
    weight: AmountLike
    default: Mapping[str, Any] | Callable[..., Mapping[str, Any] | None] | None
    flops: AmountLike | None


class KnobOptions(TaskOptions, total=False):
    objective: FormulaLike | None
    objectives: Mapping[str, Literal["min", "max"]] | None
    limits: FormulaLike | Iterable[FormulaLike] | None
    metrics: Mapping[str, FormulaLike] | Sequence[str] | None
    maximize: bool
    features: Callable[[Config], Any] | None
    around: Callable[..., Any] | Mapping[str, Any] | None


class CheckOptions(TaskOptions, total=False):
    rtol: float | None
    atol: float | None


class KernelOptions(CheckOptions, KnobOptions, total=False):
    energy_meter: Callable[[], float] | None
    check_args: Iterable[Args | Mapping[str, Any]] | None
    verify: Callable[..., Any] | None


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
    builds_without_device: bool = False
    """Whether its builder, though it has no `build_key`, is sure to open none of `devices`."""
    rivals: tuple[Config, ...] = ()
    """A config of each rival implementation. One with few configs may never be drawn."""
    run_knobs: frozenset[str] = frozenset()
    """The knobs that cannot reach the compiler. The builder is offered any artifact whose config
    differs only in these, so that it need not compile again."""
    unread_knobs: frozenset[str] = frozenset()
    """The knobs that count as `run_knobs` until a build reports that it has read them."""
    around: Payload | None = None
    """An `AroundHolder`, if configs have to be set up and torn down."""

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
    def objectives(self) -> Mapping[str, str]:
        """If it has several objectives, "min" or "max" for each. The first is its cost."""
        return {}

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
