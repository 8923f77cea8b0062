"""Makes copies of a float32 graph in which chosen layers compute in int8.

Every scale is a vector, and so is data and not code: like layers are one task, with any samples.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiotune.models.graph.calibration import (
    CALIBRATED,
    LEAST_STEP,
    PER_ROW,
    Coding,
    IntegerWeights,
    Statistics,
    choose_coding,
    quantise_weights,
)
from aiotune.models.graph.lowering import simplify
from aiotune.models.graph.nodes import (
    ELEMENTWISE,
    Graph,
    Node,
    apply,
    cast,
    constant,
    reduce,
    reshape,
)
from aiotune.models.graph.quantised import (
    Quantisation,
    dequantise,
    fuse_quantised,
    integer_sum,
    quantise,
    to_codes,
)
from aiotune.models.graph.sites import Site, clamp_of, find_sites

Option = tuple[Site, str]
"""A site in int8, with `PER_ROW` or `CALIBRATED`."""
Mix = Mapping[Site, str]
"""The sites that are in int8."""


def switched_on(chosen: int, count: int) -> dict[str, NDArray[np.bool_]]:
    """The further inputs of `Quantiser.switched` that put one of its options in int8.

    Each option has its own, since an offset into one array would make like layers differ.
    """
    return {f"int8 switch {at}": np.array([at == chosen]) for at in range(count)}


class _Parameters(NamedTuple):
    coding: Coding
    weights: Sequence[IntegerWeights]


class Quantiser:
    def __init__(self, graph: Graph) -> None:
        """It keeps the graph, whose batch norms it folds."""
        simplify(graph)
        self._graph, self._nodes = graph, graph.nodes()
        self.sites = find_sites(self._nodes)
        self.statistics: dict[Site, Statistics] = {}
        """Without them, a graph has the right layers, but cannot be run."""
        self._parameters: dict[Option, _Parameters] = {}

    def mixed(self, mix: Mix) -> Graph:
        return self._copy(dict.fromkeys(mix.items()))

    def switched(self, options: Sequence[Option]) -> Graph:
        """Computes each option beside float32, so that one library can show any option's error."""
        switches = {
            name: Node("input", [], (1,), name, "bool") for name in switched_on(0, len(options))
        }
        graph = self._copy(dict(zip(options, switches.values(), strict=True)))
        return dataclasses.replace(graph, inputs=graph.inputs | switches)

    def observed(self) -> Graph:
        """In float32. A trace shows each site's activation, under its number, and nothing else."""
        copies: dict[Node, Node] = {}
        first_layers = {site.layers[0]: str(at) for at, site in enumerate(self.sites)}
        for node in self._nodes:
            copies[node] = copy = _copy_of(node, copies)
            copy.name = ""
            if node in first_layers:
                (used,) = copy.inputs
                if used.op not in ELEMENTWISE or used.name:  # No kernel would show a view.
                    copy.inputs = [used := apply("multiply", used, 1)]
                used.name = first_layers[node]
        return self._graph_of(copies)

    def weights_of(self, site: Site, mode: str | None) -> list[NDArray[Any]]:
        """The very arrays that the site's layers hold, by which their calls are known."""
        if mode is None:
            return [layer.detail.weights for layer in site.layers]
        return [weights.codes for weights in self._parameters_of((site, mode)).weights]

    def _parameters_of(self, option: Option) -> _Parameters:
        site, mode = option
        if site not in self.statistics:
            shapes = [layer.detail.weights.shape for layer in site.layers]
            columns = [np.ones(shape[-1], np.float32) for shape in shapes]
            blank = map(IntegerWeights, (np.zeros(s, np.int8) for s in shapes), columns, columns)
            return _Parameters(Coding.uncalibrated(site, mode), list(blank))
        if option not in self._parameters:
            coding = choose_coding(site, mode, self.statistics[site])
            weights = [quantise_weights(layer, coding) for layer in site.layers]
            self._parameters[option] = _Parameters(coding, weights)
        return self._parameters[option]

    def _copy(self, options: Mapping[Option, Node | None]) -> Graph:
        """An option with no switch replaces float32."""
        copies: dict[Node, Node] = {}
        changes: dict[Node, list[Callable[[Node], Node]]] = {}
        for option, switch in options.items():
            rewrite = _SiteRewrite(*option, self._parameters_of(option), switch, copies)
            for node, change in rewrite.changes():
                changes.setdefault(node, []).append(change)
        for node in self._nodes:
            copies[node] = _copy_of(node, copies)
            for change in changes.get(node, ()):
                copies[node] = change(copies[node])
        graph = self._graph_of(copies)
        fuse_quantised(graph, ())
        return graph

    def _graph_of(self, copies: Mapping[Node, Node]) -> Graph:
        graph = self._graph
        return dataclasses.replace(
            graph,
            inputs={name: copies.get(node, node) for name, node in graph.inputs.items()},
            outputs={name: copies[node] for name, node in graph.outputs.items()},
        )


