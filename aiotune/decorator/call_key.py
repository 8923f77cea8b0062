"""Reads the key of a call: quickly as a hashable value, or in full as a workload."""

import enum
import inspect
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

from aiotune.core.errors import InputError, did_you_mean
from aiotune.core.jsonvalue import to_json
from aiotune.process import triton_kernels
from aiotune.tasks.workloads import Workload

Key = Callable[..., Mapping[str, Any]] | Sequence[str]
Args = tuple[Any, ...]
Keywords = dict[str, Any]
ReadKey = Callable[[Args, Keywords], Hashable]

_ATOMS = frozenset((bool, int, float, str, type(None)))
_Parameter = inspect.Parameter
_VARIADIC = _Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD


def require_key(
    name: str, key: Any, parameters: Mapping[str, inspect.Parameter], knobs: Collection[str]
) -> Key:
    if callable(key):
        return key  # type: ignore[no-any-return]
    if not isinstance(key, list | tuple) or not all(isinstance(item, str) for item in key):
        raise InputError(
            f"{name}: key is a list of argument names, such as ['n'], or a function that gives a "
            f"dict for the arguments, not {key!r}."
        )
    for item in key:
        if item in knobs:
            raise InputError(
                f"{name}: {item!r} is both a knob and in the key. A knob is chosen by the tuner, "
                "and a key is given by the caller."
            )
    require_arguments(f"{name}: key", key, parameters)
    return list(dict.fromkeys(key))


def require_arguments(
    what: str, names: Iterable[str], parameters: Mapping[str, inspect.Parameter]
) -> None:
    takes_any = any(item.kind is item.VAR_KEYWORD for item in parameters.values())
    for name in names:
        if name not in parameters and not takes_any:
            raise InputError(
                f"{what} names {name!r}, which is not one of its arguments "
                f"({', '.join(parameters)}).{did_you_mean(name, parameters)}"
            )


