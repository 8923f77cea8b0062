"""Checks a quantised model layer by layer, to one quantisation step.

One value that rounds the other way changes every later layer, so that two right runs of a deep
model end several steps apart, and no limit on its outputs could catch a wrong scale. So ONNX
Runtime is fed the library's own codes wherever the model quantises, and must give the next ones.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from aiotune.models.importers.source import Source
from aiotune.models.runtime.native import NativeModel
from aiotune.models.tuning.output_comparison import Comparison, compare
from aiotune.models.tuning.samples import Feed

_QUANTISING = ("QuantizeLinear", "DynamicQuantizeLinear", "QGemm")
_SHARE_THAT_MAY_DIFFER, _ALWAYS_ALLOWED = 0.01, 2
_MOST_STEPS = 8
"""A layer may round twice, as before a residual sum, and its first step may be the larger."""
_UNSEEN_ROUNDING = 0.1
"""The relative L2 error allowed after codes that only one side shows."""


def quantises(model: Any) -> bool:
    return any(_makes_codes(node) or _hides_codes(node) for node in model.graph.node)


class QuantisedCheck:
    def __init__(self, source: Source, library: Path) -> None:
        self._source, self._native = source, NativeModel(library, None)
        self._model = onnx.ModelProto.FromString(source.model)
        nodes, outputs = self._model.graph.node, {value.name for value in self._model.graph.output}
        self._quantised = {node.output[0] for node in nodes if _makes_codes(node)} - outputs
        self.has_unseen_codes = any(map(_hides_codes, nodes))
        self._sessions: dict[tuple[str, ...], Any] = {}

    def run(self, feed: Feed) -> tuple[list[Any], Iterator[tuple[str, str]]]:
        """The reference's outputs given our codes; and each of ours that differs, with how."""
        ours: dict[str, NDArray[Any]] = {}

        def keep(name: str, value: NDArray[Any]) -> None:
            if name in self._quantised and value.dtype in (np.uint8, np.int8):
                ours[name] = np.array(value, order="C")

        self._native.trace(feed, keep)
        if (names := tuple(ours)) not in self._sessions:
            self._sessions[names] = self._open(names)
        session, dtypes = self._sessions[names]
        for name, codes in ours.items():
            if codes.dtype != dtypes[name]:  # The library holds int8 codes 128 higher.
                ours[name] = (codes ^ 128).view(dtypes[name])
        values = session.run(None, {**feed, **ours})
        count = len(self._model.graph.output)
        pairs = zip(names, values[count:], strict=True)
        found = ((name, compare_codes(ours[name], wanted).problem) for name, wanted in pairs)
        return values[:count], ((name, how) for name, how in found if how)

    def _open(self, names: Sequence[str]) -> tuple[Any, dict[str, str]]:
        """A session that takes each of these as an input, and gives its own value of it."""
        kinds = {
            value.name: value.type
            for value in self._source.session(names, optimise=False).get_outputs()
        }
        dtypes = {name: kinds[name].removeprefix("tensor(").removesuffix(")") for name in names}
        model = onnx.ModelProto.FromString(self._source.model)
        for node in model.graph.node:
            if node.output and node.output[0] in dtypes:
                node.output[0] += " (reference)"
        for name, dtype in dtypes.items():
            kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, None))
            model.graph.output.add(name=f"{name} (reference)")
        return replace(self._source, model=model.SerializeToString()).session(
            optimise=False
        ), dtypes


def compare_codes(got: NDArray[Any], wanted: NDArray[Any]) -> Comparison:
    """A few may differ, where a sum is within rounding of half a step."""
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return compare(got, wanted)
    steps = np.abs(got.astype(np.int16) - wanted)
    count, most = np.count_nonzero(steps), int(steps.max(initial=0))
    if count <= max(_SHARE_THAT_MAY_DIFFER * steps.size, _ALWAYS_ALLOWED) and most <= _MOST_STEPS:
        return Comparison(most / 255)
    where = f"in {count / steps.size:.1%} of its quantised values"
    return Comparison(most / 255, f"{where}, by up to {most} step{'s' * (most > 1)}")


def compare_loosely(got: Any, wanted: Any) -> Comparison:
    """For outputs that follow roundings which could not be made to agree."""
    found = compare(got, wanted)
    if found.problem is None or not np.isfinite(found.error) or wanted.dtype.kind != "f":
        return found
    finite = np.isfinite(wanted)
    gap, size = (np.linalg.norm(values[finite]) for values in (got - wanted, wanted))
    return Comparison(found.error) if gap <= _UNSEEN_ROUNDING * size else found


def _hides_codes(node: Any) -> bool:
    """Whether it quantises its input within itself, as `MatMulNBits` does at accuracy level 4."""
    levels = [attribute.i for attribute in node.attribute if attribute.name == "accuracy_level"]
    return bool(node.op_type == "DynamicQuantizeMatMul" or levels == [4])


def _makes_codes(node: Any) -> bool:
    return bool(node.op_type.startswith("QLinear") or node.op_type in _QUANTISING)
