"""`KnobTask`, the base class of tasks whose space the user wrote."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Unpack

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, canonical, show
from aiotune.measure.scoring import OUTPUT, Scoring
from aiotune.process.payload import Payload, SharedParts
from aiotune.search.knob_space import KnobSpace
from aiotune.search.protocols import SearchSpace
from aiotune.space.entries import Rest, WithEntries
from aiotune.space.space import (
    Space,
    as_space,
    bind_space,
    named_entries,
    require_config,
    require_satisfiable,
)
from aiotune.tasks.dependencies.collector import Dependencies
from aiotune.tasks.fingerprint import dependencies_of, digest
from aiotune.tasks.task import KnobOptions, Plan, SpaceLike, Task
from aiotune.tasks.workloads import (
    evaluate,
    members,
    parent_of,
    require_alike,
)

_SATISFIABILITY_SECONDS = 1.0  # How long the solver may try to show that no config is valid.
_RESTS: dict[str, Rest] = {
    "fn": "all if none is named",
    "args": "all",
    "reference": "nothing",
    "expect": "nothing",
    "verify": "nothing",
}


class KnobTask(Task):
    """A task whose space the user wrote."""

    _given_default: Any = None
    """`default=`, if what it gives or whether that is valid depends on the workload."""
    _around: Callable[..., Any] | None = None
    _meter: Callable[[], float] | None = None
    unbound_space: Space | None = None
    """The space for any workload, if a task file wrote the entries of one into `space`."""

    def __init__(self, space: SpaceLike, default_name: str, **options: Unpack[KnobOptions]) -> None:
        objective, limits = options.pop("objective", None), options.pop("limits", None)
        metrics, self._features = options.pop("metrics", None), options.pop("features", None)
        objectives, around = options.pop("objectives", None), options.pop("around", None)
        self.maximize = bool(options.pop("maximize", False))
        super().__init__(default_name, **options)  # type: ignore[misc]
        self.space = as_space(space)
        if self.workloads is not None:
            require_alike(self.name, self.workloads[:1], self.space.knobs)
        bound = bind_space(self.space, self._entries)
        self.space = self.space if self.workloads else bound
        self._scoring = Scoring.parse(objective, limits, metrics, self.space.knobs, objectives)
        self.maximize = self._scoring.maximizes(self.maximize)
        if around is not None:  # Otherwise it gets no attribute, as those are hashed.
            from aiotune.tasks.around import read_around  # Few tasks need its imports.

            self._around = read_around(around, self.space.knobs, self._entries)
        self._bind_scoring()
        if self._features is not None and not callable(self._features):
            raise InputError(f"{self.name}: features must be a function of a config.")
        default = options.get("default")
        if callable(default) and self._entries.values:
            self._given_default = default
        elif default is not None:
            what = f"{self.name}: default"
            self.default = self._read_config(bound, default, what, any_workload=True)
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
        self._scoring = scoring.bind(self._entries.without([*measured, *self.space.knobs]))

    @property
    def objectives(self) -> Mapping[str, str]:
        return self._scoring.objectives if self._scoring.others else {}

    def _read_config(
        self, space: Space, given: Any, what: str, *, any_workload: bool = False
    ) -> Config:
        return require_config(space, given, what, any_workload=any_workload)

    def _bind_default(self) -> None:
        """A workload whose constraints forbid the default has none."""
        if (default := self._given_default) is None:
            return
        if callable(default):
            default = evaluate(default, self._entries, f"{self.name}: default")
            if default is not None:
                what = f"{self.name}: the default for ({show(self.workload)})"
                default = self._read_config(self.space, default, what, any_workload=True)
        rules = (rule for rule in self.space.constraints if rule.entries)
        try:
            allowed = default is not None and all(rule.holds(default) for rule in rules)
        except InputError:  # `search_space` reports it, for this workload alone.
            allowed = False
        self.default = default if allowed else None

    def search_space(self) -> Callable[[], SearchSpace]:
        """Return the space's factory, or raise `InputError` if no config is valid."""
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
                for name, texts in entry_texts(workload).items():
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
        config = self._read_config(self.space, given, f"{self.name}: the config")
        if not any(member.admits(config) for member in members(self)):
            raise InputError(f"{self.name}: {show(config)} is not in its space.")
        return config

    def _plan(self, fingerprint: Mapping[str, str], harness: Payload, **fields: Any) -> Plan:
        """`workload=` gives functions fewer entries, so its records may be of other calls."""
        if self._entries.overrides and (names := self._once("overridden", self._overridden)):
            fingerprint = {**fingerprint, "entries": self._once("entries", lambda: digest(names))}
        if (around := self._around) is not None:
            from aiotune.tasks.around import around_identity, around_payload

            knobs = self.space.knobs
            entries = self._entries.without(knobs)
            part = self._digest_of("around", around_identity(around, entries), {})
            fingerprint = {**fingerprint, "around": part}
            # Configs with one binary may still be set up differently.
            fields |= {"around": around_payload(around, knobs, entries), "by_binary": False}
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
        fields |= {"default": self.default, "origin": self._origin}
        fields["by_binary"] = fields.get("by_binary", True) and not self._scoring
        return self._plan(fingerprint, payload, builder=shared, build_key=build_key, **fields)

    def _harness_payload(self, harness: object) -> Payload:
        """The members of one run hold the user's functions, and all that those hold, only once."""
        if self._cache is None or self._parent is None:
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
            texts, bound = entry_texts(bound.entries), bound.function
        key = part, id(bound), canonical(texts)
        return self._once(key, lambda: digest(bound, {**texts, **inputs}))

    def _options_digest(self, maximize: bool) -> str | None:
        """The fingerprint's `options` for one direction of the cost, if they depend on that."""
        return None

    def _cost_metric(self, reported: Collection[str]) -> str:
        """Which of the metrics that a candidate reports is its cost, if there is no objective."""
        return "time"

    @property
    def _has_answer(self) -> bool:
        """Whether the user said what the right outputs are."""
        return False

    def _scoring_extras(self, maximize: bool) -> tuple[Any, ...]:
        """What this kind of task adds to the digest of its scoring."""
        return ()

    def _scoring_fingerprint(self) -> dict[str, str]:
        parts = self._scoring.identity(*self._scoring_extras(self.maximize))
        return {"metrics": self._once("metrics", lambda: digest(parts))} if self._scoring else {}


def entry_texts(entries: Mapping[str, Any]) -> dict[str, Sequence[object]]:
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
