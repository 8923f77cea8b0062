"""A compiled model, ready to call."""

import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiotune.errors import InputError, did_you_mean, missing_file, require_count
from aiotune.models.extra import require_extra
from aiotune.models.facts import Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from aiotune.models.runtime import Library


class Model:
    """Call it with arrays by input name, as keywords or in one dict, for the list of outputs."""

    def __init__(self, library: "Library", threads: int | None) -> None:
        self._library = library
        self._lock = threading.Lock()  # TVM's virtual machine runs one call at a time.
        self.threads: int = threads or library.label["target"]["threads"]
        self.inputs = {one["name"]: Tensor.of(one) for one in library.label["inputs"]}
        """Each has a `shape` and a `dtype`."""
        self.outputs: list[str] = library.label["outputs"]

    def __call__(
        self, inputs: Mapping[str, Any] | None = None, /, **named: Any
    ) -> list["NDArray[Any]"]:
        if not isinstance(inputs, Mapping | None):
            raise InputError(f"Give the inputs by name. They are: {self._listing()}.")
        given = {**(inputs or {}), **named}
        for name in given.keys() - self.inputs.keys():
            raise InputError(
                f"The model has no input {name!r}.{did_you_mean(name, self.inputs)} "
                f"Its inputs are: {self._listing()}."
            )
        arrays = [self._checked(tensor, given) for tensor in self.inputs.values()]
        with self._lock:
            return self._library.run(arrays, self.threads)

    def example_inputs(self) -> dict[str, "NDArray[Any]"]:
        """Seeded random inputs, with integers that are safe to look things up by."""
        import numpy as np

        from aiotune.models.inputs import make_input

        rng, bound = np.random.default_rng(0), self._library.label["index_bound"]
        return {name: make_input(tensor, rng, bound) for name, tensor in self.inputs.items()}

    def _checked(self, wanted: Tensor, given: Mapping[str, Any]) -> "NDArray[Any]":
        import numpy as np

        if wanted.name not in given:
            raise InputError(
                f"Input {wanted.name!r} is missing. The inputs are: {self._listing()}."
            )
        array = np.asarray(given[wanted.name])
        if array.shape != wanted.shape:
            raise InputError(
                f"Input {wanted.name!r} has shape {list(array.shape)}, but the model was compiled "
                f"for {list(wanted.shape)}."
            )
        if array.dtype.name != wanted.dtype:
            raise InputError(
                f"Input {wanted.name!r} has dtype {array.dtype}, but the model takes "
                f"{wanted.dtype}. Convert it with .astype({wanted.dtype!r})."
            )
        return np.asarray(array, wanted.dtype, order="C")

    def _listing(self) -> str:
        return ", ".join(f"{name} {tensor}" for name, tensor in self.inputs.items())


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
    from aiotune.models.runtime import Library

    return Model(Library(file), threads)
