"""`autotune`, and the wrapper that it puts around a function."""

import contextlib
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar, Unpack, cast

import cloudpickle

from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, to_json
from aiotune.decorator import triton_launch
from aiotune.decorator.call_key import (
    Args,
    CallForm,
    Key,
    Keywords,
    ReadKey,
    require_arguments,
    require_key,
)
from aiotune.decorator.config_list import arguments_of, as_space_or_list, hook_of, space_of
from aiotune.decorator.tuner import Settings, Tuner, default_of
from aiotune.engine.options import Options, RunOptions
from aiotune.process import triton_kernels, worker_main
from aiotune.process.payload import is_importable
from aiotune.space.space import Space, require_config
from aiotune.tasks.device.discovery import DeviceSelector, require_selector
from aiotune.tasks.knob_task import require_parameters
from aiotune.tasks.python.task import require_plain_function
from aiotune.tasks.task import SpaceLike

R = TypeVar("R")

_DEFAULT_BUDGET: RunOptions = {"trials": 100, "seconds": 30.0}
"""For each key, if no budget is given. It is small, since a caller may be waiting."""


def autotune(
    space: SpaceLike | Sequence[Any] | None = None,
    *,
    key: Key,
    records: str | os.PathLike[str] | None = None,
    background: bool = False,
    name: str | None = None,
    default: Mapping[str, Any] | Callable[..., Mapping[str, Any]] | None = None,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    scratch: Collection[str] = (),
    device: DeviceSelector = None,
    workers: int | None = None,
    memory_limit: float | str | None = None,
    configs: Sequence[Any] | None = None,
    restore_value: Collection[str] | None = None,
    reset_to_zero: Collection[str] | None = None,
    prune_configs_by: Mapping[str, Any] | None = None,
    **options: Unpack[RunOptions],
) -> "Callable[[Callable[..., R]], Autotuned[R]]":
    """Give a function its knobs as keywords, tuned at its first call with each key.

    `space` may also be a list of configs, which are dicts or `triton.Config`s. `key` names
    arguments, or is a function of them that gives a dict. That is the call's workload, whose
    entries constraints may name. With `records`, later processes look winners up there by the key
    and the code.

    Tuning is done in workers, on copies of the arguments. The call waits for it, unless
    `background` is set: it then gets a guess from the keys that are tuned, or else the default.
    With `AIOTUNE_BACKGROUND=0` in the environment nothing is tuned.

    A candidate must return the same as the default does, or as `reference` does, and leave the same
    in every argument but those that `scratch` names. The other options are those of `Function` and
    `tune`. The budget is for each key, and is 100 trials or 30 seconds unless one is given.

    Over a Triton kernel it takes the place of `triton.autotune`, and tries every listed config.
    `configs` (for `space`), `restore_value`, `reset_to_zero` and `prune_configs_by` are Triton's.
    """
    if space is not None and configs is not None:
        raise InputError("Give autotune a space or configs=, not both.")
    if callable(space := configs if space is None else space) or space is None:
        raise InputError("autotune needs a space, as in @autotune({'block': [8, 16]}, key=['n']).")
    if records == "" or not isinstance(records, str | os.PathLike | None):
        raise InputError(f"records must be the path of a folder, not {records!r}.")
    named = {"scratch": scratch, "restore_value": restore_value, "reset_to_zero": reset_to_zero}
    for option, names in named.items():
        if isinstance(names, str):
            raise InputError(f"{option} is a list of argument names, such as [{names!r}].")
    triton_launch.refuse_unneeded(options)
    Options.of(options)
    knobs = as_space_or_list(space)
    listed = space if isinstance(space, list | tuple) else ()
    pruner = triton_launch.Pruner.of(prune_configs_by, space) if prune_configs_by else None
    folder = None if records is None else Path(records).expanduser().absolute()
    engine = {"workers": workers, "memory_limit": memory_limit}
    task: dict[str, Any] = {"space": knobs, "reference": reference, "rtol": rtol, "atol": atol}
    task |= {"scratch": scratch, "device": require_selector(device)}

    def decorate(function: Callable[..., R]) -> Autotuned[R]:
        is_kernel = triton_kernels.is_kernel(function)
        if isinstance(function, staticmethod | classmethod):
            raise InputError(f"Put @{type(function).__name__} above @autotune, not below it.")
        if not is_kernel and not callable(function):
            raise InputError(f"autotune decorates a function, not {function!r}.")
        inner = triton_kernels.python_function(function)
        label = name or _name_of(inner)
        parameters = _signature(function).parameters
        require_plain_function(inner, label)
        if not is_kernel:  # A launch takes options too, such as `num_warps`.
            require_parameters(inner, label, None, knobs.knobs)
            if reset_to_zero or pruner or any(map(hook_of, listed)):
                raise InputError(
                    f"{label} is no Triton kernel, so it cannot have reset_to_zero, "
                    "prune_configs_by or a config's pre_hook."
                )
            to_json([*map(arguments_of, listed)], f"{label}: the list")  # It gets only that form.
        if reference is not None and not callable(reference):
            raise InputError(f"{label}: reference must be a function, not {reference!r}.")
        for option, names in named.items():
            require_arguments(f"{label}: {option}", names or (), parameters)
        given = default or _own_defaults(parameters, knobs)
        if given is not None and not callable(given):
            require_config(knobs, given, f"{label}: default", any_workload=True)
        own = task | {"name": label, "default": given}
        run = _with_budget(options, len(listed) if is_kernel else 0)
        settings = Settings(folder, bool(background), own, engine, run, reset_to_zero or (), pruner)
        checked_key = require_key(label, key, parameters, knobs.knobs)
        if not is_kernel:
            return Autotuned(function, checked_key, settings)
        if not callable(checked_key):  # As in Triton, the key holds only what a caller gives.
            computed = triton_launch.computed_arguments(function)
            checked_key = [item for item in checked_key if item not in computed]
        launched = triton_launch.with_listed_configs(function, listed) if listed else function
        return AutotunedKernel(launched, checked_key, settings)

    return decorate


