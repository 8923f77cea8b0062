"""The kinds of knob. Values are addressed by position, so that they need never be listed."""

import copy
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from itertools import islice
from random import Random
from typing import Any

from aiotune.core.errors import InputError, require_count
from aiotune.core.jsonvalue import canonical, to_json
from aiotune.space.factors import divisors_up_to, prime_powers

MAX_LISTED_VALUES = 1_000_000
MAX_FACTORED = 10**12
MAX_PARTS = 256

Condition = str | Callable[..., Any]

_logger = logging.getLogger("aiotune")


class Knob(ABC):
    """A sequence of distinct JSON values, which may be too long for `len`."""

    size: int

    @abstractmethod
    def value(self, position: int) -> Any:
        """The value at a position below `size`. The caller may change it."""

    @abstractmethod
    def position(self, value: Any) -> int | None:
        """Where a value is, or None if it is not one of the knob's."""

    @property
    def continuous(self) -> bool:
        """Whether the knob is a `uniform` or a `log_uniform`, with or without conditions."""
        return False

    def draw(self, rng: Random) -> int:
        """A random position."""
        return rng.randrange(self.size)

    def near(self, position: int) -> list[int]:
        """The positions of a few values most like this one."""
        steps = [sign << power for power in range(0, self.size.bit_length(), 2) for sign in (1, -1)]
        return [position + step for step in steps if 0 <= position + step < self.size]

    def evenly_spaced(self, max_count: int) -> list[int]:
        count = min(self.size, max_count)
        return [(self.size - 1) * step // max(count - 1, 1) for step in range(count)]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, position: int) -> Any:
        return self.value(range(self.size)[position])

    def __iter__(self) -> Iterator[Any]:
        return map(self.value, range(self.size))

    def __contains__(self, value: object) -> bool:
        return self.position(list(value) if isinstance(value, tuple) else value) is not None


class Listed(Knob):
    def __init__(self, values: Iterable[Any]) -> None:
        distinct = {canonical(value): value for value in values}
        self._values = list(distinct.values())
        self._positions = {key: position for position, key in enumerate(distinct)}
        self._nested = any(isinstance(value, list | dict) for value in self._values)
        self.size = len(self._values)

    def value(self, position: int) -> Any:
        value = self._values[position]
        return copy.deepcopy(value) if self._nested else value

    def position(self, value: Any) -> int | None:
        return self._positions.get(str(value) if type(value) is int else canonical(value))

    def __repr__(self) -> str:
        return repr(self._values)


class Stepped(Knob):
    def __init__(self, values: range) -> None:
        self._range = values
        self.size = (values[-1] - values.start) // values.step + 1 if values else 0

    @property
    def values(self) -> range:
        return self._range

    def value(self, position: int) -> int:
        return self._range[position]

    def position(self, value: Any) -> int | None:
        return self._range.index(value) if type(value) is int and value in self._range else None

    def __repr__(self) -> str:
        return repr(self._range)


class Split(Knob):
    """Ordered factorisations of `n`. A position has a digit per prime: how its power is shared."""

    def __init__(self, n: int, parts: int) -> None:
        self._n, self._parts = n, parts
        self._primes = _factorise(n)
        self.size = math.prod(_compositions(power, parts) for power in self._primes.values())

    @property
    def n(self) -> int:
        return self._n

    @property
    def parts(self) -> int:
        return self._parts

    def value(self, position: int) -> list[int]:
        factors = [1] * self._parts
        for prime, left in self._primes.items():
            position, digit = divmod(position, _compositions(left, self._parts))
            for part in range(self._parts - 1):
                while digit >= (skipped := _compositions(left, self._parts - part - 1)):
                    digit -= skipped
                    left -= 1
                    factors[part] *= prime
            factors[-1] *= prime**left
        return factors

    def position(self, value: Any) -> int | None:
        if not isinstance(value, list) or len(value) != self._parts:
            return None
        if any(type(factor) is not int or factor < 1 for factor in value):
            return None
        if math.prod(value) != self._n:
            return None
        position = 0
        for prime, power in reversed(self._primes.items()):
            position *= _compositions(power, self._parts)
            for part, factor in enumerate(value[:-1]):
                while factor % prime == 0:
                    position += _compositions(power, self._parts - part - 1)
                    power -= 1
                    factor //= prime
        return position

    def near(self, position: int) -> list[int]:
        """The splits that move one prime factor from one part to another."""
        factors = self.value(position)
        moves = []
        for prime in self._primes:
            for source in (part for part, factor in enumerate(factors) if factor % prime == 0):
                for target in (part for part in range(self._parts) if part != source):
                    moved = factors.copy()
                    moved[source] //= prime
                    moved[target] *= prime
                    moves.append(self.position(moved))
        return [move for move in moves if move is not None]

    def __repr__(self) -> str:
        return f"split({self._n}, {self._parts})"


class Permutation(Knob):
    """The orders of some items, in lexicographic sequence. A position is a Lehmer code."""

    def __init__(self, items: Listed) -> None:
        self.items = items
        self.size = math.factorial(items.size)

    def value(self, position: int) -> list[Any]:
        left = list(self.items)
        order = []
        while left:
            choice, position = divmod(position, math.factorial(len(left) - 1))
            order.append(left.pop(choice))
        return order

    def position(self, value: Any) -> int | None:
        if not isinstance(value, list) or len(value) != self.items.size:
            return None
        left: list[int | None] = list(range(self.items.size))
        position = 0
        for item in map(self.items.position, value):
            if item not in left:
                return None
            position = position * len(left) + left.index(item)
            left.remove(item)
        return position

    def near(self, position: int) -> list[int]:
        """The orders that swap two adjacent items."""
        order = self.value(position)
        swaps = (
            self.position([*order[:at], order[at + 1], order[at], *order[at + 2 :]])
            for at in range(len(order) - 1)
        )
        return [swap for swap in swaps if swap is not None]

    def __repr__(self) -> str:
        return f"permutation({self.items!r})"


class Conditional(Knob):
    """A knob that exists only where its conditions hold. Position 0 is None; `inner`'s follow."""

    def __init__(self, conditions: tuple[Condition, ...], inner: Knob) -> None:
        self.conditions = conditions
        self.inner = inner
        self.size = inner.size + 1

    def value(self, position: int) -> Any:
        return self.inner.value(position - 1) if position else None

    def position(self, value: Any) -> int | None:
        if value is None:
            return 0
        position = self.inner.position(value)
        return None if position is None else position + 1

    @property
    def continuous(self) -> bool:
        return self.inner.continuous

    def draw(self, rng: Random) -> int:
        if not self.continuous:
            return super().draw(rng)
        # A range counts as one value, or the configs without it would never be drawn.
        return rng.randrange(2) and 1 + self.inner.draw(rng)

    def evenly_spaced(self, max_count: int) -> list[int]:
        if not self.continuous:
            return super().evenly_spaced(max_count)
        return [0, *(position + 1 for position in self.inner.evenly_spaced(max_count))]

    def near(self, position: int) -> list[int]:
        if not position:
            return super().near(position)
        return [near + 1 for near in self.inner.near(position - 1)]

    def __repr__(self) -> str:
        text = repr(self.inner)
        for condition in reversed(self.conditions):
            text = f"when({condition!r}, {text})"
        return text


def pow2(lo: int, hi: int) -> list[int]:
    """The powers of two from `lo` to `hi`, both included.

    >>> pow2(8, 64)
    [8, 16, 32, 64]
    """
    require_count("pow2's lo", lo, 0)
    require_count("pow2's hi", hi, 1)
    powers = [1 << power for power in range(int(hi).bit_length()) if 1 << power >= lo]
    if not powers:
        raise InputError(f"pow2({lo}, {hi}) is empty: no power of two lies between them.")
    return powers


def divisors(n: int) -> list[int]:
    """The numbers that divide `n`, in rising order.

    >>> divisors(12)
    [1, 2, 3, 4, 6, 12]
    """
    require_count("divisors' n", n, 1)
    return divisors_up_to(_factorise(int(n)), int(n)) or []


def split(n: int, parts: int) -> Knob:
    """Every way to write `n` as an ordered product of `parts` factors, such as a loop's tiles.

    >>> list(split(4, 2))
    [[1, 4], [2, 2], [4, 1]]
    """
    require_count("split's n", n, 1)
    require_count("split's parts", parts, 1)
    if parts > MAX_PARTS:
        raise InputError(f"split makes at most {MAX_PARTS} parts, not {parts}.")
    return Split(int(n), int(parts))


def permutation(items: Iterable[Any]) -> Knob:
    """Every order of `items`, such as the order of loops.

    >>> list(permutation("ij"))
    [['i', 'j'], ['j', 'i']]
    """
    given = to_json(list(islice(items, MAX_PARTS + 1)), "permutation")
    if len(given) > MAX_PARTS:
        raise InputError(f"permutation orders at most {MAX_PARTS} items.")
    distinct = Listed(given)
    if not given or distinct.size < len(given):
        raise InputError(f"permutation needs one or more distinct items, not {given!r}.")
    return Permutation(distinct)


def when(condition: Condition, values: Iterable[Any]) -> Knob:
    """A knob that takes one of `values` where `condition` holds, and is None elsewhere.

    >>> from aiotune import Space
    >>> space = Space({"algo": ["direct", "tiled"], "tile": when("algo == 'tiled'", [8, 16])})
    >>> [tuple(config.values()) for config in space]
    [('direct', None), ('tiled', 8), ('tiled', 16)]
    """
    if not isinstance(condition, str) and not callable(condition):
        raise InputError(
            "when takes a condition first: a string, such as \"algo == 'tiled'\", or a function, "
            f"not {condition!r}."
        )
    call = f"when({getattr(condition, '__name__', condition)}, ...)"
    inner = as_knob(call, values)
    if isinstance(inner, Conditional):
        return Conditional((condition, *inner.conditions), inner.inner)
    if None in inner:
        raise InputError(
            f"{call} lists None, which stands for an inactive knob. Use another value."
        )
    return Conditional((condition,), inner)


def as_knob(name: str, values: Any) -> Knob:
    """Checks the values that the user gave for a knob, and makes a `Knob` of them."""
    knob: Knob
    if isinstance(values, Knob):
        knob = values
    elif isinstance(values, range):
        knob = Stepped(values)
    elif _is_distribution(values):
        raise InputError(
            f"Knob {name!r} is a distribution, which a space does not take. For a range, "
            "write uniform(lo, hi) or log_uniform(lo, hi), with integer=True for whole numbers."
        )
    elif isinstance(values, Set):
        raise InputError(f"Knob {name!r} is a set, which has no order. Give sorted(...) of it.")
    elif isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InputError(
            f"Knob {name!r} needs a list, tuple or range of values. To fix it, write [{values!r}]."
        )
    else:
        listed = list(islice(values, MAX_LISTED_VALUES + 1))
        if len(listed) > MAX_LISTED_VALUES:
            raise InputError(
                f"Knob {name!r} lists more than {MAX_LISTED_VALUES:,} values. Use a range."
            )
        if listed and _is_distribution(listed[0]):
            return as_knob(name, listed[0])  # It raises, with the hint.
        knob = Listed(to_json(listed, f"Knob {name!r}"))
        if isinstance(values, tuple) and knob.size == len(values) == 2:
            _hint_at_range(name, *knob)
    if knob.size == 0:
        raise InputError(f"Knob {name!r} has no values, so the space is empty.")
    return knob


def _is_distribution(value: Any) -> bool:
    return type(value).__module__.startswith(("scipy.stats.", "optuna.distributions"))


def _hint_at_range(name: str, lo: Any, hi: Any) -> None:
    """Other tuners read a pair of floats as a range. Here it has always been two values."""
    if {type(lo), type(hi)} in ({float}, {int, float}) and lo < hi:
        _logger.warning(
            f"Knob {name!r} takes only the two values {lo} and {hi}. For any number between them, "
            f"write uniform({lo}, {hi}){f' or log_uniform({lo}, {hi})' * (lo > 0)}. "
            "If two values are meant, give them as a list."
        )


def _compositions(power: int, parts: int) -> int:
    return math.comb(power + parts - 1, power)


def _factorise(n: int) -> dict[int, int]:
    if n > MAX_FACTORED:
        raise InputError(f"{n} is too large to factorise; the limit is {MAX_FACTORED:,}.")
    powers = prime_powers(n)
    assert powers is not None
    return powers
