"""The sizes that a model's inputs may have: those of a sample, and sensible ones without any."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from aiotune.core.errors import InputError, did_you_mean
from aiotune.models.graph.program import Port, Requirement
from aiotune.models.graph.sizes import Sizes, evaluate, product, symbols_of
from aiotune.models.tuning.samples import Sample

Role = Literal["batch", "channels", "side", "audio", "length", "cache", "total", "count"]
"""`total` is the cache's length plus the new tokens'. `count` is a mask's number of real tokens."""

_USUAL: dict[Role, int] = {"batch": 1, "channels": 3, "side": 224, "audio": 16_000}
_USUAL |= {"length": 128, "cache": 128}
_SHORT_TEXT, _STEPS_PER_PROMPT = 32, 64
_FAR: dict[Role, tuple[int, ...]] = {
    "length": (1, 2, 4, 8, 16, 64, 512),
    "batch": (1, 2, 4, 8, 32),
    "side": (32, 96, 640),
    "audio": (4000, 160_000),
    "cache": (2048,),
    "count": (1, 4, 16, 64, 512),
}
_ODD: dict[Role, int] = {"batch": 3, "side": 67, "audio": 4001, "length": 13, "cache": 5}
_MAX_ELEMENTS = 1 << 22  # Of an input whose sizes were guessed.
_SEARCH_RADIUS, _MAX_REPAIRS = 64, 16


