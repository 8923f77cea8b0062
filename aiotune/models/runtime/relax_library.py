"""A library of version 1, which runs in TVM's virtual machine."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from aiotune.models.runtime.extra import require_extra
from aiotune.models.runtime.inputs import in_order, make_model_inputs
from aiotune.models.runtime.node_arg import NodeArg, onnx_type
from aiotune.models.types import Tensor


class RelaxLibrary:
    def __init__(self, path: Path, threads: int | None) -> None:
        require_extra()
        from aiotune.models.tvm.vm import LoadedModule

        self._module = LoadedModule(path)
        self._lock = threading.Lock()  # The virtual machine runs one call at a time.
        self.metadata = manifest = self._module.manifest
        self.threads: int = threads or manifest["target"]["threads"]
        self.inputs = {spec["name"]: Tensor.of(spec) for spec in manifest["inputs"]}
        self.outputs: list[str] = manifest["outputs"]

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        arrays = in_order(self.inputs, feed)
        with self._lock:
            return self._module.run(arrays, self.threads)

    def profile(self, feed: Mapping[str, Any]) -> list[tuple[str, float]]:
        arrays, tasks = in_order(self.inputs, feed), self.metadata["tasks"]
        with self._lock:
            calls = self._module.profile(arrays, self.threads)
        return [(tasks.get(name, name), took) for name, took in calls if not name.startswith("vm.")]

    def describe(self, side: str) -> list[NodeArg]:
        """The `inputs` or the `outputs`. The file lacks the outputs' shapes, which a run shows."""
        ports: dict[str, Any] = self.inputs
        if side == "outputs":
            results = self.run(make_model_inputs(ports.values(), self.metadata["index_bound"]))
            ports = dict(zip(self.outputs, results, strict=True))
        return [
            NodeArg(name, list(port.shape), onnx_type(str(port.dtype)))
            for name, port in ports.items()
        ]
