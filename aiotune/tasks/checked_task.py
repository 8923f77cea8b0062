"""`CheckedTask`, the base class of tasks whose outputs are compared with expected ones."""

import copy
import dataclasses
import functools
import inspect
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from aiotune.core.advice import advice, marking_outputs
from aiotune.core.errors import InputError, did_you_mean, require_amount
from aiotune.core.jsonvalue import Config, canonical, show, to_json
from aiotune.core.kernel_source import IMPLEMENTATION
from aiotune.measure.arg_roles import is_out, without_tensor
from aiotune.space.entries import Rest, WithEntries
from aiotune.space.space import Space
from aiotune.tasks.fingerprint import digest
from aiotune.tasks.knob_task import KnobTask, entry_texts, require_parameters
from aiotune.tasks.rivals import Rivals, RivalSpace, first_config, part_of
from aiotune.tasks.task import Args, KernelOptions, Plan, Task
from aiotune.tasks.workloads import ByWorkload, PlanCache, member_for

if TYPE_CHECKING:
    from aiotune.measure.kernel_harness import CheckSpec, KernelHarness
    from aiotune.measure.kernel_reference import KernelReference

MAX_CHECK_ARGS = 100

Reference = Callable[..., Any] | Task | str
MakeHarness = Callable[["CheckSpec"], "KernelHarness"]


