"""A task whose space is that of the templates which fit one layer."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Unpack

from aiotune.core.jsonvalue import Config
from aiotune.models.kernels.layer_algorithms import LayerAlgorithms
from aiotune.models.tuning.board_harness import BoardLayerHarness
from aiotune.models.tuning.kernel_task import KernelTask
from aiotune.models.tuning.layer_harness import LayerHarness
from aiotune.models.tuning.layer_space import LayerSpace
from aiotune.models.tuning.worker_objects import WorkerObject, layer_builder
from aiotune.models.types import TEMPLATES, Kernel, Target
from aiotune.search.protocols import SearchSpace
from aiotune.tasks.fingerprint import digest
from aiotune.tasks.task import Plan, TaskOptions


class LayerTask(KernelTask):
    def __init__(
        self,
        kernel: Kernel,
        target: Target,
        algorithms: LayerAlgorithms,
        **options: Unpack[TaskOptions],
    ) -> None:
        if kernel.sizes:  # Two sizes of a layer can have tensors of equal shapes.
            options["workload"] = {"sizes": kernel.sizes}
        super().__init__(
            kernel, target, f"templates {TEMPLATES}", tuple(algorithms.templates), **options
        )
        self.default = kernel.default
        self._algorithms, self._built_in = algorithms, dataclasses.replace(algorithms, templates=())

    @property
    def conditions(self) -> dict[str, str]:
        return {"footprint": str(self.kernel.footprint)}

    def admits(self, config: Config) -> bool:
        names = self._built_in.algorithms  # Two CPUs of one target may differ in these.
        return config.get("algorithm") in (
            *names,
            *(user.name for user in self._algorithms.templates),
        )

    def space_digest(self) -> str:
        return "" if self._algorithms.winograd else "without Winograd"

    def search_space(self) -> Callable[[], SearchSpace]:
        return functools.partial(LayerSpace, self._algorithms)

    def plan(self) -> Plan:
        arguments = self._algorithms, self.kernel.footprint
        harness = LayerHarness(*arguments)
        if self.target.board is not None:
            harness = BoardLayerHarness(*arguments).on(self.target, self.kernel.footprint)
        code = self.identity, self.target, self._algorithms.winograd
        return self.plan_with(
            harness,
            lambda linker: WorkerObject(layer_builder, linker, self._algorithms, self.target),
            default=self.default,
            # Sizes change no code, so a config is built once for all the tasks of an open layer.
            build_key=digest(code) if self.kernel.sizes else None,
        )
