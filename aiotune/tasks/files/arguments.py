"""Descriptions of a kernel's arguments and expected outputs, from which a worker makes the arrays.

Fingerprints hash these classes' fields, so their names and their order cannot change.
"""

import ast
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from aiotune.core.errors import InputError, missing_file
from aiotune.measure.arg_roles import InOut, Out, Scratch
from aiotune.space.expression import Expression
from aiotune.space.operations import OPERATORS
from aiotune.tasks.files.located_value import LocatedValue

MAX_ARRAY_BYTES = 64 << 30
MAX_DATA_BYTES = 1 << 30
MAX_DIMENSIONS = 32
ROLES = ("in", "out", "inout", "scratch")
INDEX = "i"

_NUMPY = (
    "abs ceil clip cos cumsum exp floor log max maximum mean min minimum sin sort sqrt sum tanh "
    "transpose where"
)


class ArrayExpression(Expression):
    """An expression over whole arrays. Only a worker evaluates one, within its limits."""

    operators: ClassVar = OPERATORS | {ast.MatMult: operator.matmul}
    functions: ClassVar[Mapping[str, Callable[..., Any]]] = {
        name: getattr(np, name) for name in _NUMPY.split()
    }
    remedy = f" The functions are {', '.join(functions)}."


@dataclass(frozen=True)
class Uniform:
    """Random numbers from `low` up to, but not including, `high`."""

    low: float
    high: float
    seed: int | None = None

    @classmethod
    def default_for(cls, dtype: str) -> "Uniform":
        return cls(0, {"i": 100, "u": 100, "b": 2}.get(np.dtype(dtype).kind, 1))


@dataclass(frozen=True, eq=False)
class ArraySpec:
    shape: tuple[int, ...]
    dtype: str
    fill: float | Uniform | ArrayExpression | NDArray[Any]
    """An expression gives each element from its index in the flat array."""
    role: str = "in"

    def __post_init__(self) -> None:
        size = math.prod(self.shape[:MAX_DIMENSIONS]) * np.dtype(self.dtype).itemsize
        if len(self.shape) > MAX_DIMENSIONS or max(size, *self.shape, 0) > MAX_ARRAY_BYTES:
            raise InputError(
                f"An array has at most {MAX_ARRAY_BYTES >> 30} GB and {MAX_DIMENSIONS} sides."
            )
        if isinstance(self.fill, np.ndarray) and self.fill.size != math.prod(self.shape):
            raise InputError(
                f"The file holds {self.fill.size:,} numbers, but the array has "
                f"{math.prod(self.shape):,}."
            )
        if isinstance(self.fill, Uniform):
            if not self.fill.low < self.fill.high:
                raise InputError(f"No number lies from {self.fill.low} up to {self.fill.high}.")
            scalar(self.fill.low, self.dtype)
            scalar(self.fill.high - 1, self.dtype)
        elif isinstance(self.fill, int | float):
            scalar(self.fill, self.dtype)

    def values(self, rng: np.random.Generator, constants: Mapping[str, Any]) -> NDArray[Any]:
        fill: Any = self.fill
        if isinstance(fill, Uniform):
            rng = rng if fill.seed is None else np.random.default_rng(fill.seed)
            if np.dtype(self.dtype).kind in "fc":
                fill = rng.uniform(fill.low, fill.high, self.shape)
            else:
                fill = rng.integers(int(fill.low), int(fill.high), self.shape, np.dtype(self.dtype))
        elif isinstance(fill, ArrayExpression):
            fill = fill({**constants, INDEX: np.arange(math.prod(self.shape))})
        values = np.empty(self.shape, self.dtype)
        values.reshape(-1)[:] = np.reshape(fill, -1)
        return values


@dataclass(frozen=True, eq=False)
class ArgumentSpec:
    """A task's `args`: the function that makes the arguments from a random generator."""

    given: Sequence[Any]
    """Each argument's `ArraySpec`, or its number."""
    constants: Mapping[str, Any]

    def __call__(self, rng: np.random.Generator) -> list[Any]:
        return [self._make(arg, rng) if isinstance(arg, ArraySpec) else arg for arg in self.given]

    def _make(self, array: ArraySpec, rng: np.random.Generator) -> Any:
        if array.role == "out":
            return Out(array.shape, np.dtype(array.dtype))
        values = array.values(rng, self.constants)
        marker = {"inout": InOut, "scratch": Scratch}.get(array.role)
        return marker(values) if marker else values


@dataclass(frozen=True, eq=False)
class ReferenceSpec:
    """A task's `reference`: the function that gives the expected outputs from the inputs."""

    names: Sequence[str | None]
    """The names of the inputs, by which the expressions in `answers` refer to them."""
    answers: Sequence[ArrayExpression | ArraySpec]
    constants: Mapping[str, Any]

    def __call__(self, *inputs: Any) -> list[Any]:
        named = {name: value for name, value in zip(self.names, inputs, strict=True) if name}
        rng = np.random.default_rng(0)
        return [
            answer.values(rng, self.constants)
            if isinstance(answer, ArraySpec)
            else answer({**self.constants, **named})
            for answer in self.answers
        ]


def scalar(number: float, dtype: str) -> np.generic:
    kind = np.dtype(dtype)
    if kind.kind in "iub":
        low, high = (0, 1) if kind.kind == "b" else (np.iinfo(kind).min, np.iinfo(kind).max)
        fits = low <= number <= high and number % 1 == 0
        number = int(number)
    else:
        fits = abs(number) <= float(np.finfo(kind).max)
    if not fits:
        raise InputError(f"{number} does not fit the type {dtype}.")
    made: np.generic = kind.type(number)
    return made


def read_data(path: Path, dtype: str) -> NDArray[Any]:
    """Reads a .npy file, or else a file of raw binary numbers of `dtype`."""
    if not path.is_file():
        raise missing_file(path)
    if path.stat().st_size > MAX_DATA_BYTES:
        raise InputError(f"{path} holds more than {MAX_DATA_BYTES >> 30} GB.")
    if path.suffix.lower() != ".npy":
        if path.stat().st_size % np.dtype(dtype).itemsize:
            raise InputError(f"{path} does not hold a whole number of {dtype} values.")
        return np.fromfile(path, dtype)
    try:
        # Mapped first, so that a header cannot ask for more than the file has.
        data = np.array(np.lib.format.open_memmap(path, mode="r"))
    except Exception as error:
        raise InputError(f"{path} is no array in NumPy's format: {error}") from None
    if data.dtype.kind not in "biufc":
        raise InputError(f"{path} holds {data.dtype}, not numbers.")
    return data


def read_expression(entry: LocatedValue, known: Collection[str]) -> ArrayExpression:
    with entry.locate_errors():
        expression = ArrayExpression(entry.text())
    entry.require_names(expression, known)
    return expression