class CheckedTask(KnobTask):
    """A kernel or a `Function`: a task with `args`, a `reference` and tolerances."""

    keywords: tuple[str, ...] = "check_args", "verify", "energy_meter"
    _takes_tensors = False
    _args_by_workload: ByWorkload | None = None
    _reference_by_workload: ByWorkload | None = None
    _rivals: Rivals | None = None
    _reference_task: "CheckedTask | None" = None
    _reference_name: str | None = None
    """The implementation that the others are checked against."""
    _check_args: Sequence[Args | Mapping[str, Any] | ByWorkload] = ()
    _verify: Callable[..., Any] | None = None

    def __init__(
        self,
        space: RivalSpace | Rivals,
        default_name: str,
        args: Args,
        reference: Reference | None,
        **options: Unpack[KernelOptions],
    ) -> None:
        self._rtol, self._atol = options.pop("rtol", None), options.pop("atol", None)
        self._meter = options.pop("energy_meter", None)
        check_args, verify = options.pop("check_args", None), options.pop("verify", None)
        if isinstance(space, Rivals):
            self._rivals, space = space, space.space
        super().__init__(space, default_name, **options)  # type: ignore[misc, arg-type]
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
        args, inputs = self._read_args(args, "args")
        if isinstance(reference, CheckedTask):
            self._reference_task, reference = reference, None
        elif isinstance(reference, str) and self._rivals is not None:
            self._reference_name = self._rivals.require_known(reference, "reference")
            reference = None
        elif reference is not None:
            if not callable(reference):
                raise InputError(
                    f"{self.name}: reference must be a function that returns the expected result, "
                    f"not {type(reference).__name__}. It may also be the task of a kernel or a "
                    "Function, or the name of one of several implementations."
                )
            what = f"{self.name}: reference, given all but out(),"
            require_parameters(self._entries.bind(reference), what, inputs)
        self._args = args
        self._reference = reference
        if verify is not None:
            if not callable(verify):
                raise InputError(f"{self.name}: verify must be a function of (outputs, expected).")
            self._verify = verify
            what = f"{self.name}: verify, a function of (outputs, expected),"
            require_parameters(self._entries.bind(verify), what, 2, self._tolerances_for(verify))
        if check_args is not None and (cases := self._read_check_args(check_args)):
            self._check_args = cases

    def _read_args(self, args: Any, what: str) -> tuple[Args, int | None]:
        """Returns the arguments, and how many are not `out`, if that is known."""
        if callable(args):
            what = f"{self.name}: {what}, a function of a NumPy generator,"
            require_parameters(self._entries.bind(args, "all"), what, 1)
            return args, None
        if isinstance(args, tuple | list):
            return tuple(args), sum(not is_out(arg) for arg in args)
        remedy = "For one argument, write args=(x,)."
        if what != "args":
            remedy = "check_args is a list of those, such as [(x, 5), (y, 7)]."
        raise InputError(
            f"{self.name}: {what} must be a tuple, or a function that makes one, not "
            f"{type(args).__name__}. {remedy}"
        )

    def _read_check_args(self, given: Any) -> list[Args | Mapping[str, Any] | ByWorkload]:
        is_one = isinstance(given, Mapping) or not hasattr(given, "__iter__")
        cases = [given] if is_one else [*islice(given, MAX_CHECK_ARGS + 1)]
        if len(cases) > MAX_CHECK_ARGS:
            raise InputError(f"{self.name}: check_args has at most {MAX_CHECK_ARGS} inputs.")
        for index, case in enumerate(cases):
            what, known = f"check_args[{index}]", self._entries.values
            if isinstance(case, Mapping):
                for key in (key for key in case if key not in known):
                    hint = did_you_mean(str(key), known) or " Give the task a workload that has it."
                    raise InputError(f"{self.name}: {what} sets {key!r}, which is no entry.{hint}")
                if self._args_by_workload is None and not isinstance(self._bound_args, WithEntries):
                    raise InputError(
                        f"{self.name}: {what} sets entries, so args must be a function that names "
                        f"them, with no defaults, such as lambda rng, {', '.join(known)}: (...)."
                    )
                cases[index] = to_json(case, f"{self.name}: {what}")
            elif not isinstance(case, ByWorkload):
                cases[index] = self._read_args(case, what)[0]
        return cases

    def _read_config(
        self, space: Space, given: Any, what: str, *, any_workload: bool = False
    ) -> Config:
        if self._rivals is not None:
            given = self._rivals.complete(given, what.removeprefix(f"{self.name}: "))
        return super()._read_config(space, given, what, any_workload=any_workload)

    def _set_implementations(self, attributes: Mapping[Any, dict[str, Any]]) -> None:
        """Take the attributes of each implementation. The task's own are the first one's."""
        vars(self).update(next(iter(attributes.values())))
        if self._rivals is not None:
            self._rivals.attributes = dict(attributes)

    def _implementations(self) -> dict[Any, Self]:
        """By name, this task with only one implementation's code and knobs. Or itself, by None."""
        if (rivals := self._rivals) is None:
            return {None: self}
        tasks = {}
        for name, attributes in rivals.attributes.items():
            tasks[name] = task = copy.copy(self)
            vars(task).update(attributes, _rivals=None, _cache=None, space=copy.copy(self.space))
            own = (knob for knob, owners in rivals.owners.items() if name in owners)
            task.space.knobs = {knob: self.space.knobs[knob] for knob in own}
        return tasks

    def _implementation_of(self, config: Config) -> Self:
        return self._implementations()[self._rivals and config[IMPLEMENTATION]]

    def plan(self) -> Plan:
        plan = self._with_cache()._make_plan()
        if self._rivals is None:
            return plan
        configs = map(self._first_config_of, self.space.knobs[IMPLEMENTATION])
        return dataclasses.replace(plan, rivals=tuple(filter(None, configs)))

    def _first_config_of(self, implementation: str) -> Config | None:
        key = "first config", self.space, implementation
        return self._once(key, lambda: first_config(self.space, implementation))

    def _with_cache(self) -> Self:
        """This task, such that all the parts of one plan come from one reading of its files."""
        if self._cache is not None:
            return self
        task = copy.copy(self)
        task._cache = PlanCache()
        return task

    @abstractmethod
    def _make_plan(self) -> Plan: ...

    def files(self) -> list[Path]:
        return [] if self._reference_task is None else self._reference_task.files()

    def _bind(self) -> None:
        super()._bind()
        if self._args_by_workload is not None:
            self._args = self._args_by_workload(self.workload)
        if self._reference_by_workload is not None:
            self._reference = self._reference_by_workload(self.workload)

    def _functions(self) -> dict[str, object]:
        given = {"args": self._args, "reference": self._reference, "energy_meter": self._meter}
        given["verify"] = self._verify
        if self._args_by_workload is None:  # Otherwise they differ by workload, and hold no code.
            given |= {f"check_args[{at}]": case for at, case in enumerate(self._check_args)}
        return super()._functions() | {key: part for key, part in given.items() if callable(part)}

    def _rest_of(self, label: str) -> Rest | None:
        return None if label == "fn" else super()._rest_of(label)  # It gets only its `args`.

    @property
    def _bound_args(self) -> Args:
        """`args`, as a tuple or as a function of a generator alone."""
        return self._entries.bind(self._args, "all") if callable(self._args) else self._args

    @property
    def _baseline(self) -> Config | None:
        if (name := self._reference_name) is None:
            return self.default if self._reference is None and not self._reference_task else None
        if self.default is not None and self.default[IMPLEMENTATION] == name:
            return self.default
        if config := self._first_config_of(name):
            return config
        raise InputError(f"The reference, {name}, has no valid config.")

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
        verify = self._verify and self._entries.bind(self._verify)
        if verify and (tolerances := self._tolerances_for(self._verify)):
            verify = functools.partial(verify, **tolerances)
        return CheckSpec(args, reference, tolerance, *scoring, verify, self._reference_kernel())

    def _tolerances_for(self, verify: Any) -> dict[str, float]:
        """The tolerances that were given, and that `verify` names."""
        given = {"rtol": self._rtol, "atol": self._atol}
        try:
            names = inspect.signature(verify).parameters
        except (TypeError, ValueError):  # A built-in may have no signature.
            return {}
        return {name: value for name, value in given.items() if name in names and value is not None}

    @abstractmethod
    def _harness_maker(self, *, for_case: bool = False) -> MakeHarness:
        """`for_case` asks for harnesses that run what was built for the task's own arguments."""

    @abstractmethod
    def _build_parts(self) -> tuple[Any, dict[str, str]]:
        """The builder that it needs to be called at all, if any, and the digests of its code."""

    def _make_harness(self) -> "KernelHarness":
        from aiotune.measure.check_cases import CheckCase
        from aiotune.measure.scoring import Scoring

        harness, cases, baseline = self._harness_maker()(self._check_spec()), [], self._baseline
        for index, (given, task) in enumerate(zip(self._check_args, self._cases(), strict=True)):
            label, rules = f"check_args[{index}]", []
            if isinstance(given, Mapping):
                label += f" ({show(given)})"
                rules = [rule for rule in task.space.constraints if rule.entries]
            for rule in (rule for rule in rules if baseline and not rule.holds(baseline)):
                raise InputError(
                    f"On {label} there is nothing to check against, since {show(baseline or {})} "
                    f"breaks the constraint {rule.label} there. Choose another to check against."
                )
            spec = dataclasses.replace(task._check_spec(), scoring=Scoring(), energy_meter=None)
            cases.append(CheckCase(label, task._harness_maker(for_case=True)(spec), rules))
        harness.cases = cases
        return harness

    @property
    def _checks_binaries_alike(self) -> bool:
        """On another workload, two configs with one binary may be launched or excused unalike."""
        return not any(isinstance(case, Mapping) for case in self._check_args)

    def _cases(self) -> list[Self]:
        """For each of `check_args`, this task as it would be with those arguments."""
        tasks = []
        for given in self._check_args:
            if isinstance(given, Mapping):
                tasks.append(task := member_for(self, {**self.workload, **given}))
                task._cache = self._cache
            else:
                tasks.append(task := copy.copy(self))
                task._args = given(self.workload) if isinstance(given, ByWorkload) else given
        return tasks

    def _reference_kernel(self) -> "KernelReference | None":
        """The reference's task, with its default or else its first config, and these entries."""
        if (task := self._reference_task) is None:
            return None
        from aiotune.measure.kernel_reference import KernelReference

        entries = {key: self.workload.get(key, own) for key, own in task._entries.values.items()}

        def make() -> KernelReference:
            member = member_for(task, entries) if entries else copy.copy(task)
            member._cache = self._once("reference's cache", PlanCache)
            if (config := member.default or first_config(member.space)) is None:
                raise InputError(f"The reference, {task.name}, has no valid config.")
            builder, built_from = member._build_parts()
            keys = (
                digest(canonical([built_from, config, entries])),
                digest((builder, built_from, config)),
            )
            return KernelReference(task.name, config, member._harness_maker(), builder, *keys)

        return self._once(("reference kernel", canonical(entries)), make)

    @property
    def _has_answer(self) -> bool:
        given = self._reference, self._reference_task, self._reference_name, self._verify
        return any(part is not None for part in given)

    def _scoring_extras(self, maximize: bool) -> tuple[Any, ...]:
        return maximize, self._meter

    def _fingerprint(self, built_from: Mapping[str, str]) -> dict[str, str]:
        """`built_from`, which has the digests of its code, with those of its checks."""
        baseline: Any = self._baseline
        if baseline is not None and self._rivals is not None:
            # Its answers are the right ones, whichever other implementations there are.
            active = {name: value for name, value in baseline.items() if value is not None}
            baseline = [canonical(active), part_of(built_from, baseline)]
        check = self._reference, baseline, self._rtol, self._atol
        reference = self._reference and self._entries.bind(self._reference)
        # With `workload=`, the digest must stay as it was before a reference could name entries.
        named = isinstance(reference, WithEntries) and self._entries.overrides
        texts = entry_texts(self.workload) if named else {}
        key = "check", id(self._reference), canonical([baseline, texts])
        parts = [self._once(key, lambda: digest(check, texts))]
        if self._verify is not None:
            parts.append(self._digest_of("verify", self._entries.bind(self._verify), {}))
        if (kernel := self._reference_kernel()) is not None:
            parts.append(kernel.key)
        cases = []
        for given, task in zip(self._check_args, self._cases(), strict=True):
            is_made_anew = self._args_by_workload is not None or isinstance(given, ByWorkload)
            args = task._bound_args
            cases.append(digest(args) if is_made_anew else task._digest_of("case", args, {}))
            if isinstance(given, Mapping):  # A config that a constraint excused was not checked.
                rules = [rule.test for rule in task.space.constraints if rule.entries]
                cases.append(digest((canonical(given), rules)))
        return {
            **built_from,
            "arguments": self._digest_of("arguments", self._bound_args, {}),
            "check": parts[0] if len(parts) == 1 else digest(parts),
            **({"check_args": digest(cases)} if cases else {}),
            **self._scoring_fingerprint(),
        }
