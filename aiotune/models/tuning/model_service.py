"""The object in the worker that reads and compiles one model."""

import contextlib
import dataclasses
import gc
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiotune.core.atomic import atomic_write
from aiotune.core.errors import AiotuneError, InputError
from aiotune.core.excerpt import shorten
from aiotune.measure.meters import return_freed_memory
from aiotune.models.backend import targets
from aiotune.models.backend.library import write_header
from aiotune.models.graph.nodes import Graph
from aiotune.models.graph.program import Port
from aiotune.models.importers.model import read_model
from aiotune.models.importers.source import load_file
from aiotune.models.kernels.layer_algorithms import WINOGRAD
from aiotune.models.tuning import end_to_end_selection
from aiotune.models.tuning.check_inputs import check_inputs
from aiotune.models.tuning.describe_layer import operators_of
from aiotune.models.tuning.input_sizes import InputSizes
from aiotune.models.tuning.large_stack import on_large_stack
from aiotune.models.tuning.layer_variants import Choice
from aiotune.models.tuning.lowered_model import LoweredModel
from aiotune.models.tuning.model_builder import ModelBuilder, workload_of
from aiotune.models.tuning.model_check import ModelCheck
from aiotune.models.tuning.precision.search import PrecisionSearch
from aiotune.models.tuning.ranked_trials import RankedTrials
from aiotune.models.tuning.reference_model import ReferenceModel
from aiotune.models.tuning.samples import Sample
from aiotune.models.types import Kernel, ModelSettings

if TYPE_CHECKING:
    from aiotune.models.tvm.compiler.pipeline import RelaxModel

_HEAVY_KINDS = ("conv2d", "dense", "matmul", "attention")
_FEW_INDICES = 2  # A model may scale an index before it uses it.
_MAX_OVERLAPPED_BYTES = 1 << 27
"""With larger weights, the reference runs only once ours have been written and dropped."""


