"""A compiled model, ready to call."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiotune.core.errors import InputError, did_you_mean, missing_file, require_count
from aiotune.models.runtime.node_arg import NodeArg

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from aiotune.models.runtime.native import NativeModel
    from aiotune.models.runtime.relax_library import RelaxLibrary


class Model:
    """Call it with arrays by input name, as keywords or in one dict, for the list of outputs.

    Any number of threads may call it at once. It can stand in for `onnxruntime.InferenceSession`.
    """

    def __init__(self, library: "NativeModel | RelaxLibrary", folder: Path) -> None:
        self._library = library
        self.metadata = library.metadata
        self.inputs = library.inputs
        """The inputs by name. Each has a `dtype`, and a `shape` whose open sizes are text."""
        self.outputs = list(library.outputs)
        source = library.metadata.get("source")
        self.source = source and Path(folder, source)
        """The ONNX file that it was compiled from, if known. The path moves with the library."""

    @property
    def threads(self) -> int:
        return self._library.threads

    @threads.setter
    def threads(self, count: int) -> None:
        require_count("threads", count, 1)
        self._library.threads = count

    def __call__(
        self, inputs: Mapping[str, Any] | None = None, /, **named: Any
    ) -> list["NDArray[Any]"]:
        return self._library.run(self._feed(inputs, named))

    def profile(
        self, inputs: Mapping[str, Any] | None = None, /, **named: Any
    ) -> list[tuple[str, float]]:
        """Run once, and give each layer's task and its seconds, in the order that they ran."""
        return self._library.profile(self._feed(inputs, named))

    def example_inputs(self) -> dict[str, "NDArray[Any]"]:
        """Seeded random inputs, with small integers. Open sizes are those that were tuned for."""
        from aiotune.models.runtime.inputs import at_example_sizes, make_model_inputs

        sizes = self.metadata.get("example_sizes") or {}
        tensors = [at_example_sizes(tensor, sizes) for tensor in self.inputs.values()]
        return make_model_inputs(tensors, self.metadata.get("index_bound"))

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list["NDArray[Any]"]:
        """The named outputs, or all. As in ONNX Runtime, a list is converted to its input's dtype.

        `run_options` has no effect.
        """
        for name in output_names or ():
            if name not in self.outputs:
                raise InputError(
                    f"The model has no output {name!r}.{did_you_mean(str(name), self.outputs)} "
                    f"Its outputs: {', '.join(self.outputs)}."
                )
        feed = self._feed(input_feed, {})
        if list in map(type, feed.values()):
            from aiotune.models.runtime.inputs import with_lists_as_arrays

            feed = with_lists_as_arrays(self.inputs, feed)
        outputs = self._library.run(feed)
        if not output_names:
            return outputs
        return [outputs[self.outputs.index(name)] for name in output_names]

    def get_inputs(self) -> list[NodeArg]:
        return self._library.describe("inputs")

    def get_outputs(self) -> list[NodeArg]:
        return self._library.describe("outputs")

    def get_providers(self) -> list[str]:
        return ["CPUExecutionProvider"]

    def _feed(self, inputs: object, named: Mapping[str, Any]) -> Mapping[str, Any]:
        if inputs is None:
            return named
        if not isinstance(inputs, (dict, Mapping)):  # A dict is told apart much faster.
            raise InputError(f"Give the inputs by name. They are: {', '.join(self.inputs)}.")
        return {**inputs, **named}


def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Load a library from `compile_model`. `threads` is by default what it was compiled for.

    A library is native code, so load only one that you trust.
    """
    from aiotune.models.runtime import file_format
    from aiotune.models.runtime.native import NativeModel
    from aiotune.models.runtime.relax_library import RelaxLibrary

    if threads is not None:
        require_count("threads", threads, 1)
    file = Path(path).expanduser().absolute()
    if not file.exists():
        raise missing_file(file)
    if not file.is_file():
        raise file_format.not_a_library(file, "it is not a file")
    try:
        with file.open("rb") as opened:
            is_old = file_format.read(opened, file).manifest["version"] == 1
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    return Model((RelaxLibrary if is_old else NativeModel)(file, threads), file.parent)
