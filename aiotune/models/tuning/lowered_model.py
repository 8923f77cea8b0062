"""A model as a program of layers: its tasks at the sizes of its traffic, and its library."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from aiotune.core import machine
from aiotune.core.errors import InputError
from aiotune.core.jsonvalue import Config, canonical
from aiotune.models.backend.library import LayerDispatch, Variant, write_library
from aiotune.models.backend.objects import KernelObject, build_objects
from aiotune.models.graph.layer import CONSTANT, Layer
from aiotune.models.graph.lowering import lower
from aiotune.models.graph.nodes import Graph
from aiotune.models.graph.program import FallbackCall, LayerCall
from aiotune.models.graph.sizes import Size, Sizes, evaluate, product, symbols_of
from aiotune.models.kernels.layer_algorithms import BUILT_IN, LayerAlgorithms
from aiotune.models.kernels.template import Template
from aiotune.models.tuning.describe_layer import describe_layer
from aiotune.models.tuning.input_sizes import InputSizes, show_sizes
from aiotune.models.tuning.layer_variants import Choice, LayerVariants, SizedLayer
from aiotune.models.tuning.samples import Sample
from aiotune.models.tuning.size_clusters import cluster
from aiotune.models.types import Kernel, Target

_SMALLEST_FOOTPRINT, _LARGEST_FOOTPRINT = 1 << 18, 1 << 28
_MAX_SIZES = {0.02: 4, 0.002: 2, 0.0: 1}
"""How many sizes a layer may be tuned at, by the least share of the model's work that it has."""
_MAX_DISTINCT_SAMPLES = 256
_FLOPS_PER_ELEMENT, _FLOPS_PER_CALL = 16, 10_000
"""What reading a weight or writing an output, and what a call, costs in a core's arithmetic."""
_MAX_CACHED_PACKING = 1 << 28