def _copy_of(node: Node, copies: Mapping[Node, Node]) -> Node:
    return dataclasses.replace(node, inputs=[copies[used] for used in node.inputs], users=[])


class _SiteRewrite:
    """Looks at the original nodes, and builds on their `copies`, which are made in order."""

    def __init__(
        self,
        site: Site,
        mode: str,
        parameters: _Parameters,
        switch: Node | None,
        copies: Mapping[Node, Node],
    ) -> None:
        self._site, self._mode, self._switch, self._copies = site, mode, switch, copies
        self._coding, self._weights = parameters
        others = [user for user in site.source.users if user not in site.layers]
        are_sums = all(user.op == "add" and user.shape == site.source.shape for user in others)
        self._residuals = others if are_sums and not site.is_dense else []
        """The sums that read the codes too, so that the activation is never stored as floats."""
        self._is_only_codes = switch is None and others == self._residuals
        self._input: tuple[Node, Node | None] | None = None

    def changes(self) -> list[tuple[Node, Callable[[Node], Node]]]:
        pairs = zip(self._site.layers, self._weights, strict=True)
        layers = [self._layer_change(layer, weights) for layer, weights in pairs]
        return [*((user, self._read_codes) for user in self._residuals), *layers]

    def _switched(self, quantised: Node, plain: Node) -> Node:
        return quantised if self._switch is None else apply("where", self._switch, quantised, plain)

    def _read_codes(self, residual: Node) -> Node:
        source, (codes, _) = self._copies[self._site.source], self._quantised_input()
        restored = dequantise(codes, self._quantisation(source, slice(None)))
        restored = self._switched(restored, source)
        residual.inputs = [restored if used is source else used for used in residual.inputs]
        return residual

    def _layer_change(
        self, layer: Node, weights: IntegerWeights
    ) -> tuple[Node, Callable[[Node], Node]]:
        site = self._site
        last, bias = _with_bias(layer, site)

        def by_column(values: NDArray[Any], dtype: str = "float32") -> Node:
            return constant(site.along_channels(values.ravel(), len(last.shape)), dtype)

        def change(plain: Node) -> Node:
            codes, step = self._quantised_input()
            total = integer_sum(layer, codes, constant(self._coding.zero, "int32"), weights.codes)
            # An epilogue fuses past a reshape only if that comes first.
            sums, *corrections = total.inputs if total.op == "add" else [total]
            value = reshape(sums, last.shape)
            for correction in corrections:
                value = apply("add", value, by_column(correction.detail, "int32"))
            value = cast(value, "float32")
            if step is not None:
                value = apply("multiply", value, reshape(step, (*last.shape[:-1], 1)))
            value = apply("multiply", value, by_column(weights.scale))
            return self._switched(apply("add", value, by_column(weights.offset + bias)), plain)

        return last, change

    def _quantised_input(self) -> tuple[Node, Node | None]:
        """The codes, and the step of each row if they have one."""
        source = self._site.source
        if self._input is None and self._mode == PER_ROW:
            self._input = _quantise_rows(self._copies[source], self._coding)
        elif self._input is None:
            self._input = self._codes(source, slice(0, None), self._is_only_codes), None
        return self._input

    def _codes(self, node: Node, channels: slice, is_private: bool) -> Node:
        """Quantise before pools and copies, so that it fuses with a layer, and they move bytes."""
        site, copy = self._site, self._copies[node]
        if is_private and self._is_saturation(node):
            (used, _) = node.inputs
            return self._codes(used, channels, len(used.users) == 1)
        if not is_private or not _moves_channels(node, site):
            return quantise(copy, self._quantisation(copy, channels))
        parts, start = [], channels.start
        for used in node.inputs:
            parts.append(self._codes(used, slice(start, start + used.shape[site.axis]), True))
            start += used.shape[site.axis]
        return dataclasses.replace(copy, inputs=parts, dtype="uint8", name="")

    def _is_saturation(self, node: Node) -> bool:
        """Whether it is a clamp that the first or the last code makes needless."""
        bound, ceiling = clamp_of(node), self._site.ceiling
        if bound is None or ceiling is None:
            return False
        return bound == 0 if node.op == "maximum" else bound >= ceiling

    def _quantisation(self, node: Node, channels: slice) -> Quantisation:
        coding = self._coding
        arrays = coding.scale, coding.zero - coding.centre / coding.scale
        scale, zero = (self._site.along_channels(a[channels], len(node.shape)) for a in arrays)
        return Quantisation(scale, zero, is_exact=False)