class CallForm:
    """What follows from the number of a call's arguments and the names of its keywords."""

    def __init__(
        self,
        name: str,
        signature: inspect.Signature,
        key: Key,
        knobs: Collection[str],
        count: int,
        keywords: Sequence[str],
        *,
        is_launch: bool,
    ) -> None:
        self._name, self._key, self._is_launch = name, key, is_launch
        parameters = signature.parameters
        places = {keyword: count + at for at, keyword in enumerate(keywords)}
        try:
            # A launch also takes options, and heuristics may supply some of its arguments.
            named = {word: None for word in keywords if word in parameters or not is_launch}
            bound = signature.bind_partial(*range(count), **named).arguments
            if not is_launch:
                open_knobs = dict.fromkeys(knob for knob in knobs if knob not in bound)
                signature.bind(*range(count), **named | open_knobs)
        except TypeError as error:
            raise TypeError(f"{name}(): {error}") from None
        places |= {word: at for word, at in bound.items() if type(at) is int}
        labels = {at: word for word, at in places.items()}
        self.names = [labels.get(at, f"args[{at}]") for at in range(count + len(keywords))]
        """A label for each argument, the positional ones first."""
        self.given_knobs = frozenset(knob for knob in knobs if knob in places)
        self._places = {name: at for at, name in enumerate(self.names)}
        self._count, self._parameters, self._knobs = count, parameters, knobs
        self._select = self._selector(key) if not callable(key) else None
        self._entries = self._entries_by(key)

    def reader(self) -> ReadKey:
        """A function that gives equal values for calls with equal keys. Every call runs it."""
        entries, select = self._entries, self._select

        def read_entries(args: Args, keywords: Keywords) -> Hashable:
            found = entries(args, keywords)
            return (*found, *[v if type(v) in _ATOMS else _frozen(v) for v in found.values()])

        def read_arguments(args: Args, keywords: Keywords) -> Hashable:
            assert select is not None
            return (*[v if type(v) in _ATOMS else _frozen(v) for v in select(args, keywords)],)

        read = read_entries if select is None else read_arguments

        def read_launch(args: Args, keywords: Keywords) -> Hashable:
            return read(args, keywords), *_dtypes(args, keywords)

        return read_launch if self._is_launch else read

    def workload(self, args: Args, keywords: Keywords) -> Workload:
        entries = self._entries(args, keywords)
        if not isinstance(entries, Mapping) or not all(isinstance(word, str) for word in entries):
            raise InputError(
                f"{self._name}: key must give a dict from names to values, such as "
                f"{{'n': x.size}}, not {entries!r}."
            )
        return {
            word: to_json(_plain(value), f"{self._name}: the key's {word!r}")
            for word, value in entries.items()
        }

    def argument_types(self, args: Args, keywords: Keywords) -> str:
        """As in Triton, a launch is tuned apart for each choice of its tensors' dtypes."""
        values = zip(self.names, (*args, *keywords.values()), strict=True)
        typed = sorted((name, str(v.dtype)) for name, v in values if hasattr(v, "dtype"))
        return " ".join(map("=".join, typed)) if self._is_launch else ""

    def _entries_by(self, key: Key) -> Callable[[Args, Keywords], Mapping[str, Any]]:
        if (select := self._select) is not None:
            assert not callable(key)
            return lambda args, keywords: dict(zip(key, select(args, keywords), strict=True))
        assert callable(key)
        try:
            own = [*inspect.signature(key).parameters.values()]
        except (TypeError, ValueError):  # A built-in may have no signature.
            own = [_Parameter("args", _Parameter.VAR_POSITIONAL)]
        knobs = self._knobs
        if any(item.kind in _VARIADIC for item in own):
            if not self.given_knobs:
                return lambda args, keywords: key(*args, **keywords)
            return lambda args, keywords: key(
                *args, **{word: value for word, value in keywords.items() if word not in knobs}
            )
        wanted = self._arguments_for(own)
        take = self._selector([*wanted.values()])
        positional = [item.name for item in own if item.kind is not item.KEYWORD_ONLY]
        if [*wanted] == positional[: len(wanted)]:
            return lambda args, keywords: key(*take(args, keywords))
        return lambda args, keywords: key(**dict(zip(wanted, take(args, keywords), strict=True)))

    def _arguments_for(self, own: Sequence[inspect.Parameter]) -> dict[str, str]:
        """The argument for each of a key function's parameters: by name, or else by position."""
        declared = [name for name, item in self._parameters.items() if item.kind not in _VARIADIC]
        in_order = dict.fromkeys([*self.names[: self._count], *declared, *self.names])
        theirs = [name for name in in_order if name not in self._knobs]
        required = [item.name for item in own if item.default is item.empty]
        if {*required} <= {*theirs}:
            return {item.name: item.name for item in own if item.name in theirs}
        if len(required) > len(theirs):
            raise InputError(
                f"{self._name}: key takes ({', '.join(item.name for item in own)}), but the "
                f"arguments are ({', '.join(theirs)})."
            )
        return dict(zip((item.name for item in own), theirs, strict=False))

    def _selector(self, names: Sequence[str]) -> Callable[[Args, Keywords], Sequence[Any]]:
        """A function that gives the values of these arguments, or their defaults."""
        defaults, places = [], []
        for name in names:
            if name not in self._places:
                parameter = self._parameters.get(name)
                if parameter is None or parameter.default is parameter.empty:
                    raise InputError(f"{self._name}: the key needs {name!r}, which was not given.")
                defaults.append(parameter.default)
            places.append(self._places.get(name, len(self.names) + len(defaults) - 1))
        pick: Callable[[Args], Sequence[Any]]
        if len(places) > 1:
            pick = operator.itemgetter(*places)
        else:  # With one index, `itemgetter` would give no tuple.
            pick = operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
        return lambda args, keywords: pick(
            (*args, *keywords.values(), *defaults) if keywords or defaults else args
        )


def _dtypes(args: Args, keywords: Keywords) -> list[Any]:
    found = [value.dtype for value in args if type(value) not in _ATOMS and hasattr(value, "dtype")]
    if keywords:
        found += [(word, v.dtype) for word, v in keywords.items() if hasattr(v, "dtype")]
    return found


def _frozen(value: Any) -> Any:
    """A hashable stand-in for a value of a key, which holds no array."""
    if isinstance(value, (tuple, list)):  # A union of types would be built at every call.
        return (*[item if type(item) in _ATOMS else _frozen(item) for item in value],)
    if hasattr(value, "tolist") and not isinstance(value, type):
        return (value.shape, value.dtype) if value.shape else value.tolist()
    if isinstance(value, dict):
        return frozenset((name, _frozen(item)) for name, item in value.items())
    return value


def _plain(value: Any) -> Any:
    """An array stands for its shape and dtype. A dtype, a device or an enum stands for its name."""
    value = triton_kernels.spelt(value)
    if isinstance(value, tuple | list):
        return [*map(_plain, value)]
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, type):
        return value.__name__
    if hasattr(value, "tolist") and getattr(value, "shape", None):
        return {"shape": [*value.shape], "dtype": _plain(value.dtype)}
    if isinstance(value, enum.Enum):
        return value.value if type(value.value) in _ATOMS else value.name
    kind = type(value).__name__.lower()
    if kind.endswith(("dtype", "device")) or kind in ("layout", "memory_format"):
        return str(value).removeprefix("torch.")
    return value