class ModelService:
    """The host calls `extract`, and perhaps `extract_generated`. To compile, it then calls
    `build`, `compare` and `write`; for int8, after `calibrate` and the three that follow it."""

    relax: "RelaxModel"

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._lowered: LoweredModel | None = None
        self._reference: ReferenceModel | None = None
        self._builder: ModelBuilder | None = None
        self._check: ModelCheck | None = None
        self._index_bounds: dict[str, int] = {}
        self._precision: PrecisionSearch | None = None

    @on_large_stack
    def extract(self) -> dict[str, Any]:
        settings = self._settings
        self._target = targets.resolve(settings.target, settings.threads)
        if settings.templates is None or self._target.cpu is None:
            return self.extract_generated()
        imported = read_model(settings.path, settings.shapes, has_mask=settings.skip_padding)
        self._reference = ReferenceModel(settings.path, imported.source, imported.fallback)
        self._index_bounds, heavy_fallback = imported.index_bounds, imported.heavy_fallback
        graph = self._transformed(imported.graph)
        if settings.precision == "int8":
            self._precision = PrecisionSearch(graph, self._target, settings, imported.symbols)
            self._lowered = lowered = self._precision.float32
        else:
            self._lowered = lowered = LoweredModel(
                graph,
                self._target,
                settings.samples,
                winograd=settings.winograd,
                templates=settings.templates,
                symbols=imported.symbols,
            )
        if settings.standalone and lowered.fallback:
            raise _not_standalone(lowered.fallback)
        ours = sum(call.layer.kind in _HEAVY_KINDS for call in lowered.calls)
        suits_relax = not lowered.input_sizes.roles and not self._options_relax_lacks()
        prefers_generated = suits_relax and len(heavy_fallback) > ours
        kernels = (self._precision or lowered).kernels
        return self._reply(kernels, lowered.describe_sizes(), prefers_generated)

    @on_large_stack
    def extract_generated(self) -> dict[str, Any]:
        """Give the whole model to Relax, so that every kernel has a generated space."""
        from aiotune.models.tvm.compiler.pipeline import RelaxModel  # It is slow to import.

        settings = self._settings
        if lacking := self._options_relax_lacks():
            raise InputError(f"{lacking} needs aiotune's templates, and a CPU as the target.")
        self.relax = RelaxModel(settings.path, settings.shapes, self._target, settings.layout)
        self._lowered = None
        self._relax_sizes = InputSizes(Port(t.name, t.dtype, t.shape) for t in self.relax.inputs)
        for sample in settings.samples:
            self._relax_sizes.of_sample(sample)
        return self._reply(self.relax.kernels, None, False)

    @on_large_stack
    def calibrate(self, recorded: Mapping[str, RankedTrials], linker: Sequence[str]) -> None:
        assert self._precision is not None and self._reference is not None
        self._precision.calibrate(recorded, linker, self._reference.random_values)

    @on_large_stack
    def time_layers(self) -> None:
        assert self._precision is not None
        self._precision.time_layers()

    @on_large_stack
    def try_mixes(self) -> None:
        assert self._precision is not None
        self._precision.try_mixes()

    @on_large_stack
    def settle_mix(self) -> dict[str, Any]:
        """The tasks of the model that `build` will write, and whose records some of them use."""
        assert self._precision is not None
        self._lowered = lowered = self._precision.settle()
        kernels = [dataclasses.asdict(kernel) for kernel in lowered.kernels.values()]
        return {"kernels": kernels, "stand_ins": self._precision.lenders(lowered)}

    @on_large_stack
    def build(
        self,
        recorded: Mapping[str, RankedTrials],
        names: Mapping[str, str],
        linker: Sequence[str],
        file_name: str,
        source: str | None,
        inputs: Sample | None,
        check: bool,
    ) -> bool:
        """Write a library in the working folder, and say whether `compare` will time it.

        `recorded` and `names` are by `Kernel.key`.
        """
        self._inputs, self._folder = inputs, Path(tempfile.mkdtemp())
        lowered = self._lowered
        if self._precision is not None and lowered is not None:
            recorded = self._precision.records_of(lowered)
        if inputs is not None:
            (lowered.input_sizes if lowered else self._relax_sizes).of_sample(inputs)
        if check and self._target.unsupported_reason is None:
            self._check = self._new_check()
        with ThreadPoolExecutor(1) as pool:
            running = None
            if self._check and lowered and lowered.weight_bytes < _MAX_OVERLAPPED_BYTES:
                running = pool.submit(self._check.run_reference)
            if lowered is None:
                self._library = self._folder / "model.so"
                self._choice: Choice = {k: found.trials[0].config for k, found in recorded.items()}
                self.relax.write(self._library, self._choice, linker, names, source)
            else:
                output = self._folder / file_name
                self._builder = ModelBuilder(lowered, recorded, names, linker, source, output)
                if self._settings.standalone:
                    write_header(self._folder / "model.h", lowered.program)
            if running is not None:
                running.result()
        self._is_timed = False
        if lowered is not None and self._builder is not None:
            has_estimate = names and all(k in recorded and not recorded[k].borrowed for k in names)
            is_reported = self._check is not None and bool(has_estimate or lowered.fallback)
            self._is_timed = self._builder.has_rivals or is_reported
        return self._is_timed

    @on_large_stack
    def compare(self) -> dict[str, Any]:
        """Settle each task's config. If it times the model, it has the CPU to itself."""
        builder, lowered, timing = self._builder, self._lowered, None
        if builder is None or lowered is None:
            return {"choice": self._choice, "fallback": [], "timing": None}
        if self._is_timed:
            workload = workload_of(lowered, self._index_bounds, self._inputs)
            if builder.has_rivals:
                builder.select(workload)
            with contextlib.suppress(InputError):  # Made-up inputs may not suit the model.
                timing = (
                    end_to_end_selection.measure(builder.library, workload, lowered.digests_by_name)
                    if workload
                    else None
                )
        self._library, self._choice = builder.library, builder.choice
        reply = {"choice": self._choice, "fallback": lowered.fallback}
        return reply | {"timing": timing and dataclasses.asdict(timing)}

    @on_large_stack
    def write(self, output: str) -> dict[str, Any]:
        """Check the library, and move it to `output` if it passes."""
        self._builder = self._lowered = None
        gc.collect()  # The graph's nodes refer to each other, and hold the weights.
        return_freed_memory()
        check, error = self._check, None
        float32 = self._precision.float32_library if self._precision else None
        if check is not None:
            used = {config.get("algorithm") for config in self._choice.values()}
            error = check.run(float32 or self._library, uses_winograd=bool(used & WINOGRAD))
            error = check.distance(self._library) if float32 and error is not None else error
        trade_off = self._precision.verify(self._library) if self._precision else None
        with _written(Path(output)) as temporary:
            shutil.move(self._library, temporary)
            if self._settings.standalone:
                with _written(Path(output).with_suffix(".h")) as header:
                    shutil.move(self._folder / "model.h", header)
        return {
            "error": error,
            "checked_against": check.reference.name if check and error is not None else None,
            "warnings": check.warnings if check else [],
            "trade_off": trade_off and dataclasses.asdict(trade_off),
        }

    def _transformed(self, graph: Graph) -> Graph:
        """The graph as `skip_padding` asks for it."""
        if self._settings.skip_padding:
            from aiotune.models.graph.padding import skip_padding

            graph = skip_padding(graph)
        return graph

    def _options_relax_lacks(self) -> str:
        settings = self._settings
        given = {"standalone": settings.standalone, "skip_padding": settings.skip_padding}
        given["int8"] = settings.precision == "int8"
        return " with ".join(name for name, is_given in given.items() if is_given)

    def _new_check(self) -> ModelCheck:
        settings = self._settings
        lowered = self._precision.float32 if self._precision else self._lowered
        if self._reference is None:
            source = None if settings.path.endswith(".pt2") else load_file(settings.path)
            self._reference = ReferenceModel(settings.path, source)
        bounds = self._index_bounds
        if lowered is None:
            if bound := self.relax.index_bound:  # TVM's look-ups have no bounds check.
                bounds = dict.fromkeys(self._relax_sizes.ports, min(bound, _FEW_INDICES))
            samples: dict[Sample, dict[str, int]] = {sample: {} for sample in settings.samples}
            inputs = check_inputs(self._relax_sizes, samples, [{}], bounds, self._inputs)
            return ModelCheck(self._reference, inputs)
        sizes, usual = lowered.input_sizes, [sizes for sizes, _ in lowered.traffic]
        inputs = check_inputs(sizes, lowered.samples, usual, bounds, self._inputs)
        layers = {call.name: operators_of(call.layer) for call in lowered.calls if call.name}
        return ModelCheck(self._reference, inputs, layers, lowered.masks)

    def _reply(
        self, kernels: Mapping[str, Kernel], sizes: str | None, prefers_generated: bool
    ) -> dict[str, Any]:
        return {
            "kernels": [dataclasses.asdict(kernel) for kernel in kernels.values()],
            "target": dataclasses.asdict(self._target),
            "sizes": sizes,
            "prefers_generated": prefers_generated,
        }


def _not_standalone(nodes: Sequence[str]) -> InputError:
    operators = ", ".join(sorted({node.partition(" ")[0] for node in nodes}))
    return InputError(
        f"it cannot stand alone, as these operators need ONNX Runtime: {operators}. The nodes: "
        f"{shorten(', '.join(nodes), 600)}. Leave out --standalone (standalone=) to compile it."
    )


@contextlib.contextmanager
def _written(path: Path) -> Iterator[Path]:
    try:
        with atomic_write(path) as temporary:
            yield temporary
    except OSError as failure:
        raise AiotuneError(f"cannot write {path}: {failure.strerror}.") from None