class LoweredModel:
    def __init__(
        self,
        graph: Graph,
        target: Target,
        samples: Sequence[Sample] = (),
        *,
        winograd: bool = True,
        templates: Sequence[Template] = (),
        symbols: Mapping[str, str] | None = None,
        objects: dict[tuple[str, str], KernelObject] | None = None,
    ) -> None:
        """`symbols` has what the user's file calls each open size. Models for one target may
        share `objects`, the kernels that have been built."""
        assert target.cpu is not None
        _require_distinct(templates)
        self.target, self._cpu, self._symbols = target, target.cpu, dict(symbols or {})
        self._winograd, self._templates = winograd, tuple(templates)
        self.masks = {
            output: (mask, axes)
            for output, axes in graph.masked.items()
            for mask in graph.counts.values()
        }
        """For each output that `skip_padding` zeroes, the arguments of `zero_masked`."""
        self.program = program = lower(graph, target.cpu, share_tables=not templates)
        self.calls = [call for call in program.calls if isinstance(call, LayerCall)]
        ports = [port for port, _ in program.inputs]
        self.input_sizes = InputSizes(ports, program.requirements, program.counts)
        self.samples = {sample: self.input_sizes.of_sample(sample) for sample in samples}
        self.traffic = self._traffic()
        """Sizes of the inputs, and the share of inferences that has each."""
        self.usual = max(self.traffic, key=lambda pair: pair[1])[0]
        self._sizes_in_calls: dict[Layer, Counter[tuple[Size, ...]]] = defaultdict(Counter)
        for call in self.calls:
            self._sizes_in_calls[call.layer][tuple(call.sizes.values())] += 1
        self._widths = self._default_widths()
        self.layers = self._layers()
        """By digest."""
        self.digests_by_name: dict[str, str] = {}
        """The layer of each variant that has been written, by the name that a profile gives it."""
        self._objects = {} if objects is None else objects
        self._packed: dict[object, Any] = {}

    @functools.cached_property
    def kernels(self) -> dict[str, Kernel]:
        """The tasks, by key."""
        return {
            sized.key: describe_layer(
                sized.algorithms, sized.default, sized.weight, self._footprint
            )
            for layer in self.layers.values()
            for sized in layer.tuned
        }

    @property
    def fallback(self) -> list[str]:
        """The nodes that run in ONNX Runtime."""
        calls = (call for call in self.program.calls if isinstance(call, FallbackCall))
        return [node for call in calls for node in call.piece.nodes]

    @functools.cached_property
    def weight_bytes(self) -> int:
        buffers = {buffer for call in self.calls for buffer in call.arrays if buffer}
        pieces = (call.piece for call in self.program.calls if isinstance(call, FallbackCall))
        arrays = [buffer.data for buffer in buffers if buffer.data is not None]
        return sum(a.nbytes for a in arrays + [a for p in pieces for a in p.weights.values()])

    @property
    def index_bound(self) -> int | None:
        """The shortest fixed axis that a look-up indexes."""
        bounds = [
            int(float(bound.detail))
            for layer in self._sizes_in_calls
            for step in layer.epilogue
            if step.op == "index" and (bound := layer.epilogue[step.uses[1]]).op == CONSTANT
        ]
        return min(filter(None, bounds), default=None)

    def describe_sizes(self) -> str | None:
        if not self.input_sizes.roles:
            return None
        if not self.samples:
            return f"{show_sizes([sizes for sizes, _ in self.traffic])} (assumed)"
        count = len(self.samples)
        return f"{show_sizes([*self.samples.values()])} (in {count:,} sample{'s' * (count > 1)})"

    def work(self, sizes: Sizes) -> float:
        """Roughly proportional to the time of one inference."""
        return _FLOPS_PER_CALL + sum(
            calls * _work(layer, local)
            for layer in self._sizes_in_calls
            for local, calls in self._local_sizes(layer, sizes)
        )

    def defaults(self) -> Choice:
        return {k: c for layer in self.layers.values() for k, c in layer.defaults().items()}

    def write(
        self,
        path: Path,
        choices: Sequence[Choice],
        linker: Sequence[str],
        names: Mapping[str, str],
        source: str | None = None,
    ) -> None:
        """Write a library that runs the first choice, and can be switched to the others."""
        chosen = [{d: layer.variants(c) for d, layer in self.layers.items()} for c in choices]
        jobs = {
            (digest, canonical(config)): (self.layers[digest].algorithms, config)
            for choice in chosen
            for digest, variants in choice.items()
            for _, config in variants
        }
        jobs = {key: job for key, job in jobs.items() if key not in self._objects}
        self._objects |= zip(jobs, build_objects(jobs.values(), self.target.spec), strict=True)
        first, *others = (
            {digest: self._dispatch(digest, pairs, names) for digest, pairs in choice.items()}
            for choice in chosen
        )
        algorithms = {digest: layer.algorithms for digest, layer in self.layers.items()}
        if (others or self._packed) and self.weight_bytes < _MAX_CACHED_PACKING:
            algorithms = {d: _PackedOnce.of(a, self._packed) for d, a in algorithms.items()}
        metadata: dict[str, Any] = {"source": source, "index_bound": self.index_bound}
        metadata |= {"example_sizes": self.usual}
        metadata |= {"fallback": self.fallback, "masks": self.masks, "symbols": self._symbols}
        arguments = self.program, first, algorithms, self.target, linker, metadata
        write_library(path, *arguments, alternatives=others)

    def _dispatch(
        self, digest: str, pairs: Sequence[tuple[SizedLayer, Config]], names: Mapping[str, str]
    ) -> LayerDispatch:
        variants = [self._variant(digest, sized, config, names) for sized, config in pairs]
        return LayerDispatch(variants, self.layers[digest].trees(pairs))

    def _variant(
        self, digest: str, sized: SizedLayer, config: Config, names: Mapping[str, str]
    ) -> Variant:
        name = plain = (
            names.get(sized.key)
            or f"{describe_layer(sized.algorithms, config, 0, 0).name(1)} (estimated)"
        )
        numbers = itertools.count(2)
        while self.digests_by_name.setdefault(name, digest) != digest:
            name = f"{plain} #{next(numbers)}"
        return Variant(self._objects[digest, canonical(config)], sized.extents, name, config)

    def _traffic(self) -> list[tuple[dict[str, int], float]]:
        given = [(sizes, 1.0) for sizes in self.samples.values()] or self.input_sizes.assumed()
        times: dict[tuple[int, ...], float] = defaultdict(float)
        for sizes, count in given:
            times[tuple(sizes[symbol] for symbol in self.input_sizes.roles)] += count
        # Neighbours in a long list are pooled, so that extraction does not grow with the samples.
        ordered = sorted(times, key=lambda values: (math.prod(v + 1 for v in values), values))
        step, total = math.ceil(len(ordered) / _MAX_DISTINCT_SAMPLES), sum(times.values())
        pools = [ordered[start : start + step] for start in range(0, len(ordered), step)]
        return [
            (
                dict(zip(self.input_sizes.roles, pool[len(pool) // 2], strict=True)),
                sum(times[values] for values in pool) / total,
            )
            for pool in pools
        ]

    def _default_widths(self) -> dict[str, int]:
        self._widths = dict.fromkeys(self.program.panel_widths, self._cpu.lanes)
        widths = {}
        for symbol, layer in self.program.panel_widths.items():
            variants = LayerVariants(self._tuned_sizes(layer, self._usage(layer), 1))
            widths[symbol] = variants.algorithms.panel_width(
                variants.defaults()[variants.tuned[0].key]
            )
        return widths

    def _layers(self) -> dict[str, LayerVariants]:
        usage = {layer: self._usage(layer) for layer in self._sizes_in_calls}
        work = {layer: sum(calls * w for _, calls, w in uses) for layer, uses in usage.items()}
        total, far = sum(work.values()), self.input_sizes.far_from(self.usual)
        layers = {}
        for layer, uses in usage.items():
            most = max(count for share, count in _MAX_SIZES.items() if work[layer] >= share * total)
            others = [local for sizes in far for local, _ in self._local_sizes(layer, sizes)]
            layers[layer.digest] = LayerVariants(self._tuned_sizes(layer, uses, most), others)
        return layers

    def _usage(self, layer: Layer) -> list[tuple[dict[str, int], float, float]]:
        """Each of a layer's sizes, its calls in an average inference, and the work of one."""
        symbols = layer.symbols
        if not symbols:
            return [({}, self._sizes_in_calls[layer].total(), _work(layer, {}))]
        calls: dict[tuple[int, ...], float] = defaultdict(float)
        for sizes, share in self.traffic:
            for local, count in self._local_sizes(layer, sizes):
                calls[tuple(local.values())] += share * count
        found = [(dict(zip(symbols, values, strict=True)), n) for values, n in calls.items()]
        # A layer that is empty in all the traffic still needs a kernel.
        found = found or [(dict.fromkeys(symbols, self._cpu.lanes), 1e-6)]
        return [(local, count, _work(layer, local)) for local, count in found]

    def _local_sizes(self, layer: Layer, sizes: Sizes) -> Iterator[tuple[dict[str, int], int]]:
        """The values of a layer's symbols in each of its calls that has an output, with a count."""
        values, (symbols, elements, _) = {**sizes, **self._widths}, _formulas(layer)
        for expressions, count in self._sizes_in_calls[layer].items():
            # A size that only ONNX Runtime's outputs give counts as one vector.
            unknown = dict.fromkeys(symbols_of(*expressions), self._cpu.lanes)
            numbers = (evaluate(size, unknown | values) for size in expressions)
            local = dict(zip(symbols, numbers, strict=True))
            if evaluate(elements, local) > 0:
                yield local, count

    def _tuned_sizes(
        self, layer: Layer, uses: Sequence[tuple[dict[str, int], float, float]], most: int
    ) -> list[SizedLayer]:
        """Weights are such that the weighted sum of the tasks' times is the mean latency."""
        extents = layer.extents
        points = [[evaluate(side, local) for side in extents] for local, _, _ in uses]
        work = [calls * each for _, calls, each in uses]
        options = self._cpu, self._winograd, self._templates
        found = []
        for medoid, members in cluster(points, work, most).items():
            local, calls, each = uses[medoid]
            weight = float(f"{sum(work[at] for at in members) / each:.3g}") if local else calls
            found.append(SizedLayer(LayerAlgorithms(layer, *options, local), weight))
        return found

    @functools.cached_property
    def _footprint(self) -> int:
        """Twice the weights, for their packing and for the arrays between the layers; as a power
        of two, so that like models share their records."""
        buffers = {buffer for call in self.calls for buffer in call.arrays if buffer}
        read = 2 * sum(b.data.nbytes for b in buffers if b.packed_for and b.data is not None)
        largest = min(4 * machine.largest_cache(), _LARGEST_FOOTPRINT)
        return 1 << (min(read, largest) - 1).bit_length() if read > _SMALLEST_FOOTPRINT else 0


@dataclass(frozen=True)
class _PackedOnce(LayerAlgorithms):
    """Keeps what it packs, for a model that is written again once its configs are compared."""

    packed: dict[object, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, plain: LayerAlgorithms, packed: dict[object, Any]) -> "_PackedOnce":
        return cls(plain.layer, plain.cpu, plain.winograd, plain.templates, plain.sizes, packed)

    def pack(self, config: Config, weights: NDArray[Any]) -> NDArray[Any]:
        key = self.layer, self.packing(config), weights.ctypes.data, weights.strides
        if key not in self.packed:  # The weights are held too, so that their address stays theirs.
            self.packed[key] = weights, super().pack(config, weights)
        found: NDArray[Any] = self.packed[key][1]
        return found


@functools.lru_cache(maxsize=1024)
def _formulas(layer: Layer) -> tuple[list[str], Size, Size]:
    """A layer's symbols, its output's elements, and its work."""
    elements = product(layer.shape)
    moved = elements + product(layer.weights or (0,))
    products = elements * layer.terms * (4 if layer.kind == "attention" else 2)
    return layer.symbols, elements, products + _FLOPS_PER_ELEMENT * moved + _FLOPS_PER_CALL


def _work(layer: Layer, sizes: Sizes) -> float:
    return float(evaluate(_formulas(layer)[2], sizes))


def _require_distinct(templates: Sequence[Template]) -> None:
    names = Counter([*BUILT_IN, *(template.name for template in templates)])
    for name in (name for name, count in names.items() if count > 1):
        raise InputError(f"two templates are named {name!r}. Give yours a `name` of its own.")
