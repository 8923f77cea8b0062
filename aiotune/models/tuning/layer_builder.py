"""The build worker's object for a layer: it compiles and links one config."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from aiotune.core.jsonvalue import Config
from aiotune.models.backend.link import link_kernel, runtime_library
from aiotune.models.backend.objects import build_object, remember
from aiotune.models.kernels.layer_algorithms import LayerAlgorithms
from aiotune.models.tuning.build_reply import build_reply
from aiotune.models.tuning.large_stack import on_large_stack
from aiotune.models.tuning.layer_harness import SYMBOL_SUFFIX
from aiotune.models.tvm.board_kernel import link_for_board
from aiotune.models.types import Target


class LayerBuilder:
    def __init__(self, linker: Sequence[str], algorithms: LayerAlgorithms, target: Target) -> None:
        self._linker, self._algorithms, self._target = linker, algorithms, target

    def open(self) -> None:
        if self._target.board is None:
            runtime_library(self._linker)  # It is cached, so no run worker waits for a compiler.

    @on_large_stack
    def build(self, config: Config, kinds: Any, folder: str) -> dict[str, Any]:
        def make(library: Path) -> None:
            kernel = build_object(self._algorithms, config, self._target.spec)
            remember(self._algorithms, config, self._target.spec, kernel)
            if self._target.board is None:
                link_kernel(kernel, self._linker, library)
                library.with_suffix(SYMBOL_SUFFIX).write_text(kernel.symbol)
            else:
                link_for_board(kernel, self._linker, library)

        return build_reply(folder, make, str(self._algorithms.packing(config)))
