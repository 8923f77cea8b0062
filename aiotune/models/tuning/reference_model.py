"""The user's model in ONNX Runtime, or in PyTorch for its programs: what a library must equal."""

import functools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

from aiotune.core.errors import InputError
from aiotune.core.excerpt import shorten
from aiotune.measure.meters import return_freed_memory
from aiotune.models.importers.source import Source, load_file
from aiotune.models.importers.torch_file import TorchReference
from aiotune.models.tuning.output_comparison import FLOAT16_TOLERANCE, FLOAT32_TOLERANCE
from aiotune.models.tuning.quantised_check import QuantisedCheck, quantises
from aiotune.models.tuning.samples import Feed

_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomUniform"}
_RANDOM |= {"RandomNormalLike", "RandomUniformLike"}
_CHOICES = {"ArgMax", "ArgMin", "NonMaxSuppression", "TopK"}
_HALVES = onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16


class ReferenceFailure(Exception):
    def __init__(self, text: str, *, is_of_inputs: bool) -> None:
        super().__init__(text)
        self.is_of_inputs = is_of_inputs  # If not, it cannot run the model at all.


class ReferenceModel:
    """ONNX Runtime runs unoptimised, so that it computes what the file says and no more."""

    def __init__(self, path: str, source: Source | None, fallback: Collection[str] = ()) -> None:
        """`source` may be None for a PyTorch program. `fallback` names the nodes that the library
        itself runs in ONNX Runtime."""
        self._model = onnx.ModelProto.FromString(source.model if source else b"")
        self._path, self._loaded, self._is_torch = path, source, path.endswith(".pt2")
        self._fallback = {node.partition(" ")[0] for node in fallback}
        self.name = "PyTorch" if self._is_torch else "ONNX Runtime"
        self._session: Any = None

    def run(self, feed: Feed) -> list[Any]:
        if self._session is None:
            self._session = self._open()
        try:
            return list(
                self._session.run(feed) if self._is_torch else self._session.run(None, feed)
            )
        except Exception as error:
            text = f"{self.name} fails on it: {shorten(str(error).strip(), 600)}"
            raise ReferenceFailure(text, is_of_inputs=True) from None

    def inner_values(self, feed: Feed, names: Sequence[str]) -> dict[str, Any]:
        """Those of the named values that it has. A program's are those of its ONNX form."""
        if self._source is None:
            return {}
        try:
            session = self._source.session(names, optimise=False)
            found = [output.name for output in session.get_outputs()]
            return dict(zip(found, session.run(None, feed), strict=True))
        except Exception:
            return {}

    def quantised_check(self, library: Path) -> QuantisedCheck | None:
        """None unless the model quantises its activations."""
        if self._is_torch or not quantises(self._model) or self._source is None:
            return None
        return QuantisedCheck(self._source, library)

    def close(self) -> None:
        """Free the session, and an ONNX file's weights, which can be read again."""
        self._session = None
        if not self._is_torch:
            self._loaded = None
        return_freed_memory()

    @property
    def _source(self) -> Source | None:
        if self._loaded is None and not self._is_torch:
            self._loaded = load_file(self._path)
        return self._loaded

    @functools.cached_property
    def tolerance(self) -> float:
        """A reference that computes in 16 bits rounds far more than we do."""
        graph = self._model.graph
        types = {tensor.data_type for tensor in graph.initializer}
        types |= {value.type.tensor_type.elem_type for value in graph.input}
        types |= {
            a.i
            for node in graph.node
            if node.op_type == "Cast"
            for a in node.attribute
            if a.name == "to"
        }
        return FLOAT32_TOLERANCE if types.isdisjoint(_HALVES) else FLOAT16_TOLERANCE

    @functools.cached_property
    def random_values(self) -> dict[str, str]:
        """The values that depend on a random operator, each with that operator."""
        graph = self._model.graph
        constants = {tensor.name: tensor for tensor in graph.initializer}
        constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
        modes = [
            node.input[2] for node in graph.node if node.op_type == "Dropout" and node.input[2:]
        ]
        drops = any(m not in constants or numpy_helper.to_array(constants[m]) for m in modes if m)
        return self._values_after(_RANDOM | ({"Dropout"} if drops else set()))

    @functools.cached_property
    def values_after_choices(self) -> dict[str, str]:
        """The same for operators, left to ONNX Runtime, whose result jumps at a tie."""
        return self._values_after(_CHOICES & self._fallback)

    def _open(self) -> Any:
        try:
            if self._is_torch:
                return TorchReference(self._path)
            assert self._source is not None
            return self._source.session(optimise=False)
        except InputError as error:
            text = str(error).replace("cannot run it either", "cannot run the model")
            raise ReferenceFailure(text, is_of_inputs=False) from None

    def _values_after(self, operators: Collection[str]) -> dict[str, str]:
        functions = {function.name: function for function in self._model.functions}

        def within(node: Any) -> Iterator[Any]:
            yield node
            bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
            for body in bodies + (
                [functions[node.op_type]] if node.op_type in functions and node.domain else []
            ):
                for inner in body.node:
                    yield from within(inner)

        found: dict[str, str] = {}
        for node in self._model.graph.node if operators else ():
            for inner in within(node):
                causes = [inner.op_type] * (inner.op_type in operators)
                for cause in causes + [found[name] for name in inner.input if name in found]:
                    found |= dict.fromkeys(filter(None, node.output), cause)
        return found
