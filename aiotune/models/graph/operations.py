"""The element-wise operations of graphs and epilogues, and what each means in NumPy.

Operands have one dtype, but for `where`'s condition. Arithmetic is on float32 and on integers,
which wrap. `cast` and `where` also take float16 and float64.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np


def _divide(a: Any, b: Any) -> Any:
    """Integers round towards zero. A kernel raises if an integer divisor is 0."""
    return np.divide(a, b) if np.asarray(a).dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _index(index: Any, bound: Any) -> Any:
    """A negative index counts from the end. A kernel raises if one is out of range."""
    if np.any((index < -bound) | (index >= bound)):
        raise IndexError("an index is out of range")
    return np.where(index < 0, index + bound, index)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": _divide,
    "remainder": np.fmod,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "power": np.power,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": lambda x: np.vectorize(math.erf, [np.float32])(x),
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "equal": np.equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "where": np.where,
    "index": _index,
    "cast": np.asarray,  # Its caller converts every result to the step's dtype.
}
COMPARISONS = ("equal", "less", "less_equal")