def _with_budget(options: RunOptions, kernel_configs: int) -> RunOptions:
    if any(options.get(budget) is not None for budget in ("trials", "seconds", "early_stopping")):
        return options
    if not kernel_configs:
        return options | _DEFAULT_BUDGET
    trials = kernel_configs + 1  # The default need not be listed.
    return options | {"trials": trials, "strategy": options.get("strategy") or "grid"}


class Autotuned(Generic[R]):
    """A function whose knobs are chosen by the key of each call. A caller may also set some."""

    # Fingerprints read a wrapper's `__dict__`, and must not see what it has cached.
    __slots__ = (
        "__dict__",
        "__weakref__",
        "_configs",
        "_forms",
        "_function",
        "_key",
        "_owner",
        "_pinned",
        "_readers",
        "_settings",
        "_tuner",
        "_zeroed_keys",
    )
    __wrapped__: Any

    def __init__(self, function: Any, key: Key, settings: Settings) -> None:
        functools.update_wrapper(self, _python_function(function), updated=())
        self._start(function, key, settings, None)

    def _start(self, function: Any, key: Key, settings: Settings, owner: type | None) -> None:
        self._function = self.__wrapped__ = function
        self._key, self._settings, self._owner = key, settings, owner
        self._tuner = Tuner(settings)
        self._configs = self._tuner.configs
        self._forms: dict[Hashable, CallForm] = {}
        self._readers: dict[Hashable, ReadKey] = {}
        """For each form of call that sets no knob."""
        self._pinned: Config | None = None
        self._zeroed_keys: set[Hashable] = set()

    def __call__(self, /, *args: Any, **keywords: Any) -> R:
        try:
            read = self._readers[(len(args), *keywords) if keywords else len(args)]
            config = self._configs[read(args, keywords)]
        except Exception:  # If the key is at fault, what follows will say how.
            pass
        else:
            return self._function(*args, **keywords, **config)  # type: ignore[no-any-return]
        return cast(R, self._function(*args, **keywords, **self._look_up(args, keywords, None)))

    def _look_up(self, args: Args, keywords: Keywords, grid: Any) -> Config:
        """The knobs that a call leaves open, if `_readers` and `_configs` do not give them."""
        form_id = (len(args), *keywords) if keywords else len(args)
        knobs = self._settings.task["space"].knobs
        if (form := self._forms.get(form_id)) is None:
            given = self._settings.task["name"], _signature(self._function), self._key, knobs
            is_launch = isinstance(self, AutotunedKernel)
            form = CallForm(*given, len(args), [*keywords], is_launch=is_launch)
            self._forms[form_id] = form
        if len(form.given_knobs) == len(knobs):
            return {}
        read = form.reader()
        if not form.given_knobs:
            self._readers[form_id] = read
        try:
            config = self._configs.get(key := read(args, keywords))
        except (AttributeError, TypeError):
            form.workload(args, keywords)  # It says what is wrong with the key.
            raise
        if config is None:
            config = self._resolve(key, form, args, keywords, grid)
        return {knob: value for knob, value in config.items() if knob not in form.given_knobs}

    def _resolve(
        self, key: Hashable, form: CallForm, args: Args, keywords: Keywords, grid: Any
    ) -> Config:
        from aiotune.tasks.python.call_harness import UserCall

        pruner = self._settings.pruner
        code = (self._function, self._owner, *([pruner] if pruner else []))
        workload, types_ = form.workload(args, keywords), form.argument_types(args, keywords)
        task = self._tuner.task_for(code, workload, types_)
        given = dict(zip(form.names, (*args, *keywords.values()), strict=True))
        if pruner is not None:
            positional = dict(zip(form.names, args, strict=False))
            task.narrow(space_of(pruner.kept(positional, keywords, grid)))
        if (pinned := self._pinned) is not None:
            config = self._configs[key] = pinned if task.admits(pinned) else default_of(task)
            return config
        if not worker_main.is_worker:  # A worker tunes nothing, and must not start a listing.
            task.use_gpu_of(given.values())
        self._reset_to_zero(key, given)
        # What follows a knob that was given by position has to be given by name.
        count = min([len(args), *map(form.names.index, form.given_knobs)])
        names = [name for name in form.names if name not in form.given_knobs]
        call = UserCall(self, [given[name] for name in names], names, names[count:], grid)
        return self._tuner.resolve(key, task, call)

    def _reset_to_zero(self, key: Hashable, given: Mapping[str, Any]) -> None:
        """Triton zeroes those arguments before the first launch with each key, and only then."""
        if self._settings.reset_to_zero and key not in self._zeroed_keys:
            self._zeroed_keys.add(key)
            for name in self._settings.reset_to_zero:
                if (tensor := given.get(name)) is not None:
                    tensor.detach().zero_()

    def _pin(self, config: Config) -> contextlib.AbstractContextManager[None]:
        """For a worker: within this block, the function's calls of itself get `config` too."""
        return _Pin(self, config)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner = owner  # A method's code includes the other methods that it may call.

    def __repr__(self) -> str:
        return f"<autotuned {self._settings.task['name']}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._global_name() or self._by_value()

    def _global_name(self) -> str | None:
        name = str(vars(self).get("__qualname__"))
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else None

    def _by_value(self) -> tuple[Any, ...]:
        """The function goes in the state, as it may refer to this wrapper."""
        triton_kernels.make_picklable()
        names = {name: vars(self).get(name) for name in ("__name__", "__qualname__", "__module__")}
        state = names, (self._function, self._key, self._settings, self._owner)
        return object.__new__, (type(self),), state

    def __setstate__(self, state: tuple[dict[str, Any], tuple[Any, ...]]) -> None:
        vars(self).update(state[0])
        self._start(*state[1])


