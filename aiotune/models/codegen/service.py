"""The object in the worker that reads and compiles one model."""

import contextlib
import dataclasses
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from aiotune.core import machine
from aiotune.core.atomic import atomic_write
from aiotune.core.errors import AiotuneError, InputError
from aiotune.core.jsonvalue import Config
from aiotune.models.codegen import graph, targets
from aiotune.models.codegen.assembly import Assembly, Choice
from aiotune.models.codegen.check import Witness
from aiotune.models.codegen.contest import Contest
from aiotune.models.codegen.kernels import index_bound
from aiotune.models.codegen.stack import on_large_stack
from aiotune.models.runtime import artifact, ort_reference
from aiotune.models.runtime.arena import Arena
from aiotune.models.runtime.inputs import in_order, make_model_inputs
from aiotune.models.runtime.vm import LoadedModule, VirtualMachine
from aiotune.models.templates.catalogue import WINOGRAD
from aiotune.models.templates.template import Template

_PLAIN_FLOPS = 6e10
"""With no schedule, so many take a minute or two."""
_WINOGRAD_HINT = " Winograd rounds more than other algorithms: try --no-winograd (winograd=False)."


@dataclasses.dataclass
class ModelService:
    """The host calls `extract`; and to compile, then `prepare`, `compare` and `write`."""

    path: str
    shapes: Mapping[str, list[int]]
    target: str | Mapping[str, Any] | None
    threads: int
    layout: str | None
    templates: Sequence[Template] | None
    winograd: bool

    @on_large_stack
    def extract(self) -> dict[str, Any]:
        self._target = targets.resolve(self.target, self.threads)
        if self.path.endswith(".pt2"):
            from aiotune.models.codegen.torch_import import import_torch as read
        else:
            from aiotune.models.codegen.onnx_import import import_onnx as read
        imported, self._inputs, self._outputs = read(self.path, self.shapes)
        self._module = graph.simplify(imported, tvm.target.Target(self._target.spec))
        self._assembly = Assembly(
            self._module, self._target, self.layout, self.templates, self.winograd
        )
        return {
            "kernels": [dataclasses.asdict(kernel) for kernel in self._assembly.kernels.values()],
            "target": dataclasses.asdict(self._target),
        }

    @on_large_stack
    def prepare(
        self,
        entrants: Mapping[str, Sequence[Config]],
        inputs: Mapping[str, Any] | None,
        check: bool,
    ) -> str | None:
        """`entrants` are the configs of each kernel that has any, the likeliest first.

        Returns the name of what the outputs will be checked against, if anything.
        """
        functions = [one for one in self._assembly.fused.functions.values() if _is_tir(one)]
        self._index_bound = min(filter(None, map(index_bound, functions)), default=None)
        self._choice: Choice = {digest: configs[0] for digest, configs in entrants.items()}
        self._witness = self._contest = None
        if self._target.unsupported_reason is not None:
            return None
        made = inputs or make_model_inputs(self._inputs, self._index_bound)
        self._arrays = in_order({one.name: one for one in self._inputs}, made)
        if check and (witness := self._find_witness(inputs)):
            self._witness, self._arrays = witness, witness.inputs
        if any(len(configs) > 1 for configs in entrants.values()):
            self._contest = Contest(self._assembly, entrants)
        return self._witness.name if self._witness else None

    @on_large_stack
    def compare(self) -> tuple[Choice, float | None]:
        """The config that each kernel gets; and the model's latency, if it was measured."""
        latency, contest, self._contest = None, self._contest, None
        if contest is not None:
            self._choice, latency = contest.hold(self._arrays)
        return self._choice, latency

    @on_large_stack
    def write(
        self, linker: Sequence[str], output: str, names: Mapping[str, str], source: str | None
    ) -> float | None:
        """Returns the distance from the witness's outputs, if they can be compared."""
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "model.so")
            executable = self._assembly.executable(self._choice, with_layers=True)
            graph.link(executable, linker, str(library))
            try:
                weights = self._assembly.weights(self._choice)
                artifact.append(library, weights, self._label(names, source))
                del weights
                error = self._check(library)
                with atomic_write(Path(output)) as temporary:
                    shutil.move(library, temporary)
            except OSError as failure:
                raise AiotuneError(f"cannot write {output}: {failure.strerror}.") from None
        return error

    def _find_witness(self, inputs: Mapping[str, Any] | None) -> Witness | None:
        case = self._inputs, self._index_bound, inputs
        if not self.path.endswith(".pt2"):
            with contextlib.suppress(InputError):  # It is missing, or it lacks an operator.
                return Witness("ONNX Runtime", self._run_onnxruntime, *case)
        if sum(one.flops * one.calls for one in self._assembly.kernels.values()) > _PLAIN_FLOPS:
            return None
        target = tvm.target.Target(targets.host_spec())
        code = graph.build(graph.fuse(self._module, target, None), target).jit()
        plain = VirtualMachine(code, Arena([]))
        return Witness("the untuned model", lambda feed: plain.run([*feed.values()], 1), *case)

    def _run_onnxruntime(self, feed: Mapping[str, Any]) -> list[Any]:
        outputs = ort_reference.start(Path(self.path), feed, self._target.threads)()
        if not all(isinstance(one, np.ndarray) for one in outputs):
            raise InputError("its outputs are not all tensors")
        return outputs

    def _check(self, library: Path) -> float | None:
        if self._witness is None:
            return None
        outputs = LoadedModule(library).run(self._witness.inputs, self._target.threads)
        used = {config.get("algorithm") for config in self._choice.values()}
        return self._witness.distance(outputs, _WINOGRAD_HINT if used & WINOGRAD else "")

    def _label(self, names: Mapping[str, str], source: str | None) -> dict[str, Any]:
        target, functions = self._target, self._assembly.functions().items()
        return {
            "target": {"spec": target.spec, "label": target.label, "threads": target.threads},
            "runs_on": None if target.unsupported_reason else machine.cpu_name(),
            "inputs": [dataclasses.asdict(tensor) for tensor in self._inputs],
            "outputs": self._outputs,
            "index_bound": self._index_bound,
            "tasks": {function: names[digest] for function, digest in functions if digest in names},
            "source": source,
        }


def _is_tir(function: Any) -> bool:
    return isinstance(function, tvm.tirx.PrimFunc)