class InputSizes:
    def __init__(
        self,
        ports: Iterable[Port],
        requirements: Sequence[Requirement] = (),
        counts: Mapping[str, str] | None = None,
    ) -> None:
        self.ports = {port.name: port for port in ports}
        self.counts = dict(counts or {})
        self.roles = _roles(self.ports.values())
        self.roles.update(dict.fromkeys(self.counts, "count"))
        known = self.roles.keys()
        self._requirements = [r for r in requirements if known >= {*symbols_of(r.left, r.right)}]

    @property
    def are_numbers(self) -> bool:
        """Whether every input is a tensor of numbers, and so can be made up."""
        return all(port.dtype != "object" for port in self.ports.values())

    def shape(self, name: str, sizes: Sizes) -> tuple[int, ...]:
        return tuple(evaluate(side, sizes) for side in self.ports[name].shape or ())

    def of_sample(self, sample: Sample) -> dict[str, int]:
        feed = sample.feed()
        try:
            return self._of(feed)
        except InputError as error:
            raise InputError(f"{sample.name} does not fit: {error}") from None

    def _of(self, feed: Mapping[str, Any]) -> dict[str, int]:
        """The sizes of a user's arrays, or an error that names the input that does not fit."""
        listing = ", ".join(f"{name} {_show(port)}" for name, port in self.ports.items())
        for name in sorted(feed.keys() - self.ports.keys()):
            hint = did_you_mean(name, self.ports)
            raise InputError(f"the model has no input {name!r}.{hint} Its inputs: {listing}.")
        sizes: dict[str, int] = {}
        given_by: dict[str, str] = {}
        for name, port in self.ports.items():
            if name not in feed:
                raise InputError(f"input {name!r} is missing. The inputs are: {listing}.")
            for symbol, length in _open_sides(port, feed[name]):
                if sizes.setdefault(symbol, length) != length:
                    raise InputError(
                        f"{symbol} is {length} in input {name!r}, but {sizes[symbol]} in "
                        f"{given_by[symbol]!r}."
                    )
                given_by.setdefault(symbol, name)
        sizes |= {symbol: int(np.count_nonzero(feed[name])) for symbol, name in self.counts.items()}
        for unmet in self._unmet(sizes):
            symbols = symbols_of(unmet.left, unmet.right)
            names = dict.fromkeys(repr((self.counts | given_by)[symbol]) for symbol in symbols)
            shown = show_sizes([{symbol: sizes[symbol] for symbol in symbols}])
            raise InputError(f"{unmet.reason}, but input {' with '.join(names)} has {shown}.")
        return sizes

    def assumed(self) -> list[tuple[dict[str, int], float]]:
        """Sizes that such a model is likely to meet, and how often each comes."""
        likely: list[tuple[dict[Role, int], float]] = [({}, 1), ({"length": _SHORT_TEXT}, 1)]
        if "cache" in self.roles.values():
            likely = [({"length": 1}, _STEPS_PER_PROMPT), ({"cache": 1}, 1)]
        found = [(self._near({}, _USUAL | values), times) for values, times in likely]
        if not (allowed := [(sizes, times) for sizes, times in found if sizes is not None]):
            raise InputError(
                f"no values of {', '.join(self.roles)} were found that it allows. Give real "
                "inputs with --samples (samples=), or fix the sizes with --input-shapes."
            )
        return allowed

    def far_from(self, usual: Sizes) -> list[dict[str, int]]:
        """Allowed sizes from the least to large ones, which a library should also serve well."""
        changes: list[dict[Role, int]] = [
            {role: value} | ({"batch": 1} if role == "length" else {})
            for role, values in _FAR.items()
            if role in self.roles.values()
            for value in values
        ]
        return _distinct(self._near(usual, change) for change in changes)

    def as_prompt(self, sizes: Sizes) -> Sizes:
        """With an empty cache in place of one token's. A decoder's attention rests on its first
        token, so a made-up one would magnify rounding a hundred times."""
        is_prompt = any(sizes[name] == 1 for name, role in self.roles.items() if role == "cache")
        return (self._near(sizes, {"cache": 0}) if is_prompt else None) or sizes

    def awkward(self, usual: Sizes) -> list[dict[str, int]]:
        """The allowed sizes nearest to odd ones and to 1, at which a kernel's tails show."""
        odd = self._with(usual, _ODD)
        sides = [symbol for symbol, role in self.roles.items() if role == "side"]
        odd |= {symbol: odd[symbol] + 30 * at for at, symbol in enumerate(sides)}
        ones = self._with(usual, dict.fromkeys(_ODD, 1))
        found = _distinct([self._repaired(odd), self._repaired(ones)])
        return [sizes for sizes in found if sizes != usual]

    def _near(self, usual: Sizes, values: Mapping[Role, int]) -> dict[str, int] | None:
        sizes = self._with(usual, values)
        for name, port in self.ports.items():
            while not usual and math.prod(self.shape(name, sizes)) > _MAX_ELEMENTS:
                largest = max(symbols_of(*port.shape or ()), key=sizes.__getitem__, default=None)
                if largest is None or sizes[largest] <= _SHORT_TEXT:
                    break
                sizes[largest] //= 2
        return self._repaired(sizes)

    def _with(self, usual: Sizes, values: Mapping[Role, int]) -> dict[str, int]:
        sizes = {name: values.get(role, usual.get(name, 0)) for name, role in self.roles.items()}
        by_role = {role: sizes[name] for name, role in reversed(self.roles.items())}
        total = by_role.get("cache", 0) + by_role.get("length", 1)
        sizes |= {name: total for name, role in self.roles.items() if role == "total"}
        for symbol, name in self.counts.items():
            tokens = evaluate(product(self.ports[name].shape or ()), sizes)
            sizes[symbol] = min(values.get("count", (tokens + 1) // 2), tokens)
        return sizes

    def _repaired(self, wanted: dict[str, int]) -> dict[str, int] | None:
        """A local search: change the one symbol that meets the most requirements, by the least."""
        sizes = dict(wanted)
        for _ in range(_MAX_REPAIRS):
            if not (unmet := self._unmet(sizes)):
                return sizes
            first = unmet[0]
            gap = abs(evaluate(first.left - first.right, sizes))
            moves = [
                (
                    len(self._unmet(changed)),
                    abs(math.log((value + 1) / (wanted[name] + 1))),
                    name,
                    value,
                )
                for name in symbols_of(first.left, first.right)
                for value in _values_near(sizes[name], gap)
                if _holds(first, changed := sizes | {name: value})
            ]
            if moves:
                *_, name, sizes[name] = min(moves)
            else:  # Several symbols are too small together, as the sides of an image can be.
                sizes |= {name: 2 * sizes[name] + 1 for name in symbols_of(first.left, first.right)}
        return None

    def _unmet(self, sizes: Sizes) -> list[Requirement]:
        return [required for required in self._requirements if not _holds(required, sizes)]


def show_sizes(seen: Sequence[Sizes]) -> str:
    """As in `batch 1, sequence 8 to 96`."""
    values = {name: sorted({sizes[name] for sizes in seen}) for name in seen[0]}
    return ", ".join(
        f"{name} {' and '.join(map(str, some)) if len(some) < 3 else f'{some[0]} to {some[-1]}'}"
        for name, some in values.items()
    )


def _roles(ports: Iterable[Port]) -> dict[str, Role]:
    """Guess what each symbol stands for, from names and from the place of its axis."""
    guesses: dict[str, list[Role]] = {}
    for port in ports:
        for axis, side in enumerate(port.shape or ()):
            for symbol in symbols_of(side):
                guesses.setdefault(symbol, []).append(_role(port, axis, symbol.lower()))
    has_cache = any("cache" in roles for roles in guesses.values())
    return {
        symbol: next((r for r in roles if r != "total"), "total" if has_cache else "length")
        for symbol, roles in guesses.items()
    }


def _role(port: Port, axis: int, symbol: str) -> Role:
    shape, name = port.shape or (), port.name.lower()
    is_first = axis == 0 and (len(shape) > 1 or port.dtype != "float32")
    if "batch" in symbol or (is_first and not re.search("seq|len|time|token", symbol)):
        return "batch"
    if re.search("past|cache", name) and len(shape) > 2:
        return "cache"
    if "mask" in name and axis == len(shape) - 1 and len(shape) == 2:
        return "total"
    if len(shape) == 4 and "mask" not in name:
        are_last = isinstance(shape[3], int) and shape[3] <= 4
        return "side" if axis > 1 or are_last else "channels"
    is_audio = re.search("audio|wav|pcm|input_values|samples", f"{name} {symbol}")
    return "audio" if is_audio and port.dtype == "float32" else "length"


def _open_sides(port: Port, given: Any) -> list[tuple[str, int]]:
    if port.dtype != "object" and (dtype := np.asarray(given).dtype).name != port.dtype:
        raise InputError(
            f"input {port.name!r} has dtype {dtype}, but the model takes {port.dtype}. Convert it "
            f"with .astype({port.dtype!r})."
        )
    if port.shape is None:
        return []
    shape = np.shape(given)
    pairs = list(zip(port.shape, shape, strict=False))
    if len(shape) != len(port.shape) or any(isinstance(a, int) and a != b for a, b in pairs):
        raise InputError(
            f"input {port.name!r} has shape {list(shape)}, but the model takes {_show(port)}."
        )
    return [(str(side), length) for side, length in pairs if not isinstance(side, int)]


def _show(port: Port) -> str:
    return port.dtype + ("" if port.shape is None else f"[{','.join(map(str, port.shape))}]")


def _holds(required: Requirement, sizes: Sizes) -> bool:
    left, right = evaluate(required.left, sizes), evaluate(required.right, sizes)
    return left == right if required.relation == "==" else left <= right


def _values_near(value: int, gap: int) -> list[int]:
    close = range(value - _SEARCH_RADIUS, value + _SEARCH_RADIUS + 1)
    values = {*close, value - gap, value + gap, *(1 << power for power in range(17))}
    return [candidate for candidate in values if candidate > 0]


def _distinct(found: Iterable[dict[str, int] | None]) -> list[dict[str, int]]:
    return [*{tuple(sizes.items()): sizes for sizes in found if sizes is not None}.values()]