class AutotunedKernel(Autotuned[R]):
    """A Triton kernel, which is launched as `kernel[grid](...)`."""

    __slots__ = ()
    __iter__ = None

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        def launch(*args: Any, **keywords: Any) -> Any:
            try:
                read = self._readers[(len(args), *keywords) if keywords else len(args)]
                config: Config | None = self._configs[read(args, keywords)]
            except Exception:
                config = None
            if config is None:
                config = self._look_up(args, keywords, grid)
            return self._function[grid](*args, **keywords, **config)

        return launch

    def run(self, /, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> Any:
        """With `arg_names`, this is what `triton.heuristics` asks of the kernel below it."""
        if warmup:
            name = self._settings.task["name"]
            raise TypeError(f"{name} has no warmup: its first launch with each key compiles it.")
        return self[grid](*args, **keywords)

    @property
    def arg_names(self) -> list[str]:
        return [*_signature(self._function).parameters]

    def __call__(self, /, *args: Any, **keywords: Any) -> R:
        name = self._settings.task["name"]
        raise TypeError(f"{name} is a kernel, so it is launched as {name}[grid](...).")


class _Pin(contextlib.AbstractContextManager[None]):
    def __init__(self, wrapper: Autotuned[Any], config: Config) -> None:
        self._wrapper, self._config = wrapper, config
        self._configs: dict[Hashable, Config] = {}

    def __enter__(self) -> None:
        self._wrapper._pinned, self._wrapper._configs = self._config, self._configs

    def __exit__(self, *_: object) -> None:
        self._wrapper._pinned, self._wrapper._configs = None, self._wrapper._tuner.configs


def _reduce_for_cloudpickle(wrapper: Autotuned[Any]) -> str | tuple[Any, ...]:
    """As cloudpickle does for a function: by name, only if another process can import it."""
    top = str(wrapper.__module__).partition(".")[0]
    by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    importable = top not in by_value and top in sys.modules and is_importable(sys.modules[top])
    return wrapper.__reduce__() if importable else wrapper._by_value()


cloudpickle.Pickler.dispatch_table.update(
    dict.fromkeys((Autotuned, AutotunedKernel), _reduce_for_cloudpickle)
)


def _python_function(function: Any) -> Any:
    is_listed = isinstance(function, triton_launch.ListedKernel)
    return triton_kernels.python_function(function.fn if is_listed else function)


def _signature(function: Any) -> inspect.Signature:
    try:
        return inspect.signature(_python_function(function))
    except (TypeError, ValueError):  # A built-in may have no signature.
        return inspect.signature(lambda *args, **keywords: None)


def _name_of(function: Any) -> str:
    """A method's name includes its class's."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__qualname__", type(function).__name__)
    return str(name).rpartition("<locals>.")[2]


def _own_defaults(parameters: Mapping[str, inspect.Parameter], space: Space) -> Config | None:
    """The function's defaults for its knobs, if it has one for each, and they make a config."""
    own = {name: item.default for name, item in parameters.items() if name in space.knobs}
    with contextlib.suppress(InputError):
        config = require_config(space, own, "default", any_workload=True)
        if all(config[name] in knob for name, knob in space.knobs.items()):
            return config
    return None
