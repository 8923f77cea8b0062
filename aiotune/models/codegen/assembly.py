"""A model for one target, and its parts for any choice of configs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

import tvm

from aiotune.core import machine
from aiotune.core.errors import AiotuneError, InputError
from aiotune.core.jsonvalue import Config, canonical
from aiotune.measure.harness import describe
from aiotune.models.codegen import graph, targets
from aiotune.models.codegen.describe_layer import describe_layer
from aiotune.models.codegen.kernels import digest_of
from aiotune.models.codegen.layer_code import build_layer
from aiotune.models.codegen.network.rewrite import with_layers
from aiotune.models.codegen.network.writing import Contents, function_name
from aiotune.models.runtime.arena import Arena
from aiotune.models.templates.catalogue import BUILT_IN, Catalogue
from aiotune.models.templates.template import Template
from aiotune.models.types import Kernel, Target

Choice = Mapping[str, Config]
"""A config for each kernel, by its digest."""

_SMALLEST_FOOTPRINT, _LARGEST_FOOTPRINT = 1 << 18, 1 << 28


class Assembly:
    def __init__(
        self,
        module: Any,
        target: Target,
        layout: str | None,
        templates: Sequence[Template] | None,
        winograd: bool,
    ) -> None:
        """With no `templates`, every kernel gets a generated space."""
        self.target, self._contents = target, Contents()
        self.catalogues: dict[str, Catalogue] = {}
        if templates is not None and target.cpu is not None:
            _require_distinct(templates)
            module, self._contents = with_layers(module)
            for layer in dict.fromkeys(self._contents.calls):
                self.catalogues[layer.digest] = Catalogue(layer, target.cpu, winograd, templates)
        self.fused = graph.fuse(module, tvm.target.Target(target.spec), layout)
        layers = [
            describe_layer(self.catalogues[layer.digest], calls, self._footprint())
            for layer, calls in Counter(self._contents.calls).items()
        ]
        self.kernels = {one.digest: one for one in [*layers, *graph.kernels_of(self.fused)]}
        self._built: dict[tuple[str, str], Any] = {}

    @property
    def weight_bytes(self) -> int:
        return sum(one.array.nbytes for one in self._contents.weights)

    def functions(self) -> dict[str, str]:
        """The digest of each function that `main` calls."""
        generated = {
            name.name_hint: digest_of(function)
            for name, function in self.fused.functions_items()
            if isinstance(function, tvm.tirx.PrimFunc)
        }
        return generated | {function_name(one.layer): key for key, one in self.catalogues.items()}

    def layer(self, digest: str, config: Config) -> Any:
        if (key := (digest, canonical(config))) not in self._built:
            catalogue = self.catalogues[digest]
            try:
                name = function_name(catalogue.layer)
                self._built[key] = build_layer(catalogue, config, self.target.spec, name)
            except Exception as error:
                raise AiotuneError(
                    f"cannot build {self.kernels[digest].operators} as {config}: {describe(error)}"
                ) from None
        return self._built[key]

    def weights(self, choice: Choice) -> Arena:
        return Arena.holding(
            [
                one.array
                if one.layer is None
                else self.catalogues[one.layer.digest].pack(choice[one.layer.digest], one.array)
                for one in self._contents.weights
            ]
        )

    def executable(self, choice: Choice, *, with_layers: bool) -> Any:
        """Without its layers, it finds them among TVM's global functions when it is started."""
        module = graph.with_schedules(self.fused, lambda digest: self._schedule(digest, choice))
        layers = [self.layer(one, choice[one]) for one in self.catalogues] if with_layers else []
        host = {"host": targets.host_spec()} if self.target.is_gpu else {}
        return graph.build(module, tvm.target.Target(self.target.spec | host), layers)

    def _schedule(self, digest: str, choice: Choice) -> Any:
        config = choice.get(digest)
        if digest in self.kernels and (digest, canonical(config)) not in self._built:
            self._built[digest, canonical(config)] = self._replay(self.kernels[digest], config)
        return self._built.get((digest, canonical(config)))

    def _replay(self, kernel: Kernel, config: Config | None) -> Any:
        from aiotune.models.codegen.space import ScheduleSpace  # MetaSchedule is slow to import.
        from aiotune.search.strategies.evolutionary import EvolutionarySearch, SharedModel

        space = ScheduleSpace(kernel.ir, self.target.spec)
        if config is None:
            guesses: list[Any] = EvolutionarySearch(space, Random(0), SharedModel(0)).ask(1)
            return space.sketches.build(space.to_config(guesses[0])) if guesses else None
        if (module := space.sketches.build(config)) is None:
            raise AiotuneError(f"the recorded schedule of {kernel.operators} is invalid: {config}")
        return module

    def _footprint(self) -> int:
        """Twice the weights, for their packing and for the arrays between the layers; as a power
        of two, so that like models share their records."""
        read = 2 * sum(one.array.nbytes for one in self._contents.weights if one.layer)
        largest = min(4 * machine.largest_cache(), _LARGEST_FOOTPRINT)
        return 1 << (min(read, largest) - 1).bit_length() if read > _SMALLEST_FOOTPRINT else 0


def _require_distinct(templates: Sequence[Template]) -> None:
    names = Counter([*BUILT_IN, *(one.name for one in templates)])
    for name in (name for name, count in names.items() if count > 1):
        raise InputError(f"two templates are named {name!r}. Give yours a `name` of its own.")
