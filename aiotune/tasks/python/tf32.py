"""The tolerance for Triton kernels whose `tl.dot` may round float32 to TF32, as it does by default.

TF32 has the 10 mantissa bits of float16, so results that it has touched are held to that precision.
"""

import ast
import dataclasses
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from aiotune.measure.check import Tolerance
from aiotune.process import triton_kernels

_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)


@dataclasses.dataclass(frozen=True)
class Tf32Tolerance(Tolerance):
    def default_rtol(self, expected: np.dtype[Any], got: np.dtype[Any]) -> float:
        rtol, plain = super().default_rtol(expected, got), Tolerance()
        is_single = rtol == plain.default_rtol(_SINGLE, _SINGLE)
        return plain.default_rtol(_HALF, _HALF) if is_single else rtol

    def is_wider_for(self, dtype: np.dtype[Any]) -> bool:
        return self.default_rtol(dtype, dtype) > super().default_rtol(dtype, dtype)


def may_use_tf32(values: Iterable[Any]) -> bool:
    """Whether a Triton function among these values has a `dot` that does not rule TF32 out."""
    definitions = filter(triton_kernels.is_definition, values)
    trees = (ast.parse(triton_kernels.text_of(definition)) for definition in definitions)
    return any(_is_tf32_dot(node) for tree in trees for node in ast.walk(tree))


def _is_tf32_dot(node: ast.AST) -> bool:
    """A precision that is no literal may be a knob, and so may be TF32."""
    if not isinstance(node, ast.Call) or ast.unparse(node.func).rpartition(".")[2] != "dot":
        return False
    given = dict(zip(("input_precision", "allow_tf32"), node.args[3:], strict=False))
    given |= {keyword.arg or "": keyword.value for keyword in node.keywords}
    for name, tf32 in (("input_precision", "tf32"), ("allow_tf32", True)):
        if name in given and (value := getattr(given[name], "value", tf32)) is not None:
            return not isinstance(given[name], ast.Constant) or value == tf32
    return os.environ.get("TRITON_F32_DEFAULT", "tf32") == "tf32"
