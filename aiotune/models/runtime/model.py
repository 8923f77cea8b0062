"""A compiled model, ready to call."""

import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiotune.core.errors import InputError, missing_file, require_count
from aiotune.models.runtime.extra import require_extra
from aiotune.models.types import Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from aiotune.models.runtime.vm import LoadedModule


class Model:
    """Call it with arrays by input name, as keywords or in one dict, for the list of outputs."""

    def __init__(self, library: "LoadedModule", folder: Path, threads: int | None) -> None:
        self._library = library
        self._lock = threading.Lock()  # TVM's virtual machine runs one call at a time.
        self.threads: int = threads or library.manifest["target"]["threads"]
        self.inputs = {spec["name"]: Tensor.of(spec) for spec in library.manifest["inputs"]}
        """The inputs by name. Each has a `shape` and a `dtype`."""
        self.outputs: list[str] = library.manifest["outputs"]
        self.source = library.manifest["source"] and Path(folder, library.manifest["source"])
        """The ONNX file that it was compiled from, if known. The path moves with the library."""

    def __call__(
        self, inputs: Mapping[str, Any] | None = None, /, **named: Any
    ) -> list["NDArray[Any]"]:
        arrays = self._in_order(inputs, named)
        with self._lock:
            return self._library.run(arrays, self.threads)

    def profile(
        self, inputs: Mapping[str, Any] | None = None, /, **named: Any
    ) -> list[tuple[str, float]]:
        """Run once, and give each layer's task and its seconds, in the order that they ran."""
        arrays, tasks = self._in_order(inputs, named), self._library.manifest["tasks"]
        with self._lock:
            calls = self._library.profile(arrays, self.threads)
        return [(tasks.get(name, name), took) for name, took in calls if not name.startswith("vm.")]

    def example_inputs(self) -> dict[str, "NDArray[Any]"]:
        """Seeded random inputs, with small integers."""
        from aiotune.models.runtime.inputs import make_model_inputs

        return make_model_inputs(self.inputs.values(), self._library.manifest["index_bound"])

    def _in_order(self, inputs: object, named: Mapping[str, Any]) -> list["NDArray[Any]"]:
        from aiotune.models.runtime.inputs import in_order

        if not isinstance(inputs, Mapping | None):
            raise InputError(f"Give the inputs by name. They are: {', '.join(self.inputs)}.")
        return in_order(self.inputs, {**(inputs or {}), **named})


def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Load a library from `compile_model`. `threads` is by default what it was compiled for.

    A library is native code, so load only one that you trust.
    """
    require_extra()
    if threads is not None:
        require_count("threads", threads, 1)
    file = Path(path).expanduser().absolute()
    if not file.exists():
        raise missing_file(file)
    from aiotune.models.runtime.vm import LoadedModule

    return Model(LoadedModule(file), file.parent, threads)