def _quantise_rows(x: Node, coding: Coding) -> tuple[Node, Node]:
    """The codes and the steps, as two layers: a layer has one output."""
    centre = constant(coding.centre)
    centred = apply("subtract", x, centre)
    reach = (apply("multiply", centred, constant(factor)) for factor in coding.row_factors)
    step = apply("maximum", reduce("max", apply("maximum", *reach), [-1]), LEAST_STEP)
    # With the rows' whole shape, the reciprocal starts the second layer. It is still found once.
    inverse = Node("divide", [constant(1), step], x.shape)
    factor = apply("multiply", inverse, constant(1 / coding.scale))
    steps = apply("subtract", apply("multiply", factor, x), apply("multiply", factor, centre))
    return to_codes(apply("add", steps, constant(np.full(len(coding.scale), coding.zero)))), step


def _keeps_channels(reshaped: Node, site: Site) -> bool:
    kept = slice(-1, None) if site.is_dense else slice(2)
    return reshaped.op == "reshape" and reshaped.shape[kept] == reshaped.inputs[0].shape[kept]


def _moves_channels(node: Node, site: Site) -> bool:
    """Whether it only moves or picks values that nothing else reads, each within its channel."""
    joins = node.op == "concat" and node.detail == site.axis % len(node.shape)
    pools = node.op == "max_pool" and not site.is_dense
    is_private = all(len(used.users) == 1 for used in node.inputs)
    return is_private and (joins or pools or _keeps_channels(node, site))


def _with_bias(layer: Node, site: Site) -> tuple[Node, Any]:
    """The last node of a layer, of a reshape after it and of a bias after that; and the bias."""
    last = layer
    if len(last.users) == 1 and _keeps_channels(last.users[0], site):
        last = last.users[0]
    if [user.op for user in last.users] != ["add"] or last.users[0].shape != last.shape:
        return last, 0
    (added,) = last.users
    bias = added.inputs[added.inputs[0] is last]
    sides = (1,) * (len(last.shape) - len(bias.shape)) + bias.shape
    is_bias = bias.is_constant and bias.detail.size == sides[site.axis]
    return (added, bias.detail.ravel()) if is_bias else (last, 0)


def usual_mode(site: Site) -> str:
    """A convolution's window spans many rows, so they cannot have scales of their own."""
    return PER_ROW if site.is_dense else CALIBRATED
